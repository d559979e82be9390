"""The line from each supervisor to the driver.

Tune carries a result only when a step ends, and a hung trial never ends one. So events, vitals and
interrupts travel over this line, and Tune's steps carry only what the scheduler has to judge.
"""

import hmac
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from tunekit.control.file_transfer import Chunk, FileSender, RequestFiles, TrialFiles
from tunekit.spec.errors import TunekitError
from tunekit.spec.events import AttemptEnded, Event, Warned
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Vitals
from tunekit.store.recorder import Recorder
from tunekit.supervision.plan import Interrupt, Uplink
from tunekit.system import processes
from tunekit.system.clock import Deadline
from tunekit.system.wire import Readable, Wire, WireClosed, listen_at

_KEY_BYTES = 32
_PATIENCE = 300.0
_PATIENCE_WITH_TUNE = 3600.0
_WAITING_PULSE_SECONDS = 1.0


@dataclass(frozen=True)
class Ticket:
    """Lets one supervisor write about one trial, until the driver takes it back."""

    address: tuple[str, int]
    key: bytes


@dataclass(frozen=True)
class _Pulse:
    vitals: Vitals | None


@dataclass(frozen=True)
class _Waiting:
    """A pulse that gets no answer, which nobody would read."""


@dataclass(frozen=True)
class _Hello:
    """Which process the supervisor is. The start time tells it from a namesake in another container."""

    host: str
    pid: int
    started: float

    @classmethod
    def of(cls, process: psutil.Process) -> "_Hello":
        return cls(socket.gethostname(), process.pid, process.create_time())


_Message = _Hello | _Pulse | _Waiting | Chunk | RequestFiles | int | Event


class Lease:
    def __init__(self, trial: int, ticket: Ticket) -> None:
        self.trial = trial
        self.ticket = ticket
        self.messages = 0
        self.vitals: Vitals | None = None
        self.wire: Wire | None = None
        self.suspension: processes.SuspensionWatch | None = None
        """Only for a supervisor on the driver's machine."""
        self.revoked = False
        self.is_fetching = False
        """Its line is busy with files, and would hold up whoever else sends."""


class ControlServer:
    """The driver's end. A thread per supervisor writes its events to the journal as they come."""

    def __init__(self, recorder: Recorder, host: str) -> None:
        self._recorder = recorder
        self._listener = listen_at(host)
        self._listener.settimeout(1.0)
        self._leases: dict[int, Lease] = {}
        self._interrupt: Interrupt | None = None
        threading.Thread(target=self._accept, name="tunekit-server", daemon=True).start()

    def lease(self, trial: int) -> Lease:
        self.revoke(trial)
        ticket = Ticket(self._listener.getsockname()[:2], secrets.token_bytes(_KEY_BYTES))
        lease = self._leases[trial] = Lease(trial, ticket)
        return lease

    def revoke(self, trial: int) -> None:
        """Nothing more is recorded from that trial's supervisor, even if it comes back to life."""
        with self._recorder.lock:
            if lease := self._leases.pop(trial, None):
                lease.revoked = True

    def vitals(self) -> dict[int, Vitals]:
        return {lease.trial: lease.vitals for lease in list(self._leases.values()) if lease.vitals}

    def interrupt(self, seconds: float) -> None:
        with self._recorder.lock:
            self._interrupt = Interrupt(seconds)
            for lease in self._leases.values():
                if lease.wire and not lease.is_fetching:
                    lease.wire.offer(self._interrupt)

    def close(self) -> None:
        for trial in list(self._leases):
            self.revoke(trial)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                continue
            threading.Thread(target=self._serve, args=(connection,), name="tunekit-lease", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            if lease := self._admit(connection):
                wire = Wire(connection)
                with self._recorder.lock:
                    lease.wire = wire
                    wire.offer(dict(self._recorder.record.longest))
                    if self._interrupt:
                        wire.offer(self._interrupt)
                while not wire.closed and not lease.revoked:
                    for message in wire.drain(1.0):
                        self._take(lease, wire, message)

    def _admit(self, connection: socket.socket) -> Lease | None:
        """Nothing is unpickled before the key has been checked."""
        key = b""
        try:
            connection.settimeout(30)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while len(key) < _KEY_BYTES and (part := connection.recv(_KEY_BYTES - len(key))):
                key += part
        except OSError:
            return None
        return next(
            (lease for lease in list(self._leases.values()) if hmac.compare_digest(lease.ticket.key, key)),
            None,
        )

    def _take(self, lease: Lease, wire: Wire, message: _Message) -> None:
        lease.messages += 1
        if isinstance(message, _Pulse):
            lease.vitals = message.vitals
            wire.offer(dict(self._recorder.record.longest))
        elif isinstance(message, int):
            wire.offer(message)
        elif isinstance(message, _Hello):
            if (process := processes.find(message.pid)) and _Hello.of(process) == message:
                lease.suspension = processes.SuspensionWatch(process)
        elif isinstance(message, Chunk | RequestFiles):
            self._carry(lease, wire, message)
        elif not isinstance(message, _Waiting):
            with self._recorder.lock:
                if not lease.revoked:
                    self._recorder.append(message)

    def _send_files(self, lease: Lease, wire: Wire, files: TrialFiles) -> None:
        with self._recorder.lock:
            lease.is_fetching = True
        try:
            for chunk in files.own_files():
                lease.messages += wire.offer(chunk)
        finally:
            lease.is_fetching = False
        if self._interrupt:
            wire.offer(self._interrupt)

    def _carry(self, lease: Lease, wire: Wire, message: Chunk | RequestFiles) -> None:
        files = TrialFiles(self._recorder.folder, lease.trial)
        try:
            if isinstance(message, RequestFiles):
                self._send_files(lease, wire, files)
                return
            with self._recorder.lock:
                if not lease.revoked:
                    files.deliver(message)
        except OSError as error:
            with self._recorder.lock:
                if all(warning.kind != "files" for warning in self._recorder.record.trials[lease.trial].warnings):
                    self._recorder.append(Warned(lease.trial, "files", f"its log or files are incomplete: {error}"))


class DriverUplink(Uplink):
    """The supervisor's end. Raises `WireClosed` once the driver is gone, which ends the trial's processes."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__()
        connection = socket.create_connection(ticket.address, timeout=30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ticket.key)
        self._wire = Wire(connection)
        self._wire.send(_Hello.of(psutil.Process()))
        self._marked = self._echoed = 0
        self._sender: FileSender | None = None
        self._wait_for_tune: Deadline | None = Deadline(_PATIENCE_WITH_TUNE)
        threading.Thread(target=self._pulse_between_steps, name="tunekit-waiting", daemon=True).start()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """In a step the supervisor must pulse by itself, as a thread would go on through its deadlock."""
        self._wait_for_tune = None
        try:
            yield
        finally:
            self._wait_for_tune = Deadline(_PATIENCE_WITH_TUNE)

    def start_file_sender(self, stand_in: SearchFolder, trial: int) -> FileSender:
        """For a node that cannot see the search folder. Returns once the files of earlier attempts are here."""
        self._sender = FileSender(stand_in, trial, self._wire.send)
        self._wire.send(RequestFiles())
        self.settle(fully=True)
        return self._sender

    def sources(self) -> list[Readable]:
        return [self._wire]

    def listen(self, seconds: float = 0.0) -> None:
        for message in self._wire.drain(seconds):
            if isinstance(message, Interrupt):
                self.interrupt = message
            elif isinstance(message, int):
                self._echoed = message
            elif isinstance(message, Chunk) and self._sender:
                self._sender.deliver(message)
            else:
                self.peers = message
        if self._wire.closed:
            raise WireClosed("the driver is gone")

    def send(self, event: Event) -> None:
        if self._sender and isinstance(event, AttemptEnded):
            self._sender.send_changes(with_files=True)
        self._wire.send(event)

    def pulse(self, vitals: Vitals | None) -> None:
        if self._sender:
            self._sender.send_changes()
        self._wire.send(_Pulse(vitals))

    def settle(self, fully: bool) -> None:
        self._marked += 1
        self._wire.send(self._marked)
        deadline = Deadline(_PATIENCE)
        while self._echoed < self._marked - (not fully):
            self.listen(0.5)
            if deadline.passed:
                raise TunekitError(f"the driver has not answered for {_PATIENCE:.0f} s")

    def close(self) -> None:
        self._wire.close()

    def _pulse_between_steps(self) -> None:
        """Tune may be busy with other trials, or be moving a large checkpoint through this process."""
        while not self._wire.closed:
            time.sleep(_WAITING_PULSE_SECONDS)
            if (wait := self._wait_for_tune) and not wait.passed and not self._wire.offer(_Waiting()):
                return
