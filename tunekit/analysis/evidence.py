"""Turn the trials into the arrays from which the importances and the advice on ranges are estimated."""

import math
from typing import Any

import numpy as np

from tunekit.analysis.axes import ParamAxis
from tunekit.analysis.thinning import thinned
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.auto import log_ranks
from tunekit.sampling.cube import Array
from tunekit.sampling.proposer import Outcome

FEWEST_TRIALS = 8
"""Nothing is estimated from fewer."""
_MOST_MILESTONES = 12
_MOST_CHOICES = 64


def usable_trials(record: SearchRecord) -> list[TrialRecord]:
    """Return the trials that show what a config does. Forks do not, as they repeat one or inherit a training."""
    return [trial for trial in record.trials.values() if trial.parent is None and _has_a_usable_score(trial)]


def _has_a_usable_score(trial: TrialRecord) -> bool:
    """Tell whether it ended with a finite score. An infeasible trial counts too, as `failures.py` explains those."""
    return trial.status in ("completed", "pruned") and trial.score is not None and math.isfinite(trial.score)


def comparable_losses(trials: list[TrialRecord]) -> Array:
    """Return a loss for each trial that does not punish a pruned one for having trained less.

    The trials are ranked by comparing them only at equal positions. Their losses are then dealt out in that order.
    """
    pruned_at = {trial.scores[-1].position for trial in trials if trial.status == "pruned" and trial.scores}
    milestones = [*thinned(sorted(pruned_at), _MOST_MILESTONES), math.inf]
    standing = log_ranks([Outcome.by_score(trial, milestones) for trial in trials])
    ranks = np.searchsorted(np.sort(standing), standing)
    sorted_losses = np.sort([trial.objective.loss(trial.score or 0.0) for trial in trials])
    return np.asarray(_with_outliers_capped(sorted_losses)[ranks])


def _with_outliers_capped(losses: Array) -> Array:
    """Cap the losses far above the upper quartile. Otherwise one that has blown up would be all there is to explain."""
    lower_quartile, upper_quartile = np.percentile(losses, [25, 75])
    if upper_quartile > lower_quartile:
        return np.asarray(np.minimum(losses, upper_quartile + 3 * (upper_quartile - lower_quartile)))
    return losses


def features_of(axis: ParamAxis, trials: list[TrialRecord]) -> Array:
    """Return one hyperparameter as a matrix with a row for each trial. The row is NaN if the trial did not use it."""
    rows = {trial.id: _encoded(axis, axis.values[trial.id]) for trial in trials if trial.id in axis.values}
    width = len(next(iter(rows.values())))
    unused = [math.nan] * width
    return np.array([rows.get(trial.id, unused) for trial in trials], dtype=float)


def _encoded(axis: ParamAxis, value: Any) -> list[float]:
    """Return the value as a forest can take it: one number if the values have an order, and one-hot otherwise."""
    if not axis.choices:
        return [axis.fraction(value)]
    if axis.is_numeric:
        return [axis.choices.index(value)]
    return [float(value == choice) for choice in axis.choices[:_MOST_CHOICES]]


def with_gaps_filled(matrix: Array, random: np.random.Generator) -> Array:
    """Give each trial that did not use the hyperparameter the value of a random trial that did.

    A special value for "unused" would reveal the condition, and take credit from the hyperparameter that decides it.
    """
    is_unused = np.isnan(matrix[:, 0])
    filled = matrix.copy()
    filled[is_unused] = random.choice(matrix[~is_unused], is_unused.sum())
    return filled
