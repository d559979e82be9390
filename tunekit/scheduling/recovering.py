"""Bring the journal's trials up to date after a break, which may have come between any two of its lines."""

from tunekit.experiment.experiment import Experiment
from tunekit.experiment.objects import resume_caveats
from tunekit.model.events import TrialEnded, TrialReopened, Warned
from tunekit.model.retention import CAUSES_THAT_START_OVER
from tunekit.model.search_record import Journal
from tunekit.model.trial_record import TrialRecord


def warn_of_objects_that_cannot_resume(experiment: Experiment, journal: Journal) -> None:
    for kind, message in resume_caveats(experiment.sampler, experiment.scheduler):
        if all(warning.message != message for warning in journal.record.warnings):
            journal.append(Warned(None, kind, message))


def reopen_or_end(trial: TrialRecord, journal: Journal, retry_failed: bool) -> None:
    """A failed trial is reopened on request. An interrupted one starts over if the code has changed since it ran."""
    end_if_due(trial, journal)
    has_run_other_code = trial.attempt_log.last_code not in (None, journal.record.code)
    if retry_failed and trial.can_be_retried and not trial.is_forbidden:
        journal.append(TrialReopened(trial.id, from_scratch=trial.cause in CAUSES_THAT_START_OVER))
    elif trial.status == "interrupted" and has_run_other_code:
        journal.append(TrialReopened(trial.id, from_scratch=True))


def end_if_due(trial: TrialRecord, journal: Journal) -> None:
    """A kill can come between the line that fails or stops a trial and the line that ends it."""
    if trial.is_final:
        return
    if trial.cause:
        journal.append(TrialEnded(trial.id, "failed", trial.cause))
    elif trial.is_told_to_stop:
        journal.append(TrialEnded(trial.id, "pruned"))


def is_paused(trial: TrialRecord, experiment: Experiment) -> bool:
    """A kill can come between the decision to pause and the checkpoint, which a population's selection needs."""
    is_saved = any(saved.position >= trial.position for saved in trial.restart_points)
    return trial.is_pausing and (is_saved or not experiment.interval)
