"""Let the training go on while a large checkpoint is written.

The state is copied in memory, and a thread writes the copy. While it does, one newer state can wait in a second copy.
A third state takes the place of the waiting one if the supervisor allows that, and otherwise waits for the disk. So
there are at most two copies, and checkpoints become whole in the order in which they were made.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tunekit.training.state.loaders import Allow
from tunekit.training.state.snapshots import Buffers, copied, size_of

SMALL_BYTES = 16_000_000
"""A state up to this size is quick enough to write while the training waits."""
_TIME_TO_FINISH = "25m"
"""A shared disk can stall for minutes."""


class _Save(NamedTuple):
    future: Future[None]
    buffers: Buffers | None
    """Those that hold its copy. It has none if its files are written and need only be sealed."""
    discard: Callable[[], None]


class BackgroundSave:
    def __init__(self, allow: Allow) -> None:
        self.headroom: int | None = None
        """The bytes by which the trial may grow. It is `None` if nothing may be left to the background."""
        self.may_replace = False
        """Whether the next copy may take the place of one that waits."""
        self._allow = allow
        self._copies: tuple[Buffers, Buffers] = [], []
        """The tensors of the two copies. They are used again, as getting new memory takes longer than copying."""
        self._latest_copy: Buffers | None = None
        self._saves: list[_Save] = []
        """The save that is being written, and then the one that waits."""
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tunekit-save")

    def copy(self, states: dict[str, Any]) -> dict[str, Any] | None:
        """Return a copy of the states to write in the background, or `None` if they must be written at once.

        In that case the earlier saves have ended, and their buffers are freed.
        """
        size = size_of(states)
        if size is not None and size > SMALL_BYTES and (buffers := self._buffers_for(size)) is not None:
            self._latest_copy = buffers
            # torch rounds each pinned buffer up to a power of two, so a pinned copy can be twice as large.
            copy: dict[str, Any] = copied(states, buffers, may_pin=self._fits(2 * size, buffers))
            return copy
        self.wait()
        for each in self._copies:
            each.clear()
        return None

    def start(self, work: Callable[[], None], discard: Callable[[], None], has_a_copy: bool) -> None:
        """Run `work` in the thread, after the earlier saves. Python waits for that at exit.

        `has_a_copy` says that it writes the latest copy. If a newer state replaces that, `discard` is called instead.
        """
        self._saves.append(_Save(self._writer.submit(work), self._latest_copy if has_a_copy else None, discard))

    def wait(self) -> None:
        """Wait until every save has ended."""
        while self._saves:
            self._wait_for_the_oldest()

    def _wait_for_the_oldest(self) -> None:
        """The watchdog ends a wait that takes longer than allowed."""
        future = self._saves[0].future
        if not future.done():
            with self._allow(_TIME_TO_FINISH):
                future.result()
        self._saves.pop(0).future.result()

    def _buffers_for(self, size: int) -> Buffers | None:
        """Return the buffers for a copy of this size, or `None` if there is no room even for one copy."""
        self._make_way()
        if not self._fits(size, self._free_buffers):
            # There is no room for a second copy, so the training waits until the first is free.
            self.wait()
        return self._free_buffers if self._fits(size, self._free_buffers) else None

    def _make_way(self) -> None:
        """Leave at most one save under way, so that the buffers of the other copy are free."""
        while self._saves and self._saves[0].future.done():
            self._wait_for_the_oldest()
        if len(self._saves) < 2:
            return
        # `cancel` fails if the thread has just begun to write the waiting state.
        if self.may_replace and self._saves[-1].future.cancel():
            self._saves.pop().discard()
        else:
            self._wait_for_the_oldest()

    @property
    def _free_buffers(self) -> Buffers:
        """Those that no save needs. Filled ones come first, so with a quick disk a second copy is never made."""
        free = [each for each in self._copies if all(each is not save.buffers for save in self._saves)]
        return max(free, key=len)

    def _fits(self, size: int, buffers: Buffers) -> bool:
        """Tell whether so many bytes fit into half of the memory that is left, with these buffers counted as free."""
        if self.headroom is None:
            return False
        return size <= (self.headroom + sum(buffer.nbytes for buffer in buffers)) / 2
