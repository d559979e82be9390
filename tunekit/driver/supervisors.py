"""Watch the supervisors from the driver, and notice one that has frozen."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tunekit.basics.units import format_duration
from tunekit.control.server import ControlServer, Lease
from tunekit.model.limits import Decider
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.driver import Ticket
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.scheduling.hardware import Hardware
from tunekit.store.recorder import Recorder
from tunekit.system.clock import WatchClock
from tunekit.system.files import DISK

SUPERVISOR_SILENCE = 30.0
"""A supervisor sends a heartbeat twice a second, and every few seconds while it waits, as for a slow disk."""
WAIT_ON_A_CLUSTER = 1800.0
WAIT_IN_A_QUEUE = 24 * 3600.0

Request = Sequence[Mapping[str, float]]
"""The resources of one trial, as Ray's bundles. The first is for its supervisor and its attempt."""


def nothing_placed(wait: float) -> str:
    return f"Ray gave no trial its resources within {format_duration(wait)}"


@dataclass(eq=False)
class Slot:
    """A trial from the moment at which it is started until its supervisor has ended."""

    trial: TrialRecord
    request: Request
    last_heard: float
    lease: Lease | None = None
    """It has one once a supervisor has been given the trial."""
    messages_heard: int = 0
    killed_because: str | None = None

    def loss_message(self) -> str:
        """Say what became of a supervisor that never returned, for its trial's incident. Another machine is named."""
        supervisor = "its supervisor"
        if self.lease and self.lease.vitals and self.lease.vitals.host not in ("", socket.gethostname()):
            supervisor += f" on {self.lease.vitals.host}"
        if self.killed_because:
            return f"{supervisor} {self.killed_because}, and was killed"
        return f"{supervisor} died, or its node was lost"


class Supervisors:
    def __init__(
        self,
        recorder: Recorder,
        host: str,
        decider: Decider,
        gpus: GpuQueue | None = None,
        clock: WatchClock | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        self.server = ControlServer(recorder, host, decider, gpus, hardware)
        self.slots: dict[int, Slot] = {}
        """By the id of the trial."""
        self.clock = clock or WatchClock()
        self._folder = recorder.folder
        self._last_with_a_supervisor = self.clock.now()

    @property
    def unplaced_for(self) -> float:
        """How long trials have waited with none of them getting a supervisor."""
        return self.clock.now() - self._last_with_a_supervisor if self.slots else 0.0

    def add(self, trial: TrialRecord, request: Request = ()) -> Slot:
        slot = self.slots[trial.id] = Slot(trial, request, self.clock.now())
        return slot

    def holds(self, slot: Slot) -> bool:
        return self.slots.get(slot.trial.id) is slot

    def lease(self, slot: Slot) -> Ticket:
        """Return the ticket with which the slot's supervisor may write about its trial.

        An earlier supervisor that was given up for lost may still be alive, so its way to the trial's files is cut
        first.
        """
        self._folder.take_back_files(slot.trial.id)
        slot.lease, slot.last_heard = self.server.lease(slot.trial.id), self.clock.now()
        return slot.lease.ticket

    def remove(self, slot: Slot) -> None:
        del self.slots[slot.trial.id]
        self.server.revoke(slot.trial.id)

    def give_up_frozen_ones(self, has_a_supervisor: Callable[[Slot], bool]) -> list[Slot]:
        """Revoke the tickets of supervisors that have gone silent, and return their slots for the caller to kill.

        Without its ticket, one that wakes up later can no longer write about a trial that has been started again.
        """
        if self.server.failure:
            raise self.server.failure
        now, frozen = self.clock.now(), []
        for slot in self.slots.values():
            messages = slot.lease.messages if slot.lease else 0
            is_placed = has_a_supervisor(slot)
            if is_placed:
                self._last_with_a_supervisor = now
            # While the disk is slow, a supervisor's messages wait for the journal.
            if messages != slot.messages_heard or not is_placed or DISK.is_slow:
                slot.messages_heard, slot.last_heard = messages, now
            elif not slot.killed_because and (reason := _why_frozen(slot, now)):
                slot.killed_because = reason
                self.server.revoke(slot.trial.id)
                frozen.append(slot)
        return frozen

    def start_over(self) -> None:
        """Drop the last phase's slots and interrupt, and restart the wait for resources, for the search's next phase.

        Every supervisor of the last phase must have been killed.
        """
        for slot in list(self.slots.values()):
            self.remove(slot)
        self.server.resume()
        self._last_with_a_supervisor = self.clock.now()

    def close(self) -> None:
        self.server.close()


def _why_frozen(slot: Slot, now: float) -> str | None:
    """Return why the supervisor counts as frozen, in words for its trial's incident, or `None` if it does not."""
    if slot.lease and slot.lease.suspension and slot.lease.suspension.is_overdue(now):
        return "was stopped by a signal"
    if now - slot.last_heard > SUPERVISOR_SILENCE:
        return f"was silent for {format_duration(SUPERVISOR_SILENCE)}"
    return None
