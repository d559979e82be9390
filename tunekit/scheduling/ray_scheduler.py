"""Let a user's Ray scheduler object judge the trials. Only its public hooks are called, so Ray is not imported here."""

from types import SimpleNamespace
from typing import Any

from tunekit.experiment.objects import SchedulerObject
from tunekit.model.curve import Score
from tunekit.model.events import Decision
from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord

_CONTROLLER = SimpleNamespace(get_live_trials=list)
"""This stands in for Tune's controller. It shows no live trials, so Ray's median rule never pauses one for another."""
_DECISIONS_BY_RAYS_WORD = {"STOP": Decision.PRUNE, "PAUSE": Decision.PAUSE}


class _TuneTrial:
    """This has all that a stopping scheduler needs of Tune's `Trial`."""

    def __init__(self, trial: TrialRecord) -> None:
        self.trial_id = str(trial.id)
        self.config = trial.config
        self.status = "RUNNING"
        self.last_result: dict[str, Any] = {}


class RayScheduler:
    """This has the methods of `Scheduler` in schedulers.py."""

    def __init__(self, given: SchedulerObject, objective: Objective) -> None:
        self._scheduler = given.fresh_copy()
        # The two are set one at a time, because the scheduler refuses both if it already has either.
        self._scheduler.set_search_properties(objective.metric, None)
        self._scheduler.set_search_properties(None, objective.mode)
        self._trials: dict[int, _TuneTrial] = {}

    def judge(self, trial: TrialRecord, score: Score) -> Decision:
        """Give Ray's scheduler this score's report in the form of a Tune result, and translate its answer."""
        tune_trial, report = self._tune_trial(trial), trial.history[score.position]
        tune_trial.last_result = {
            trial.unit: score.position,
            **report.metrics,
            "training_iteration": score.position,
            "time_total_s": tune_trial.last_result.get("time_total_s", 0.0) + report.seconds,
            str(trial.objective.metric): score.compared,
        }
        answer = self._scheduler.on_trial_result(_CONTROLLER, tune_trial, tune_trial.last_result)
        return _DECISIONS_BY_RAYS_WORD.get(answer, Decision.GO)

    def finish(self, trial: TrialRecord) -> None:
        """Tell Ray's scheduler that the trial has failed, or has ended in any other way, as Tune would."""
        tune_trial = self._tune_trial(trial)
        if trial.status == "failed":
            tune_trial.status = "ERROR"
            self._scheduler.on_trial_error(_CONTROLLER, tune_trial)
        else:
            tune_trial.status = "TERMINATED"
            self._scheduler.on_trial_complete(_CONTROLLER, tune_trial, tune_trial.last_result)

    def _tune_trial(self, trial: TrialRecord) -> _TuneTrial:
        """Return the trial as Ray's scheduler knows it. The first time, it is announced to the scheduler."""
        if trial.id not in self._trials:
            self._trials[trial.id] = _TuneTrial(trial)
            self._scheduler.on_trial_add(_CONTROLLER, self._trials[trial.id])
        return self._trials[trial.id]
