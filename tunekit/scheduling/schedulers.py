"""Ray's ASHA and median rule, with each rung kept sorted, so that a decision costs the same at any trial count.

Ray's own go through every trial for each decision. Results hold `epoch`, and `reward`, which is better when higher.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray.tune.schedulers import FIFOScheduler

_FEWEST_FOR_A_MEDIAN = 3


class Asha(FIFOScheduler):
    """At each rung, a trial goes on if it is in the best `1 / reduction` of those that were there before.

    That lets poor trials through a rung that few have reached, or where most tie. So `look_back` adds the fuller rungs
    below: to pass n rungs is to be in the best `1 / reduction ** n` of the first one's trials. A trial that is not,
    even with more epochs than they had, is stopped.
    """

    def __init__(self, rungs: Sequence[float], reduction: float, look_back: bool) -> None:
        super().__init__()
        self._rungs = rungs
        self._reduction = reduction
        self._look_back = look_back
        self._rewards: list[list[float]] = [[] for _ in rungs]
        self._passed: defaultdict[str, int] = defaultdict(int)
        self._bests: dict[str, float] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Mapping[str, float]) -> Any:
        reward, reached = result["reward"], bisect.bisect(self._rungs, result["epoch"])
        self._bests[trial.trial_id] = best = max(reward, self._bests.get(trial.trial_id, reward))
        if reached == self._passed[trial.trial_id]:
            return self.CONTINUE
        self._passed[trial.trial_id] = reached
        below = range(reached - 1) if self._look_back else ()
        is_behind = reward < self._cutoff(reached - 1, 1) or any(
            best < self._cutoff(rung, reached - rung) for rung in below
        )
        bisect.insort(self._rewards[reached - 1], reward)
        return self.STOP if is_behind else self.CONTINUE

    def _cutoff(self, rung: int, reductions: int) -> float:
        rewards = self._rewards[rung]
        return _percentile(rewards, (1 - 1 / self._reduction**reductions) * 100) if rewards else float("-inf")


@dataclass
class _Tally:
    best: float = float("-inf")
    total: float = 0.0
    count: int = 0


class MedianRule(FIFOScheduler):
    """A trial goes on if its best epoch is no worse than the median of the others' means up to this epoch."""

    def __init__(self, grace: int) -> None:
        super().__init__()
        self._grace = grace
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._means: defaultdict[float, list[float]] = defaultdict(list)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Mapping[str, float]) -> Any:
        tally = self._tallies[trial.trial_id]
        tally.best = max(tally.best, result["reward"])
        if result["epoch"] < self._grace:
            return self.CONTINUE
        tally.total += result["reward"]
        tally.count += 1
        others = self._means[result["epoch"]]
        is_behind = len(others) >= _FEWEST_FOR_A_MEDIAN and tally.best < _percentile(others, 50)
        bisect.insort(others, tally.total / tally.count)
        return self.STOP if is_behind else self.CONTINUE


def _percentile(ordered: Sequence[float], percent: float) -> float:
    """Rounds as NumPy's does, which decides ties."""
    index, part = divmod((len(ordered) - 1) * (percent / 100), 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low + (high - low) * part if part < 0.5 else high - (high - low) * (1 - part)
