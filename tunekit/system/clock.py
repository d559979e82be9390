"""Time as a watcher experiences it."""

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
        reading = self._source()
        self._watched += min(reading - self._last, self._longest_gap)
        self._last = reading
        return self._watched

    @contextmanager
    def paused(self) -> Iterator[None]:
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
    deadline = Deadline(seconds)
    pause = 0.001
    while not condition():
        if deadline.passed:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True
