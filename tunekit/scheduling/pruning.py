"""Show the scheduler each score once, in order, as the journal has them."""

import math
from functools import partial

from tunekit.basics.values import value_at
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.objects import SchedulerObject
from tunekit.model.events import Decision, Position
from tunekit.model.objective import dominates
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.auto import Auto, Weights, loss_at
from tunekit.scheduling.ray_scheduler import RayScheduler
from tunekit.scheduling.schedulers import Asha, MedianRule, Scheduler


class _SweptLengths:
    """A whole-number hyperparameter is taken for the length if trials end at its value, and none trains beyond it."""

    def __init__(self, end: int) -> None:
        self._end = end
        self._exceeded: set[str] = set()
        self._reached: set[str] | None = None
        """`None` until a trial has completed."""

    def learn(self, trial: TrialRecord) -> bool:
        """Returns whether trials that were not short may be so now."""
        values, interval = self._values(trial), trial.position / max(len(trial.scores), 1)
        # A training may overshoot its length by one interval, but one that has come to the search's end had no other.
        is_at_the_end = trial.position >= self._end
        passed = (name for name, value in values.items() if trial.position > value + (0 if is_at_the_end else interval))
        self._exceeded.update(passed)
        if trial.status != "completed":
            return False
        before = self._reached
        reached = {name for name, value in values.items() if trial.position + interval > min(value, self._end)}
        self._reached = reached | (before or set())
        return before is not None and before != self._reached

    def is_short(self, trial: TrialRecord) -> bool:
        names = {name for name, value in self._values(trial).items() if value < self._end}
        return bool(names if self._reached is None else names & self._reached)

    def _values(self, trial: TrialRecord) -> dict[str, int]:
        names = (name for name, draw in trial.draws.items() if type(draw) is not float and name not in self._exceeded)
        values = {name: value_at(trial.config, name, None) for name in names}
        return {name: value for name, value in values.items() if type(value) is int and value > 0}


class Pruner:
    def __init__(self, experiment: Experiment, weights: Weights | None = None) -> None:
        self._end = experiment.axis.end
        self._new_scheduler = partial(_scheduler, experiment, weights or Weights())
        self._scheduler = self._new_scheduler()
        self._trials: dict[int, TrialRecord] = {}
        self._shown: dict[int, tuple[int, int]] = {}
        """By trial: its generation, and how many of its scores the scheduler has seen."""
        self._finished: set[int] = set()
        self._lengths = _SweptLengths(self._end)
        self._doubts_first_scores = bool(experiment.command)
        """Until a trial completes, a program's first score may be of an untrained model."""

    def judge(self, trial: TrialRecord, scores: int | None = None) -> Decision | None:
        """The decision on the trial's new scores, or on the first so many. `None` if the scheduler has none."""
        if self._lengths.learn(trial):
            self._trials = {number: each for number, each in self._trials.items() if not self._is_shorter(each)}
            self._show_all_again(None)
        if self._is_shorter(trial):
            return None  # A shorter schedule gains sooner, so its curve is no measure for the others'.
        self._trials[trial.id] = trial
        if self._shown.setdefault(trial.id, (trial.rewinds, 0))[0] != trial.rewinds:
            self._show_all_again(trial)
        decisions = self._show(trial, len(trial.scores) if scores is None else scores)
        if trial.position >= (trial.length or self._end) or trial.parent is not None:
            return None  # At its end a trial is complete, not pruned. A fork was made to get there.
        if self._doubts_first_scores and trial.may_begin_with_a_baseline and trial.best_position == 1:
            return None
        if Decision.PRUNE in decisions and not (trial.objective.tradeoff and self._may_be_on_the_front(trial)):
            return Decision.PRUNE
        if Decision.PAUSE in decisions:
            return Decision.PAUSE
        return Decision.GO if decisions - {None} else None

    def finish(self, trial: TrialRecord) -> None:
        self.judge(trial)
        self._doubts_first_scores &= not (trial.status == "completed" and trial.may_begin_with_a_baseline)
        if trial.id in self._trials:
            self._finished.add(trial.id)
            self._scheduler.finish(trial)

    def _is_shorter(self, trial: TrialRecord) -> bool:
        was_raised = 0 < trial.length < self._end and trial.depends_on_length is not False
        return was_raised or self._lengths.is_short(trial)

    def _show(self, trial: TrialRecord, count: int) -> set[Decision | None]:
        unseen = trial.scores[self._shown[trial.id][1] : count]
        self._shown[trial.id] = trial.rewinds, self._shown[trial.id][1] + len(unseen)
        return {self._scheduler.judge(trial, score) for score in unseen}

    def _show_all_again(self, rewound: TrialRecord | None) -> None:
        """To a new scheduler, as the old one has seen scores that no longer count."""
        self._scheduler = self._new_scheduler()
        for trial in self._trials.values():
            count = len(trial.scores) - 1 if trial is rewound else self._shown[trial.id][1]
            self._shown[trial.id] = trial.rewinds, 0
            self._show(trial, count)
            if trial.id in self._finished:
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
