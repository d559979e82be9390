"""What follows a failed attempt, and how its incident says so."""

from tunekit.spec.events import Action, Incident, Position
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.attempt_state import Failure, Outcome
from tunekit.supervision.plan import Plan
from tunekit.supervision.reports.progress import Progress
from tunekit.watchdog.diagnoses import CURABLE


class Recovery:
    def __init__(self, failure: Failure, plan: Plan, record: TrialRecord, progress: Progress, had_files: bool) -> None:
        """`had_files` is whether a program began this attempt with the files of an earlier one."""
        self._failure, self._record, self._progress = failure, record, progress
        self._rules, self._command = plan.rules, plan.code.command
        self._usual: Action = failure.finding.action or ("retry" if failure.finding.cause in CURABLE else "fail")
        objective = plan.rules.objective
        may_yet_give_it = (
            objective.rule == "last" and failure.phase == "finishing" and objective.metric not in record.summary
        )
        self._lacks_its_score = may_yet_give_it and not self._command and record.pruned_at is None
        """Under `score: last`, the code after the loop may have been about to report or return the score."""
        self.rewinds_to = self._rewinds_to(had_files)
        """For an error that only a restart has caused: from where to go on instead. At 0, it gets clean folders."""

    def action(self, outcome: Outcome | None) -> Action:
        record = self._record
        out_of_retries = record.retries_used >= self._rules.watchdog.retries
        if outcome in ("completed", "pruned"):
            can_finish = outcome == "completed" and (self._lacks_its_score or self._was_cut_off_after_its_loop)
            if self._lacks_its_score and out_of_retries:
                return "fail"
            return "retry" if can_finish and not out_of_retries else "keep"
        if self.rewinds_to is not None:
            return "restart"
        return "fail" if self._usual == "retry" and out_of_retries else self._usual

    @property
    def _was_cut_off_after_its_loop(self) -> bool:
        """It may have been saving its model, or testing it."""
        finding = self._failure.finding
        was_killed = self._failure.phase == "finishing" and (finding.cause == "crashed" or bool(self._command))
        return finding.is_unfinished or (was_killed and self._usual == "retry")

    def incident(self, action: Action, outcome: Outcome | None) -> Incident:
        record, failure, finding = self._record, self._failure, self._failure.finding
        restart = self._restart()
        attempts = record.attempts + self._rules.watchdog.retries - record.retries_used
        needs_a_gpu = finding.evidence.keys() & {"needs_gpu", "needs_whole_gpu"}
        how = "with a GPU to itself" if needs_a_gpu else "in a clean process"
        outcomes = {
            "retry": f"{restart}, attempt {record.attempts + 1} of {attempts}",
            "restart": f"{restart} {how}, which uses up no retry",
            "fail": "failed, with no retry left" if self._usual == "retry" else "failed",
            "keep": f"warning only: its {record.unit}s were done, so it stays {outcome}",
            "stop_search": "stopping the search; the trial can be resumed",
        }
        return Incident(
            record.id,
            record.attempts,
            finding.cause,
            failure.epoch,
            failure.phase,
            finding.message,
            action,
            outcomes[action],
            finding.location,
            finding.fix,
            finding.stack,
            failure.log_tail,
            signature=" | ".join([finding.cause, finding.kind, finding.location]),
            evidence=finding.evidence,
            ends_search=finding.ends_search if action == "stop_search" else None,
            position=failure.position,
            unit=record.unit,
        )

    def _restart(self) -> str:
        record, progress = self._record, self._progress
        if self.rewinds_to == 0:
            return "starting over with its earlier files set aside,"
        will_resume = record.restart_points and (progress.can_resume or not progress.position)
        if position := self.rewinds_to or (will_resume and record.restart_points[-1].position):
            return f"restarting from {self._rules.axis.name(position)}"
        return "running its command again" if self._command and record.position else "starting over"

    def _rewinds_to(self, had_files: bool) -> Position | None:
        finding, progress, record = self._failure.finding, self._progress, self._record
        if finding.cause != "exception" or finding.ends_search:
            return None
        has_trained = progress.position > progress.began_at
        if had_files and not progress.position:  # As at a torn checkpoint.
            return 0
        is_in_a_population = bool(self._rules.interval)
        if finding.message.startswith("FileExistsError") and record.position and not has_trained:
            return None if is_in_a_population else 0
        if not (finding.message.startswith("UnboundLocalError") and progress.began_at):
            return None
        if self._failure.phase == "finishing" and not has_trained:
            # Its loop had no turn left, and so has not set its variables.
            earlier = (each.position for each in record.restart_points if each.position < progress.began_at)
            return max(earlier, default=0)
        return None if is_in_a_population else 0  # A turn before the checkpoint had set that variable.
