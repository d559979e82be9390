"""A supervisor's copy of its trial's record, and its line to the driver.

Each event goes into the copy and to the journal together, so the supervisor never has to ask what it has reported.
"""

from collections.abc import Callable

from tunekit.model.events import Decision, Event, Position, Reported, Rewound
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Plan
from tunekit.protocol.uplink import Uplink
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.folder.earlier_files import EarlierFiles


class SupervisedTrial:
    loop: AttemptLoop
    """That of the latest attempt, which the `AttemptRunner` sets at each launch."""

    def __init__(
        self,
        plan: Plan,
        record: TrialRecord,
        uplink: Uplink,
        on_event: Callable[[Event], None],
        judge: Callable[[Reported], Decision],
    ) -> None:
        self.record, self.uplink = record, uplink
        self.earlier_files = EarlierFiles(plan.placement.folder, record)
        self._given_plan, self._on_event, self._judge = plan, on_event, judge
        self._judged_position = record.position
        self._judged_score_position = record.scores[-1].position if record.scores else 0

    @property
    def plan(self) -> Plan:
        """The plan for this trial, with any rules that the user has changed since it started."""
        return self._given_plan.for_trial(self.record, self.uplink.rules)

    @property
    def is_told_to_stop(self) -> bool:
        return bool(self.uplink.interrupt and self.uplink.interrupt.prunes)

    def emit(self, event: Event) -> None:
        """Apply the event to this supervisor's copy of the record, and send it to the journal.

        A rewind to 0 shows that a program which was left its files has started over all the same. Those that it has not
        used are then set aside, as they belong to the abandoned training.
        """
        self.record.apply(event)
        self._on_event(event)
        self.uplink.send(event)
        if isinstance(event, Rewound) and event.position == 0 and self.earlier_files.kept:
            command = self._given_plan.code.command
            if not (command and command.resume):
                self.earlier_files.set_unused_aside(self.loop.running.attempt.processes())

    def rewind(self, position: Position) -> None:
        """Drop the trial's reports after this position. To start over, it also needs clean folders."""
        if not position:
            self.earlier_files.set_all_aside()
        self.emit(Rewound(self.record.id, position))

    def keep_waiting(self) -> bool:
        """Show the driver that this supervisor is alive, and return false once it is interrupted."""
        self.uplink.heartbeat()
        return self.uplink.interrupt is None

    def ask_for_a_decision(self) -> Decision:
        """Return what the trial does next, and note that in the record as the driver's journal does.

        If the uplink lets it go on, `judge` is asked too, once for each new position and each new score.
        """
        record = self.record
        decision = self.uplink.ask(record, self.plan.rules.limits)
        while decision is Decision.GO and record.pruned_at is None and (report := self._take_an_unjudged_report()):
            decision = self._judge(report)
        record.is_pausing = decision is Decision.PAUSE
        if decision is Decision.PRUNE:
            record.pruned_at = record.pruned_at or record.position
        return decision

    def _take_an_unjudged_report(self) -> Reported | None:
        """Return the earliest score that `judge` has not seen, or else the latest report if its position is new.

        There can be two such scores, as none is judged while its epoch is open.
        """
        record = self.record
        scored = [score.position for score in record.scores[-2:] if score.position > self._judged_score_position]
        if scored:
            position = self._judged_score_position = scored[0]
        elif record.position > self._judged_position:
            position = record.position
        else:
            return None
        self._judged_position = max(self._judged_position, position)
        return record.history[position]
