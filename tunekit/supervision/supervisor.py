"""Run one trial to its end, over as many attempts as it needs and deserves.

An `AttemptRunner` runs each attempt, and the supervisor draws the consequences: a retry, a move, or the trial's end. It
decides nothing about the search. Whether the trial goes on, and whether it has a retry left, it asks through its
`Uplink`.
"""

import errno
from collections.abc import Callable
from dataclasses import replace

from tunekit.attempts.launcher import Hosts
from tunekit.model.events import Action, Cause, Decision, Event, Reported, Status, TrialEnded, Warned
from tunekit.protocol.plan import Assignment, Plan
from tunekit.protocol.uplink import Uplink
from tunekit.supervision import crowding, findings, relocation
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.attempt_runner import AttemptRunner
from tunekit.supervision.attempt_state import Failure
from tunekit.supervision.recovery import Recovery
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.supervision.supervised_trial import SupervisedTrial
from tunekit.system.clock import wait_until
from tunekit.workspace.leftovers import has_lost_what_it_read

_SECONDS_FOR_MEMORY = 3600.0


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        hosts: Hosts,
        uplink: Uplink,
        on_event: Callable[[Event], None] = lambda event: None,
        judge: Callable[[Reported], Decision] = lambda report: Decision.GO,
    ) -> None:
        """`judge` takes the scheduler's place outside a search, as in a user's own Tuner. It gets each new report."""
        self.record, self._uplink = assignment.record, uplink
        self._trial = SupervisedTrial(plan, self.record, uplink, on_event, judge)
        self._attempts = AttemptRunner(self._trial, assignment, hosts)

    @property
    def loop(self) -> AttemptLoop:
        """That of the latest attempt."""
        return self._trial.loop

    def run(self) -> None:
        """When this returns, `record` has the trial's final status, or `paused` or `interrupted`."""
        if self.record.attempts or self.record.start:
            self._trial.ask_for_a_decision()  # The driver answers only once the trial's files are in place.
        project, placement = self._trial.plan.code.project, self._trial.plan.placement
        if project and has_lost_what_it_read(project, placement.folder.workdir(self.record.id)):
            self._trial.rewind(0)  # It may have gone on from an earlier run's file, which later trials do not get.
        try:
            while places := self._uplink.usable_places(placement.places):
                running = self._attempts.run(places)
                if running is None:
                    break
                if self._end_the_trial_unless_it_is_retried(running):
                    return
            else:
                self._move()
                return
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._trial.emit(findings.no_room_for_its_folder(self.record, error))
        self._end("interrupted")

    def _end_the_trial_unless_it_is_retried(self, running: RunningAttempt) -> bool:
        """Record any failure, end the trial unless it is tried again here, and return whether this supervisor is done.

        Before a retry it waits for any memory that the attempt lacked.
        """
        if running.failure:
            failure = self._blamed(running.failure, running)
            action = self._record_the_incident(failure, running)
            if action == "fail":
                self._end("failed", failure.finding.cause)
                return True
            if failure.finding.need == "healthy_hardware" and self._uplink.can_move:
                self._move()
                return True
            if action in ("retry", "restart") and failure.finding.need != "gpu":
                self._wait_for_memory(failure)
                return False
            if action in ("retry", "restart"):
                self._end("interrupted")  # Only another supervisor can be given a GPU.
                return True
        self._end_by_its_outcome(running)
        return True

    def _blamed(self, failure: Failure, running: RunningAttempt) -> Failure:
        """Return the failure with a `need`, if the trial's neighbours or its hardware may be at fault."""
        is_result_settled = running.has_ended_well and (running.outcome != "completed" or failure.phase != "finishing")
        if not is_result_settled:
            failure = replace(failure, finding=relocation.with_a_hardware_error_from_its_log(failure))
            if failure.finding.cause == "hardware":
                return replace(
                    failure, finding=relocation.after_a_hardware_error(failure.finding, self.record, self._uplink)
                )
        failure = replace(failure, finding=crowding.blame(failure, self._trial.plan, self.record))
        would_fail = self._recovery(failure, running).action() == "fail"
        return replace(failure, finding=relocation.after_another_failure(failure.finding, would_fail, self._uplink))

    def _move(self) -> None:
        """Give the trial back to the driver, to go on at another place."""
        self._end("interrupted")
        self._uplink.give_back()

    def _end_by_its_outcome(self, running: RunningAttempt) -> None:
        """Give the trial its status. One that has ended well but has no score fails, since it could not be ranked."""
        record, outcome = self.record, running.outcome
        if outcome is None or outcome == "interrupted":
            has_paused = record.is_pausing and not (running.failure or self._uplink.interrupt)
            self._end("paused" if has_paused else "interrupted")
            return
        # An Optuna objective may give up before its first report.
        has_pruned_itself = outcome == "pruned" and record.pruned_at is None
        if record.score is not None or record.objective.metric is None or has_pruned_itself:
            self._end(outcome)
            return
        finding = findings.never_scored(record, running.progress.others)
        finding = replace(finding, fix=running.attempt.missing_objective() or finding.fix)
        failure = Failure(finding, record.epochs, record.position, "finishing", self._attempts.log.tail())
        self._trial.emit(self._recovery(failure, running).incident("fail"))
        self._end("failed", finding.cause)

    def _record_the_incident(self, failure: Failure, running: RunningAttempt) -> Action:
        """Return what follows from the failure, and rewind the trial if its next attempt needs that."""
        recovery = self._recovery(failure, running)
        action = recovery.action()
        self._trial.emit(recovery.incident(action))
        if action == "keep":
            again = "; retrying the failed trials runs that part again" if failure.phase == "finishing" else ""
            message = f"it was killed after its last {self.record.unit}: {failure.finding.message}{again}"
            self._trial.emit(Warned(self.record.id, "after_last_epoch", message))
        elif action in ("retry", "restart") and recovery.rewinds_to is not None:
            self._trial.rewind(recovery.rewinds_to)
        return action

    def _recovery(self, failure: Failure, running: RunningAttempt) -> Recovery:
        retries_left = self._uplink.retries_left(self.record, self._trial.plan.rules.limits)
        return Recovery(failure, running, retries_left, had_files=bool(self._trial.earlier_files.kept))

    def _wait_for_memory(self, failure: Failure) -> None:
        wait_until(lambda: crowding.has_room(failure.finding) or not self._trial.keep_waiting(), _SECONDS_FOR_MEMORY)

    def _end(self, status: Status, cause: Cause | None = None) -> None:
        """Record the trial's end.

        If the user has stopped this one trial, it counts as pruned, so that no resume continues it.
        """
        if status == "interrupted" and self._trial.is_told_to_stop:
            status = "pruned"
        self._trial.emit(TrialEnded(self.record.id, status, cause))
        # The answer shows that the journal has the event.
        self._uplink.ask(self.record, self._trial.plan.rules.limits)
