"""`sampler: auto` fits a Gaussian process to the ranks of all trials, however far each has come.

It draws some candidates, and proposes the one that the model likes best. Early scores can mislead, so the model must
earn its influence: it has few candidates to choose from until trials complete, or early scores prove reliable.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.sampling.cube import Array, Cube
from tunekit.sampling.gaussian_process import GaussianProcess, likely_scales, usual_scales
from tunekit.sampling.proposer import Outcome, OutcomeWindow, Proposer, scalarised

_TRIALS_REMEMBERED = 96
_TRIALS_BETWEEN_FITS = 8
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 4, 64
_COMPLETED_BEFORE_REFINING = 8
_BEST_POINTS_REFINED = 5
_LONGEST_STEP = 0.3
_MILESTONES_OF_A_LONG_RUN = 4
_PRIOR_PAIRS = 5
"""So many undecided pairs are added to a correlation, so that a few real ones prove little."""
_OPTIMISM = 1.25
"""A candidate is credited with so many standard deviations, which makes the search explore."""
_STARTUP_TRIALS = 6
_SPAN_OF_THE_FIRST_TRIALS = 0.7
"""They lie in this middle part of each range. People choose a range around what they believe to be good."""
_DOUBT_OF_THE_EDGES = 1.5
"""Before any trial shows otherwise, a corner of the space is expected to be so much worse than its middle."""


class AutoProposer(Proposer):
    def __init__(self, experiment: Experiment, guesses: Sequence[Draws] = (), may_skip_some: bool = False) -> None:
        """Prepare the model. `guesses` are configs near which to look, from `around` or from a warm start.

        `may_skip_some` says that a trial takes only the proposed values that it asks for, as an Optuna objective does.
        """
        self._experiment = experiment
        self._may_skip_some = may_skip_some
        self._cube = Cube(experiment.search_space)
        self._guesses = np.array([self._cube.point(guess) for guess in guesses])
        self._middle = np.full(self._cube.dimensions, 0.5)
        """Where the best config is expected before any trial: at the first guess, or else in the middle."""
        if guesses:
            self._middle = np.nan_to_num(self._guesses[0], nan=0.5)
        self._startup_trials = experiment.sampler.startup_trials or _STARTUP_TRIALS
        self._window = OutcomeWindow(_TRIALS_REMEMBERED)
        self._cached_points: dict[tuple[int, int], Array] = {}
        self._trials_learned = 0
        self._trials_completed = 0
        self._scales: Array | None = None
        """The kernel's length scales and noise from the latest fit."""
        self._to_fit: list[Outcome] = []
        """The outcomes to which the scales are due to be fitted."""

    def learn(self, outcome: Outcome) -> None:
        """Remember an ended trial, and after every few schedule a new fit of the kernel's scales.

        The fit waits for the next proposal, so a resume that replays many trials pays only for the last fit.
        """
        self._window.add(outcome)
        self._trials_learned += 1
        if outcome.is_completed:
            self._trials_completed += 1
        if self._trials_learned % _TRIALS_BETWEEN_FITS == 0:
            self._to_fit = list(self._window.outcomes)

    def revise(self, outcome: Outcome) -> None:
        """Replace the trial's outcome with its new mean, without counting it as another trial."""
        self._window.add(outcome)

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        """Return the candidate that the model finds most promising among those that meet `require`."""
        generator = np.random.default_rng(derive_seed(self._experiment.seed, "sampler", trial))
        outcomes = [*self._window.outcomes, *running]
        distinct_losses = {outcome.loss for outcome in outcomes if outcome.curve}
        if trial < self._startup_trials or len(distinct_losses) < 2:
            return self._cube.draws(self._point_without_a_model(trial, generator), fixed)
        points, targets = self._points_of(outcomes), self._targets(outcomes, trial)
        model = self._fitted_model(points, targets - self._prior_mean(points))
        best_points = points[np.argsort(targets, kind="stable")[:_BEST_POINTS_REFINED]]
        candidates = self._draw_candidates(best_points, agreement(outcomes), fixed, generator)
        as_they_would_run = self._cube.without_unused(candidates, points) if self._may_skip_some else candidates
        mean, deviation = model.predict(self._cube.features(as_they_would_run))
        for index in np.argsort(mean + self._prior_mean(as_they_would_run) - _OPTIMISM * deviation, kind="stable"):
            draws = self._cube.draws(candidates[index], fixed)
            if self._experiment.allows(draws, trial):
                return draws
        return self._cube.draws(candidates[0], fixed)  # None is allowed, so the `Sampler` will look for a replacement.

    def _point_without_a_model(self, trial: int, generator: np.random.Generator) -> Array:
        """Return a point for one of the first trials. If there are guesses, every second one lies near a guess."""
        if len(self._guesses) > 0 and trial % 2 == 1:
            return np.asarray(_points_near(self._guesses, 1, generator)[0])
        return self._point_of_a_design(trial, generator)

    def _point_of_a_design(self, trial: int, generator: np.random.Generator) -> Array:
        """Return this trial's point of a Latin hypercube, in which the first trials share out each axis evenly."""
        size = self._startup_trials
        design, row = divmod(trial, size)
        shuffler = np.random.default_rng(derive_seed(self._experiment.seed, "design", design))
        slices = shuffler.permuted(np.tile(np.arange(size), (self._cube.dimensions, 1)), axis=1)[:, row]
        point = (slices + generator.random(self._cube.dimensions)) / size
        if design > 0 and len(self._guesses) == 0:
            return np.asarray(point)  # The middle has given the model nothing to go by, so the edges are tried too.
        drawn_in = self._middle + (point - self._middle) * _SPAN_OF_THE_FIRST_TRIALS
        return np.asarray(np.where(self._cube.is_ordered, drawn_in, point))

    def _prior_mean(self, points: Array) -> Array:
        """Return the targets to expect before any trial: a shallow bowl around the middle, with a mean near 0.

        Without it, the model would be least sure of the corners, and spend a small search on them.
        """
        distances = (points - self._middle) / np.maximum(self._middle, 1 - self._middle)
        heights = np.where(self._cube.is_ordered, distances**2 - 1 / 3, 0)
        return np.asarray(_DOUBT_OF_THE_EDGES * np.nan_to_num(heights).mean(axis=1))

    def _targets(self, outcomes: Sequence[Outcome], trial: int) -> Array:
        """Return what the model is to predict: each outcome's log rank.

        Under a `tradeoff`, the ranking combines all the objectives.
        """
        targets = log_ranks(outcomes)
        if not self._experiment.tradeoff:
            return targets
        losses = scalarised(outcomes, targets.tolist(), derive_seed(self._experiment.seed, "weights", trial))
        return log_ranks([Outcome(trial=0, draws={}, curve=[loss], loss=loss) for loss in losses])

    def _fitted_model(self, points: Array, targets: Array) -> GaussianProcess:
        """Return the model of these points. Its kernel's scales are fitted first, if that is due."""
        if self._to_fit:
            self._scales = likely_scales(self._cube.features(self._points_of(self._to_fit)), log_ranks(self._to_fit))
            self._to_fit = []
        features = self._cube.features(points)
        if self._scales is None:
            return GaussianProcess(features, targets, usual_scales(features.shape[1]))
        return GaussianProcess(features, targets, self._scales)

    def _draw_candidates(self, best_points: Array, trust: float, fixed: Draws, generator: np.random.Generator) -> Array:
        """Return the points for the model to choose among. Some lie near the guesses, and all have the fixed values."""
        candidates = _candidates(best_points, self._trials_completed, trust, generator)
        if len(self._guesses) > 0:
            candidates = np.concatenate([candidates, _points_near(self._guesses, len(candidates) // 2, generator)])
        fixed_point = self._cube.point(fixed)  # It is NaN wherever nothing is fixed.
        return np.where(np.isnan(fixed_point), candidates, fixed_point)

    def _points_of(self, outcomes: Sequence[Outcome]) -> Array:
        """Return each outcome's point in the cube. They are cached, since every proposal needs them all."""
        points = []
        for outcome in outcomes:
            key = (outcome.trial, len(outcome.draws))  # The draws of an Optuna objective grow while it runs.
            if key not in self._cached_points:
                self._cached_points[key] = self._cube.point(outcome.draws)
            points.append(self._cached_points[key])
        return np.array(points)


def log_ranks(outcomes: Sequence[Outcome]) -> Array:
    """Rank trials that have come different distances, and return the ranks' logarithms, which stress the best.

    A rank is a share from 0 to 1, where lower is better, and a trial without a score has the middle one. At each
    milestone in turn, the trials that reached it share out the ranks that they hold by their losses there, and the
    others keep theirs. So only losses from the same milestone are ever compared.
    """
    reached = np.array([len(outcome.curve) for outcome in outcomes])
    scored = np.flatnonzero(reached)
    ranks = np.full(len(outcomes), 0.5)
    ranks[scored] = (np.arange(len(scored)) + 0.5) / len(scored)
    for milestone in range(reached.max()):
        present = np.flatnonzero(reached > milestone)
        losses = np.array([outcomes[index].curve[milestone] for index in present.tolist()])
        order = np.lexsort((-reached[present], losses))  # Of equal losses, the one that went further comes first.
        best_first, ranks_held = present[order], np.sort(ranks[present])
        ranks[best_first] = _averaged_over_ties(ranks_held, losses[order], reached[best_first] == milestone + 1)
    return np.asarray(np.log(ranks) + 1)  # Adding 1 brings their mean to about 0.


def _averaged_over_ties(ranks: Array, losses: Array, ends_here: NDArray[np.bool_]) -> Array:
    """Give trials with equal losses the mean of their ranks. All three arrays are in the order of the losses.

    Only trials that go no further can tie, since the next milestone may still tell the others apart.
    """
    ties_with_the_previous = (losses[1:] == losses[:-1]) & ends_here[1:] & ends_here[:-1]
    groups = np.cumsum(np.append(False, ~ties_with_the_previous))
    mean_of_each_group = np.bincount(groups, ranks) / np.bincount(groups)
    return np.asarray(mean_of_each_group[groups])


def agreement(outcomes: Sequence[Outcome]) -> float:
    """Return how well the first losses of long runs have predicted their later order, from -1 to 1.

    This is Kendall's correlation. Each pair of trials is compared at the first milestone, and at the last of both.
    """
    curves = [each.curve for each in outcomes if len(each.curve) >= _MILESTONES_OF_A_LONG_RUN and each.loss < math.inf]
    kept = swapped = 0
    for one, other in combinations(curves, 2):
        last = min(len(one), len(other)) - 1
        product_of_the_gaps = (one[0] - other[0]) * (one[last] - other[last])
        kept += product_of_the_gaps > 0
        swapped += product_of_the_gaps < 0
    return (kept - swapped) / (kept + swapped + _PRIOR_PAIRS)


def _candidates(best_points: Array, completed: int, trust: float, generator: np.random.Generator) -> Array:
    """Return random points, and once enough trials have completed also points near the best.

    The more candidates there are, the more the model decides. It earns them by completed trials, and by `trust`, which
    is the `agreement` of early scores with later ones.
    """
    earned = max(round(2 * math.exp(4 * trust)), _FEWEST_CANDIDATES) + 2 * completed
    anywhere = generator.random((min(earned, _MOST_CANDIDATES), best_points.shape[1]))
    earned_near_the_best = max(4 * (completed - _COMPLETED_BEFORE_REFINING), 0)
    near_the_best = _points_near(best_points, min(earned_near_the_best, _MOST_CANDIDATES), generator)
    return np.concatenate([anywhere, near_the_best])


def _points_near(points: Array, count: int, generator: np.random.Generator) -> Array:
    """Return so many points, each a random step from one of these. A coordinate that it lacks is drawn anew."""
    origins = points[generator.integers(len(points), size=count)]
    step_sizes = _LONGEST_STEP * generator.random((count, 1))
    near = generator.normal(origins, step_sizes)
    # They are reflected at the cube's faces, where clipping would pile them up.
    near = 1 - np.abs(1 - np.abs(near) % 2)
    return np.asarray(np.where(np.isnan(near), generator.random(near.shape), near))
