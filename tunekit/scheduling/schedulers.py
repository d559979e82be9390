"""A scheduler decides which trials are pruned. This module has its interface, the choice by name, and the simple ones.

To add a scheduler:

1. Write a class with the two methods of `Scheduler`. `NoPruning` is the smallest example, and `MedianRule` a real one.
2. Add its name to `SchedulerName` in experiment/settings.py, and any options to `SchedulerSettings` there.
3. Add a case for that name to `new_scheduler` below, and run `make docs`.

`Asha` and `MedianRule` decide as Ray's do for trials that report at the same positions. They compare a trial only with
what the others had reached by its own position, so it never loses for reporting more or less often.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, assert_never

from tunekit.experiment.experiment import Experiment
from tunekit.experiment.objects import SchedulerObject
from tunekit.model.curve import Score
from tunekit.model.events import Decision, Position
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.auto import AutoScheduler, Weights, leniency
from tunekit.scheduling.ray_scheduler import RayScheduler

_FEWEST_FOR_A_MEDIAN = 3


class Scheduler(Protocol):
    """A scheduler sees the scores of all trials, and says after each whether that trial goes on.

    It saves nothing. A resume builds a new one and shows it the old scores again, so its decisions should depend only
    on those. `Pruner` is its caller, and sees to the special cases: a trial at its end or a fork is never pruned.
    """

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        """Return `Decision.GO` or `Decision.PRUNE`, or `None` where no trial is ever pruned, as before the grace.

        This is called once for each score of a trial, in order. Go by `score`, since in a resume `trial` already has
        its later scores too. `trial.objective.loss` turns a value so that lower is better.
        """

    def finish(self, trial: TrialRecord) -> None:
        """Note that the trial has ended, be it completed, pruned or failed."""


def new_scheduler(experiment: Experiment, weights: Weights) -> Scheduler:
    """Return the scheduler that the experiment names. `weights` are the constants of `auto`, which benchmarks vary."""
    settings = experiment.scheduler
    if isinstance(settings, SchedulerObject):
        return RayScheduler(settings, experiment.objective)
    match settings.type:
        case "auto":
            return AutoScheduler(experiment.rungs or [], experiment.axis.end, weights, leniency(experiment))
        case "asha":
            return Asha(experiment.rungs or [], settings.reduction, settings.look_back)
        case "median":
            return MedianRule(experiment.grace)
        case "none" | "pbt":  # PBT replaces trials instead of pruning them, and population.py does that.
            return NoPruning()
        case _:
            assert_never(settings.type)


class NoPruning:
    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        """Make no decision, so that every trial runs to its end."""
        return None

    def finish(self, trial: TrialRecord) -> None:
        """Do nothing, since this scheduler keeps nothing of a trial."""


class MedianRule:
    """A trial goes on if its score so far is no worse than the median of the others' means up to the same position."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._total_rewards: defaultdict[int, float] = defaultdict(float)
        self._means = _RewardCurves()
        self._sorted_means: defaultdict[Position, list[float]] = defaultdict(list)
        """All trials' means at each position. While they report at the same positions, these spare a look at each."""

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        """Prune the trial if it is behind the median of at least three others, and note its mean for later trials."""
        if score.position < self._grace:
            return None
        mean = self._updated_mean(trial, score)
        self._means.add(trial.id, score.position, mean)
        others = self._means_of_the_others(trial, score.position)
        is_behind = len(others) >= _FEWEST_FOR_A_MEDIAN and _reward(trial, score.so_far) < _percentile(others, 50)
        bisect.insort(self._sorted_means[score.position], mean)
        return Decision.PRUNE if is_behind else Decision.GO

    def finish(self, trial: TrialRecord) -> None:
        """Do nothing, since an ended trial's means still count."""

    def _updated_mean(self, trial: TrialRecord, score: Score) -> float:
        """Take in a new score, and return the trial's mean reward since the grace, to which the others are held."""
        if trial.objective.is_a_mean:
            # A trial is judged by its score so far, which is then a mean that may reach back before the grace.
            return _reward(trial, score.so_far)
        self._total_rewards[trial.id] += _reward(trial, score.value)
        return self._total_rewards[trial.id] / (len(self._means.by_trial[trial.id]) + 1)

    def _means_of_the_others(self, trial: TrialRecord, position: Position) -> list[float]:
        """Return the means at this position of all other trials that have come as far, sorted."""
        if self._means.are_aligned:
            return self._sorted_means[position]
        curves = self._means.by_trial
        as_far = (other for other, curve in curves.items() if other != trial.id and curve[-1].position >= position)
        return self._means.sorted_at(position, as_far)


@dataclass
class _Rung:
    """This holds the rewards with which trials have reached one rung of ASHA."""

    by_trial: dict[int, float] = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    """The same rewards, kept sorted, so that a decision does not get slower as the search grows."""

    def add(self, trial: int, reward: float) -> None:
        self.by_trial[trial] = reward
        bisect.insort(self.rewards, reward)

    def discard(self, trial: int) -> None:
        if trial in self.by_trial:
            self.rewards.remove(self.by_trial.pop(trial))


class Asha:
    """At each rung, a trial goes on if it is in the best `1 / reduction` of those that were there before.

    That lets poor trials through a rung that few have reached, or where most tie. So `look_back` also holds a trial to
    the fuller rungs below.
    """

    def __init__(self, positions: Sequence[float], reduction: float, look_back: bool) -> None:
        self._positions = positions
        self._reduction = reduction
        self._looks_back = look_back
        self._rungs = [_Rung() for _ in positions]
        self._rungs_reached: defaultdict[int, int] = defaultdict(int)
        self._curves = _RewardCurves()

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        """Judge the trial at its first score at or past each rung, and enter that score there for later trials."""
        reward = _reward(trial, score.compared)
        self._curves.add(trial.id, score.position, reward)
        reached = bisect.bisect(self._positions, score.position)
        if reached == self._rungs_reached[trial.id]:
            return None
        self._rungs_reached[trial.id] = reached
        rung = self._rungs[reached - 1]
        is_behind = reward < self._cutoff(self._rewards_of_the_others(rung, score.position), reductions=1)
        if self._looks_back and not is_behind:
            is_behind = self._is_behind_at_a_lower_rung(trial, score, reached)
        if not trial.violation:  # A trial that may be unable to win must not set the bar.
            rung.add(trial.id, reward)
        return Decision.PRUNE if is_behind else Decision.GO

    def finish(self, trial: TrialRecord) -> None:
        """Take a trial out of all rungs if it has ended outside the constraints, since it must not set the bar."""
        if trial.violation:
            for rung in self._rungs:
                rung.discard(trial.id)

    def _rewards_of_the_others(self, rung: _Rung, position: Position) -> list[float]:
        """Return the sorted rewards that the rung's earlier trials had by this position, which may be past the rung."""
        if self._curves.are_aligned:
            return rung.rewards
        return self._curves.sorted_at(position, rung.by_trial)

    def _is_behind_at_a_lower_rung(self, trial: TrialRecord, score: Score, reached: int) -> bool:
        """Tell whether the trial, for all its further training, is not among the very best of a rung below.

        To pass n rungs is to be in the best `1 / reduction ** n` of the trials at the first of them.
        """
        # Its best reward counts, or a trial that has got worse would be pruned behind its own earlier scores.
        best = max(_reward(trial, score.so_far), *(point.reward for point in self._curves.by_trial[trial.id]))
        lower_rungs = self._rungs[: reached - 1]
        return any(best < self._cutoff(rung.rewards, reached - index) for index, rung in enumerate(lower_rungs))

    def _cutoff(self, rewards: Sequence[float], reductions: int) -> float:
        """Return the reward that it takes to be in the best `1 / reduction ** reductions` of these sorted ones."""
        if not rewards:
            return -math.inf
        share_kept = 1 / self._reduction**reductions
        return _percentile(rewards, (1 - share_kept) * 100)


class _RewardAt(NamedTuple):
    position: Position
    reward: float


class _RewardCurves:
    """This keeps each trial's rewards by position, to compare trials that report at different positions."""

    def __init__(self) -> None:
        self.by_trial: defaultdict[int, list[_RewardAt]] = defaultdict(list)
        self.are_aligned = True
        """Whether all trials so far have had their scores at the same positions."""
        self._usual_positions: list[Position] = []

    def add(self, trial: int, position: Position, reward: float) -> None:
        """Append to the trial's curve, and note if its nth score is not where the first trial to get so far had it."""
        curve = self.by_trial[trial]
        if len(curve) == len(self._usual_positions):
            self._usual_positions.append(position)
        elif self._usual_positions[len(curve)] != position:
            self.are_aligned = False
        curve.append(_RewardAt(position, reward))

    def sorted_at(self, position: Position, trials: Iterable[int]) -> list[float]:
        """Return these trials' latest rewards at or before the position, sorted. One that had none is left out."""
        rewards = []
        for trial in trials:
            curve = self.by_trial[trial]
            if count := bisect.bisect(curve, position, key=lambda point: point.position):
                rewards.append(curve[count - 1].reward)
        return sorted(rewards)


def _reward(trial: TrialRecord, value: float) -> float:
    """Turn a value of the objective so that higher is better, as Ray's schedulers do, whose rounding these match."""
    return -trial.objective.loss(value)


def _percentile(ordered: Sequence[float], percent: float) -> float:
    """Return a percentile of sorted numbers. It rounds exactly as NumPy's does, so that ties fall as they do in Ray."""
    index, fraction = divmod((len(ordered) - 1) * (percent / 100), 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    if fraction < 0.5:
        return low + (high - low) * fraction
    return high - (high - low) * (1 - fraction)
