"""The supervisor's end of its socket to the driver."""

import socket
import threading
import time
from typing import Any

import psutil

from tunekit.basics.errors import TunekitError
from tunekit.control.file_transfer import Chunk, FileSender, RequestFiles
from tunekit.model.events import AttemptEnded, Decision, Event
from tunekit.model.limits import TrialLimits
from tunekit.model.place import Place
from tunekit.model.trial_record import TrialRecord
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
from tunekit.protocol.uplink import Interrupt, Uplink
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Vitals
from tunekit.system import processes
from tunekit.system.clock import Deadline
from tunekit.system.wire import Readable, Wire, WireClosed

# A shared disk can hold up the supervisor's log, or the driver's journal, for minutes.
_LONGEST_WAIT = 1800.0
_SECONDS_BETWEEN_SIGNS = 5.0


class DriverUplink(Uplink):
    """Its methods raise `WireClosed` once the driver is gone or has revoked the ticket, which ends the trial."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__()
        connection = socket.create_connection(ticket.address, timeout=30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ticket.key)
        self._wire = Wire(connection)
        self._wire.send(Hello.of(psutil.Process()))
        self.is_search_ending = False
        self.can_move = ticket.can_move
        self._answers: list[Any] = []
        self._sender: FileSender | None = None
        self._last_heartbeat, self._closing = time.monotonic(), threading.Event()
        threading.Thread(target=self._show_life, name="tunekit-heartbeat", daemon=True).start()

    def start_file_sender(self, local_copy: SearchFolder, trial: int) -> None:
        """Fetch the files of earlier attempts into `local_copy`, and from now on send the driver what changes there.

        This is for a node that cannot see the search folder. It returns once those files are here.
        """
        self._sender = FileSender(local_copy, trial, self._wire.send)
        self._wire.send(RequestFiles())
        self.wait_for_the_driver()

    def sources(self) -> list[Readable]:
        return [self._wire]

    def listen(self, seconds: float = 0.0) -> None:
        """Bring `timings`, `rules` and `interrupt` up to date from the driver's messages, waiting up to `seconds`.

        Answers are queued for `_answer_to`, and files of earlier attempts are written to this node. A SIGTERM to this
        process, as when Slurm preempts the job, counts as an interrupt too, so that the trial saves in time.
        """
        if processes.take_blocked_sigterm():
            self.is_preempted = True
            seconds_to_save = self.rules.watchdog.sigterm if self.rules else 0
            self.interrupt = self.interrupt or Interrupt(seconds_to_save=seconds_to_save)
        for message in self._wire.drain(seconds):
            if isinstance(message, Interrupt):
                self._on_interrupt(message)
            elif isinstance(message, Rules):
                self.rules = message
            elif isinstance(message, Answer | FaultAnswer | GpuAnswer | PlacesAnswer | RetriesAnswer):
                self._answers.append(message)
            elif isinstance(message, Chunk) and self._sender:
                self._sender.deliver(message)
            else:
                self.timings = message
        if self._wire.closed:
            raise WireClosed("the driver is gone")

    def _on_interrupt(self, interrupt: Interrupt) -> None:
        """The end of the search overrules a stop of this one trial, and not the other way round."""
        if not interrupt.prunes:
            self.is_search_ending, self.interrupt = True, interrupt
        elif self.interrupt is None:
            self.interrupt = interrupt

    def send(self, event: Event) -> None:
        """Send the event to the driver, which writes it to the journal. This does not wait for that.

        An attempt's end follows its last files, so that the driver has those once the end is recorded.
        """
        if self._sender and isinstance(event, AttemptEnded):
            self._sender.send_changes(with_files=True)
        self._wire.send(event)

    def heartbeat(self, vitals: Vitals | None = None) -> None:
        """Show the driver that this supervisor is alive, as it kills one that falls silent, and then `listen`.

        On a node that cannot see the search folder, this also sends the trial's new output.
        """
        if self._sender:
            self._sender.send_changes()
        self._last_heartbeat = time.monotonic()
        self._wire.send(Heartbeat(vitals))
        self.listen()

    def ask(self, trial: TrialRecord, limits: TrialLimits) -> Decision:
        """Return the driver's decision, which comes only once the journal has all the events that were sent before.

        The driver goes by its own record and limits, so the arguments serve only the uplinks that have no driver.
        """
        answer: Answer = self._answer_to(Ask())
        return answer.decision

    def retries_left(self, trial: TrialRecord, limits: TrialLimits) -> int:
        """Return how many retries the trial has left. The driver goes by its own record, and needs no arguments."""
        answer: RetriesAnswer = self._answer_to(AskForRetries())
        return answer.left

    def wait_for_the_driver(self) -> None:
        """Return once it has dealt with everything that was sent before."""
        self._answer_to(Ask())

    def usable_places(self, places: list[Place]) -> list[Place]:
        """Return those of the places that the driver has not set aside, or sent this trial away from."""
        if not self.can_move:
            return places
        answer: PlacesAnswer = self._answer_to(AskForPlaces(places))
        return answer.places

    def restarts_after_a_hardware_error(self, trial: TrialRecord) -> bool:
        if not self.can_move:
            return super().restarts_after_a_hardware_error(trial)
        answer: FaultAnswer = self._answer_to(AskAboutFault(names_the_hardware=True))
        return answer.restarts

    def moves_after_a_failure(self, may_be_the_machines: bool, signature: str) -> bool:
        if not self.can_move:
            return False
        answer: FaultAnswer = self._answer_to(AskAboutFault(False, may_be_the_machines, signature))
        return answer.restarts

    def give_back(self) -> None:
        self._wire.send(GiveBack())
        self.has_given_back = True

    def ask_for_gpu(self, node: str, devices: tuple[str, ...], alone: bool) -> str | None:
        """Return the device that the driver gives the next attempt, or `None` if that must wait for its turn."""
        answer: GpuAnswer = self._answer_to(AskForGpu(node, devices, alone))
        return answer.device

    def _answer_to(self, question: object) -> Any:
        """Send the question and wait for its answer. Meanwhile, `listen` keeps the interrupt and the rules current."""
        self._wire.send(question)
        deadline = Deadline(_LONGEST_WAIT)
        while not self._answers:
            self.listen(0.5)
            if deadline.passed:
                raise TunekitError(f"the driver has not answered for {deadline.seconds:.0f} s")
        return self._answers.pop()

    def close(self) -> None:
        self._closing.set()
        self._wire.close()

    def _show_life(self) -> None:
        """Send heartbeats from a thread while the supervisor is held up, as by a slow disk, but not for ever."""
        while not self._closing.wait(_SECONDS_BETWEEN_SIGNS):
            if _SECONDS_BETWEEN_SIGNS < time.monotonic() - self._last_heartbeat < _LONGEST_WAIT:
                self._wire.try_send(Heartbeat(None))
