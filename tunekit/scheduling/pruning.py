"""Show the scheduler each score once, in order, as the journal has them."""

from collections import Counter

from tunekit.scheduling.ray_scheduler import RayScheduler
from tunekit.scheduling.schedulers import Asha, MedianRule, Scheduler
from tunekit.spec.events import Verdict
from tunekit.spec.experiment import Experiment
from tunekit.spec.objects import SchedulerObject
from tunekit.store.records import TrialRecord


class Pruner:
    def __init__(self, experiment: Experiment) -> None:
        self._epochs = experiment.epochs
        self._scheduler = _scheduler(experiment)
        self._shown: Counter[tuple[int, int]] = Counter()

    def judge(self, trial: TrialRecord, through: int | None = None) -> Verdict | None:
        """The verdict on the trial's latest epoch, if that is new and the scheduler has one."""
        verdict, latest = None, trial.epochs if through is None else through
        for epoch in range(self._shown[trial.key] + 1, min(latest, trial.pruned_at or latest) + 1):
            verdict = None
            if (score := trial.score_at(epoch)) is not None:
                self._shown[trial.key] = epoch
                verdict = self._scheduler.judge(trial, epoch, trial.objective.loss(score))
        return verdict if latest < self._epochs else None  # After its last epoch a trial is complete, not pruned.

    def finish(self, trial: TrialRecord) -> None:
        self.judge(trial)
        self._scheduler.finish(trial)


def _scheduler(experiment: Experiment) -> Scheduler:
    settings = experiment.scheduler
    if isinstance(settings, SchedulerObject):
        return RayScheduler(settings, experiment.objective)
    if settings.type == "asha":
        return Asha(experiment.rungs or [], settings.reduction, settings.look_back)
    return MedianRule(settings.grace) if settings.type == "median" else Scheduler()
