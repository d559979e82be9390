"""Adapt a user's Ray scheduler object. It is only called through its public hooks, so Ray is not imported here."""

from types import SimpleNamespace
from typing import Any

from tunekit.experiment.objects import SchedulerObject
from tunekit.model.curve import Score
from tunekit.model.events import Decision
from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.schedulers import Scheduler

# With no other live trial in sight, Ray's median rule never pauses a trial to let another run.
_CONTROLLER = SimpleNamespace(get_live_trials=list)


class _TuneTrial:
    """All that a stopping scheduler needs of Tune's `Trial`."""

    def __init__(self, trial: TrialRecord) -> None:
        self.trial_id, self.config, self.status = str(trial.id), trial.config, "RUNNING"
        self.last_result: dict[str, Any] = {}


class RayScheduler(Scheduler):
    def __init__(self, given: SchedulerObject, objective: Objective) -> None:
        self._scheduler = given.fresh_copy()
        # One at a time, because it refuses both if it already has either.
        self._scheduler.set_search_properties(objective.metric, None)
        self._scheduler.set_search_properties(None, objective.mode)
        self._trials: dict[int, _TuneTrial] = {}

    def judge(self, trial: TrialRecord, score: Score) -> Decision:
        known, report = self._tune_trial(trial), trial.history[score.position]
        seconds = known.last_result.get("time_total_s", 0.0) + report.seconds
        own = {
            "training_iteration": score.position,
            "time_total_s": seconds,
            str(trial.objective.metric): score.compared,
        }
        known.last_result = {trial.unit: score.position, **report.metrics, **own}
        decision = self._scheduler.on_trial_result(_CONTROLLER, known, known.last_result)
        return {"STOP": Decision.PRUNE, "PAUSE": Decision.PAUSE}.get(decision, Decision.GO)

    def finish(self, trial: TrialRecord) -> None:
        known = self._tune_trial(trial)
        known.status = "ERROR" if trial.status == "failed" else "TERMINATED"
        if trial.status == "failed":
            self._scheduler.on_trial_error(_CONTROLLER, known)
        else:
            self._scheduler.on_trial_complete(_CONTROLLER, known, known.last_result)

    def _tune_trial(self, trial: TrialRecord) -> _TuneTrial:
        if trial.id not in self._trials:
            self._trials[trial.id] = _TuneTrial(trial)
            self._scheduler.on_trial_add(_CONTROLLER, self._trials[trial.id])
        return self._trials[trial.id]
