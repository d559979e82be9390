"""Estimate how much each hyperparameter matters, as the variance that it adds to what a random forest explains.

Hyperparameters are added one at a time, for as long as that surely helps on trials that the trees have not seen. So one
that an adaptive sampler has merely held still beside good scores gets no credit. docs/benchmarks.md has a comparison.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.thinning import thinned
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.auto import log_ranks
from tunekit.sampling.cube import Array
from tunekit.sampling.proposer import Outcome

FEWEST_TRIALS = 8
_GROWTH_BETWEEN_ESTIMATES = 1.25
_TREES = 40
_MOST_SAMPLES_PER_TREE = 400
_MOST_MILESTONES = 12
_MOST_CHOICES = 64
_CANDIDATES_PER_STEP = 3
_MOST_SELECTED = 6
_SMALLEST_SHARE = 0.02
_STANDARD_ERRORS_OF_A_SURE_GAIN = 2.0
_STANDARD_ERRORS_FROM_CHANCE = 2.3
_AGREEMENT_THAT_ALWAYS_SUFFICES = 0.7


@dataclass(frozen=True)
class Importances:
    shares: dict[str, float] = field(default_factory=dict)
    """Each hyperparameter's share of the scores' variance, largest first. It is empty if the data cannot tell."""
    trials: int = 0
    """The number of trials that the estimate is based on."""

    @property
    def explained(self) -> float:
        """The share of the variance that all hyperparameters explain together."""
        return sum(self.shares.values())


class _Fit(NamedTuple):
    """How well a forest predicts the losses. Each tree is judged only on the trials that it has not seen."""

    agreement: float
    """The correlation of the predictions with the losses."""
    errors: Array
    """The squared error for each trial."""
    rises: Array
    """For each hyperparameter, how much the mean error rises when its values are shuffled."""


def importances_of(record: SearchRecord) -> Importances:
    """Return the importances. Estimating them is slow, so they are cached in the record.

    Forks are left out, as they repeat a config or inherit another's training.
    """
    trials = [trial for trial in record.trials.values() if trial.parent is None and _has_a_usable_score(trial)]
    cached: Importances | None = record.cache.get("importances")
    if cached is not None and _is_fresh(cached, len(trials), record):
        return cached
    importances = Importances(_shares_by_name(record, trials), len(trials))
    record.cache["importances"] = importances
    return importances


def _has_a_usable_score(trial: TrialRecord) -> bool:
    """Tell whether it ended with a finite score. An infeasible trial counts too, as `failures.py` explains those."""
    return trial.status in ("completed", "pruned") and trial.score is not None and math.isfinite(trial.score)


def _is_fresh(cached: Importances, trials: int, record: SearchRecord) -> bool:
    """Tell whether an estimate still holds. In a running search it lasts until a quarter more trials have ended."""
    if record.state == "running":
        return cached.trials <= trials <= _GROWTH_BETWEEN_ESTIMATES * cached.trials
    return cached.trials == trials


def _shares_by_name(record: SearchRecord, trials: list[TrialRecord]) -> dict[str, float]:
    """Return each hyperparameter's share, largest first, or nothing if these trials cannot tell.

    They cannot if they are too few, all have one score, or differ only by noise. Any shares would then mislead.
    """
    if len(trials) < FEWEST_TRIALS or len({trial.score for trial in trials}) < 2:
        return {}
    ids = {trial.id for trial in trials}
    used_axes = [axis for axis in axes_of(record) if not ids.isdisjoint(axis.values)]
    if not used_axes:
        return {}
    shares = _estimate_shares([_features(axis, trials) for axis in used_axes], _comparable_losses(trials))
    if shares is None:
        return {}
    by_name = {axis.name: float(share) for axis, share in zip(used_axes, shares, strict=True)}
    return dict(sorted(by_name.items(), key=lambda name_and_share: -name_and_share[1]))


def _comparable_losses(trials: list[TrialRecord]) -> Array:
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


def _features(axis: ParamAxis, trials: list[TrialRecord]) -> Array:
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


def _estimate_shares(features: list[Array], losses: Array) -> Array | None:
    """Return a share for each hyperparameter, given a matrix of features for each. Return `None` for mere noise."""
    random = np.random.default_rng(0)
    features = [_with_gaps_filled(matrix, random) for matrix in features]
    fit_of_all = _fit(features, losses, random)
    needed = min(_STANDARD_ERRORS_FROM_CHANCE / math.sqrt(len(losses)), _AGREEMENT_THAT_ALWAYS_SUFFICES)
    beats_chance = fit_of_all.agreement > needed
    if not beats_chance:
        return None

    rises = fit_of_all.rises
    candidates = [index for index in np.argsort(-rises, kind="stable").tolist() if rises[index]]
    selected = _select_one_by_one(candidates, features, losses, random)
    if not selected:
        return None
    sure_shares = np.array([selected.get(index, 0.0) for index in range(len(features))])
    # What the others add is not sure, so they share a part of what is left, by how much the first forest used them.
    left = (1 - sure_shares.sum()) * fit_of_all.agreement**2 / 2
    return np.where(sure_shares, sure_shares, left * rises / rises.sum())


def _with_gaps_filled(matrix: Array, random: np.random.Generator) -> Array:
    """Give each trial that did not use the hyperparameter the value of a random trial that did.

    A special value for "unused" would reveal the condition, and take credit from the hyperparameter that decides it.
    """
    is_unused = np.isnan(matrix[:, 0])
    filled = matrix.copy()
    filled[is_unused] = random.choice(matrix[~is_unused], is_unused.sum())
    return filled


def _select_one_by_one(
    candidates: list[int], features: list[Array], losses: Array, random: np.random.Generator
) -> dict[int, float]:
    """Add hyperparameters to a forest while each surely lowers its error, and return the share that each has added.

    Hyperparameters are given by their index in `features`. The most promising `candidates` come first.
    """
    shares: dict[int, float] = {}
    errors = (losses - losses.mean()) ** 2
    while candidates and len(shares) < _MOST_SELECTED:
        selected = [features[index] for index in shares]
        fits = {new: _fit([*selected, features[new]], losses, random) for new in candidates[:_CANDIDATES_PER_STEP]}
        best = min(fits, key=lambda new: fits[new].errors.mean())
        gains = errors - fits[best].errors
        # The first only has to help at all, as the forest on all hyperparameters is known to beat chance.
        needed = _STANDARD_ERRORS_OF_A_SURE_GAIN * gains.std() / math.sqrt(len(gains)) if shares else 0
        if gains.mean() <= needed:
            break
        shares[best] = gains.mean() / losses.var()
        if shares[best] <= _SMALLEST_SHARE:
            break
        errors = fits[best].errors
        candidates = [index for index in candidates if index != best]
    return shares


def _fit(features: list[Array], losses: Array, random: np.random.Generator) -> _Fit:
    """Train a forest on these hyperparameters, and measure how well it predicts and how much it relies on each."""
    predictions = _out_of_bag_predictions(features, losses, random)
    unshuffled, shuffled = predictions[0], predictions[1:]
    agreement = 0.0
    if unshuffled.std() and losses.std():
        agreement = float(np.corrcoef(unshuffled, losses)[0, 1])
    errors = (unshuffled - losses) ** 2
    rises = ((shuffled - losses) ** 2 - errors).mean(axis=1)
    return _Fit(agreement, errors, np.maximum(rises, 0))


def _out_of_bag_predictions(features: list[Array], losses: Array, random: np.random.Generator) -> Array:
    """Train a forest, and predict each trial's loss by the trees that have not seen that trial.

    Row 0 has the predictions from the true values, and row 1 + i those with hyperparameter i shuffled.
    """
    from sklearn.ensemble import RandomForestRegressor

    inputs = np.hstack(features).astype(np.float32)
    trials, width = inputs.shape
    variants = 1 + len(features)
    hyperparameter_of_column = np.repeat(np.arange(len(features)), [matrix.shape[1] for matrix in features])
    samples = min(trials, _MOST_SAMPLES_PER_TREE)
    forest = RandomForestRegressor(_TREES, min_samples_leaf=2, max_samples=samples, random_state=0).fit(inputs, losses)

    totals = np.zeros((variants, trials))
    votes = np.zeros(trials)
    for tree, seen in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        unseen = random.permutation(np.setdiff1d(np.arange(trials), seen))[:_MOST_SAMPLES_PER_TREE]
        if len(unseen) == 0:
            continue
        # In copy 1 + i of the unseen trials, the columns of hyperparameter i get the values of random trials.
        copies = np.tile(inputs[unseen], (variants, 1, 1))
        donors = inputs[random.integers(trials, size=len(unseen))]
        copies[1 + hyperparameter_of_column, :, np.arange(width)] = donors.T
        totals[:, unseen] += tree.predict(copies.reshape(-1, width), check_input=False).reshape(variants, -1)
        votes[unseen] += 1
    return np.where(votes, totals / np.maximum(votes, 1), losses.mean())
