"""Notice a leak from memory use at epoch boundaries, early enough to restart before the limit."""

from collections import deque
from itertools import pairwise
from statistics import median

_SMALLEST_LEAK = 1e6
_NOTABLE_GROWTH = 500e6


class LeakWatch:
    def __init__(self) -> None:
        self._boundaries: deque[int] = deque(maxlen=8)
        self._first = 0
        self._peak = 0
        self._headroom = 0

    def sample(self, used: int) -> None:
        self._peak = max(self._peak, used)

    def boundary(self, used: int) -> None:
        self._first = self._first or used
        self._boundaries.append(used)
        self._headroom, self._peak = max(self._peak - used, 0), 0

    @property
    def rate(self) -> float | None:
        """Bytes per epoch, if use has grown in most of the latest epochs."""
        growth = [after - before for before, after in pairwise(self._boundaries)]
        if len(growth) < 2 or min(growth[-2:]) <= 0 or sorted(growth)[len(growth) // 4] < _SMALLEST_LEAK:
            return None
        return median(growth)

    def is_worth_a_warning(self, limit: int, intervals_left: float) -> bool:
        if self.rate is None:
            return False
        used = self._boundaries[-1]
        settled = len(self._boundaries) > 4
        doomed = used + self.rate * intervals_left > limit
        return self.must_restart(limit) or (settled and (doomed or used - self._first > _NOTABLE_GROWTH))

    def must_restart(self, limit: int) -> bool:
        """Whether the very next epoch would reach the limit. Until then it may be a cache that levels off."""
        return self.rate is not None and self._boundaries[-1] + self._headroom + self.rate > limit
