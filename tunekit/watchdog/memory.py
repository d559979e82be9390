"""Notice a leak from a trial's memory use between epochs, early enough to restart it before it reaches its limit."""

from collections import deque
from itertools import pairwise
from statistics import median

_BOUNDARIES_REMEMBERED = 8
_BOUNDARIES_TO_SETTLE = 5
_SMALLEST_LEAK = 1e6
_NOTABLE_GROWTH = 500e6


class LeakWatch:
    def __init__(self) -> None:
        self._at_boundaries: deque[int] = deque(maxlen=_BOUNDARIES_REMEMBERED)
        """The bytes in use at the end of each of the latest epochs."""
        self._at_the_first_boundary = 0
        self._peak_of_this_epoch = 0
        self._extra_within_an_epoch = 0
        """How far the last epoch's peak was above the use at its end."""

    def sample(self, used: int) -> None:
        """Note the bytes in use at some moment within an epoch, to learn the epoch's peak."""
        self._peak_of_this_epoch = max(self._peak_of_this_epoch, used)

    def boundary(self, used: int) -> None:
        """Note the bytes in use at the end of an epoch. Only there can the use of two epochs be compared."""
        self._at_the_first_boundary = self._at_the_first_boundary or used
        self._at_boundaries.append(used)
        self._extra_within_an_epoch = max(self._peak_of_this_epoch - used, 0)
        self._peak_of_this_epoch = 0

    @property
    def rate(self) -> float | None:
        """The bytes that leak per epoch. It is `None` unless use has grown in the last two, and in most recent ones.

        Use that grows only now and then, or has levelled off, is no leak.
        """
        growth = [after - before for before, after in pairwise(self._at_boundaries)]
        if len(growth) < 2:
            return None
        is_still_growing = min(growth[-2:]) > 0
        lower_quartile = sorted(growth)[len(growth) // 4]
        if is_still_growing and lower_quartile >= _SMALLEST_LEAK:
            return median(growth)
        return None

    def is_worth_a_warning(self, limit: int, intervals_left: float) -> bool:
        """Tell whether a leak is urgent, or has lasted and is either large or will reach the limit before the end."""
        rate = self.rate
        if rate is None:
            return False
        if self.must_restart(limit):
            return True
        if len(self._at_boundaries) < _BOUNDARIES_TO_SETTLE:
            return False
        used = self._at_boundaries[-1]
        will_reach_the_limit = used + rate * intervals_left > limit
        return will_reach_the_limit or used - self._at_the_first_boundary > _NOTABLE_GROWTH

    def must_restart(self, limit: int) -> bool:
        """Tell whether the very next epoch would reach the limit. Until then, it may be a cache that levels off."""
        rate = self.rate
        return rate is not None and self._at_boundaries[-1] + self._extra_within_an_epoch + rate > limit
