"""The driver's end of the supervisors' sockets.

Tune carries a result only when a step ends, and a hung trial never ends one. So a supervisor sends its events and
vitals over a socket of its own, and gets decisions and interrupts back on it.
"""

import hmac
import secrets
import socket
import threading
import time

from tunekit.basics.errors import TunekitError
from tunekit.control.file_transfer import Chunk, RequestFiles, TrialFiles
from tunekit.model.events import AttemptEnded, AttemptStarted, Event
from tunekit.model.limits import Decider
from tunekit.model.place import Place
from tunekit.protocol.driver import (
    Answer,
    Ask,
    AskAboutFault,
    AskForGpu,
    AskForPlaces,
    AskForRetries,
    FaultAnswer,
    GiveBack,
    GpuAnswer,
    Heartbeat,
    Hello,
    PlacesAnswer,
    RetriesAnswer,
    Ticket,
)
from tunekit.protocol.plan import Rules
from tunekit.protocol.uplink import Interrupt
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.scheduling.hardware import Hardware
from tunekit.store.live import Vitals
from tunekit.store.recorder import Recorder
from tunekit.system import processes
from tunekit.system.files import DISK
from tunekit.system.wire import Wire, listen_at

_KEY_BYTES = 32
_SECONDS_TO_STOP = 10.0

_AboutHardware = AskForPlaces | AskAboutFault | GiveBack
_Message = Hello | Heartbeat | Ask | AskForRetries | AskForGpu | _AboutHardware | Chunk | RequestFiles | Event


class Lease:
    """One supervisor's right to write about one trial."""

    def __init__(self, trial: int, ticket: Ticket) -> None:
        self.trial = trial
        self.ticket = ticket
        self.messages = 0
        self.vitals: Vitals | None = None
        self.wire: Wire | None = None
        self.suspension: processes.SuspensionWatch | None = None
        """This notices a supervisor that is stopped by a signal. Only one on the driver's machine has it."""
        self.revoked = False
        self.is_fetching = False
        """Whether its socket is busy with files, so that another message would block the sender."""
        self.asked_after: float = 0
        """The position at which it last asked, by when all the metrics there were in."""
        self.places: list[Place] = []
        """Those at which its supervisor could run an attempt."""
        self.place: Place | None = None
        """That of its latest attempt."""
        self.is_given_back = False


class ControlServer:
    """A thread per supervisor writes its events to the journal as they come."""

    def __init__(
        self,
        recorder: Recorder,
        host: str,
        decider: Decider,
        gpus: GpuQueue | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        self.failure: Exception | None = None
        """What keeps the search from going on, such as an error of a user's scheduler."""
        self._rules: Rules | None = None
        self._decider = decider
        self._gpus = gpus or GpuQueue()
        self._hardware = hardware
        self._recorder = recorder
        self._listener = listen_at(host)
        self._listener.settimeout(1.0)
        self._leases: dict[int, Lease] = {}
        self._copying: dict[int, threading.Lock] = {}
        self._interrupt: Interrupt | None = None
        threading.Thread(target=self._accept, name="tunekit-server", daemon=True).start()

    def lease(self, trial: int) -> Lease:
        """Return a new ticket for the trial's next supervisor.

        Any earlier one is revoked, so that a trial has one writer.
        """
        self.revoke(trial)
        ticket = Ticket(self._listener.getsockname()[:2], secrets.token_bytes(_KEY_BYTES), self._hardware is not None)
        lease = self._leases[trial] = Lease(trial, ticket)
        return lease

    def revoke(self, trial: int) -> None:
        """Nothing more is recorded from that trial's supervisor, even if it comes back to life."""
        with self._recorder.lock:
            if lease := self._leases.pop(trial, None):
                lease.revoked = True
                self._gpus.release(trial, time.monotonic())

    def vitals(self) -> dict[int, Vitals]:
        return {lease.trial: lease.vitals for lease in list(self._leases.values()) if lease.vitals}

    def interrupt(self, interrupt: Interrupt) -> None:
        self._interrupt = interrupt
        self._brief_all()

    def replace_rules(self, rules: Rules) -> None:
        self._rules = rules
        self._brief_all()

    def resume(self) -> None:
        """Take back the interrupt, so that later supervisors do not get it."""
        self._interrupt = None

    def close(self) -> None:
        for trial in list(self._leases):
            self.revoke(trial)
        self._listener.close()

    def _brief_all(self) -> None:
        for lease in list(self._leases.values()):
            self._brief(lease)

    def _brief(self, lease: Lease) -> None:
        """Send what has changed since the supervisor's plan was made."""
        with self._recorder.lock:
            for news in filter(None, [self._rules, self._interrupt]):
                if lease.wire and not lease.is_fetching:
                    lease.wire.try_send(news)

    def _accept(self) -> None:
        """Give each supervisor that connects a thread, until `close`. The listener's timeout lets this notice that."""
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                continue
            except OSError:
                time.sleep(0.05)  # It is being closed, or is out of descriptors until a supervisor leaves.
                continue
            threading.Thread(target=self._serve, args=(connection,), name="tunekit-lease", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """Admit one supervisor, and answer or record its messages until it leaves or its ticket is revoked."""
        with connection:
            if lease := self._admit(connection):
                wire = Wire(connection)
                with self._recorder.lock:
                    lease.wire = wire
                    wire.try_send(self._recorder.record.timings.copy())
                self._brief(lease)
                self._prepare_files(lease)
                while not wire.closed and not lease.revoked:
                    for message in wire.drain(1.0):
                        self._take(lease, wire, message)

    def _admit(self, connection: socket.socket) -> Lease | None:
        """Return the lease whose key the connection sends, if any. Nothing is unpickled before that."""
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
        """Give one message to the method that answers it, records it or transfers its files.

        Each is counted, since the driver gives up on a supervisor whose count stands still. A `Hello` from a process on
        this machine lets the driver also watch whether a signal has stopped that.
        """
        lease.messages += 1
        match message:
            case Heartbeat():
                self._on_heartbeat(lease, wire, message.vitals)
            case Hello():
                if (process := processes.find(message.pid)) and Hello.of(process) == message:
                    lease.suspension = processes.SuspensionWatch(process)
            case Chunk() | RequestFiles():
                self._transfer(lease, wire, message)
            case AskForPlaces() | AskAboutFault() | GiveBack():
                with self._recorder.lock:
                    if not lease.revoked:
                        self._answer_about_hardware(lease, wire, message)
            case _:
                with self._recorder.lock:
                    if not lease.revoked:
                        self._answer_or_record(lease, wire, message)

    def _on_heartbeat(self, lease: Lease, wire: Wire, vitals: Vitals | None) -> None:
        """Keep the vitals for the displays and the GPU queue, and answer with what all trials have taught the watchdog.

        If the user has stopped this one trial, its supervisor learns of that here.
        """
        if vitals:
            lease.vitals = vitals
            with self._recorder.lock:
                self._gpus.observe(lease.trial, vitals, time.monotonic())
        wire.try_send(self._recorder.record.timings.copy())
        if self._recorder.record.trials[lease.trial].is_told_to_stop:
            wire.try_send(Interrupt(_SECONDS_TO_STOP, prunes=True))

    def _answer_or_record(self, lease: Lease, wire: Wire, message: Ask | AskForRetries | AskForGpu | Event) -> None:
        """Answer a question, or write an event to the journal.

        An attempt that has ended gives back its share of a GPU.
        """
        match message:
            case Ask():
                self._answer(lease, wire)
            case AskForRetries():
                wire.try_send(RetriesAnswer(self._decider.retries_left(self._recorder.record.trials[lease.trial])))
            case AskForGpu():
                candidates = [(message.node, device) for device in message.devices]
                granted = self._gpus.request(lease.trial, candidates, message.alone, time.monotonic())
                if granted:
                    lease.place = next((place for place in lease.places if place.gpus == (granted[1],)), None)
                wire.try_send(GpuAnswer(granted[1] if granted else None))
            case _:
                self._recorder.append(message)
                if isinstance(message, AttemptStarted) and self._hardware:
                    self._hardware.stop_avoiding(lease.trial)
                if isinstance(message, AttemptEnded):
                    self._gpus.release(lease.trial, time.monotonic())

    def _answer_about_hardware(self, lease: Lease, wire: Wire, message: _AboutHardware) -> None:
        """Say where the trial may run or what follows its fault, or note that it is to run elsewhere."""
        hardware, trial = self._hardware, self._recorder.record.trials[lease.trial]
        assert hardware
        match message:
            case AskForPlaces():
                usable = hardware.usable(trial.id, message.places)
                lease.places, lease.place = message.places, next(iter(usable), None)
                wire.try_send(PlacesAnswer(usable))
            case AskAboutFault():
                assert lease.place is not None
                if message.names_the_hardware:
                    restarts = hardware.restarts_after_a_fault(trial, lease.place)
                else:
                    restarts = hardware.moves_after_a_failure(
                        trial, lease.place, message.may_be_the_machines, message.signature
                    )
                wire.try_send(FaultAnswer(restarts))
            case GiveBack():
                lease.is_given_back = True

    def _answer(self, lease: Lease, wire: Wire) -> None:
        """Send the decision on the trial. An error is kept in `failure`, since on this thread it would reach nobody."""
        trial = self._recorder.record.trials[lease.trial]
        lease.asked_after = trial.position
        try:
            wire.try_send(Answer(self._decider.decide(trial)))
        except Exception as error:  # noqa: BLE001 - a user's scheduler can raise anything, and the driver reports it
            self.failure = error

    def _send_files(self, lease: Lease, wire: Wire, files: TrialFiles) -> None:
        """Send the files of earlier attempts to a node that cannot see the search folder.

        Rules and interrupts are held back meanwhile, as sending one would block the driver, and so they follow at the
        end.
        """
        with self._recorder.lock:
            lease.is_fetching = True
        try:
            for chunk in files.own_files():
                lease.messages += wire.try_send(chunk)
        finally:
            lease.is_fetching = False
        self._brief(lease)

    def _prepare_files(self, lease: Lease) -> None:
        """Put a trial's files in order before it runs.

        A parent's files are copied to its unstarted forks before either goes on, so that they match the forks'
        checkpoint. If a kill has left a sandbox behind, what the trial made there is moved out, and the rest removed.
        The supervisor's first question waits for this.
        """
        folder, record = self._recorder.folder, self._recorder.record
        with self._recorder.lock:
            related = [fork for fork in record.forks if lease.trial in (fork.id, fork.parent)]
            unstarted = [fork for fork in related if fork.start and not (fork.attempts or fork.is_final)]
        try:
            with DISK.in_use():
                for fork in unstarted:
                    assert fork.parent is not None
                    with self._copying.setdefault(fork.id, threading.Lock()):
                        folder.copy_files(fork.parent, fork.id)
                if record.trials[lease.trial].attempts:
                    folder.workdir(lease.trial).take_files_out()
        except OSError as error:
            self.failure = TunekitError(f"cannot prepare the files of trial {lease.trial}: {error}")

    def _transfer(self, lease: Lease, wire: Wire, message: Chunk | RequestFiles) -> None:
        """Exchange files with a node that cannot see the search folder. If the disk fails, that ends the search."""
        files = TrialFiles(self._recorder.folder, lease.trial)
        try:
            if isinstance(message, RequestFiles):
                self._send_files(lease, wire, files)
                return
            with self._recorder.lock:
                if not lease.revoked:
                    files.deliver(message)
        except OSError as error:
            self.failure = TunekitError(f"cannot keep the files of trial {lease.trial}: {error}")
