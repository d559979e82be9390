"""Show the scheduler each score once, in order, as the journal has them."""

import math
from collections import Counter

from tunekit.scheduling.auto import Auto, Weights, loss_at
from tunekit.scheduling.ray_scheduler import RayScheduler
from tunekit.scheduling.schedulers import Asha, MedianRule, Scheduler
from tunekit.spec.events import Position, Verdict
from tunekit.spec.experiment import Experiment
from tunekit.spec.objective import dominates
from tunekit.spec.objects import SchedulerObject
from tunekit.store.trial_record import TrialRecord


class Pruner:
    def __init__(self, experiment: Experiment, weights: Weights | None = None) -> None:
        self._end = experiment.axis.end
        self._scheduler = _scheduler(experiment, weights or Weights())
        self._trials: dict[int, TrialRecord] = {}
        self._shown: Counter[tuple[int, int]] = Counter()

    def judge(self, trial: TrialRecord, scores: int | None = None) -> Verdict | None:
        """The verdict on the trial's new scores, or on the first so many. `None` if the scheduler has none."""
        verdicts = set()
        self._trials[trial.id] = trial
        for score in trial.scores[self._shown[trial.key] : scores]:
            self._shown[trial.key] += 1
            verdicts.add(self._scheduler.judge(trial, score))
        if trial.position >= self._end:
            return None  # At its end a trial is complete, not pruned.
        if "stop" in verdicts and not (trial.objective.tradeoff and self._may_be_on_the_front(trial)):
            return "stop"
        return "go" if verdicts - {None} else None

    def finish(self, trial: TrialRecord) -> None:
        self.judge(trial)
        self._scheduler.finish(trial)

    def _may_be_on_the_front(self, trial: TrialRecord) -> bool:
        """Unless another trial was better in every way when it had come as far."""
        if trial.is_infeasible or (own := _losses_at(trial, trial.position)) is None:
            return not trial.is_infeasible
        rivals = (other for other in self._trials.values() if other.status != "failed" and not other.is_infeasible)
        return not any(dominates(losses, own) for other in rivals if (losses := _losses_at(other, trial.position)))


def _losses_at(trial: TrialRecord, position: Position) -> list[float] | None:
    loss, others = loss_at(trial, position), trial.other_losses
    return [loss, *others] if loss < math.inf and others is not None else None


def _scheduler(experiment: Experiment, weights: Weights) -> Scheduler:
    settings = experiment.scheduler
    if isinstance(settings, SchedulerObject):
        return RayScheduler(settings, experiment.objective)
    if settings.type == "auto":
        return Auto(experiment.rungs or [], experiment.axis.end, weights)
    if settings.type == "asha":
        return Asha(experiment.rungs or [], settings.reduction, settings.look_back)
    return MedianRule(experiment.grace) if settings.type == "median" else Scheduler()
