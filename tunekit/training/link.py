"""An attempt's connection to its supervisor."""

import os
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunekit.protocol.attempt import ATTEMPT_VARIABLE, STOP_SIGNAL, AttemptFolder, Hello, Job, Meet, Notice, Stopping
from tunekit.standalone.heartbeats import Heartbeats
from tunekit.system.wire import Wire, WireClosed


class StopTrial(BaseException):
    """Ends training code. Not an `Exception`, so that `except Exception` lets it pass and `finally` runs."""


class Link:
    def __init__(self) -> None:
        self.heartbeats = Heartbeats(os.environ[ATTEMPT_VARIABLE])
        self.connect()

    def connect(self) -> None:
        """A process that a code server has forked does so again, for its own attempt."""
        self.folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]))
        self.job: Job = pickle.loads(self.folder.job.read_bytes())
        self.pid, self.rank = os.getpid(), int(os.environ["RANK"]) if self.job.ranks > 1 else 0
        self.beats = self.heartbeats.counters
        self.stopping = False
        self._wire = Wire.connect(self.folder.socket)
        self._lock = threading.RLock()
        self._sender: threading.Thread | None = None
        self._stop_pending = False
        self._noticed: set[str] = set()
        if threading.current_thread() is threading.main_thread():
            signal.signal(STOP_SIGNAL, self._on_stop_signal)
        self.tell(Hello(self.rank, self.pid))

    def close(self) -> None:
        self._wire.close()

    def tell(self, message: object) -> None:
        with self._uninterrupted():
            self._wire.send(message)

    def ask(self, question: object) -> Any:
        with self._uninterrupted():
            self._wire.send(question)
            # No deadline here: if the supervisor hangs, the driver kills it, which closes the wire.
            return self._wire.receive(None)

    def meet(self, folder: Path | None = None) -> Path:
        """Wait for the other ranks. Returns the folder that rank 0 has brought."""
        answer: Meet = self.ask(Meet(folder))
        if answer.folder is None:
            self.stopping = True
            raise StopTrial
        return answer.folder

    def notice(self, kind: str, message: str) -> bool:
        """Send a warning, once for each kind. Return whether this was the first."""
        if kind in self._noticed:
            return False
        self._noticed.add(kind)
        self.tell(Notice(kind, message))
        return True

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Defer the stop signal, so that it cannot interrupt a message halfway."""
        with self._lock:
            self._sender = threading.current_thread()
            try:
                yield
            except WireClosed:
                self.stopping = True
                raise StopTrial from None
            finally:
                self._sender = None
        if self._stop_pending:
            self._stop_pending = False
            self._on_stop_signal()

    def _on_stop_signal(self, *_: object) -> None:
        if self._sender is threading.current_thread():
            self._stop_pending = True
            return
        already_stopping, self.stopping = self.stopping, True
        self._wire.try_send(Stopping())
        if not already_stopping:
            raise StopTrial
