"""When a checkpoint is due: as `checkpoints.every` says, or by default as often as its cost allows."""

import math

from tunekit.basics.units import parse_duration
from tunekit.experiment.settings import Checkpoints
from tunekit.model.axis import Axis
from tunekit.model.events import Position

# These apply under `every: auto`.
_SHARE_OF_THE_TIME = 0.1
_CHEAP_SECONDS = 0.5
_LONGEST_UNSAVED = 600.0


class SavePolicy:
    def __init__(self, settings: Checkpoints | None, axis: Axis, now: float) -> None:
        self.position: Position = 0
        """The position of the latest checkpoint from which a restart can go on."""
        self._settings = settings
        self._axis = axis
        self._began = self._last_saved = now
        self._cost = self._total_cost = 0.0
        """The seconds that the last save took, and that all have taken."""

    @property
    def next_position(self) -> Position:
        """Where a checkpoint is due, whatever is reported."""
        every = self._settings and self._settings.every
        return (self.position // every + 1) * every if isinstance(every, int) else math.inf

    def is_due_by_time(self, now: float) -> bool:
        """Tell whether it is time for a checkpoint, so that a crash does not lose a long stretch without scores.

        That is after the duration in `checkpoints.every`, or by default after ten minutes if saving is affordable.
        """
        if self._settings is None or isinstance(every := self._settings.every, int):
            return False
        since = now - self._last_saved
        if every:
            return since >= parse_duration(every)
        return since >= _LONGEST_UNSAVED and self._can_afford(now, self._cost)

    def is_due(self, position: Position, now: float, is_scored: bool) -> bool:
        """By default, an epoch is saved if that is cheap. Between epochs, a score is saved if that is affordable."""
        if self._settings is None or self._settings.every is not None:
            return position >= self.next_position or self.is_due_by_time(now)
        if self._axis.is_whole_epoch(position):
            return self._cost <= max(_CHEAP_SECONDS, _SHARE_OF_THE_TIME * (now - self._last_saved))
        return (is_scored and self._can_afford(now, self._cost)) or self.is_due_by_time(now)

    def takes_most_of_the_time(self, now: float) -> bool:
        return self._total_cost > max(20 * _CHEAP_SECONDS, (now - self._began) / 2)

    def saved(self, position: Position | None, seconds: float, now: float) -> None:
        """Remember when the attempt saved and how long that took, by which later saves are spaced.

        `position` is `None` for a checkpoint from which no restart can go on, and which therefore does not put off the
        next.
        """
        self._total_cost += seconds
        if position is not None:
            self.position, self._cost, self._last_saved = position, seconds, now

    def fall_back_to(self, position: Position) -> None:
        """Take note that the latest checkpoint has turned out to be no place to go on from, unlike this earlier one."""
        self.position = position

    def sealed(self, seconds: float) -> None:
        """Add the time that sealing took. It counts too, as on a slow disk the next report waits for it."""
        self._total_cost += seconds
        self._cost += seconds

    def _can_afford(self, now: float, cost: float) -> bool:
        """Tell whether saving stays within its share of the time. The first second is free, for short trainings."""
        return self._total_cost + cost <= max(2 * _CHEAP_SECONDS, _SHARE_OF_THE_TIME * (now - self._began + cost))
