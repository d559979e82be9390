"""Let the training go on while a large checkpoint is written.

The state is copied in memory, and a thread writes the copy. At most one save is in flight, so one copy is enough.
"""

import threading
from collections.abc import Callable
from typing import Any

from tunekit.training.state.loaders import Allow
from tunekit.training.state.snapshots import Buffers, copied, size_of

SMALL_BYTES = 16_000_000
"""A state up to this size is quick enough to write while the training waits."""
_TIME_TO_FINISH = "25m"
"""A shared disk can stall for minutes."""


class BackgroundSave:
    def __init__(self, allow: Allow) -> None:
        self.headroom: int | None = None
        """The bytes by which the trial may grow. It is `None` if nothing may be left to the background."""
        self._allow = allow
        self._buffers: Buffers = []
        """The tensors of the last copy. They are used again, as getting new memory takes longer than copying."""
        self._thread: threading.Thread | None = None

    def copy(self, states: dict[str, Any]) -> dict[str, Any] | None:
        """Return a copy of the states to write in the background, or `None` if they must be written at once.

        Without a copy, the buffers of the last one are freed too.
        """
        if not self._is_worth_a_copy(states):
            self._buffers.clear()
            return None
        copy: dict[str, Any] = copied(states, self._buffers)
        return copy

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` in a thread. It is no daemon, so Python waits for it at exit."""
        self._thread = threading.Thread(target=work, name="tunekit-save")
        self._thread.start()

    def wait(self) -> None:
        """Wait for the save in flight, if there is one. The watchdog ends a wait that takes longer than allowed."""
        if self._thread and self._thread.is_alive():
            with self._allow(_TIME_TO_FINISH):
                self._thread.join()

    def _is_worth_a_copy(self, states: dict[str, Any]) -> bool:
        """Tell whether the states are large, can be copied, and fit into half of the memory that is left."""
        size = size_of(states)
        if self.headroom is None or size is None:
            return False
        available = self.headroom + sum(buffer.nbytes for buffer in self._buffers)
        return SMALL_BYTES < size <= available / 2
