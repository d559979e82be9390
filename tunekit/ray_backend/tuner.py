"""Let a `ray.tune.Tuner` place and queue the trials that the coordinator starts.

To Tune, a whole trial is one step of a supervisor's actor. Reports and decisions travel over the control socket.
"""

import contextlib
import math
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.schedulers import FIFOScheduler

from tunekit.ray_backend import ray_private
from tunekit.ray_backend.actor import SupervisorActor, packed
from tunekit.ray_backend.capacity import Capacity
from tunekit.ray_backend.cluster import Cluster
from tunekit.ray_backend.supervisors import Slot, Supervisors, nothing_placed
from tunekit.ray_backend.user_callbacks import UserCallbacks
from tunekit.scheduling.coordinator import Coordinator
from tunekit.scheduling.endings import Ending, disk_ending
from tunekit.spec.events import Warned
from tunekit.spec.units import format_duration
from tunekit.store import requests
from tunekit.store.cleaning import DiskForecast
from tunekit.store.recorder import Recorder
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.plan import INTERRUPT_SECONDS, Assignment, Interrupt, Plan
from tunekit.workspace.sources import edited_in_place

_SECONDS_TO_KILL = 2.0
_SECONDS_BETWEEN_REQUESTS = 0.1
_SECONDS_BEFORE_A_WARNING = 60.0
_NO_LIMIT = 1_000_000  # The searcher keeps the real limit, as it changes with the cluster.


class _Over(Exception):
    """Leaves Tune's loop without its closing snapshot and analysis, which grow with the trial count."""


class TuneLoop(tune.Callback):
    """`check_in` is called at each turn of Tune's loop, and gives an ending if the search was told to stop.
    `wait` is how long trials may wait while Ray places none of them.

    The control server's threads call the coordinator's `decide` under the recorder's lock, so calls that reach
    the scheduler take that lock too. `next_trial` does not, so that a slow sampler holds up no running trial.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        recorder: Recorder,
        plan: Plan,
        capacity: Capacity,
        cluster: Cluster | None,
        wait: float,
        check_in: Callable[[], Ending | None],
        callbacks: list[Any],
    ) -> None:
        self.capacity, self._cluster, self._wait = capacity, cluster, wait
        self.coordinator = coordinator
        self.supervisors = Supervisors(recorder, coordinator.decide, capacity.gpu_queue)
        self._recorder, self._disk = recorder, DiskForecast(recorder.folder)
        self._plan, self._rules, self._code = packed(plan), plan.rules, plan.code
        self._check_in = check_in
        self._callbacks = UserCallbacks(callbacks, lambda text: recorder.append(Warned(None, text, text)))
        self._tune_trials: list[Any] = []
        self._interrupted_for: Ending | None = None
        self._give_up_at, self._next_requests = math.inf, 0.0
        self._takes_workers, self._has_warned_of_the_wait = plan.placement.takes_workers, False

    def next_trial(self) -> TrialRecord | None:
        """The coordinator reads the running trials' records, which their supervisors' threads may be rewinding."""
        with self._recorder.lock:
            has_room = self.capacity.has_room([slot.request for slot in self.supervisors.slots.values()])
            return self.coordinator.next_trial() if has_room else None

    def run(self, scratch: Path) -> None:
        self._fit(scratch)
        while self.coordinator.begin_next_phase():
            self._interrupted_for, self._give_up_at = None, math.inf
            self.supervisors.start_over()
            self._fit(scratch)
        self.supervisors.close()
        self._callbacks.close(self._tune_trials)
        state, reason, message, _ = self.coordinator.ending
        self.coordinator.advance(self.supervisors.search_clock.now())  # Tune may have waited for an actor to start.
        self._recorder.end_search(state, reason, message, spent=self.coordinator.spent)

    def _fit(self, scratch: Path) -> None:
        tuner = tune.Tuner(
            tune.with_resources(SupervisorActor, self.capacity.request),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(self),
                scheduler=_Queue(self.supervisors),
                num_samples=-1,
                max_concurrent_trials=_NO_LIMIT,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: "trial",
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex[:8],
                storage_path=str(scratch),
                verbose=0,
                callbacks=[self],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        experiment = self.coordinator.experiment  # Actors are idle while a population waits, or a GPU is full.
        idle = self.capacity.trials if experiment.interval or experiment.resources.gpu == "pack" else 0
        with (
            contextlib.suppress(_Over),
            ray_private.without_tunes_overhead(),
            ray_private.keeping_idle_actors(self.capacity.request, idle),
        ):
            if self.coordinator.has_work:
                tuner.fit()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tuner pickles its configuration, for a restore that is never used.

    def setup(self, **info: Any) -> None:
        self._callbacks.call("setup", **info)

    def on_trial_start(self, trial: Any, **info: Any) -> None:
        self._tune_trials = info["trials"]
        self._callbacks.call("on_trial_start", trial=trial, **info)
        if self._code.project and (edited := edited_in_place(self._code.project)):
            message = f"{edited} changed, and under `workdir: project` later trials would run that edit"
            self.coordinator.end_early(
                Ending("aborted", "code_edited", f"{message}; undo it, or resume with --code new")
            )
        slot = self.supervisors.slots.get(trial.trial_id)
        if slot and not self.coordinator.early_ending:
            ticket, record = self.supervisors.lease(slot).ticket, slot.trial
            if cluster := self._cluster:
                self.capacity.take_census()  # The actor may be on a node that has just joined.
                cluster.ask_new_nodes()
            config = cloudpickle.dumps(self.coordinator.config_of(record))
            answers = cluster.answers if cluster else {}
            assignment = Assignment(record, config, has_gpu="GPU" in slot.request.required_resources)
            ray_private.actor_of(trial).assign.remote(self._plan, assignment, ticket, answers)

    def on_trial_complete(self, trial: Any, **info: Any) -> None:
        if slot := self._remove(trial, info):
            with self._recorder.lock:
                self.coordinator.returned(slot.trial)
            if slot.trial.is_final and (warning := self._disk.warning_after(slot.trial, self.coordinator.trials_left)):
                self._recorder.append(Warned(None, "disk", warning))
        self._callbacks.call("on_trial_complete", trial=trial, **info)

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        if slot := self._remove(trial, info):
            error = ray_private.error_of(trial)
            with self._recorder.lock:
                if isinstance(error, RayTaskError):
                    self.coordinator.lost(slot.trial, "crashed", f"its supervisor failed: {error.cause}", str(error))
                else:
                    self.coordinator.lost(slot.trial, "node_lost", slot.loss_message())
        self._callbacks.call("on_trial_error", trial=trial, **info)

    def on_step_end(self, **info: Any) -> None:
        coordinator, supervisors = self.coordinator, self.supervisors
        coordinator.end_early(self._check_in())
        if supervisors.clock.now() >= self._next_requests:
            self._next_requests = supervisors.clock.now() + _SECONDS_BETWEEN_REQUESTS
            requests.serve(self._recorder.folder, self._carry_out)
        if self._cluster and (problem := self._cluster.problem()):
            if self._takes_workers:  # That worker leaves by itself.
                self._recorder.append(Warned(None, "unfit_worker", f"{problem.message}; {problem.fix}"))
            else:
                coordinator.end_early(Ending("aborted", "unfit_node", f"{problem.message}; {problem.fix}"))
        coordinator.end_early(disk_ending(self._recorder.failure))
        with self._recorder.lock:  # A supervisor's thread may be rewinding a trial whose score this reads.
            coordinator.advance(supervisors.search_clock.now())
        supervisors.watch(self.capacity.nodes if self._cluster else ())
        for slot in supervisors.slots.values():
            self._follow(slot, info)
        if not coordinator.early_ending:
            self._watch_the_queue()
        if (ending := coordinator.early_ending) and ending != self._interrupted_for:
            shutdown = coordinator.experiment.watchdog.shutdown
            seconds = shutdown if ending.state == "finished" else min(INTERRUPT_SECONDS, shutdown)
            self._interrupted_for = ending
            longest = max(seconds, ending.seconds_to_save) + _SECONDS_TO_KILL
            self._give_up_at = min(self._give_up_at, supervisors.clock.now() + longest)
            supervisors.server.interrupt(Interrupt(seconds, ending.seconds_to_save))
        is_busy = any(slot.lease or not ending for slot in supervisors.slots.values())
        if not (is_busy or coordinator.has_work) or supervisors.clock.now() > self._give_up_at:
            supervisors.kill_all()
            raise _Over

    def _watch_the_queue(self) -> None:
        supervisors, patience = self.supervisors, min(_SECONDS_BEFORE_A_WARNING, self._wait / 2)
        if supervisors.unplaced_for > self._wait:
            waiting = [each.trial for key in list(supervisors.slots) if (each := supervisors.remove(key))]
            with self._recorder.lock:
                self.coordinator.unschedulable(waiting, nothing_placed(self._wait))
        elif supervisors.unplaced_for > patience and self._cluster and not self._has_warned_of_the_wait:
            self._has_warned_of_the_wait = True
            fix = "run `tunekit worker` on a machine that has them" if self._takes_workers else "free or add some"
            message = f"{nothing_placed(patience)}; {fix}, or the search ends after {format_duration(self._wait)}"
            self._recorder.append(Warned(None, "unplaced", message))

    def _carry_out(self, verb: str, argument: Any) -> str:
        coordinator = self.coordinator
        with self._recorder.lock:
            if verb != "set":
                return coordinator.add(argument) if verb == "add" else coordinator.stop(argument)
            answer = coordinator.change(argument)
        self.supervisors.server.replace_rules(self._rules.as_set_in(coordinator.experiment))
        self.capacity.wanted = coordinator.experiment.concurrency
        if (self.capacity.wanted or 0) > self.capacity.trials:
            answer += f" The resources allow {self.capacity.trials} at once."
        return answer

    def _remove(self, trial: Any, info: dict[str, Any]) -> Slot | None:
        if slot := self.supervisors.remove(trial.trial_id):
            self._follow(slot, info)
        return slot

    def _follow(self, slot: Slot, info: dict[str, Any]) -> None:
        given, slot.results = slot.results, max(slot.results, slot.lease.asked_after if slot.lease else 0)
        with self._recorder.lock:
            self.capacity.gpu_need.note(slot.trial)
            self._callbacks.give_results(slot.trial, given, slot.results, slot.tune_trial, **info)


class _Searcher(tune.search.Searcher):
    def __init__(self, loop: TuneLoop) -> None:
        super().__init__()
        self._loop = loop

    def set_search_properties(self, metric: str | None, mode: str | None, config: Any, **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        supervisors = self._loop.supervisors
        trial = self._loop.next_trial()
        if trial is None:
            # While trials run, one may yet be requeued. With none, `None` would block Tune for ten minutes.
            return None if supervisors.slots else self.FINISHED
        supervisors.add(trial_id, trial).request = self._loop.capacity.request_of(trial)
        return trial.config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The coordinator tells the sampler, from the journal's record of the trial."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """The journal is the saved state."""


class _Queue(FIFOScheduler):
    """Tune's own FIFO scheduler walks through every trial that has ended to find the next one."""

    def __init__(self, supervisors: Supervisors) -> None:
        super().__init__()
        self._slots = supervisors.slots

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        slot = self._slots[trial.trial_id]
        slot.tune_trial, trial.placement_group_factory = trial, slot.request

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        waiting = (slot.tune_trial for slot in self._slots.values())
        return next((trial for trial in waiting if trial and trial.status == "PENDING"), None)
