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
        self._end = experiment.axis.end
        self._scheduler = _scheduler(experiment)
        self._shown: Counter[tuple[int, int]] = Counter()

    def judge(self, trial: TrialRecord, scores: int | None = None) -> Verdict | None:
        """The verdict on the trial's new scores, or on the first so many. `None` if the scheduler has none."""
        verdicts = set()
        for score in trial.scores[self._shown[trial.key] : scores]:
            self._shown[trial.key] += 1
            verdicts.add(self._scheduler.judge(trial, score))
        if trial.position >= self._end:
            return None  # At its end a trial is complete, not pruned.
        return "stop" if "stop" in verdicts else "go" if "go" in verdicts else None

    def finish(self, trial: TrialRecord) -> None:
        self.judge(trial)
        self._scheduler.finish(trial)


def _scheduler(experiment: Experiment) -> Scheduler:
    settings = experiment.scheduler
    if isinstance(settings, SchedulerObject):
        return RayScheduler(settings, experiment.objective)
    if settings.type == "asha":
        return Asha(experiment.rungs or [], settings.reduction, settings.look_back)
    return MedianRule(experiment.grace) if settings.type == "median" else Scheduler()
