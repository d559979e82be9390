"""Count how much training a search has run, and how much its pruning has saved."""

from typing import NamedTuple

from tunekit.model.axis import as_position
from tunekit.model.events import Position
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord


class TrainingCost(NamedTuple):
    """Both amounts are in the search's unit, which is epochs or steps."""

    run: Position
    saved: Position


def training_cost(record: SearchRecord) -> TrainingCost:
    """Return the cost of the search itself. A confirmation is left out, and so is what a fork has inherited."""
    trials = [trial for trial in record.trials.values() if trial.origin.kind is not Kind.CONFIRMATION]
    run = sum(max(trial.position - trial.start, 0) for trial in trials)
    succeeded = _trials_with_a_successor(record)
    cut_short = [trial for trial in trials if trial.status == "pruned" and trial.id not in succeeded]
    saved = sum(trial.length - trial.position for trial in cut_short)
    return TrainingCost(as_position(run), as_position(saved))


def _trials_with_a_successor(record: SearchRecord) -> set[int]:
    """Return the ids of the trials that a fork has replaced or continued. Pruning those has saved nothing."""
    ids = set()
    for trial in record.own_trials:
        if trial.origin.replaces is not None:
            ids.add(trial.origin.replaces)
        elif trial.parent is not None:
            ids.add(trial.parent)
    return ids
