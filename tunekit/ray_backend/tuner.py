"""Run an coordinator on a `ray.tune.Tuner`: its searcher, its scheduler and its callback."""

import contextlib
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from tunekit.ray_backend.actor import SupervisorActor, packed
from tunekit.ray_backend.cluster import Capacity
from tunekit.ray_backend.ray_private import actor_of, without_actor_environment, without_callback_census
from tunekit.ray_backend.supervisors import Slot, Supervisors, nothing_placed
from tunekit.scheduling.coordinator import Coordinator
from tunekit.scheduling.endings import Ending
from tunekit.spec.events import SearchEnded
from tunekit.store.recorder import Recorder
from tunekit.supervision.plan import Plan

INTERRUPT_SECONDS = 3.0
_SECONDS_TO_KILL = 2.0
_SECONDS_TO_SWEEP = 30.0
_MORE_THAN_ANY_ROOM = 1_000_000  # The searcher keeps the limit, as it changes with the cluster.


class _Over(Exception):
    """Leaves Tune's loop without its closing snapshot and analysis, which grow with the trial count."""


class TuneLoop(tune.Callback):
    """`check_in` is called at each turn of Tune's loop, and gives an ending if the search was told to stop."""

    def __init__(
        self,
        coordinator: Coordinator,
        recorder: Recorder,
        plan: Plan,
        wait: float,
        check_in: Callable[[], Ending | None],
        room: Capacity,
    ) -> None:
        self.room = room
        self.coordinator = coordinator
        self.supervisors = Supervisors(recorder)
        self.before_end: Callable[[], object] = lambda: None
        self._recorder = recorder
        self._plan = packed(plan)
        self._shutdown = plan.rules.watchdog.shutdown
        self._wait = wait
        self._check_in = check_in
        self._cut_for: Ending | None = None
        self._give_up_at = float("inf")
        self._ended = False

    def run(self, resources: Any, scratch: Path, callbacks: list[Any]) -> None:
        tuner = tune.Tuner(
            tune.with_resources(SupervisorActor, resources),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(self),
                scheduler=_Scheduler(self),
                num_samples=-1,
                max_concurrent_trials=_MORE_THAN_ANY_ROOM,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: "trial",
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex[:8],
                storage_path=str(scratch),
                verbose=0,
                callbacks=[self, *callbacks],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        with contextlib.suppress(_Over), without_callback_census(), without_actor_environment():
            if self.coordinator.has_work:
                tuner.fit()
        self._end()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tuner pickles its configuration, for a restore that is never used.

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        slot = self.supervisors.slots.get(trial.trial_id)
        if slot and not self.coordinator.cut_short:
            ticket = self.supervisors.lease(slot).ticket
            if cluster := self.room.cluster:
                cluster.take_census()  # The actor may be on a node that has just joined.
            answers = cluster.answers if cluster else {}
            actor_of(trial).assign.remote(self._plan, self.coordinator.assignment(slot.trial), ticket, answers)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if slot := self.supervisors.remove(trial.trial_id):
            self.coordinator.returned(slot.trial)
            if not slot.trial.is_final and not self.coordinator.cut_short:
                self.coordinator.lost(slot.trial, "node_lost", "its supervisor gave it up before its end")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if slot := self.supervisors.remove(trial.trial_id):
            error = trial.get_pickled_error()
            if isinstance(error, RayTaskError):
                self.coordinator.lost(slot.trial, "crashed", f"its supervisor failed: {error.cause}", str(error))
            else:
                self.coordinator.lost(slot.trial, "node_lost", loss_message(slot))

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        coordinator, supervisors = self.coordinator, self.supervisors
        coordinator.cut(self._check_in())
        if self.room.cluster and (problem := self.room.cluster.problem()):
            coordinator.cut(Ending("aborted", "unfit_node", f"{problem.message}; {problem.fix}"))
        coordinator.review()
        supervisors.watch()
        if supervisors.unscheduled_for > self._wait and not coordinator.cut_short:
            waiting = [slot.trial for key in list(supervisors.slots) if (slot := supervisors.remove(key))]
            coordinator.unschedulable(waiting, nothing_placed(self._wait))
        if (ending := coordinator.cut_short) and ending != self._cut_for:
            seconds = self._shutdown if ending.state == "finished" else min(INTERRUPT_SECONDS, self._shutdown)
            self._cut_for = ending
            self._give_up_at = min(self._give_up_at, supervisors.clock.now() + seconds + _SECONDS_TO_KILL)
            supervisors.server.interrupt(seconds)
        is_busy = any(slot.lease or not ending for slot in supervisors.slots.values())
        if not (is_busy or coordinator.has_work) or supervisors.clock.now() > self._give_up_at:
            supervisors.kill_all()
            self._end()
            raise _Over

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self.supervisors.close()
            self.before_end()
            ending = self.coordinator.ending
            if ending.state != "interrupted":  # That must be quick, and the resume will sweep.
                self._recorder.sweep_storage(_SECONDS_TO_SWEEP)
            self._recorder.append(
                SearchEnded(ending.state, ending.reason, ending.message, round(self.coordinator.spent, 3))
            )
            self._recorder.close()


def loss_message(slot: Slot) -> str:
    host = slot.lease and slot.lease.vitals and slot.lease.vitals.host
    supervisor = "its supervisor" + (f" on {host}" if host and host != socket.gethostname() else "")
    if slot.killed_because:
        return f"{supervisor} {slot.killed_because}, and was killed"
    return f"{supervisor} died, or its node was lost"


class _Searcher(tune.search.Searcher):
    def __init__(self, loop: TuneLoop) -> None:
        super().__init__()
        self._loop = loop

    def set_search_properties(self, metric: str | None, mode: str | None, config: Any, **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        supervisors = self._loop.supervisors
        has_room = len(supervisors.slots) < self._loop.room.trials
        trial = self._loop.coordinator.next_trial() if has_room else None
        if trial is None:
            # While trials run, one may yet be requeued. With none, `None` would block Tune for ten minutes.
            return None if supervisors.slots else self.FINISHED
        supervisors.add(trial_id, trial)
        return trial.config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The loop tells the sampler, from the journal's record of the trial."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """The journal is the saved state."""


class _Scheduler(FIFOScheduler):
    def __init__(self, loop: TuneLoop) -> None:
        super().__init__()
        self._loop = loop

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._loop.supervisors.slots[trial.trial_id].tune_trial = trial

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        slot = self._loop.supervisors.slots.get(trial.trial_id)
        if slot and self._loop.coordinator.pruner.judge(slot.trial) is not None:
            actor_of(trial).prune.remote()
        # Even a pruned trial goes on in Tune's eyes, until its `finally` blocks and summary are done.
        return TrialScheduler.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """As FIFO does, but without walking through every trial that has ended."""
        waiting = (slot.tune_trial for slot in self._loop.supervisors.slots.values())
        return next((trial for trial in waiting if trial and trial.status == "PENDING"), None)
