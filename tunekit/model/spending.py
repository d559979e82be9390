"""What a search has spent of its budget of `trainings`. One training is the search's full `epochs` or `steps`.

A confirmation comes on top of the budget. What a fork inherits, and what a restart trains again, is not charged.
"""

from tunekit.model.axis import default_grace_in_steps
from tunekit.model.events import Position
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord


def trainings_used(record: SearchRecord) -> float:
    """Return how many full trainings the search's trials add up to so far."""
    return sum(map(charge_for, record.trials.values())) / record.axis.end


def trainings_promised(record: SearchRecord) -> float:
    """Return how many more it would take to train every unfinished trial to its end."""
    unfinished = (trial for trial in record.trials.values() if not trial.is_final and not trial.is_forbidden)
    charged = (trial for trial in unfinished if trial.origin.kind is not Kind.CONFIRMATION)
    return sum(trial.length - trial.start - charge_for(trial) for trial in charged) / record.axis.end


def charge_for(trial: TrialRecord) -> Position:
    """Return the epochs or steps that a trial counts as."""
    if trial.origin.kind is Kind.CONFIRMATION:
        return 0
    trained = max(min(trial.position, trial.length) - trial.start, 0)
    if trial.status == "completed" and trial.position <= 1:
        return trial.length - trial.start  # Code that gives only a final score does not tell how long it has trained.
    if trial.is_final and not trial.scores:
        # Even a trial that fails at once costs something, so that the search ends.
        return max(trained, 1 if trial.unit == "epoch" else default_grace_in_steps(trial.length))
    return trained
