"""Connect an attempt to its supervisor.

The supervisor stops an attempt by a signal, or by closing the connection. Both raise `StopTrial` in the training code,
but never in the middle of a message.
"""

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
    """This ends training code. It is no `Exception`, so `except Exception` lets it pass, and `finally` runs."""


class Link:
    def __init__(self) -> None:
        self.heartbeats = Heartbeats(os.environ[ATTEMPT_VARIABLE])
        self.connect()

    def connect(self) -> None:
        """Read the job of the attempt that the environment names, and greet its supervisor.

        A process that a code server has forked calls this again, for its own attempt.
        """
        self.folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]))
        self.job: Job = pickle.loads(self.folder.job.read_bytes())
        self.pid = os.getpid()
        self.rank = int(os.environ["RANK"]) if self.job.ranks > 1 else 0
        self.beats = self.heartbeats.counters
        self.stopping = False
        """Whether the attempt is ending, so that it must report no more."""
        self._wire = Wire.connect(self.folder.socket)
        self._lock = threading.RLock()
        self._sender: threading.Thread | None = None
        """The thread that is in the middle of a message, if any is."""
        self._stop_pending = False
        self._noticed: set[str] = set()
        if threading.current_thread() is threading.main_thread():
            signal.signal(STOP_SIGNAL, self._on_stop_signal)
        self.tell(Hello(self.rank, self.pid))

    def close(self) -> None:
        self._wire.close()

    def tell(self, message: object) -> None:
        """Send a message that has no answer."""
        with self._uninterrupted():
            self._wire.send(message)

    def ask(self, question: object) -> Any:
        """Send a question, and return the supervisor's answer."""
        with self._uninterrupted():
            self._wire.send(question)
            # This needs no deadline. If the supervisor hangs, the driver kills it, which closes the wire.
            return self._wire.receive(None)

    def meet(self, folder: Path | None = None) -> Path:
        """Wait for the other ranks, and return the folder that rank 0 has brought. Stop if the attempt is ending.

        The ranks meet to add their parts to one checkpoint, and to stay in step at a check-in.
        """
        answer: Meet = self.ask(Meet(folder))
        if answer.folder is None:
            self.stopping = True
            raise StopTrial
        return answer.folder

    def notice(self, kind: str, message: str) -> bool:
        """Send a warning, once for each kind. Return whether this was the first.

        Its cause may come again in every epoch.
        """
        if kind in self._noticed:
            return False
        self._noticed.add(kind)
        self.tell(Notice(kind, message))
        return True

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Keep other threads and the stop signal from interrupting a message. A closed wire stops the trial."""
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
        """Confirm the supervisor's stop signal, and raise `StopTrial`. In the middle of a message this is put off.

        Only the first signal raises, so that a later one does not break into the code's `finally` blocks.
        """
        if self._sender is threading.current_thread():
            self._stop_pending = True
            return
        already_stopping = self.stopping
        self.stopping = True
        self._wire.try_send(Stopping())
        if not already_stopping:
            raise StopTrial
