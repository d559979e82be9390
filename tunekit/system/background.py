"""Run calls that may block or raise where they can hold up nobody."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from tunekit.system.clock import wait_until

T = TypeVar("T")


def call_within(seconds: float, call: Callable[[], T]) -> T:
    """Return the result of a call that has no timeout of its own, or raise a `TimeoutError` after `seconds`.

    The call cannot be stopped, and so is then left running on its thread.
    """
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:  # noqa: BLE001 - raised again in the caller
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait_until(lambda: wait([outcome], 0.2).done, seconds):
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()


class BackgroundCalls:
    """Runs calls in order on a thread. After one raises or blocks, the rest are dropped, with one warning."""

    def __init__(self, name: str, warn: Callable[[str], None], patience: float = 30.0) -> None:
        """Start the thread. A call counts as blocked once it has taken `patience` seconds."""
        self._name = name
        self._warn = warn
        self._patience = patience
        self._calls: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._busy_since: float | None = None
        self.dropped = False
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, call: Callable[[], object]) -> None:
        """Queue the call and return at once. This is also when a blocked earlier call is noticed."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > self._patience:
            self._drop(f"it has been blocked for over {self._patience:g} s")
        if not self.dropped:
            self._calls.put(call)

    @property
    def is_done(self) -> bool:
        """Whether no call is left to wait for, as all have run or have been dropped."""
        return self.dropped or not self._calls.unfinished_tasks

    def close(self, seconds: float) -> None:
        """Wait up to `seconds` for the queued calls, drop any that are left, and end the thread."""
        if not wait_until(lambda: self.is_done, seconds):
            self._drop("it was still blocked or behind when the search ended")
        self._calls.put(None)

    def _work(self) -> None:
        """Run the queued calls in order, until `close` queues `None` or the calls are dropped."""
        while (call := self._calls.get()) and not self.dropped:
            self._busy_since = time.monotonic()
            try:
                call()
            except BaseException as error:  # noqa: BLE001 - even `sys.exit` is reported as the reason for the drop
                self._drop(f"it raised {type(error).__name__}: {error}")
            self._busy_since = None
            self._calls.task_done()

    def _drop(self, reason: str) -> None:
        """Give up on all further calls, and warn of that once.

        What runs here is a side task, such as a user's callback, which must never stop the search.
        """
        if not self.dropped:
            self.dropped = True
            self._warn(f"{self._name} was dropped, because {reason}. The search is not affected.")
