"""The methods that work directly on the unit cube: random, quasi-random and CMA-ES."""

from collections.abc import Iterable

import numpy as np

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.sampling.cube import Array, Cube
from tunekit.sampling.proposer import Outcome, Proposer, ranked_losses


class Random(Proposer):
    def __init__(self, experiment: Experiment) -> None:
        self._cube = Cube(experiment.search_space)
        self._seed = experiment.seed

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        return self._cube.draws(self._point(trial), fixed)

    def _point(self, trial: int) -> Array:
        return np.random.default_rng(derive_seed(self._seed, "sampler", trial)).random(self._cube.dimensions)


class Sobol(Random):
    """Trial n is point n of a scrambled Sobol sequence."""

    def __init__(self, experiment: Experiment) -> None:
        from scipy.stats import qmc  # type: ignore[import-untyped]

        super().__init__(experiment)
        self._sequence = qmc.Sobol(self._cube.dimensions, seed=derive_seed(self._seed, "sampler"))
        self._points: list[Array] = []

    def _point(self, trial: int) -> Array:
        while len(self._points) <= trial:
            self._points.extend(self._sequence.random(len(self._points) or 1))  # It is balanced in powers of two.
        return self._points[trial]


class CmaEs(Random):
    """A generation is the next trials to end. Optuna's sampler for this library keeps state that a resume lacks."""

    def __init__(self, experiment: Experiment) -> None:
        from cmaes import CMA  # type: ignore[import-untyped]

        super().__init__(experiment)
        self._size = max(self._cube.dimensions, 2)  # Its update is undefined for fewer.
        bounds = np.tile([0.0, 1.0], (self._size, 1))
        self._strategy = CMA(np.full(self._size, 0.5), 0.25, bounds, population_size=experiment.sampler.population)
        self._generation: list[Outcome] = []

    def learn(self, outcome: Outcome) -> None:
        self._generation.append(outcome)
        if len(self._generation) == self._strategy.population_size:
            points = np.tile(self._strategy.mean, (len(self._generation), 1))
            known = np.array([self._cube.point(member.draws) for member in self._generation])
            np.copyto(points[:, : self._cube.dimensions], known, where=~np.isnan(known))
            self._point(outcome.trial)  # A draw rounds the covariance, and a replay must round it alike.
            self._strategy.tell(list(zip(points, ranked_losses(self._generation), strict=True)))
            self._generation.clear()

    def _point(self, trial: int) -> Array:
        self._strategy.reseed_rng(derive_seed(self._seed, "sampler", trial))
        return np.array(self._strategy.ask()[: self._cube.dimensions])
