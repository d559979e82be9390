"""The backend that ships: a `ray.tune.Tuner` places and queues the trials that the search's loop starts.

To Tune, a whole trial is one step of a supervisor's actor. Reports and decisions travel over the control socket, since
Tune carries a result only when a step ends, and a hung trial never ends one.
"""

import contextlib
import time
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.schedulers import FIFOScheduler

from tunekit.basics.errors import Problem
from tunekit.driver.backend import Ended, Loop, Node
from tunekit.driver.supervisors import Request, Slot
from tunekit.model.events import Position, Warned
from tunekit.ray_backend import ray_private, ray_start
from tunekit.ray_backend.actor import SupervisorActor, packed
from tunekit.ray_backend.cluster import Cluster
from tunekit.ray_backend.user_callbacks import UserCallbacks

_SECONDS_BETWEEN_IDLE_TURNS = 0.1
_NO_LIMIT = 1_000_000
"""The search's loop keeps the real limit of concurrent trials, as that changes with the cluster."""


class _Over(Exception):
    """This leaves Tune's loop without its closing snapshot and analysis, which grow with the number of trials."""


@dataclass
class _Queued:
    """A slot that Tune has been given."""

    slot: Slot
    results_given: Position
    """The last position that the user's callbacks have been given."""
    tune_trial: Any = None


class TuneBackend(tune.Callback):
    """Implements `Backend`. Tune calls the `on_...` methods from inside its own loop."""

    def __init__(self, scratch: Path, request: Request, cluster: Cluster | None, callbacks: list[Any]) -> None:
        """`request` is what most trials ask for. `cluster` is `None` if the Ray has only this machine."""
        self.host, self.has_other_nodes = ray.util.get_node_ip_address(), cluster is not None
        self.unsuggested: deque[Slot] = deque()
        """The slots that have been started, and that Tune has not yet asked for."""
        self.queued: dict[str, _Queued] = {}
        """By the id of Tune's trial."""
        self._scratch, self._request, self._cluster = scratch, _as_tunes(request), cluster
        self._own_node = () if cluster else ray_start.living_nodes()
        self._callbacks = UserCallbacks(callbacks, lambda text: self._loop.recorder.append(Warned(None, text, text)))
        self._ended: list[Ended] = []
        self._tune_trials: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A Tuner pickles its configuration, for a restore that is never used.

    def nodes(self) -> Sequence[Node]:
        return self._cluster.nodes if self._cluster else self._own_node

    def run(self, loop: Loop) -> None:
        """Call `loop.turn` until it returns false, which ends one phase of the search.

        Tune only runs inside `Tuner.fit`, so its steps turn the loop. The first turn comes before that, so that Tune
        finds trials waiting, and a phase with none needs no Tuner. A Tuner ends once it has no trial, which also
        happens while the search waits for healthy hardware. Another one then takes the later trials.
        """
        self._loop, self._plan = loop, packed(loop.plan)
        self.unsuggested.clear()
        self.queued.clear()
        with contextlib.suppress(_Over):
            while loop.turn():
                if not self.unsuggested:
                    time.sleep(_SECONDS_BETWEEN_IDLE_TURNS)
                    continue
                with (
                    ray_private.without_tunes_overhead(),
                    ray_private.keeping_idle_actors(self._request, loop.supervisors_to_keep),
                ):
                    self._tuner().fit()

    def start(self, slot: Slot) -> None:
        self.unsuggested.append(slot)

    def has_a_supervisor(self, slot: Slot) -> bool:
        return self._actor_of(slot) is not None

    def poll(self) -> list[Ended | Problem]:
        """Hand the loop the slots whose end Tune has announced since the last call, and any node that is unfit."""
        news: list[Ended | Problem] = [*self._ended]
        self._ended.clear()
        if self._cluster and (problem := self._cluster.problem()):
            news.append(problem)
        return news

    def kill(self, slot: Slot) -> None:
        if actor := self._actor_of(slot):
            ray.kill(actor)

    def close(self) -> None:
        self._callbacks.close(self._tune_trials)

    def setup(self, **info: Any) -> None:
        self._callbacks.call("setup", **info)

    def on_trial_start(self, trial: Any, **info: Any) -> None:
        """Send a trial's actor its work, now that Tune has found it one. A trial that is no longer wanted gets none."""
        self._tune_trials = info["trials"]
        self._callbacks.call("on_trial_start", trial=trial, **info)
        if work := self._loop.assign(self.queued[trial.trial_id].slot):
            if self._cluster:
                self._cluster.take_census()  # The actor may be on a node that has just joined.
                self._cluster.ask_new_nodes()
            node_checks = self._cluster.answers if self._cluster else {}
            ray_private.actor_of(trial).assign.remote(self._plan, *work, node_checks)

    def on_trial_complete(self, trial: Any, **info: Any) -> None:
        """Queue the end of a supervisor that has returned for `poll`, and pass the news on to the user's callbacks."""
        if slot := self._dequeue(trial, info):
            self._ended.append(Ended(slot))
        self._callbacks.call("on_trial_complete", trial=trial, **info)

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        """Queue the end of a supervisor that has raised an error, or whose actor or node is lost, for `poll`.

        An error of the training code never gets here, as the supervisor handles that.
        """
        if slot := self._dequeue(trial, info):
            error = ray_private.error_of(trial)
            if isinstance(error, RayTaskError):
                self._ended.append(Ended(slot, error=str(error.cause) or repr(error.cause), stack=str(error)))
            else:
                self._ended.append(Ended(slot, is_lost=True))
        self._callbacks.call("on_trial_error", trial=trial, **info)

    def on_step_end(self, **info: Any) -> None:
        """Turn the search's loop. This is its only chance to run while `Tuner.fit` has the thread."""
        for queued in self.queued.values():
            self._give_new_results(queued, info)
        if not self._loop.turn():
            raise _Over

    def _tuner(self) -> tune.Tuner:
        """Return a Tuner that only places trials. The search's loop chooses, limits, prunes and records them."""
        return tune.Tuner(
            tune.with_resources(SupervisorActor, self._request),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(self),
                scheduler=_Queue(self),
                num_samples=-1,
                max_concurrent_trials=_NO_LIMIT,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: "trial",
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex[:8],
                storage_path=str(self._scratch),
                verbose=0,
                callbacks=[self],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )

    def _actor_of(self, slot: Slot) -> Any:
        """Return the actor that supervises the slot's trial, or `None` while Tune has not placed it."""
        for queued in self.queued.values():
            if queued.slot is slot and queued.tune_trial:
                return ray_private.actor_of(queued.tune_trial)
        return None

    def _dequeue(self, trial: Any, info: dict[str, Any]) -> Slot | None:
        """Forget a trial that Tune has ended, and return its slot. The user's callbacks first get its last results."""
        queued = self.queued.pop(trial.trial_id, None)
        if queued is None:
            return None
        self._give_new_results(queued, info)
        return queued.slot

    def _give_new_results(self, queued: _Queued, info: dict[str, Any]) -> None:
        """Give the user's callbacks a trial's new results, which they would get from Tune in a Tuner of their own.

        A position's metrics are all in once the supervisor has asked for a decision there.
        """
        lease = queued.slot.lease
        if lease and lease.asked_after > queued.results_given:
            given, queued.results_given = queued.results_given, lease.asked_after
            with self._loop.recorder.lock:
                self._callbacks.give_results(queued.slot.trial, given, queued.results_given, queued.tune_trial, **info)


def _as_tunes(request: Request) -> tune.PlacementGroupFactory:
    return tune.PlacementGroupFactory([dict(bundle) for bundle in request])


class _Searcher(tune.search.Searcher):
    """Hands Tune the slots that have been started. The coordinator has already chosen their configs."""

    def __init__(self, backend: TuneBackend) -> None:
        super().__init__()
        self._backend = backend

    def set_search_properties(self, metric: str | None, mode: str | None, config: Any, **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        """Give Tune the next slot that waits, so that it makes a trial for it and finds that an actor."""
        backend = self._backend
        if not backend.unsuggested:
            # While trials run, more may yet be started. With none, `None` would block Tune for ten minutes.
            return None if backend.queued else self.FINISHED
        slot = backend.unsuggested.popleft()
        backend.queued[trial_id] = _Queued(slot, results_given=slot.trial.position)
        return slot.trial.config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The coordinator tells the sampler, from the journal's record of the trial."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """The journal is the saved state."""


class _Queue(FIFOScheduler):
    """This orders the waiting trials. Tune's own scheduler would walk through all that have ended to find the next."""

    def __init__(self, backend: TuneBackend) -> None:
        super().__init__()
        self._queued = backend.queued

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """Link Tune's new trial to its slot, and give it the slot's own resources, which may include a GPU."""
        queued = self._queued[trial.trial_id]
        queued.tune_trial, trial.placement_group_factory = trial, _as_tunes(queued.slot.request)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Return the trial that gets a free actor. It is the first that waits, unless its own actor is starting.

        Tune would discard that actor. If trials end more often than an actor takes to start, none would ever be added,
        and the search would leave CPUs or whole machines idle. Such a trial is chosen only if no other waits.
        """
        trials = (queued.tune_trial for queued in self._queued.values())
        waiting = [trial for trial in trials if trial and trial.status == "PENDING"]
        without_an_actor = (trial for trial in waiting if not ray_private.is_its_actor_starting(tune_controller, trial))
        return next(without_an_actor, waiting[0] if waiting else None)
