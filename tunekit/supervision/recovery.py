"""What follows a failed attempt, and how its incident says so.

A *retry* uses up one of the trial's retries. A *restart* is free, as the fault was not the trial's own.
"""

from tunekit.model.events import Action, Incident, Position
from tunekit.supervision.attempt_state import Failure
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.watchdog.diagnoses import CURABLE, is_from_the_environment


class Recovery:
    def __init__(self, failure: Failure, running: RunningAttempt, retries_left: int, had_files: bool) -> None:
        """`had_files` is whether a program began this attempt with the files of an earlier one."""
        self._failure, self._finding, self._running = failure, failure.finding, running
        self._record, self._progress, self._rules = running.record, running.progress, running.plan.rules
        self._is_a_program = running.plan.code.command is not None
        self._retries_left = retries_left
        self._usual_action: Action = self._finding.action or ("retry" if self._finding.cause in CURABLE else "fail")
        self.rewinds_to = self._position_to_go_back_to(had_files)
        """If only a restart has caused the error, where to go on from instead. At 0 it gets clean folders."""

    def action(self) -> Action:
        """Return what follows the failure.

        A fault that only a restart has caused is not the trial's, and so costs no retry.
        """
        if self._finding.need == "healthy_hardware":
            return "restart"
        if self._running.has_ended_well:
            return self._action_after_the_loop()
        if self.rewinds_to is not None:
            return "restart"
        if self._usual_action == "retry" and self._retries_left <= 0:
            return "fail"
        return self._usual_action

    def incident(self, action: Action) -> Incident:
        """Return the journal's entry for the failure.

        Its `signature` lets the search notice trials that keep failing alike.
        """
        record, failure, finding = self._record, self._failure, self._finding
        return Incident(
            trial=record.id,
            attempt=record.attempts,
            cause=finding.cause,
            epoch=failure.epoch,
            phase=failure.phase,
            message=finding.message,
            action=action,
            outcome=self._in_words(action),
            location=finding.location,
            fix=finding.fix,
            stack=finding.stack,
            log_tail=failure.log_tail,
            signature=finding.signature,
            evidence=finding.evidence,
            ends_search=finding.ends_search if action == "stop_search" else None,
            position=failure.position,
            unit=record.unit,
            need=finding.need,
            is_from_the_environment=is_from_the_environment(finding.message),
        )

    def _action_after_the_loop(self) -> Action:
        """Return what follows a failure that came after the training was over.

        A completed trial is retried if its score or its last work is still missing. With no retry left it keeps its
        result, unless its score was still to come.
        """
        can_retry = self._retries_left > 0
        if self._may_lack_its_score and not can_retry:
            return "fail"
        is_unfinished = self._may_lack_its_score or self._was_cut_off_after_its_loop
        return "retry" if self._running.outcome == "completed" and is_unfinished and can_retry else "keep"

    @property
    def _may_lack_its_score(self) -> bool:
        """Under `score: last`, a function may have been about to report or return the score after its loop.

        Its last report must then not pass for that score.
        """
        objective = self._rules.objective
        if objective.rule != "last" or self._is_a_program or self._record.pruned_at is not None:
            return False
        return self._failure.phase == "finishing" and objective.metric not in self._record.summary

    @property
    def _was_cut_off_after_its_loop(self) -> bool:
        """Whether the work after the loop, such as saving or testing the model, was cut short and is worth a retry.

        The finding `is_unfinished` if the watchdog has stopped that work, outside any `finally` block. A crash cuts it
        short too. For a program, any fault that a retry may cure counts, since its own files are its checkpoint, and it
        may not have written them yet.
        """
        was_killed = self._failure.phase == "finishing" and (self._finding.cause == "crashed" or self._is_a_program)
        return self._finding.is_unfinished or (was_killed and self._usual_action == "retry")

    def _position_to_go_back_to(self, had_files: bool) -> Position | None:
        """Return where to go on from if the failure seems to come from resuming, or `None` if it is the code's own.

        An unbroken training would not have had it, so it must not fail the trial.
        """
        finding = self._finding
        if finding.need == "unbroken_training":
            return 0
        if finding.cause != "exception" or finding.ends_search:
            return None
        if had_files and not self._progress.position:
            return 0  # The program could not go on from its files, as after a torn save.
        if finding.error_type == "FileExistsError" and self._record.position and not self._has_trained:
            return self._from_scratch  # The code wants to make a folder that its last attempt has made.
        if finding.error_type == "UnboundLocalError" and self._progress.began_at:
            return self._position_that_sets_the_variable()
        return None

    def _position_that_sets_the_variable(self) -> Position | None:
        """Return where to go on from, so that restored code runs the turn that sets the variable which it lacks."""
        if self._failure.phase == "finishing" and not self._has_trained:
            # Its loop had no turn left, and so has not set its variables. One more turn will.
            began_at = self._progress.began_at
            return max((each.position for each in self._record.restart_points if each.position < began_at), default=0)
        return self._from_scratch  # A turn before the checkpoint had set that variable.

    @property
    def _has_trained(self) -> bool:
        return self._progress.position > self._progress.began_at

    @property
    def _from_scratch(self) -> Position | None:
        """A member of a population cannot start over, as its state comes from other configs."""
        return None if self._rules.interval else 0

    def _in_words(self, action: Action) -> str:
        """Tell the user what happens next, for the last line of the incident."""
        record = self._record
        match action:
            case "retry":
                return (
                    f"{self._way_to_go_on()}, attempt {record.attempts + 1} of {record.attempts + self._retries_left}"
                )
            case "restart" if self._finding.need == "healthy_hardware":
                return f"{self._way_to_go_on()}, on other hardware if there is any, which uses up no retry"
            case "restart":
                how = "with a GPU to itself" if self._finding.need in ("gpu", "whole_gpu") else "in a clean process"
                return f"{self._way_to_go_on()} {how}, which uses up no retry"
            case "fail":
                return "failed, with no retry left" if self._usual_action == "retry" else "failed"
            case "keep":
                return f"warning only: its {record.unit}s were done, so it stays {self._running.outcome}"
            case "stop_search":
                return "stopping the search; the trial can be resumed"

    def _way_to_go_on(self) -> str:
        """Tell the user from where the next attempt trains, and so how much is lost.

        A program resumes from its own files if it can, so tunekit knows only that its command runs again.
        """
        record, progress = self._record, self._progress
        if self.rewinds_to == 0:
            return "starting over with its earlier files set aside,"
        position = self.rewinds_to
        # An attempt that failed before its loop has not yet shown whether it asks for its checkpoint.
        if not position and record.restart_points and (progress.can_resume or not progress.position):
            position = record.restart_points[-1].position
        if position:
            return f"restarting from {self._rules.axis.name(position)}"
        return "running its command again" if self._is_a_program and record.position else "starting over"
