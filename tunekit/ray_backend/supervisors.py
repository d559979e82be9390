"""Watch the supervisors from the driver."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from tunekit.control.server import ControlServer, Lease
from tunekit.ray_backend.ray_private import actor_of
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.spec.events import Decision
from tunekit.spec.units import format_duration
from tunekit.store.live import LIVE, Live, Machine, Vitals
from tunekit.store.recorder import Recorder
from tunekit.store.trial_record import TrialRecord
from tunekit.system.clock import WatchClock
from tunekit.system.files import DISK

# A supervisor sends a heartbeat twice a second, and every few seconds while it waits, as for a slow disk.
SUPERVISOR_SILENCE = 30.0
WAIT_ON_A_CLUSTER = 1800.0
_LIVE_SECONDS = 0.5


def nothing_placed(wait: float) -> str:
    return f"Ray gave no trial its resources within {format_duration(wait)}"


@dataclass
class Slot:
    """A trial that Tune has been given."""

    trial: TrialRecord
    heard: float
    lease: Lease | None = None
    tune_trial: Any = None
    request: Any = None
    """What it reserves."""
    messages: int = 0
    killed_because: str | None = None
    results: float = 0
    """The last position that the user's callbacks were given."""

    def loss_message(self) -> str:
        host = self.lease and self.lease.vitals and self.lease.vitals.host
        supervisor = "its supervisor" + (f" on {host}" if host and host != socket.gethostname() else "")
        if self.killed_because:
            return f"{supervisor} {self.killed_because}, and was killed"
        return f"{supervisor} died, or its node was lost"


def _why_frozen(slot: Slot, now: float) -> str | None:
    if slot.lease and slot.lease.suspension and slot.lease.suspension.is_overdue(now):
        return "was stopped by a signal"
    return f"was silent for {format_duration(SUPERVISOR_SILENCE)}" if now - slot.heard > SUPERVISOR_SILENCE else None


def _machine(node: Mapping[str, Any], vitals: Mapping[int, Vitals]) -> Machine:
    trials = [trial for trial, each in vitals.items() if each.node == node["NodeID"]]
    cpus, gpus = (node["Resources"].get(name, 0) for name in ("CPU", "GPU"))
    return Machine(node["NodeManagerHostname"], node["NodeManagerAddress"], cpus, gpus, trials)


class Supervisors:
    def __init__(
        self,
        recorder: Recorder,
        decide: Callable[[TrialRecord], Decision] = lambda trial: "go",
        gpus: GpuQueue | None = None,
    ) -> None:
        self.server = ControlServer(recorder, ray.util.get_node_ip_address(), decide, gpus)
        self.slots: dict[str, Slot] = {}
        self.clock = WatchClock()
        self.search_clock = WatchClock(longest_gap=30.0)  # A slow sampler's time counts towards the budget.
        self._recorder = recorder
        self._next_live = 0.0
        self._last_with_a_supervisor = 0.0

    def add(self, tune_id: str, trial: TrialRecord) -> Slot:
        slot = self.slots[tune_id] = Slot(trial, self.clock.now(), results=trial.position)
        return slot

    def lease(self, slot: Slot) -> Lease:
        self._recorder.folder.take_back_files(slot.trial.id)
        slot.lease, slot.heard = self.server.lease(slot.trial.id), self.clock.now()
        return slot.lease

    def remove(self, tune_id: str) -> Slot | None:
        if slot := self.slots.pop(tune_id, None):
            self.server.revoke(slot.trial.id)
        return slot

    def watch(self, nodes: Sequence[Mapping[str, Any]] = ()) -> None:
        """Kill supervisors that have gone silent; Tune then reports their trials as errors."""
        if self.server.failure:
            raise self.server.failure
        now = self.clock.now()
        for slot in self.slots.values():
            messages = slot.lease.messages if slot.lease else 0
            actor = slot.tune_trial and actor_of(slot.tune_trial)
            if messages != slot.messages or not actor or DISK.is_slow:  # Its messages wait for the journal.
                slot.messages, slot.heard = messages, now
            elif not slot.killed_because and (reason := _why_frozen(slot, now)):
                slot.killed_because = reason
                self.server.revoke(slot.trial.id)
                ray.kill(actor)
            if actor:
                self._last_with_a_supervisor = now
        if now >= self._next_live:
            self._next_live = now + _LIVE_SECONDS
            with suppress(OSError):  # Only a hint; the journal's writer reports a full disk.
                vitals = self.server.vitals()
                machines = [_machine(node, vitals) for node in nodes]
                LIVE.write(self._recorder.folder.live, Live(time.time(), vitals, machines))

    @property
    def unplaced_for(self) -> float:
        """How long trials have waited with none of them getting a supervisor."""
        return self.clock.now() - self._last_with_a_supervisor if self.slots else 0.0

    def start_over(self) -> None:
        """For another Tuner, once every supervisor of the last has been killed."""
        for tune_id in list(self.slots):
            self.remove(tune_id)
        self.server.resume()
        self._last_with_a_supervisor = self.clock.now()

    def close(self) -> None:
        self.server.close()
        self._recorder.folder.live.unlink(missing_ok=True)

    def kill_all(self) -> None:
        for slot in self.slots.values():
            if actor := slot.tune_trial and actor_of(slot.tune_trial):
                ray.kill(actor)
