"""`sampler: auto`: a Gaussian process over the ranks of all trials, however far each has come."""

from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np

from tunekit.sampling.cube import Array, Cube
from tunekit.sampling.gaussian_process import GaussianProcess
from tunekit.sampling.proposer import Memory, Outcome, Proposer
from tunekit.spec.events import Draws
from tunekit.spec.experiment import Experiment
from tunekit.spec.values import derive_seed

_REMEMBERED = 96
_CANDIDATES = 256
_PARENTS = 5
_OPTIMISM = 1.0
_STEP = 0.15


class Auto(Proposer):
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._cube = Cube(experiment.search_space)
        self._memory = Memory(_REMEMBERED)
        self._points: dict[int, Array] = {}

    def learn(self, outcome: Outcome) -> None:
        self._memory.add(outcome)

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        cube, experiment = self._cube, self._experiment
        random = np.random.default_rng(derive_seed(experiment.seed, "sampler", trial))
        outcomes = [*self._memory.outcomes, *running]
        if (
            trial < experiment.sampler.startup_trials
            or len({outcome.loss for outcome in outcomes if outcome.curve}) < 2
        ):
            return cube.draws(random.random(cube.dimensions), fixed)
        points = np.array([self._point(outcome) for outcome in outcomes])
        targets = standings(outcomes)
        model = GaussianProcess(cube.features(points), targets)
        candidates = _candidates(points[np.argsort(targets, kind="stable")[:_PARENTS]], random)
        held = cube.point(fixed)
        candidates = np.where(np.isnan(held), candidates, held)
        mean, deviation = model.predict(cube.features(candidates))
        return cube.draws(candidates[np.argmin(mean - _OPTIMISM * deviation)], fixed)

    def _point(self, outcome: Outcome) -> Array:
        if outcome.trial not in self._points:
            self._points[outcome.trial] = self._cube.point(outcome.draws)
        return self._points[outcome.trial]


def standings(outcomes: Sequence[Outcome]) -> Array:
    """Each trial's rank as a normal score, lower being better. Only losses at the same epoch are ever compared.

    At each milestone, the trials that have reached it share out anew the places that they held before it.
    """
    places = np.arange(len(outcomes), dtype=float)
    ranks = np.full(len(outcomes), places.mean())
    for level in range(max(len(outcome.curve) for outcome in outcomes)):
        there = np.array([index for index, outcome in enumerate(outcomes) if len(outcome.curve) > level])
        losses = np.array([outcomes[index].curve[level] for index in there])
        held = np.sort(ranks[there]) if level else (places[: len(there)] + 0.5) * len(places) / len(there) - 0.5
        order = np.argsort(losses, kind="stable")
        _, tie, sizes = np.unique(losses[order], return_inverse=True, return_counts=True)
        ranks[there[order]] = (np.bincount(tie, held) / sizes)[tie]
    return np.array([NormalDist().inv_cdf((rank + 0.5) / len(ranks)) for rank in ranks])


def _candidates(best: Array, random: np.random.Generator) -> Array:
    """Half are anywhere, and half are near the best trials."""
    anywhere = random.random((_CANDIDATES, best.shape[1]))
    near = random.normal(
        best[random.integers(len(best), size=_CANDIDATES)], _STEP * random.random((_CANDIDATES, 1)) * 2
    )
    near = 1 - np.abs(1 - np.abs(near) % 2)  # Reflected at the faces, where clipping would pile them up.
    return np.concatenate([anywhere, np.where(np.isnan(near), anywhere, near)])
