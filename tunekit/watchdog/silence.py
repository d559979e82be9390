"""A *silence* is one stretch without progress. This module keeps where the trial has been in it, and what it showed.

Signs of life, such as output or traffic, are no progress. They divide a silence into *gaps*.
"""

from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

_SAMPLES_REMEMBERED = 51


class Gap(NamedTuple):
    """This is a part of a silence without any sign of life."""

    locations: set[str]
    seconds: float
    is_in_a_step: bool


@dataclass
class Silence:
    began: float
    alive: float
    """The time of the last sign of life."""
    busy: float
    """The last time that the trial used a CPU or GPU, or showed life."""
    last_gap: float = 0.0
    """The seconds between the last two signs of life. A retry loop that backs off doubles them each time."""
    location: str | None = None
    """The user's line in the latest stack."""
    is_in_a_step: bool = False
    arrived: float = 0.0
    """The time since which it has been in a step, or if it is in none, at that line."""
    locations: set[str] = field(default_factory=set)
    """All the lines at which it has been seen."""
    quiet_locations: set[str] = field(default_factory=set)
    """The lines at which it has been seen since the last sign of life."""
    gaps: list[Gap] = field(default_factory=list)
    """The gaps that are over, and in which it was seen at some line."""

    @classmethod
    def since(cls, now: float) -> "Silence":
        """Return a silence that begins at this time."""
        return cls(began=now, alive=now, busy=now, arrived=now)

    @property
    def is_active(self) -> bool:
        """Whether there has been a sign of life in it."""
        return self.alive > self.began

    def locate(self, location: str, is_in_a_step: bool, now: float) -> None:
        """Note where a stack has shown the trial to be. All the lines of a training step count as one place.

        The limit at a place counts from the arrival there. The first stack does not show when that was, so it counts
        from the start of the silence.
        """
        is_the_first_stack = self.location is None
        has_moved = is_in_a_step != self.is_in_a_step or (not is_in_a_step and location != self.location)
        if has_moved and not is_the_first_stack:
            self.arrived = now
        self.location, self.is_in_a_step = location, is_in_a_step
        self.locations.add(location)
        self.quiet_locations.add(location)

    def note_life(self, now: float) -> None:
        """End the current gap at a sign of life. The silence itself goes on."""
        self.end_the_gap(now)
        self.last_gap = now - self.alive
        self.alive = self.busy = now

    def end_the_gap(self, now: float) -> None:
        """Add the time since the last sign of life to `gaps`, if the trial was seen at some line in it.

        If the silence ends well, each gap teaches the watchdog how long those lines may be quiet.
        """
        if self.quiet_locations:
            self.gaps.append(Gap(self.quiet_locations, now - self.alive, self.is_in_a_step))
            self.quiet_locations = set()


class StepPace:
    """This learns the usual time of a step from a counter that is read now and then."""

    def __init__(self) -> None:
        self.count = 0
        self._last_read: float | None = None
        self._seconds_per_step: deque[float] = deque(maxlen=_SAMPLES_REMEMBERED)

    def add(self, steps: int, now: float) -> None:
        """Count the steps since the last call, and keep their mean time. The first call only starts the clock."""
        if self._last_read is not None:
            self._seconds_per_step.append((now - self._last_read) / steps)
        self._last_read = now
        self.count += steps

    @property
    def usual(self) -> float:
        """The median seconds of the latest steps, or 0 while none has been timed."""
        if not self._seconds_per_step:
            return 0.0
        return median(self._seconds_per_step)
