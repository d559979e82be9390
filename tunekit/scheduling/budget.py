"""Say what a search can still afford under `trainings` and `time_budget`, so that it starts nothing in vain.

Both budgets are put in one unit, the full training. Time is converted at the pace of the trials that have completed.
"""

import math
from statistics import fmean, median
from typing import NamedTuple

from tunekit.experiment.experiment import Experiment
from tunekit.model.search_record import SearchRecord
from tunekit.model.spending import share_run, trainings_promised, trainings_used

_ROUNDING = 1e-9
_TIME_TO_SPARE = 1.1
"""A training is allowed this multiple of the usual time, as half of them take longer than that."""


class Budget(NamedTuple):
    """This is how one budget stands at one moment."""

    key: str = ""
    """The experiment's key for it."""
    free: float = math.inf
    """The full trainings that it has left after the unfinished trials, even if none of those is pruned.

    Under a time budget they keep no new trial from its first training, as that has a slot of its own.
    """
    in_a_row: float = math.inf
    """The full trainings that it has left for one trial at a time, whatever the others do."""
    share_spent: float = 0.0

    def pays_for(self, trainings: float) -> bool:
        """Tell whether so much can be trained. Of a config's several seeds, all but the first can run side by side."""
        return trainings <= self.free + _ROUNDING and min(trainings, 2) <= self.in_a_row + _ROUNDING


def tightest_budget(experiment: Experiment, record: SearchRecord, seconds_spent: float) -> Budget:
    """Return what is left of both budgets, under the key of the tighter. Without either, it pays for anything."""
    budgets = []
    if experiment.trainings:
        budgets.append(_budget_of_trainings(experiment.trainings, record))
    if experiment.time_budget:
        budgets.append(_budget_of_time(experiment.time_budget, seconds_spent, record))
    if not budgets:
        return Budget()
    return Budget(
        key=min(budgets, key=lambda budget: min(budget.free, budget.in_a_row)).key,
        free=min(budget.free for budget in budgets),
        in_a_row=min(budget.in_a_row for budget in budgets),
        share_spent=max(budget.share_spent for budget in budgets),
    )


def _budget_of_trainings(trainings: int, record: SearchRecord) -> Budget:
    used = trainings_used(record)
    return Budget("trainings", trainings - used - trainings_promised(record), trainings - used, used / trainings)


def _budget_of_time(seconds: float, spent: float, record: SearchRecord) -> Budget:
    """Convert the time that is left, for as many trials at work as the search has had on average."""
    in_a_row, promised = _trainings_in(seconds - spent, record), trainings_promised(record)
    at_work = sum(trial.seconds for trial in record.trials.values()) / max(spent, 1.0)
    if in_a_row == math.inf:
        return Budget("time_budget", share_spent=spent / seconds)
    free = max(in_a_row * at_work - promised, min(in_a_row, 1))
    return Budget("time_budget", free, in_a_row, spent / seconds)


def _trainings_in(seconds: float, record: SearchRecord) -> float:
    """Return how many full trainings fit into this time, one after another.

    Until a trial has completed nobody knows how long one takes, as the code may stop early. Any may then be tried.
    """
    from_scratch = (trial for trial in record.trials.values() if not trial.start and trial.length == record.axis.end)
    durations = [trial.seconds for trial in from_scratch if trial.status == "completed" and trial.seconds]
    return seconds / (_TIME_TO_SPARE * median(durations)) if durations else math.inf


def is_down_to_its_last_training(budget: Budget, record: SearchRecord) -> bool:
    """Tell whether one more trial, pruned as early as usual, would leave too little for any trial to finish."""
    if budget.in_a_row >= 2:
        return False
    costs = [share_run(trial) for trial in record.own_trials if trial.status == "pruned"]
    return bool(costs) and budget.in_a_row < 1 + fmean(costs)
