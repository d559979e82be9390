"""Measure limits in the time during which this process was really running, so that a suspend exceeds none."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WatchClock:
    """Seconds during which the watcher was really watching.

    A watcher reads its clock many times a second. A longer gap means that the watcher itself was not
    running (suspend, SIGSTOP, swapping), and what it watches must not be charged for that.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic, longest_gap: float = 2.0) -> None:
        self._source = source
        self._longest_gap = longest_gap
        self._last = source()
        self._watched = 0.0

    def now(self) -> float:
        """Return the seconds that have been watched so far. A long gap since the last call counts only in part."""
        reading = self._source()
        self._watched += min(reading - self._last, self._longest_gap)
        self._last = reading
        return self._watched

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time that the block takes out of the watched seconds.

        This is for a block in which the watcher itself keeps the watched process waiting, as for a scheduler's
        decision.
        """
        self.now()
        try:
            yield
        finally:
            self._last = self._source()


class Deadline:
    """A limit on a wait that polls."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._clock = WatchClock()

    @property
    def passed(self) -> bool:
        return self._clock.now() >= self.seconds


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Poll the condition, at growing intervals, and tell whether it has come true within `seconds`."""
    deadline = Deadline(seconds)
    pause = 0.001
    while not condition():
        if deadline.passed:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True
