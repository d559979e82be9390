"""The mean of a training's values, or of those in its latest tenth."""

from collections import deque
from fractions import Fraction

from tunekit.model.events import Position


class RunningMean:
    def __init__(self) -> None:
        self._values: deque[tuple[Position, float]] = deque()
        self._total = Fraction()  # Exact, so that a huge early value leaves no trace once it has dropped out.

    def add(self, position: Position, value: float, only_recent: bool) -> float:
        self._values.append((position, value))
        self._total += Fraction(value)
        while only_recent and round(10 * self._values[0][0] - 9 * position, 6) <= 0:
            self._total -= Fraction(self._values.popleft()[1])
        return float(self._total / len(self._values))
