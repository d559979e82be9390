"""`sampler: auto`: a Gaussian process over the ranks of all trials, however far each has come."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.sampling.cube import Array, Cube
from tunekit.sampling.gaussian_process import GaussianProcess, likely_scales, usual_scales
from tunekit.sampling.proposer import Outcome, OutcomeWindow, Proposer, scalarised

_REMEMBERED = 96
_REFIT_EVERY = 8
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 4, 64
_COMPLETED_TO_REFINE = 8
_MILESTONES_OF_A_LONG_RUN = 4
_PRIOR_PAIRS = 5  # So that a few pairs prove little.
_PARENTS = 5
_OPTIMISM = 1.0
_LONGEST_STEP = 0.3


class Auto(Proposer):
    def __init__(self, experiment: Experiment, guesses: Sequence[Draws] = ()) -> None:
        self._experiment = experiment
        self._cube = Cube(experiment.search_space)
        self._guesses = np.array([self._cube.point(guess) for guess in guesses]).reshape(-1, self._cube.dimensions)
        self._window = OutcomeWindow(_REMEMBERED)
        self._points: dict[tuple[int, int], Array] = {}
        self._learned = self._completed = 0
        self._to_fit: list[Outcome] = []
        self._scales: Array | None = None

    def learn(self, outcome: Outcome) -> None:
        self._window.add(outcome)
        self._learned += 1
        self._completed += outcome.is_completed
        if self._learned % _REFIT_EVERY == 0:
            self._to_fit = list(self._window.outcomes)  # Only the last of these is fitted in a replay.

    def revise(self, outcome: Outcome) -> None:
        self._window.add(outcome)

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        cube, experiment = self._cube, self._experiment
        random = np.random.default_rng(derive_seed(experiment.seed, "sampler", trial))
        outcomes = [*self._window.outcomes, *running]
        if (
            trial < experiment.sampler.startup_trials
            or len({outcome.loss for outcome in outcomes if outcome.curve}) < 2
        ):
            is_near_a_guess = len(self._guesses) and random.random() < 0.5
            return cube.draws(
                _near(self._guesses, 1, random)[0] if is_near_a_guess else random.random(cube.dimensions), fixed
            )
        if self._to_fit:
            self._scales = likely_scales(cube.features(self._locate(self._to_fit)), standings(self._to_fit))
            self._to_fit = []
        points, targets = self._locate(outcomes), standings(outcomes)
        if experiment.tradeoff:
            losses = scalarised(outcomes, targets.tolist(), derive_seed(experiment.seed, "weights", trial))
            targets = standings([Outcome(0, {}, [loss], loss) for loss in losses])
        features = cube.features(points)
        model = GaussianProcess(
            features, targets, usual_scales(features.shape[1]) if self._scales is None else self._scales
        )
        best = points[np.argsort(targets, kind="stable")[:_PARENTS]]
        candidates = _candidates(best, self._completed, agreement(outcomes), random)
        if len(self._guesses):
            candidates = np.concatenate([candidates, _near(self._guesses, len(candidates) // 2, random)])
        held = cube.point(fixed)
        candidates = np.where(np.isnan(held), candidates, held)
        mean, deviation = model.predict(cube.features(candidates))
        ranked = (cube.draws(candidates[at], fixed) for at in np.argsort(mean - _OPTIMISM * deviation, kind="stable"))
        return next((draws for draws in ranked if experiment.allows(draws, trial)), cube.draws(candidates[0], fixed))

    def _locate(self, outcomes: Sequence[Outcome]) -> Array:
        for outcome in outcomes:
            if (key := (outcome.trial, len(outcome.draws))) not in self._points:  # An Optuna objective's draws grow.
                self._points[key] = self._cube.point(outcome.draws)
        return np.array([self._points[outcome.trial, len(outcome.draws)] for outcome in outcomes])


def standings(outcomes: Sequence[Outcome]) -> Array:
    """The logarithm of each trial's rank, so that the model attends to the best. Its mean is about 0.

    At each milestone, the trials that reached it are ranked again among themselves; the others keep their ranks.
    """
    depths = np.array([len(outcome.curve) for outcome in outcomes])
    scored = np.flatnonzero(depths)
    shares = np.full(len(outcomes), 0.5)
    shares[scored] = (np.arange(len(scored)) + 0.5) / len(scored)
    for level in range(depths.max()):
        there = np.flatnonzero(depths > level)
        losses = np.array([outcomes[index].curve[level] for index in there.tolist()])
        order = np.lexsort((-depths[there], losses))
        places, there, losses = np.sort(shares[there]), there[order], losses[order]
        # Only those that end here share a tie's places. The next milestone can still tell the others apart.
        ends = depths[there] == level + 1
        tie = np.cumsum(np.append(False, (losses[1:] != losses[:-1]) | ~ends[1:] | ~ends[:-1]))
        shares[there] = (np.bincount(tie, places) / np.bincount(tie))[tie]
    return np.asarray(np.log(shares) + 1)


def agreement(outcomes: Sequence[Outcome]) -> float:
    """Kendall's correlation of first losses with those at the last milestone that both trials of a pair reached."""
    curves = [each.curve for each in outcomes if len(each.curve) >= _MILESTONES_OF_A_LONG_RUN and each.loss < math.inf]
    pairs = ((one, other, min(len(one), len(other)) - 1) for one, other in combinations(curves, 2))
    products = [(one[0] - other[0]) * (one[last] - other[last]) for one, other, last in pairs]
    kept, swapped = sum(product > 0 for product in products), sum(product < 0 for product in products)
    return (kept - swapped) / (kept + swapped + _PRIOR_PAIRS)


def _candidates(best: Array, completed: int, trust: float, random: np.random.Generator) -> Array:
    """The more there are, the more the model decides. Completed trials earn it more, as do early scores that hold."""
    earned = max(round(2 * math.exp(4 * trust)), _FEWEST_CANDIDATES) + 2 * completed
    anywhere = random.random((min(earned, _MOST_CANDIDATES), best.shape[1]))
    count = min(max(4 * (completed - _COMPLETED_TO_REFINE), 0), _MOST_CANDIDATES)
    return np.concatenate([anywhere, _near(best, count, random)])


def _near(points: Array, count: int, random: np.random.Generator) -> Array:
    parents = points[random.integers(len(points), size=count)]
    near = random.normal(parents, _LONGEST_STEP * random.random((count, 1)))
    near = 1 - np.abs(1 - np.abs(near) % 2)  # Reflected at the faces, where clipping would pile them up.
    return np.asarray(np.where(np.isnan(near), random.random(near.shape), near))
