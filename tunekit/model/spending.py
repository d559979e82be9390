"""What a search has spent of its budget of `trainings`. Each trial is charged the share of its length that it has run.

What a fork inherits, and what a restart trains again, is not charged.
"""

from tunekit.model.axis import default_grace_in_steps
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord


def trainings_used(record: SearchRecord) -> float:
    """Return how many full trainings the search's trials add up to so far."""
    charged = _charged_trials(record)
    has_completed_one = any(trial.status == "completed" for trial in charged)
    # Code that gives only a final score does not tell how long it has trained, so each score counts as a training.
    scores_only_at_its_end = has_completed_one and all(trial.position <= 1 for trial in charged)
    return sum(1 if scores_only_at_its_end and trial.score is not None else share_run(trial) for trial in charged)


def trainings_promised(record: SearchRecord) -> float:
    """Return how many more it would take to train every unfinished trial to its end."""
    unfinished = (trial for trial in _charged_trials(record) if not trial.is_final and not trial.is_forbidden)
    return sum(1 - trial.start / trial.length - share_run(trial) for trial in unfinished)


def share_run(trial: TrialRecord) -> float:
    """Return the share of its length that a trial has trained by itself."""
    trained = max(min(trial.position, trial.length) - trial.start, 0)
    if trial.is_final and not trial.scores:
        # Even a trial that fails at once costs something, so that the search ends.
        trained = max(trained, 1 if trial.unit == "epoch" else default_grace_in_steps(trial.length))
    return trained / trial.length


def comes_on_top(kind: Kind, length: int, first_with_its_config: TrialRecord) -> bool:
    """Tell whether a trial is outside the budget: a confirmation, or a longer training after a raise of the length."""
    return kind is Kind.CONFIRMATION or length > first_with_its_config.length


def _charged_trials(record: SearchRecord) -> list[TrialRecord]:
    trials = record.trials
    return [each for each in trials.values() if not comes_on_top(each.origin.kind, each.length, trials[each.lineage])]
