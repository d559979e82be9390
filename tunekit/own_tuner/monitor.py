"""`tunekit.Monitor`: the search folder, MLflow and the driver's checks for a user's own Tuner."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray import tune

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import TunekitError
from tunekit.basics.units import count
from tunekit.basics.values import derive_seed, plain
from tunekit.driver.live_status import LiveStatus
from tunekit.driver.supervisors import WAIT_ON_A_CLUSTER, Slot, Supervisors, nothing_placed
from tunekit.experiment.validation import build_experiment
from tunekit.model.events import TrialCreated, TrialEnded
from tunekit.model.trial_record import TrialRecord
from tunekit.own_tuner.actor import WrappedActor
from tunekit.planning import build
from tunekit.ray_backend import ray_private
from tunekit.scheduling.endings import Ending, disk_ending
from tunekit.scheduling.lost_supervisors import record_loss
from tunekit.store.checkpoints import position_of
from tunekit.store.folder import SearchFolder
from tunekit.store.recorder import Recorder
from tunekit.system.clock import WatchClock
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target


class Monitor(tune.Callback):
    """Give it to a Tuner whose trainable is `tunekit.wrap(...)`.

    `output` is the search folder, by default `runs/<the Tuner's name>`, and `mlflow` is as in an experiment
    file. If no trial gets its resources within `wait`, the Tuner ends with an error.
    """

    def __init__(self, output: str | os.PathLike[str] | None = None, *, mlflow: Any = True, wait: Any = None) -> None:
        """Check the arguments at once, by building a placeholder experiment that has them as its keys."""
        written = {"name": "tuner", "trainable": "any:thing", "metric": "-", "mode": "min", "epochs": 1, "trials": 1}
        self._settings = build_experiment(
            written | {"output": output, "mlflow": mlflow, "ray": {"wait": wait}}, Path.cwd()
        )
        self.folder: Path | None = None
        self._tuner: _MonitoredTuner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tuner": None}

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if trials:
            self._open(trials[0]).watch(trials)

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).start(trial)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).complete(trial)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).lose(trial, is_final=True)

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._open(trial).lose(trial, is_final=False)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        """Record the search's end and let go of its folder, so that this Monitor could serve another Tuner."""
        tuner, self._tuner = self._tuner, None
        if tuner:
            tuner.close()

    def _open(self, trial: Any) -> "_MonitoredTuner":
        """Return the record of this Tuner, which can only be opened once a trial shows its name and trainable."""
        if self._tuner is None:
            wrapped = trial.get_trainable_cls()
            if not issubclass(wrapped, WrappedActor):
                raise TunekitError(
                    "tunekit.Monitor() needs a wrapped trainable: Tuner(tunekit.wrap(train, epochs=...))"
                )
            experiment = self._settings.model_copy(update={"name": ray_private.tuner_name(trial)})
            described = {"name": experiment.name, "mlflow": build.describe(experiment)["mlflow"]}
            self.folder = experiment.folder
            self._tuner = _MonitoredTuner(
                SearchFolder(self.folder), wrapped, described, experiment.ray.wait or WAIT_ON_A_CLUSTER
            )
        return self._tuner


class _MonitoredTuner:
    """One Tuner's search folder, while the Tuner runs."""

    def __init__(
        self, folder: SearchFolder, wrapped: type[WrappedActor], described: dict[str, Any], wait: float
    ) -> None:
        """Start the journal, the sync and the server for supervisors, as tunekit's own driver would.

        Tune and not the journal decides what a Tuner resumes, so an earlier search in the folder is moved aside.
        """
        plan = wrapped.plan
        self._cleanup = ExitStack()
        self._cleanup.enter_context(folder.held())
        if folder.journal.exists():
            _say(f"the earlier search is now in {shown_path(folder.move_aside())}")
            self._cleanup.enter_context(folder.held())
        described |= {
            "metric": plan.rules.objective.metric,
            "mode": plan.rules.objective.mode,
            "score": plan.rules.objective.rule,
            plan.rules.axis.key: plan.rules.axis.end,
        }
        self._recorder = Recorder.start_search(folder, plan.rules.checkpoints, described, build.versions())
        target = Target.of(described, folder)
        self._sync = Sync(folder, target, _say) if target else None
        if self._sync:
            self._sync.follow()
        self._supervisors = Supervisors(self._recorder, ray.util.get_node_ip_address(), plan.rules.limits)
        self._live_status, self._clock = LiveStatus(folder), WatchClock(longest_gap=30.0)
        self._running: dict[Any, Slot] = {}
        """The slot of each of Tune's trials that is running."""
        self._seed = wrapped.seed
        self._wait = wait
        self._last_running = 0.0
        self._records: dict[str, TrialRecord] = {}
        self._stopped_by_tune: list[TrialRecord] = []
        self._has_ended_all = False
        self._abort: Ending | None = None

    def start(self, trial: Any) -> None:
        """Give Tune's trial a record in the journal, and tell its actor where to send its events."""
        record, config = self._records.get(trial.trial_id), plain(trial.config)
        # PBT goes on under the same Tune trial with another config and another trial's weights.
        if record is None or record.config != config or record.is_final:
            self._stopped_by_tune += filter(None, [record])
            number = self._recorder.record.next_trial
            created = TrialCreated(
                number, config, {}, derive_seed(self._seed, number), replaces=record.id if record else None
            )
            if record and trial.checkpoint:
                created.start = position_of(Path(trial.checkpoint.path)) or 0
            self._recorder.append(created)
            self._abort_for(disk_ending(self._recorder.failure))
            record = self._records[trial.trial_id] = self._recorder.record.trials[number]
        self._stop_watching(trial)
        slot = self._running[trial] = self._supervisors.add(record)
        with self._recorder.lock:
            ticket = self._supervisors.lease(slot)
            ray_private.actor_of(trial).attach.remote(self._recorder.folder, record, ticket, bool(self._sync))

    def complete(self, trial: Any) -> None:
        """Stop watching a trial that Tune has ended for good, and tell its actor, which would take that for a pause.

        If the trial has recorded no end of its own, `close` records it as pruned.
        """
        self._stop_watching(trial)
        if record := self._records.get(trial.trial_id):
            self._stopped_by_tune.append(record)
        if actor := ray_private.actor_of(trial):
            actor.finish.remote()

    def lose(self, trial: Any, is_final: bool) -> None:
        """Record a trial whose actor has died, which cannot do so itself. `is_final` says that Tune will not retry it.

        A trial that has failed in its own code has recorded its end already.
        """
        if slot := self._running.pop(trial, None):
            self._supervisors.remove(slot)
        if slot and not slot.trial.is_final:
            outcome = "failed; FailureConfig(max_failures=...) would retry it" if is_final else "Tune retries it"
            record_loss(self._recorder, slot.trial, "node_lost", slot.loss_message(), is_final, outcome)
            if not is_final:
                self._recorder.append(TrialEnded(slot.trial.id, "interrupted"))

    def watch(self, tune_trials: list[Any]) -> None:
        """Kill frozen supervisors, and end the Tuner if the disk fails or no trial gets its resources."""
        for paused in [trial for trial in self._running if trial.status != "RUNNING"]:
            self._stop_watching(paused)
        slots, now = self._supervisors.slots, self._clock.now()
        # A stopper's `stop_all` and `time_budget_s` end trials with no callback. Ctrl-C does so only after this call.
        self._has_ended_all = not slots and all(trial.is_finished() for trial in tune_trials)
        actors = {slot: ray_private.actor_of(trial) for trial, slot in self._running.items()}
        for slot in self._supervisors.give_up_frozen_ones(lambda slot: actors[slot] is not None):
            ray.kill(actors[slot])
        self._live_status.update(self._supervisors.server.vitals())
        if self._sync:
            self._sync.tend()
        self._abort_for(disk_ending(self._recorder.failure))
        if slots:
            self._last_running = now
        elif now - self._last_running > self._wait:
            message = f"{nothing_placed(self._wait)}; ask for less, or raise Monitor(wait=...)"
            self._abort_for(Ending("aborted", "unschedulable", message))

    def close(self) -> None:
        """Record the trials that Tune has stopped as pruned, and then the end of the search."""
        self._supervisors.close()
        self._live_status.remove()
        record = self._recorder.record
        for trial in record.trials.values() if self._has_ended_all else self._stopped_by_tune:
            if not trial.is_final:
                self._recorder.append(TrialEnded(trial.id, "pruned"))
        ending = Ending("finished", "trials", f"its Tuner has run {count(len(self._records), 'trial')}")
        if not all(trial.is_final for trial in record.trials.values()):
            ending = Ending("interrupted", "stopped", "its Tuner was interrupted")
        with self._cleanup:
            self._recorder.end_search(*(self._abort or ending)[:3])
            if self._sync:
                self._sync.finish()
        _say(f"tunekit status {shown_path(self._recorder.folder.path)} shows this search")

    def _stop_watching(self, trial: Any) -> None:
        """Stop expecting heartbeats from a trial that Tune has paused or ended, so that it is not killed as frozen.

        Its lease stays, for the events of its way out.
        """
        if slot := self._running.pop(trial, None):
            del self._supervisors.slots[slot.trial.id]

    def _abort_for(self, ending: Ending | None) -> None:
        """End the Tuner for this reason, if there is one, and keep the reason for `close` to record.

        An error from a callback ends the Tuner, which calls `on_experiment_end` on its way out.
        """
        if ending:
            self._abort = ending
            raise TunekitError(ending.message)


def _say(message: str) -> None:
    print(f"tunekit: {message}", file=sys.stderr)
