"""Work out how many trials a GPU should run under `gpu: pack`, as a pure function of what its trials have shown.

A GPU takes more trials while their total speed rises and its memory has room. Configs differ in speed, so a trial is
only ever compared with itself, beside few others and beside more. A trial is *stepping* once it has begun to train.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, pstdev
from typing import NamedTuple

MOST_ON_A_GPU = 16
_WORTHWHILE_GAIN = 1.05
_HARDLY_SLOWER = 0.85
_SAMPLES_NEEDED, _SAMPLES_KEPT = 3, 20
_USABLE_MEMORY = 0.95
_DEVIATIONS_PER_RUNNING_TRIAL = 0.2
_LEAST_SHARE_STEPPING = 0.25
_NOT_ROUNDED_UP = 0.1
"""So small a fraction of a trial is not worth a further one."""


class _StepCount(NamedTuple):
    time: float
    steps: float
    trials_stepping: int


@dataclass
class Load:
    """This is what one attempt has shown on a GPU."""

    began: float
    memory: int = 0
    """The most GPU memory that it has held."""
    speeds: dict[int, deque[float]] = field(default_factory=dict)
    """Its latest samples of steps per second, by how many trials were stepping on the GPU."""
    first_step: float | None = None
    """The time at which it was first seen to have made a step."""
    ended: float | None = None
    _last: _StepCount = field(default=_StepCount(0.0, 0.0, 0))

    def note_steps(self, now: float, steps: float, stepping: int) -> None:
        """Take in its count of steps. The speed since the last count is kept if as many trials were stepping then."""
        last = self._last
        if steps <= last.steps or now <= last.time:
            return
        if self.first_step is None:
            self.first_step = now
        elif stepping == last.trials_stepping:
            speed = (steps - last.steps) / (now - last.time)
            self.speeds.setdefault(stepping, deque(maxlen=_SAMPLES_KEPT)).append(speed)
        self._last = _StepCount(now, steps, stepping)


def room(running: Sequence[Load], ended: Sequence[Load], memory: int) -> int:
    """Return how many more trials a GPU should take now, by speed and by memory. A `memory` of 0 is an unknown size."""
    loads = [*ended, *running]
    # Trials spend a part of their time starting up, so it takes more of them to keep the best number stepping.
    wanted = math.ceil(_best_count(loads) / _share_of_time_stepping(ended) - _NOT_ROUNDED_UP)
    by_speed = max(min(wanted, MOST_ON_A_GPU) - len(running), 0)
    needs = [load.memory for load in loads if load.memory and (load.first_step or load.ended)]
    if not needs or not memory:
        return by_speed
    by_memory = _newcomers_that_fit(by_speed, running, needs, memory)
    if not running:
        return max(by_memory, 1)  # An empty GPU always takes one, or it would stay idle for good.
    return by_memory


def _newcomers_that_fit(most: int, running: Sequence[Load], needs: list[int], memory: int) -> int:
    """Return how many more trials, up to `most`, fit into the GPU's memory if they need what the earlier ones did."""
    stepping = [load for load in running if load.first_step]
    free = _USABLE_MEMORY * memory - sum(load.memory for load in stepping)
    starting = len(running) - len(stepping)  # These have yet to take their memory, just like newcomers.
    # A trial that runs out must wait until the GPU is empty. The more that runs, the more that costs.
    margin = pstdev(needs) * _DEVIATIONS_PER_RUNNING_TRIAL * len(running)
    for newcomers in range(most, 0, -1):
        count = starting + newcomers
        if count * fmean(needs) + margin * math.sqrt(count) <= free:
            return newcomers
    return 0


def _best_count(loads: Sequence[Load]) -> int:
    """Return the number of stepping trials beyond which their total speed stops rising, or else the next one to try.

    It climbs from the lowest measured number, as long as a higher one has proved worthwhile. At the top of what has
    been measured it tries one more, or half as many again if the last rise hardly slowed the trials.
    """
    counts = sorted(set().union(*(load.speeds for load in loads)))
    if not counts:
        return 1
    best = _count_to_climb_from(loads, counts)
    has_hardly_slowed = best == 1
    while kept_speeds := _kept_speeds(loads, best, counts):
        worthwhile = [more for more, kept in kept_speeds.items() if kept * more / best >= _WORTHWHILE_GAIN]
        if not worthwhile:
            return best
        best = worthwhile[0]
        has_hardly_slowed = kept_speeds[best] >= _HARDLY_SLOWER
    if has_hardly_slowed:
        return best + math.ceil(best / 2)
    return best + 1


def _count_to_climb_from(loads: Sequence[Load], counts: list[int]) -> int:
    """Return the lowest count that has been compared with a higher one, or else the count with the most samples."""
    for count in counts:
        if _kept_speeds(loads, count, counts):
            return count
    return max(counts, key=lambda count: sum(len(load.speeds.get(count, ())) for load in loads))


def _kept_speeds(loads: Sequence[Load], few: int, counts: Sequence[int]) -> dict[int, float]:
    """Return the share of its speed that a trial keeps at each higher count that has been compared with `few`."""
    kept_speeds = {}
    for more in counts:
        if more > few and (kept := _kept_speed(loads, few, more)) is not None:
            kept_speeds[more] = kept
    return kept_speeds


def _kept_speed(loads: Sequence[Load], few: int, more: int) -> float | None:
    """Return the share of its speed that a trial keeps when `more` are stepping instead of `few`, or `None` if unknown.

    That is a geometric mean over the trials that have seen both, each weighted by its number of samples.
    """
    log_ratios, weights = [], []
    for load in loads:
        if few in load.speeds and more in load.speeds:
            log_ratios.append(math.log(median(load.speeds[more]) / median(load.speeds[few])))
            weights.append(min(len(load.speeds[few]), len(load.speeds[more])))
    if sum(weights) < _SAMPLES_NEEDED:
        return None
    return math.exp(fmean(log_ratios, weights))


def _share_of_time_stepping(ended: Sequence[Load]) -> float:
    """Return the share of their time that ended trials spent stepping.

    In their start-up, the GPU is free for others.
    """
    stepping = whole = 0.0
    for load in ended:
        if load.ended and load.first_step:
            stepping += load.ended - load.first_step
            whole += load.ended - load.began
    if not whole:
        return 1.0
    return max(stepping / whole, _LEAST_SHARE_STEPPING)
