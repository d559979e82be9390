"""These proposers pick a point in the unit cube directly: at random, from a Sobol sequence, or by CMA-ES.

A point depends on the trial's number and not on how many were drawn before, so a resume gets the same ones.
"""

from collections.abc import Iterable

import numpy as np

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.sampling.cube import Array, Cube
from tunekit.sampling.proposer import Outcome, Proposer, ranked_losses


class _PointProposer(Proposer):
    def __init__(self, experiment: Experiment) -> None:
        self._cube = Cube(experiment.search_space)
        self._seed = experiment.seed

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        return self._cube.draws(self._point(trial), fixed)

    def _point(self, trial: int) -> Array:
        """Return the point in the unit cube for the trial with this number."""
        raise NotImplementedError


class RandomProposer(_PointProposer):
    def _point(self, trial: int) -> Array:
        """Return a uniformly random point, from a generator of this trial's own, so that a resume gets the same."""
        return np.random.default_rng(derive_seed(self._seed, "sampler", trial)).random(self._cube.dimensions)


class SobolProposer(_PointProposer):
    """A scrambled Sobol sequence covers the space more evenly than chance."""

    def __init__(self, experiment: Experiment) -> None:
        from scipy.stats import qmc  # type: ignore[import-untyped]

        super().__init__(experiment)
        self._sequence = qmc.Sobol(self._cube.dimensions, seed=derive_seed(self._seed, "sampler"))
        self._points: list[Array] = []

    def _point(self, trial: int) -> Array:
        """Return point n of the sequence for trial n. The known points are doubled, as SciPy wants powers of two."""
        while len(self._points) <= trial:
            self._points.extend(self._sequence.random(len(self._points) or 1))
        return self._points[trial]


class CmaEsProposer(_PointProposer):
    """This uses the `cmaes` library directly, since Optuna's sampler for it keeps state that a resume lacks."""

    def __init__(self, experiment: Experiment) -> None:
        from cmaes import CMA  # type: ignore[import-untyped]

        super().__init__(experiment)
        dimensions = max(self._cube.dimensions, 2)  # Its update is undefined for fewer, so an unused one may be added.
        middle, bounds = np.full(dimensions, 0.5), np.tile([0.0, 1.0], (dimensions, 1))
        self._strategy = CMA(mean=middle, sigma=0.25, bounds=bounds, population_size=experiment.sampler.population)
        self._generation: list[Outcome] = []

    def learn(self, outcome: Outcome) -> None:
        """Collect ended trials, in whatever order they end, and update the strategy once they make a generation."""
        self._generation.append(outcome)
        if len(self._generation) < self._strategy.population_size:
            return
        points = self._points_of_the_generation()
        # Asking for a point rounds the covariance. A resume has asked for none, so this one makes it round alike.
        self._point(outcome.trial)
        self._strategy.tell(list(zip(points, ranked_losses(self._generation), strict=True)))
        self._generation.clear()

    def _points_of_the_generation(self) -> Array:
        """Return each member's point.

        Where it has no draw, it takes the strategy's mean, so that it does not move it.
        """
        points = np.tile(self._strategy.mean, (len(self._generation), 1))
        known = np.array([self._cube.point(member.draws) for member in self._generation])
        np.copyto(points[:, : self._cube.dimensions], known, where=~np.isnan(known))
        return points

    def _point(self, trial: int) -> Array:
        """Draw a point from the strategy, with a seed of this trial's own, so that a resume gets the same."""
        self._strategy.reseed_rng(derive_seed(self._seed, "sampler", trial))
        return np.array(self._strategy.ask()[: self._cube.dimensions])
