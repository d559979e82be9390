"""Ask a Ray scheduler about trials as the journal knows them, so that its rungs outlive Tune's trials."""

from dataclasses import dataclass
from typing import Any

from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from tunekit.scheduling.schedulers import Asha, MedianRule
from tunekit.spec.errors import TunekitError
from tunekit.spec.experiment import Experiment
from tunekit.spec.objects import SchedulerObject
from tunekit.store.records import TrialRecord


@dataclass(eq=False)
class _StandIn:
    """All that a stopping scheduler needs of a Tune trial, and how far it has been judged."""

    trial_id: str
    config: dict[str, Any]
    status: str = "RUNNING"
    last_result: dict[str, Any] | None = None
    epoch: int = 0
    seconds: float = 0.0
    pruned_at: int | None = None


class _NoController:
    def get_live_trials(self) -> list[Any]:
        return []  # So Ray's median rule never pauses a trial to let another run.


class Pruner:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._scheduler = _scheduler(experiment)
        self._is_given = isinstance(experiment.scheduler, SchedulerObject)
        self._controller = _NoController()
        self._stand_ins: dict[str, _StandIn] = {}

    def judge(self, trial: TrialRecord) -> int | None:
        """Show the scheduler each epoch that it has not seen. Returns the epoch at which the trial is pruned."""
        stand_in, latest = self._stand_in(trial), trial.epochs
        for epoch in range(stand_in.epoch + 1, latest + 1):
            if (score := trial.score_at(epoch)) is None or stand_in.pruned_at:
                continue
            stand_in.epoch = epoch
            stand_in.last_result = self._result(trial, stand_in, score)
            decision = self._scheduler.on_trial_result(self._controller, stand_in, stand_in.last_result)
            if decision == TrialScheduler.PAUSE:
                fix = "run it in your own Tuner, with the training code in `tunekit.wrap`"
                raise TunekitError(f"{self._experiment.scheduler.type} paused a trial, which a search cannot do; {fix}")
            # In a replay, an earlier epoch was already let through. A trial ends itself at `epochs`, as completed.
            if decision == TrialScheduler.STOP and epoch == latest < self._experiment.epochs:
                stand_in.pruned_at = epoch
        if trial.is_final and stand_in.status == "RUNNING":
            self._end(trial, stand_in)
        return stand_in.pruned_at

    def _stand_in(self, trial: TrialRecord) -> _StandIn:
        key = f"{trial.id}.{trial.generation}"
        if key not in self._stand_ins:
            self._stand_ins[key] = _StandIn(key, trial.config)
            self._scheduler.on_trial_add(self._controller, self._stand_ins[key])
        return self._stand_ins[key]

    def _result(self, trial: TrialRecord, stand_in: _StandIn, score: float) -> dict[str, Any]:
        epoch = stand_in.epoch
        if not self._is_given:
            return {"epoch": epoch, "reward": -trial.objective.loss(score)}
        report = trial.history[epoch]
        stand_in.seconds += report.seconds
        return {"epoch": epoch, **report.metrics, "training_iteration": epoch, "time_total_s": stand_in.seconds}

    def _end(self, trial: TrialRecord, stand_in: _StandIn) -> None:
        if trial.status == "failed":
            stand_in.status = "ERROR"
            self._scheduler.on_trial_error(self._controller, stand_in)
        else:
            stand_in.status = "TERMINATED"
            self._scheduler.on_trial_complete(self._controller, stand_in, stand_in.last_result or {})


def _scheduler(experiment: Experiment) -> Any:
    settings = experiment.scheduler
    if isinstance(settings, SchedulerObject):
        scheduler = settings.fresh_copy()
        # One at a time, since it refuses both if it has either. What it has, it keeps.
        scheduler.set_search_properties(experiment.metric, None)
        scheduler.set_search_properties(None, experiment.mode)
        return scheduler
    if settings.type == "asha":
        return Asha(experiment.rungs or [], settings.reduction, settings.look_back)
    return MedianRule(settings.grace) if settings.type == "median" else FIFOScheduler()
