"""`tunekit.Monitor`: the search folder, MLflow and the driver's checks for a user's own Tuner."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ray import tune

from tunekit.own_tuner.actor import WrappedActor
from tunekit.planning import build
from tunekit.ray_backend import ray_private
from tunekit.ray_backend.supervisors import WAIT_ON_A_CLUSTER, Supervisors, nothing_placed
from tunekit.review.wording import shown_path
from tunekit.spec.errors import TunekitError
from tunekit.spec.events import Cause, Incident, SearchEnded, SearchStarted, TrialCreated, TrialEnded
from tunekit.spec.units import count
from tunekit.spec.validation import build_experiment
from tunekit.spec.values import derive_seed, plain
from tunekit.store.folder import SearchFolder
from tunekit.store.recorder import Recorder
from tunekit.store.records import TrialRecord
from tunekit.system.clock import WatchClock
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target


class Monitor(tune.Callback):
    """Give it to a Tuner whose trainable is `tunekit.wrap(...)`.

    `output` is the search folder, by default `runs/<the Tuner's name>`, and `mlflow` is as in an experiment
    file. If no trial gets its resources within `wait`, the Tuner ends with an error.
    """

    def __init__(self, output: str | os.PathLike[str] | None = None, *, mlflow: Any = True, wait: Any = None) -> None:
        written = {"name": "tuner", "trainable": "any:thing", "metric": "-", "mode": "min", "epochs": 1, "trials": 1}
        self._settings = build_experiment(
            written | {"output": output, "mlflow": mlflow, "ray": {"wait": wait}}, Path.cwd()
        )
        self.folder: Path | None = None
        self._session: _Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def setup(self, stop: Any = None, **info: Any) -> None:
        self._stopper = stop

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if trials:
            self._open(trials[0]).watch()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).start(trial)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).complete(trial)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).lose(trial, is_final=True)

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).lose(trial, is_final=False)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        session, self._session = self._session, None
        if session:
            session.close(was_stopped_on_purpose=bool(self._stopper and self._stopper.stop_all()))

    def _open(self, trial: Any) -> "_Session":
        if self._session is None:
            wrapped = trial.get_trainable_cls()
            if not issubclass(wrapped, WrappedActor):
                raise TunekitError(
                    "tunekit.Monitor() needs a wrapped trainable: Tuner(tunekit.wrap(train, epochs=...))"
                )
            experiment = self._settings.model_copy(update={"name": trial.storage.experiment_dir_name})
            described = {"name": experiment.name, "mlflow": build.describe(experiment)["mlflow"]}
            self.folder = experiment.folder
            self._session = _Session(
                SearchFolder(self.folder), wrapped, described, experiment.ray.wait or WAIT_ON_A_CLUSTER
            )
        return self._session


class _Session:
    def __init__(
        self, folder: SearchFolder, wrapped: type[WrappedActor], described: dict[str, Any], wait: float
    ) -> None:
        plan = wrapped.plan
        self._cleanup = ExitStack()
        self._cleanup.enter_context(folder.held())
        if folder.journal.exists():
            _say(f"the earlier search is now in {shown_path(folder.move_aside())}")
            self._cleanup.enter_context(folder.held())
        self._recorder = Recorder(folder, plan.rules.checkpoints.keep if plan.rules.checkpoints else 0)
        described |= {
            "metric": plan.rules.objective.metric,
            "mode": plan.rules.objective.mode,
            "epochs": plan.rules.epochs,
        }
        self._recorder.append(SearchStarted(described, build.versions()))
        target = Target.of(described, folder)
        self._sync = Sync(folder, target, _say) if target else None
        if self._sync:
            self._sync.follow()
        self._supervisors = Supervisors(self._recorder)
        self._seed = wrapped.seed
        self._wait = wait
        self._clock = WatchClock(longest_gap=30.0)
        self._last_running = 0.0
        self._records: dict[str, TrialRecord] = {}
        self._stopped_by_tune: list[TrialRecord] = []
        self._abort: SearchEnded | None = None

    def start(self, trial: Any) -> None:
        record, config = self._records.get(trial.trial_id), plain(trial.config)
        # PBT goes on under the same Tune trial with another config and another trial's weights.
        if record is None or record.config != config or record.is_final:
            self._stopped_by_tune += filter(None, [record])
            number = self._recorder.record.next_trial
            self._recorder.append(TrialCreated(number, config, {}, derive_seed(self._seed, number)))
            self._raise_if_disk_failed()
            record = self._records[trial.trial_id] = self._recorder.record.trials[number]
        slot = self._supervisors.add(trial.trial_id, record)
        slot.tune_trial = trial
        with self._recorder.lock:
            ticket = self._supervisors.lease(slot).ticket
            ray_private.actor_of(trial).attach.remote(self._recorder.folder, record, ticket, bool(self._sync))

    def complete(self, trial: Any) -> None:
        # Its lease stays, for the events of its way out.
        self._supervisors.slots.pop(trial.trial_id, None)
        if record := self._records.get(trial.trial_id):
            self._stopped_by_tune.append(record)
        if actor := ray_private.actor_of(trial):
            actor.finish.remote()

    def lose(self, trial: Any, is_final: bool) -> None:
        slot = self._supervisors.remove(trial.trial_id)
        if slot and not slot.trial.is_final:
            record = slot.trial
            cause: Cause = "node_lost"
            message = f"its supervisor {slot.killed_because or 'died or failed, or its node was lost'}"
            incident = Incident(record.id, record.attempts, cause, record.epochs + 1, "epoch", message, signature=cause)
            incident.action = "fail" if is_final else "restart"
            incident.outcome = (
                "failed; FailureConfig(max_failures=...) would retry it" if is_final else "Tune retries it"
            )
            self._recorder.append(incident)
            self._recorder.append(
                TrialEnded(record.id, "failed", cause) if is_final else TrialEnded(record.id, "interrupted")
            )

    def watch(self) -> None:
        slots, now = self._supervisors.slots, self._clock.now()
        for tune_id in [tune_id for tune_id, slot in slots.items() if slot.tune_trial.status != "RUNNING"]:
            del slots[tune_id]  # Paused, so its silence means nothing.
        self._supervisors.watch()
        if self._sync:
            self._sync.tend()
        self._raise_if_disk_failed()
        if slots:
            self._last_running = now
        elif now - self._last_running > self._wait:
            self._end_with("unschedulable", f"{nothing_placed(self._wait)}; ask for less, or raise Monitor(wait=...)")

    def close(self, was_stopped_on_purpose: bool) -> None:
        self._supervisors.close()
        record = self._recorder.record
        for trial in self._stopped_by_tune:
            if not trial.is_final:
                self._recorder.append(TrialEnded(trial.id, "pruned"))
        ending = SearchEnded("finished", "trials", f"its Tuner has run {count(len(self._records), 'trial')}")
        if not was_stopped_on_purpose and not all(trial.is_final for trial in record.trials.values()):
            ending = SearchEnded("interrupted", "stopped", "its Tuner was interrupted")
        with self._cleanup:
            self._recorder.append(self._abort or ending)
            self._recorder.close()
            if self._sync:
                self._sync.finish()
        _say(f"tunekit status {shown_path(self._recorder.folder.path)} shows this search")

    def _raise_if_disk_failed(self) -> None:
        if failure := self._recorder.failure:
            self._end_with("disk_error", f"cannot write to the search folder: {failure.strerror}")

    def _end_with(self, reason: str, message: str) -> None:
        """An error from a callback ends the Tuner, which calls `on_experiment_end` on its way out."""
        self._abort = SearchEnded("aborted", reason, message)
        raise TunekitError(message)


def _say(message: str) -> None:
    print(f"tunekit: {message}", file=sys.stderr)
