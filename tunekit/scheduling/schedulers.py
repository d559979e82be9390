"""ASHA and the median rule. They decide as Ray's do, but keep each rung sorted, so a decision's cost is constant."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tunekit.spec.events import Verdict
from tunekit.store.records import TrialRecord

_FEWEST_FOR_A_MEDIAN = 3


class Scheduler:
    """This one prunes nothing."""

    def judge(self, trial: TrialRecord, epoch: int, loss: float) -> Verdict | None:
        """Called once for each score of a trial, in order. `None` where no trial is ever pruned."""
        return None

    def finish(self, trial: TrialRecord) -> None:
        """The trial has ended."""


class Asha(Scheduler):
    """At each rung, a trial goes on if it is in the best `1 / reduction` of those that were there before.

    That lets poor trials through a rung that few have reached, or where most tie. So `look_back` adds the fuller rungs
    below: to pass n rungs is to be in the best `1 / reduction ** n` of the first one's trials. A trial that is not,
    even with more epochs than they had, is stopped.
    """

    def __init__(self, rungs: Sequence[float], reduction: float, look_back: bool) -> None:
        self._rungs = rungs
        self._reduction = reduction
        self._look_back = look_back
        self._rewards: list[list[float]] = [[] for _ in rungs]
        self._passed: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._bests: dict[tuple[int, int], float] = {}

    def judge(self, trial: TrialRecord, epoch: int, loss: float) -> Verdict | None:
        reward, reached = -loss, bisect.bisect(self._rungs, epoch)
        self._bests[trial.key] = best = max(reward, self._bests.get(trial.key, reward))
        if reached == self._passed[trial.key]:
            return None
        self._passed[trial.key] = reached
        below = range(reached - 1) if self._look_back else ()
        is_behind = reward < self._cutoff(reached - 1, 1) or any(
            best < self._cutoff(rung, reached - rung) for rung in below
        )
        bisect.insort(self._rewards[reached - 1], reward)
        return "stop" if is_behind else "go"

    def _cutoff(self, rung: int, reductions: int) -> float:
        rewards = self._rewards[rung]
        return _percentile(rewards, (1 - 1 / self._reduction**reductions) * 100) if rewards else float("-inf")


@dataclass
class _Tally:
    best: float = float("-inf")
    total: float = 0.0
    count: int = 0


class MedianRule(Scheduler):
    """A trial goes on if its best epoch is no worse than the median of the others' means up to this epoch."""

    def __init__(self, grace: int) -> None:
        self._grace = grace
        self._tallies: defaultdict[tuple[int, int], _Tally] = defaultdict(_Tally)
        self._means: defaultdict[float, list[float]] = defaultdict(list)

    def judge(self, trial: TrialRecord, epoch: int, loss: float) -> Verdict | None:
        tally = self._tallies[trial.key]
        tally.best = max(tally.best, -loss)
        if epoch < self._grace:
            return None
        tally.total += -loss
        tally.count += 1
        others = self._means[epoch]
        is_behind = len(others) >= _FEWEST_FOR_A_MEDIAN and tally.best < _percentile(others, 50)
        bisect.insort(others, tally.total / tally.count)
        return "stop" if is_behind else "go"


def _percentile(ordered: Sequence[float], percent: float) -> float:
    """Rounds as NumPy's does, which decides ties."""
    index, part = divmod((len(ordered) - 1) * (percent / 100), 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low + (high - low) * part if part < 0.5 else high - (high - low) * (1 - part)
