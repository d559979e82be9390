"""One attempt while it runs: its processes, its progress, its stage, and the ways to fail and stop it.

`AttemptLoop` and its helpers all act on the attempt through this.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tunekit.attempts.attempt import Attempt
from tunekit.model.events import Event, Position
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Plan
from tunekit.protocol.uplink import Uplink
from tunekit.reports.progress import Progress
from tunekit.supervision.attempt_state import Failure, Outcome, Stage
from tunekit.supervision.observer import Observer
from tunekit.system.clock import WatchClock
from tunekit.system.files import has_no_room
from tunekit.watchdog.diagnoses import DISK_FULL
from tunekit.watchdog.finding import Finding

SECONDS_TO_ANSWER_A_SIGNAL = 1.0


class RunningAttempt:
    def __init__(
        self, plan: Plan, record: TrialRecord, attempt: Attempt, uplink: Uplink, emit: Callable[[Event], None]
    ) -> None:
        self.plan, self.record, self.attempt, self.uplink, self.emit = plan, record, attempt, uplink, emit
        self.clock = WatchClock()
        self.progress = Progress(plan.rules, record, emit, self.clock.now())
        self.observer = Observer(plan, record, attempt, emit, self.clock.now())
        self.watch = self.observer.watch
        self.stage = Stage.TRAINING
        self.stage_began = 0.0
        self.outcome: Outcome | None = None
        self.failure: Failure | None = None
        """The first one. If there is an outcome too, the failure came after the last epoch."""
        self.kill_at = math.inf
        self.polls_for_interrupts = False
        """Whether its loop looks after each step if the supervisor wants it to check in."""
        self.turns_at_the_last_check_in = 0
        self._rules_from_the_driver = uplink.rules

    @property
    def has_ended_well(self) -> bool:
        return self.outcome in ("completed", "pruned")

    @property
    def position(self) -> Position:
        """Under `steps`, the loop may have come further than its last message says."""
        if self.record.unit != "step":
            return self.progress.position
        turns_since = self.observer.turns - self.turns_at_the_last_check_in
        return max(self.progress.position, self.progress.checked_in_at + turns_since)

    @property
    def epoch(self) -> int:
        """The epoch that it is in, or that it has just finished if it has not begun another.

        This is the epoch that incidents and displays name.
        """
        is_past_its_loop = self.watch.phase in ("finishing", "shutdown")
        return self._epoch(is_between_epochs=self.progress.has_unchecked_progress or is_past_its_loop)

    def follow_the_rules(self) -> None:
        """Apply the driver's latest rules to the attempt, so that `tunekit set` takes effect without a restart."""
        if self.uplink.rules is not self._rules_from_the_driver:
            self._rules_from_the_driver = self.uplink.rules
            self.plan = self.plan.for_trial(self.record, self.uplink.rules)
            self.progress.rules = self.plan.rules
            self.observer.follow(self.plan)

    def enter(self, stage: Stage) -> None:
        """Move on to this stage, unless the attempt is already past it."""
        if stage > self.stage:
            self.stage, self.stage_began = stage, self.clock.now()

    def leave_the_training(self, stage: Stage) -> None:
        """Move on to this stage, and put the attempt under the watchdog's limits for it.

        A `trial.allow` block that is still open ends at a shutdown, so that it cannot delay the exit.
        """
        self.enter(stage)
        self.progress.has_unchecked_progress = False
        now = self.clock.now()
        if stage is Stage.FINISHING:
            self.watch.enter("finishing", now)
        elif self.watch.phase != "shutdown":
            self.watch.allow(None, now)
            self.watch.enter("shutdown", now)

    def signal(self) -> None:
        """Have the training code raise `StopTrial`, wherever it is.

        The silence that this ends was not a healthy one, so the watchdog must not learn from it.
        """
        self.enter(Stage.SIGNALLED)
        self.watch.discard_silence(self.clock.now())
        self.attempt.ask_to_stop()

    def abort(self) -> None:
        """Stop the training now, and give its `finally` blocks the time of a shutdown."""
        self.leave_the_training(Stage.UNWINDING)
        self.signal()

    def fail(self, finding: Finding, is_between_epochs: bool = False) -> None:
        """Keep the fault as the attempt's `failure`, with the position and the last output that its incident will show.

        Only the first is kept as the cause, since later ones follow from it.
        """
        self.watch.discard_silence(self.clock.now())
        if self.failure is None:
            finding = replace(finding, evidence=self.observer.evidence() | finding.evidence)
            epoch = self._epoch(is_between_epochs=True) if is_between_epochs else self.epoch
            self.failure = Failure(finding, epoch, self.position, self.watch.phase, self.attempt.log.tail())

    def fail_for_an_error(self, finding: Finding) -> None:
        """An error fails the trial even after its last epoch, unless the attempt was already being stopped."""
        if self.failure or self.outcome == "interrupted":
            self.progress.warn_once("error_while_stopping", f"while it was being stopped: {finding.message}")
            return
        # Libraries have many words for a full disk, such as "unexpected pos" or "4000 requested and 80 written".
        if finding.cause == "exception" and not finding.action and has_no_room(self.plan.placement.folder.path):
            finding = finding.diagnosed(DISK_FULL)
        self.outcome = None
        self.fail(finding)

    def disqualify(self, finding: Finding) -> None:
        """Replace the outcome or the failure of an attempt that is over with this fault.

        That is for a trial which seems to have gone on from an earlier run's files. Its result cannot stand, however it
        ended.
        """
        self.outcome = self.failure = None
        self.fail(finding)

    def _epoch(self, is_between_epochs: bool) -> int:
        """Return the epoch to name in a message.

        After a whole epoch that is the next one, unless it has not yet begun.
        """
        position = self.progress.position
        has_begun_the_next = not is_between_epochs and position == int(position)
        return self.record.epoch_at(position) + has_begun_the_next
