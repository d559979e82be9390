"""How much each hyperparameter matters: the variance that it adds to what a random forest explains.

Hyperparameters are added one at a time, for as long as that surely helps on trials that the trees have not seen. So one
that an adaptive sampler has merely held still beside good scores gets no credit. docs/benchmarks.md has a comparison.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.auto import standings
from tunekit.sampling.cube import Array
from tunekit.sampling.proposer import Outcome

FEWEST_TRIALS = 8
_TREES, _MOST_SAMPLES, _MOST_MILESTONES = 40, 400, 12
_TRIED, _MOST_CHOSEN, _SMALLEST_SHARE, _SURE = 3, 6, 0.02, 2.0
_STANDARD_ERRORS = 2.3
"""How far the forest's predictions must be from chance."""


@dataclass(frozen=True)
class Importances:
    shares: dict[str, float] = field(default_factory=dict)
    """Of the scores' variance, largest first. Empty if the data cannot tell."""
    trials: int = 0

    @property
    def explained(self) -> float:
        return sum(self.shares.values())


def importances_of(record: SearchRecord) -> Importances:
    """Kept with the record until more trials have ended, or in a running search a quarter more."""
    trials = [trial for trial in record.trials.values() if trial.parent is None and _has_a_score(trial)]
    known: Importances | None = record.cache.get("importances")
    slack = 1.25 if record.state == "running" else 1
    if known is None or not known.trials <= len(trials) <= slack * known.trials:
        shares = _shares(axes_of(record), trials) if len(trials) >= FEWEST_TRIALS else {}
        known = record.cache["importances"] = Importances(shares, len(trials))
    return known


def estimate(columns: list[Array], losses: Array) -> list[float] | None:
    """A share for each hyperparameter, whose features are a matrix with NaN where it is unused. `None` for noise."""
    random = np.random.default_rng(0)
    filled = [_filled(column, random) for column in columns]
    whole = _fit(filled, losses, random)
    if not whole.agreement > min(_STANDARD_ERRORS / math.sqrt(len(losses)), 0.7):
        return None
    shares, errors = np.zeros(len(filled)), (losses - losses.mean()) ** 2
    chosen: list[int] = []
    waiting = [index for index in np.argsort(-whole.rises, kind="stable").tolist() if whole.rises[index]]
    while waiting:
        fits = {new: _fit([filled[index] for index in (*chosen, new)], losses, random) for new in waiting[:_TRIED]}
        best = min(fits, key=lambda new: fits[new].errors.mean())
        gains = errors - fits[best].errors
        if gains.mean() <= (_SURE * gains.std() / math.sqrt(len(gains)) if chosen else 0):
            break
        shares[best], errors = gains.mean() / losses.var(), fits[best].errors
        chosen.append(waiting.pop(waiting.index(best)))
        waiting = waiting if shares[best] > _SMALLEST_SHARE and len(chosen) < _MOST_CHOSEN else []
    # What the others add is not sure, so they share a part of what is left, in the first forest's order.
    left = (1 - shares.sum()) * whole.agreement**2 / 2
    return list(map(float, np.where(shares, shares, left * whole.rises / whole.rises.sum()))) if chosen else None


class _Fit(NamedTuple):
    """All on the trials that each tree has not seen."""

    agreement: float
    """The correlation of the predictions with the losses."""
    errors: Array
    """Squared, for each trial."""
    rises: Array
    """Of the error, when each hyperparameter is shuffled."""


def _fit(columns: list[Array], losses: Array, random: np.random.Generator) -> _Fit:
    from sklearn.ensemble import RandomForestRegressor

    features, count = np.hstack(columns).astype(np.float32), len(losses)
    owners = np.repeat(np.arange(len(columns)), [column.shape[1] for column in columns])
    forest = RandomForestRegressor(_TREES, min_samples_leaf=2, max_samples=min(count, _MOST_SAMPLES), random_state=0)
    totals, votes = np.zeros((len(columns) + 1, count)), np.zeros(count)
    for tree, seen in zip(forest.fit(features, losses).estimators_, forest.estimators_samples_, strict=True):
        unseen = random.permutation(np.setdiff1d(np.arange(count), seen))[:_MOST_SAMPLES]
        variants = np.tile(features[unseen], (len(columns) + 1, 1, 1))
        variants[owners + 1, :, np.arange(len(owners))] = features[random.integers(count, size=len(unseen))].T
        if len(unseen):
            totals[:, unseen] += tree.predict(variants.reshape(-1, len(owners)), False).reshape(len(columns) + 1, -1)
            votes[unseen] += 1
    predictions = np.where(votes, totals / np.maximum(votes, 1), losses.mean())
    agreement = np.corrcoef(predictions[0], losses)[0, 1] if predictions[0].std() and losses.std() else 0.0
    errors = (predictions - losses) ** 2
    return _Fit(float(agreement), errors[0], np.maximum((errors[1:] - errors[0]).mean(axis=1), 0))


def _has_a_score(trial: TrialRecord) -> bool:
    """Whether or not it meets the constraints. What decides that, or a failure, is for `failures.py` to say."""
    return trial.status in ("completed", "pruned") and trial.score is not None and math.isfinite(trial.score)


def _shares(axes: list[ParamAxis], trials: list[TrialRecord]) -> dict[str, float]:
    axes = [axis for axis in axes if any(trial.id in axis.values for trial in trials)]
    if not axes or len({trial.score for trial in trials}) < 2:
        return {}
    shares = estimate([_features(axis, trials) for axis in axes], _comparable_losses(trials))
    pairs = zip((axis.name for axis in axes), shares, strict=True) if shares else ()
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _comparable_losses(trials: list[TrialRecord]) -> Array:
    """The trials' scores, dealt out again in the order of their standing, since a pruned trial has trained less."""
    ends = sorted({trial.scores[-1].position for trial in trials if trial.status == "pruned" and trial.scores})
    milestones = [*ends[:: 1 + len(ends) // _MOST_MILESTONES], math.inf]
    order = standings([Outcome.by_score(trial, milestones) for trial in trials])
    values = np.sort([trial.objective.loss(trial.score or 0.0) for trial in trials])
    low, high = np.percentile(values, [25, 75])
    # One score that has blown up must not be all that there is to explain.
    worst = min(values[-1], high + 3 * (high - low)) if high > low else values[-1]
    return np.asarray(np.minimum(values, worst)[np.searchsorted(np.sort(order), order)])


def _features(axis: ParamAxis, trials: list[TrialRecord]) -> Array:
    def row(value: Any) -> list[float]:
        if axis.choices and not axis.is_numeric:
            return [float(value == choice) for choice in axis.choices[:64]]
        return [axis.choices.index(value) if axis.choices else axis.share(value)]

    rows = {trial.id: row(axis.values[trial.id]) for trial in trials if trial.id in axis.values}
    unused = [math.nan] * len(next(iter(rows.values())))
    return np.array([rows.get(trial.id, unused) for trial in trials], dtype=float)


def _filled(column: Array, random: np.random.Generator) -> Array:
    """Where it is unused it gets another trial's value. A mark of its own would take the credit of its condition."""
    unused, filled = np.isnan(column[:, 0]), column.copy()
    filled[unused] = random.choice(column[~unused], unused.sum())
    return filled
