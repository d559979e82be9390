"""Estimate how much each hyperparameter matters, as the variance that it adds to what a random forest explains.

Hyperparameters are added one at a time, for as long as that surely helps on trials that the trees have not seen. So one
that an adaptive sampler has merely held still beside good scores gets no credit. docs/benchmarks.md has a comparison.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.evidence import FEWEST_TRIALS, comparable_losses, features_of, usable_trials, with_gaps_filled
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.cube import Array

_GROWTH_BETWEEN_ESTIMATES = 1.25
_TREES = 40
_MOST_SAMPLES_PER_TREE = 400
_CANDIDATES_PER_STEP = 3
_MOST_SELECTED = 6
_SMALLEST_SHARE = 0.02
_STANDARD_ERRORS_OF_A_SURE_GAIN = 2.0
_STANDARD_ERRORS_FROM_CHANCE = 2.3
_AGREEMENT_THAT_ALWAYS_SUFFICES = 0.7
_EXPLAINED_TO_CALL_THE_REST_SMALL = 0.7
_FEWEST_TRIALS_TO_CALL_ONE_SMALL = 20


@dataclass(frozen=True)
class Importances:
    shares: dict[str, float] = field(default_factory=dict)
    """Each hyperparameter's share of the scores' variance, largest first. One that is undetermined is missing."""
    trials: int = 0
    """The number of trials that the estimate is based on."""


class _Estimate(NamedTuple):
    shares: Array
    is_sure: NDArray[np.bool_]
    """For each hyperparameter, whether it surely has an effect."""


class _Fit(NamedTuple):
    """How well a forest predicts the losses. Each tree is judged only on the trials that it has not seen."""

    agreement: float
    """The correlation of the predictions with the losses."""
    errors: Array
    """The squared error for each trial."""
    rises: Array
    """For each hyperparameter, how much the mean error rises when its values are shuffled."""


def importances_of(record: SearchRecord) -> Importances:
    """Return the importances. Estimating them is slow, so they are cached in the record."""
    trials = usable_trials(record)
    cached: Importances | None = record.cache.get("importances")
    if cached is not None and _is_fresh(cached, len(trials), record):
        return cached
    importances = Importances(_shares_by_name(record, trials), len(trials))
    record.cache["importances"] = importances
    return importances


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
    estimate = _estimate_shares([features_of(axis, trials) for axis in used_axes], comparable_losses(trials))
    if estimate is None:
        return {}
    by_name = {}
    for axis, share, is_sure in zip(used_axes, estimate.shares, estimate.is_sure, strict=True):
        if is_sure or _is_known_to_be_small(axis, estimate, trials):
            by_name[axis.name] = float(share)
    return dict(sorted(by_name.items(), key=lambda name_and_share: -name_and_share[1]))


def _is_known_to_be_small(axis: ParamAxis, estimate: _Estimate, trials: list[TrialRecord]) -> bool:
    """Tell whether finding no effect means that there is little. Otherwise it may only mean too few trials.

    That takes enough trials which have used the hyperparameter, and little variance left for it to explain.
    """
    used_by = sum(trial.id in axis.values for trial in trials)
    trials_needed = max(_FEWEST_TRIALS_TO_CALL_ONE_SMALL, 2 * len(estimate.shares))
    return used_by >= trials_needed and estimate.shares.sum() >= _EXPLAINED_TO_CALL_THE_REST_SMALL


def _estimate_shares(features: list[Array], losses: Array) -> _Estimate | None:
    """Return a share for each hyperparameter, given a matrix of features for each. Return `None` for mere noise."""
    random = np.random.default_rng(0)
    features = [with_gaps_filled(matrix, random) for matrix in features]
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
    return _Estimate(np.where(sure_shares, sure_shares, left * rises / rises.sum()), sure_shares > _SMALLEST_SHARE)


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
