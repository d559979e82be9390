"""Watch the supervisors from the driver."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from tunekit.engine.channel import Hub, Lease
from tunekit.engine.ray_private import actor_of
from tunekit.spec.units import format_duration
from tunekit.store.live import LIVE, Live
from tunekit.store.recorder import Recorder
from tunekit.store.records import TrialRecord
from tunekit.system.clock import WatchClock

# A supervisor pulses twice a second, except while it takes stacks or kills, each of which is bounded.
SUPERVISOR_SILENCE = 30.0
WAIT_ON_A_CLUSTER = 1800.0
_LIVE_SECONDS = 0.5


def nothing_placed(wait: float) -> str:
    return f"Ray gave no trial its resources within {format_duration(wait)}"


@dataclass
class Seat:
    """A trial that Tune has been given."""

    trial: TrialRecord
    heard: float
    lease: Lease | None = None
    tune_trial: Any = None
    messages: int = 0
    killed_because: str | None = None


def _why_frozen(seat: Seat, now: float) -> str | None:
    if seat.lease and seat.lease.stop_watch and seat.lease.stop_watch.is_overdue(now):
        return "was stopped by a signal"
    return f"was silent for {format_duration(SUPERVISOR_SILENCE)}" if now - seat.heard > SUPERVISOR_SILENCE else None


class Roster:
    def __init__(self, recorder: Recorder) -> None:
        self.hub = Hub(recorder, ray.util.get_node_ip_address())
        self.seats: dict[str, Seat] = {}
        self.clock = WatchClock()
        self._recorder = recorder
        self._next_live = 0.0
        self._last_with_a_supervisor = 0.0

    def add(self, tune_id: str, trial: TrialRecord) -> Seat:
        seat = self.seats[tune_id] = Seat(trial, self.clock.now())
        return seat

    def lease(self, seat: Seat) -> Lease:
        self._recorder.folder.take_back_files(seat.trial.id)
        seat.lease, seat.heard = self.hub.lease(seat.trial.id), self.clock.now()
        return seat.lease

    def remove(self, tune_id: str) -> Seat | None:
        if seat := self.seats.pop(tune_id, None):
            self.hub.revoke(seat.trial.id)
        return seat

    def watch(self) -> None:
        """Kill supervisors that have gone silent; Tune then reports their trials as errors."""
        now = self.clock.now()
        for seat in self.seats.values():
            messages = seat.lease.messages if seat.lease else 0
            actor = seat.tune_trial and actor_of(seat.tune_trial)
            if messages != seat.messages or not actor:
                seat.messages, seat.heard = messages, now
            elif not seat.killed_because and (reason := _why_frozen(seat, now)):
                seat.killed_because = reason
                self.hub.revoke(seat.trial.id)
                ray.kill(actor)
            if actor:
                self._last_with_a_supervisor = now
        if now >= self._next_live:
            self._next_live = now + _LIVE_SECONDS
            with suppress(OSError):  # Only a hint; the journal's writer reports a full disk.
                LIVE.write(self._recorder.folder.live, Live(time.time(), self.hub.vitals()))

    @property
    def unscheduled_for(self) -> float:
        """How long trials have waited with none of them getting a supervisor."""
        return self.clock.now() - self._last_with_a_supervisor if self.seats else 0.0

    def close(self) -> None:
        self.hub.close()
        self._recorder.folder.live.unlink(missing_ok=True)

    def kill_all(self) -> None:
        for seat in self.seats.values():
            if actor := seat.tune_trial and actor_of(seat.tune_trial):
                ray.kill(actor)
