"""Let the training go on while a large checkpoint is written."""

import threading
from collections.abc import Callable
from typing import Any

from tunekit.training.state.loaders import Allow
from tunekit.training.state.snapshots import Buffers, copied, size_of

SMALL_BYTES = 16_000_000
_TIME_TO_FINISH = "25m"  # A shared disk can stall for minutes.


class BackgroundSave:
    """At most one is in flight, so one copy of the state is enough."""

    def __init__(self, allow: Allow) -> None:
        self.headroom: int | None = None
        """The bytes by which the trial may grow. `None` if nothing may be left to the background."""
        self._allow = allow
        self._buffers: Buffers = []
        self._thread: threading.Thread | None = None

    def copy(self, states: dict[str, Any]) -> dict[str, Any] | None:
        """`None` if they must be written in place. The copy's memory is kept, as new pages take longer than copying."""
        size, held = size_of(states), sum(buffer.nbytes for buffer in self._buffers)
        if self.headroom is None or size is None or not SMALL_BYTES < size <= (self.headroom + held) / 2:
            self._buffers.clear()
            return None
        copy: dict[str, Any] = copied(states, self._buffers)
        return copy

    def start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, name="tunekit-save")  # Python waits for it at exit.
        self._thread.start()

    def wait(self) -> None:
        if self._thread and self._thread.is_alive():
            with self._allow(_TIME_TO_FINISH):  # The watchdog holds it to that.
                self._thread.join()
