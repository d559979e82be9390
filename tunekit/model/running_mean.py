"""Keep the mean of a training's values for `score: mean`, or of those in its latest tenth for `score: recent`."""

from collections import deque
from fractions import Fraction

from tunekit.model.events import Position


class RunningMean:
    def __init__(self) -> None:
        self._positions: deque[Position] = deque()
        self._values: deque[float] = deque()
        self._total = Fraction()
        """This sum is exact, so that a huge early value leaves no trace once it has dropped out."""

    def add(self, position: Position, value: float, only_recent: bool) -> float:
        """Add a value and return the new mean. With `only_recent`, values before the latest tenth drop out."""
        self._positions.append(position)
        self._values.append(value)
        self._total += Fraction(value)
        while only_recent and not _is_in_the_latest_tenth(self._positions[0], position):
            self._positions.popleft()
            self._total -= Fraction(self._values.popleft())
        return float(self._total / len(self._values))


def _is_in_the_latest_tenth(position: Position, latest: Position) -> bool:
    """Tell whether `position > 0.9 * latest`, in such a way that floating-point error cannot decide a tie."""
    return round(10 * position - 9 * latest, 6) > 0
