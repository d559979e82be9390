"""Pass messages between tunekit's own processes.

Unlike `multiprocessing.connection`, reading never blocks on half a message, so a peer that freezes in
mid-sentence cannot freeze its watcher. Messages are pickles: a socket must be private or authenticated.
"""

import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from tunekit.system.clock import Deadline

_LENGTH = struct.Struct("!Q")
_SEND_SECONDS = 600.0


class WireClosed(Exception):
    """The other side is gone."""


class Readable(Protocol):
    def fileno(self) -> int: ...


def wait_readable(sources: Iterable[Readable], seconds: float) -> set[int]:
    """Wait up to `seconds` for any of the sources to have data, and return the descriptors of those that do.

    This uses poll, as select fails on descriptors above 1023.
    """
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}


def listen(path: Path) -> socket.socket:
    """Return a Unix socket that listens at the path."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(128)
    return listener


def listen_at(host: str) -> socket.socket:
    """Return a TCP socket that listens on a free port of this address, so that other nodes can reach the driver."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


class Wire:
    """One end of a connection that carries pickled messages, each after its length."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_SECONDS)
        self._socket = connection
        self._buffer = bytearray()
        self._inbox: deque[Any] = deque()
        self._sending = threading.RLock()
        self.closed = False

    @classmethod
    def connect(cls, path: Path) -> "Wire":
        """Connect to the Unix socket at the path. A failure leaves no descriptor open."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(path))
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        """Send a message from any thread, or raise `WireClosed` if the peer is gone."""
        data = pickle.dumps(message)
        try:
            with self._sending:
                self._socket.sendall(_LENGTH.pack(len(data)) + data)
        except OSError as error:
            raise WireClosed(str(error)) from error

    def try_send(self, message: object) -> bool:
        """Send a message, and tell whether that has worked. This is for a peer whose death is noticed elsewhere."""
        try:
            self.send(message)
        except WireClosed:
            return False
        return True

    @property
    def has_room(self) -> bool:
        """Whether a small message can be sent without waiting for the peer to read.

        A sender that must never block asks this first, as the peer may be suspended.
        """
        poller = select.poll()
        poller.register(self, select.POLLOUT)
        return bool(poller.poll(0))

    def drain(self, seconds: float = 0.0) -> list[Any]:
        """Return every whole message that has arrived, after waiting at most `seconds` for data if none has."""
        self._read(0.0 if self._inbox else seconds)
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def receive(self, seconds: float | None) -> Any:
        """Return the next message, or raise if the peer is gone or `seconds` have passed.

        With `None`, this waits as long as the peer lives, which is for peers that are watched.
        """
        deadline = None if seconds is None else Deadline(seconds)
        while not self._inbox:
            if self.closed:
                raise WireClosed("the connection was closed")
            if deadline and deadline.passed:
                raise TimeoutError(f"no answer within {seconds:g} s")
            self._read(min(seconds or 1.0, 1.0))
        return self._inbox.popleft()

    def close(self) -> None:
        self.closed = True
        self._socket.close()

    def _read(self, seconds: float) -> None:
        """Wait up to `seconds` for data, and move all that has come to the inbox.

        The inbox is bounded, so that a peer that never stops sending cannot keep the reader here.
        """
        while not self.closed and len(self._inbox) < 1000 and wait_readable([self], seconds):
            try:
                data = self._socket.recv(1 << 18)
            except ConnectionError:
                data = b""
            self.closed = not data
            self._buffer += data
            self._unpack()
            seconds = 0.0

    def _unpack(self) -> None:
        """Move each whole message from the buffer to the inbox, and leave the start of an unfinished one."""
        while len(self._buffer) >= _LENGTH.size:
            [length] = _LENGTH.unpack_from(self._buffer)
            end = _LENGTH.size + length
            if len(self._buffer) < end:
                return
            self._inbox.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
