"""How many trials a GPU should run under `gpu: pack`, as a pure function of what its trials have shown.

Configs differ in speed, so a trial is compared only with itself, beside few others and beside more.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, pstdev

MOST_ON_A_GPU = 16
_WORTHWHILE_GAIN = 1.05
_HARDLY_SLOWER = 0.85
_SAMPLES_NEEDED, _SAMPLES_KEPT = 3, 20
_USABLE_MEMORY = 0.95
_DEVIATIONS_FOR_EACH = 0.2
_LEAST_SHARE_STEPPING = 0.25
_TOLERANCE = 0.1


@dataclass
class Load:
    """One attempt on a GPU."""

    began: float
    memory: int = 0
    """The most that it has held."""
    speeds: dict[int, deque[float]] = field(default_factory=dict)
    """Steps a second, by how many trials were stepping on the GPU."""
    first_step: float | None = None
    ended: float | None = None
    _last: tuple[float, float, int] = (0.0, 0.0, 0)

    def note_steps(self, now: float, steps: float, stepping: int) -> None:
        then, steps_then, stepping_then = self._last
        if steps <= steps_then or now <= then:
            return
        if self.first_step is None:
            self.first_step = now
        elif stepping == stepping_then:
            self.speeds.setdefault(stepping, deque(maxlen=_SAMPLES_KEPT)).append((steps - steps_then) / (now - then))
        self._last = now, steps, stepping


def room(running: Sequence[Load], ended: Sequence[Load], memory: int) -> int:
    """How many more trials a GPU with so much memory should take now. 0 stands for an unknown size."""
    loads = [*ended, *running]
    by_speed = min(math.ceil(_best_count(loads) / _share_stepping(ended) - _TOLERANCE), MOST_ON_A_GPU) - len(running)
    needs = [load.memory for load in loads if load.memory and (load.first_step or load.ended)]
    if not (needs and memory):
        return max(by_speed, 0)
    stepping = [load for load in running if load.first_step]
    free = _USABLE_MEMORY * memory - sum(load.memory for load in stepping)
    # Running out makes a trial wait until the GPU is empty, which costs the more, the more it runs.
    margin = pstdev(needs) * _DEVIATIONS_FOR_EACH * len(running)
    newcomers = range(len(running) - len(stepping) + 1, len(running) - len(stepping) + by_speed + 1)
    return max(sum(count * fmean(needs) + margin * math.sqrt(count) <= free for count in newcomers), int(not running))


def _best_count(loads: Sequence[Load]) -> int:
    """The number of stepping trials beyond which their total speed stops rising, or else the next one to try."""
    counts = sorted({count for load in loads for count in load.speeds})
    if not counts:
        return 1
    usual = max(counts, key=lambda count: sum(len(load.speeds.get(count, ())) for load in loads))
    best = next((few for few in counts if _kept_speeds(loads, few, counts)), usual)
    kept = 1.0 if best == 1 else 0.0
    while speeds := _kept_speeds(loads, best, counts):
        gains = [more for more, speed in speeds.items() if speed * more / best >= _WORTHWHILE_GAIN]
        if not gains:
            return best
        best, kept = gains[0], speeds[gains[0]]
    return best + (math.ceil(best / 2) if kept >= _HARDLY_SLOWER else 1)


def _kept_speeds(loads: Sequence[Load], few: int, counts: Sequence[int]) -> dict[int, float]:
    """For each greater count that has been compared with `few`, the share of its speed that a trial keeps there."""
    found = {}
    for more in (count for count in counts if count > few):
        pairs = [(load.speeds[few], load.speeds[more]) for load in loads if few in load.speeds and more in load.speeds]
        weights = [min(map(len, pair)) for pair in pairs]
        if sum(weights) >= _SAMPLES_NEEDED:
            found[more] = math.exp(
                fmean([math.log(median(after) / median(before)) for before, after in pairs], weights)
            )
    return found


def _share_stepping(ended: Sequence[Load]) -> float:
    """Of their time. A trial that is starting leaves the GPU to the others."""
    spans = [
        (load.ended - load.first_step, load.ended - load.began) for load in ended if load.ended and load.first_step
    ]
    stepping, whole = sum(span[0] for span in spans), sum(span[1] for span in spans)
    return max(stepping / whole, _LEAST_SHARE_STEPPING) if whole else 1.0
