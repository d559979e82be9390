"""One stretch without progress: where the trial has been in it, and when it last showed life."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median

_GAPS_REMEMBERED = 51


@dataclass
class Silence:
    began: float
    alive: float
    """The time of the last sign of life, such as output or traffic."""
    busy: float
    """The last time that it used a CPU or GPU, or showed life."""
    last_gap: float = 0.0
    """Between the last two signs of life. A back-off doubles it."""
    location: str | None = None
    """The user's line in the latest stack."""
    is_in_a_step: bool = False
    arrived: float = 0.0
    """Since when it has been in a step, or else at that line."""
    locations: set[str] = field(default_factory=set)
    quiet_locations: set[str] = field(default_factory=set)
    """Those since the last sign of life."""
    gaps: list[tuple[set[str], float, bool]] = field(default_factory=list)
    """Between earlier signs of life: the lines, the seconds, and whether that was in a step."""

    @classmethod
    def since(cls, now: float) -> "Silence":
        return cls(now, now, now, arrived=now)

    @property
    def is_active(self) -> bool:
        return self.alive > self.began

    def locate(self, location: str, is_in_a_step: bool, now: float) -> None:
        has_moved = is_in_a_step != self.is_in_a_step or (not is_in_a_step and location != self.location)
        if has_moved and self.location is not None:
            self.arrived = now
        self.location, self.is_in_a_step = location, is_in_a_step
        self.locations.add(location)
        self.quiet_locations.add(location)


class StepPace:
    """The usual time of a step, from a counter that is read now and then."""

    def __init__(self) -> None:
        self.count = 0
        self._last: float | None = None
        self._gaps: deque[float] = deque(maxlen=_GAPS_REMEMBERED)

    def add(self, steps: int, now: float) -> None:
        if self._last is not None:
            self._gaps.append((now - self._last) / steps)
        self._last, self.count = now, self.count + steps

    @property
    def usual(self) -> float:
        return median(self._gaps) if self._gaps else 0.0
