"""ASHA and the median rule. For trials that report at the same positions, they decide as Ray's do.

A trial is only ever compared with what the others had reached by its own position, so it never loses for reporting
more or less often. While all report at the same positions, each rung is kept sorted, and a decision's cost is constant.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tunekit.model.curve import Score
from tunekit.model.events import Decision, Position
from tunekit.model.trial_record import TrialRecord

_FEWEST_FOR_A_MEDIAN = 3


class Scheduler:
    """This one prunes nothing."""

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        """Called once for each score of a trial, in order. `None` where no trial is ever pruned."""
        return None

    def finish(self, trial: TrialRecord) -> None:
        """The trial has ended."""


class _Curves:
    """Each trial's rewards by position. A reward is better when higher."""

    def __init__(self) -> None:
        self.are_aligned = True
        """Whether all trials so far have had their scores at the same positions."""
        self.by_trial: defaultdict[int, list[tuple[Position, float]]] = defaultdict(list)
        self._positions: list[Position] = []

    def add(self, trial: int, position: Position, reward: float) -> None:
        curve = self.by_trial[trial]
        if len(curve) == len(self._positions):
            self._positions.append(position)
        self.are_aligned &= self._positions[len(curve)] == position
        curve.append((position, reward))

    def at(self, position: Position, trials: Iterable[int]) -> list[float]:
        """Each trial's latest reward at or before the position, in order. One that had none by then is left out."""
        curves = (self.by_trial[trial] for trial in trials)
        found = ((curve, bisect.bisect(curve, position, key=lambda point: point[0])) for curve in curves)
        return sorted(curve[count - 1][1] for curve, count in found if count)


class Asha(Scheduler):
    """At each rung, a trial goes on if it is in the best `1 / reduction` of those that were there before.

    That lets poor trials through a rung that few have reached, or where most tie. So `look_back` adds the fuller rungs
    below: to pass n rungs is to be in the best `1 / reduction ** n` of the first one's trials. A trial that is not,
    even with more training than they had, is stopped.
    """

    def __init__(self, rungs: Sequence[float], reduction: float, look_back: bool) -> None:
        self._rungs = rungs
        self._reduction = reduction
        self._look_back = look_back
        self._curves = _Curves()
        self._members: list[dict[int, float]] = [{} for _ in rungs]
        self._rewards: list[list[float]] = [[] for _ in rungs]
        self._passed: defaultdict[int, int] = defaultdict(int)

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        reward, reached = -trial.objective.loss(score.compared), bisect.bisect(self._rungs, score.position)
        self._curves.add(trial.id, score.position, reward)
        if reached == self._passed[trial.id]:
            return None
        self._passed[trial.id], top = reached, reached - 1
        others = self._rewards[top] if self._curves.are_aligned else self._curves.at(score.position, self._members[top])
        below = range(top) if self._look_back else ()
        # A score that has got worse is not held against the trial's own earlier ones.
        standing = -trial.objective.loss(score.so_far)
        best_so_far = max(standing, *(each for _, each in self._curves.by_trial[trial.id]))
        is_behind = reward < self._cutoff(others, 1) or any(
            best_so_far < self._cutoff(self._rewards[rung], reached - rung) for rung in below
        )
        if not trial.violation:  # A trial that may be unable to win must not set the bar.
            self._members[top][trial.id] = reward
            bisect.insort(self._rewards[top], reward)
        return Decision.PRUNE if is_behind else Decision.GO

    def finish(self, trial: TrialRecord) -> None:
        for members, rewards in zip(self._members, self._rewards, strict=True) if trial.violation else ():
            if trial.id in members:
                rewards.remove(members.pop(trial.id))

    def _cutoff(self, rewards: Sequence[float], reductions: int) -> float:
        return _percentile(rewards, (1 - 1 / self._reduction**reductions) * 100) if rewards else float("-inf")


class MedianRule(Scheduler):
    """A trial goes on if its score so far is no worse than the median of the others' means up to this position."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._curves = _Curves()
        self._totals: defaultdict[int, float] = defaultdict(float)
        self._aligned: defaultdict[Position, list[float]] = defaultdict(list)

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        if score.position < self._grace:
            return None
        curves, loss = self._curves, trial.objective.loss
        self._totals[trial.id] -= loss(score.value)
        mean = self._totals[trial.id] / (len(curves.by_trial[trial.id]) + 1)
        # Under `score: mean` and `recent` the standing includes the scores before the grace, so the others' must too.
        mean = -loss(score.so_far) if trial.objective.is_a_mean else mean
        curves.add(trial.id, score.position, mean)
        others = self._aligned[score.position]
        if not curves.are_aligned:
            as_far = (
                key for key, curve in curves.by_trial.items() if key != trial.id and curve[-1][0] >= score.position
            )
            others = curves.at(score.position, as_far)
        is_behind = len(others) >= _FEWEST_FOR_A_MEDIAN and -loss(score.so_far) < _percentile(others, 50)
        bisect.insort(self._aligned[score.position], mean)
        return Decision.PRUNE if is_behind else Decision.GO


def _percentile(ordered: Sequence[float], percent: float) -> float:
    """Rounds as NumPy's does, which decides ties."""
    index, part = divmod((len(ordered) - 1) * (percent / 100), 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low + (high - low) * part if part < 0.5 else high - (high - low) * (1 - part)
