"""Find the ranges whose optimum probably lies beyond one of their bounds.

Three things must hold. The winner is near the bound. No trial has been clearly nearer, as that one did worse. And the
scores surely improve towards the bound, so the winner is not there by chance. benchmarks/ranges.py measures the rule.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.evidence import FEWEST_TRIALS, comparable_losses, features_of, usable_trials, with_gaps_filled
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.cube import Array

UNBOUNDED_KINDS = {"normal", "scipy"}
# These three are shares of the range, on its own scale.
_NEAR = 0.15
_CLEARLY_NEARER = 0.03
_PLACE_OF_THE_SLOPE = 0.25
_STANDARD_ERRORS_OF_A_SURE_SLOPE = 2.0
_RIDGE = 0.01


class Bound(NamedTuple):
    axis: ParamAxis
    side: Literal["lower", "upper"]

    @property
    def value(self) -> float:
        return self.axis.low if self.side == "lower" else self.axis.high

    def distance_of(self, trial: TrialRecord) -> float:
        """Return how far the trial's value is from this bound, as a share of the range."""
        return abs(self.axis.fraction(self.axis.values[trial.id]) - self.axis.fraction(self.value))


def bounds_to_move(record: SearchRecord) -> list[Bound]:
    """Return each bound beyond which a better config probably lies."""
    winner = record.best
    if winner is None:
        return []
    axes = axes_of(record)
    ranges = [axis for axis in axes if _has_bounds(record, axis) and winner.id in axis.values]
    bounds = [bound for axis in ranges for bound in (Bound(axis, "lower"), Bound(axis, "upper"))]
    trials = usable_trials(record)
    return [bound for bound in bounds if _holds_the_winner_back(bound, winner, trials, axes)]


def _has_bounds(record: SearchRecord, axis: ParamAxis) -> bool:
    """Tell whether the space gives this hyperparameter a range with two ends."""
    form = record.searched.get(axis.name)
    if not form or axis.choices:
        return False
    return UNBOUNDED_KINDS.isdisjoint(form)


def _holds_the_winner_back(bound: Bound, winner: TrialRecord, trials: list[TrialRecord], axes: list[ParamAxis]) -> bool:
    trials = [trial for trial in trials if trial.id in bound.axis.values]
    if len(trials) < FEWEST_TRIALS or bound.distance_of(winner) >= _NEAR:
        return False
    distances = np.array([bound.distance_of(trial) for trial in trials])
    if distances.min() < bound.distance_of(winner) - _CLEARLY_NEARER:
        return False
    random = np.random.default_rng(0)
    others = (axis for axis in axes if axis is not bound.axis and any(trial.id in axis.values for trial in trials))
    other_features = [with_gaps_filled(features_of(axis, trials), random) for axis in others]
    return _surely_improves_towards_it(distances, other_features, comparable_losses(trials))


def _surely_improves_towards_it(distances: Array, other_features: list[Array], losses: Array) -> bool:
    """Fit the loss as a sum of parabolas, one for each hyperparameter, and test this one's slope near the bound.

    The other parabolas take away what the other hyperparameters explain, which would otherwise count as noise.
    """
    if not losses.std():
        return False
    others = [matrix - matrix.mean(axis=0) for matrix in other_features]
    terms = np.column_stack([distances, distances**2, np.ones(len(losses)), *others, *(each**2 for each in others)])
    targets = losses - losses.mean()
    inverse = np.linalg.inv(terms.T @ terms + _RIDGE * np.eye(terms.shape[1]))
    weights = inverse @ terms.T @ targets
    degrees_of_freedom = max(len(losses) - np.trace(inverse @ terms.T @ terms), 1)
    noise_variance = ((targets - terms @ weights) ** 2).sum() / degrees_of_freedom

    derivative = np.array([1, 2 * _PLACE_OF_THE_SLOPE])
    slope = derivative @ weights[:2]
    standard_error = math.sqrt(noise_variance * derivative @ inverse[:2, :2] @ derivative)
    return bool(slope > _STANDARD_ERRORS_OF_A_SURE_SLOPE * standard_error)
