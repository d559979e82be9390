"""The pruner stands between the coordinator and the scheduler, so that a scheduler can be simple.

It shows the scheduler each score once and in order, and only curves that are a measure for one another. If scores stop
counting, it starts over with a new scheduler. It also overrules the scheduler where a trial must not be pruned.
"""

import math
from dataclasses import dataclass

from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Decision, Position
from tunekit.model.objective import dominates
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.auto import Weights, loss_at
from tunekit.scheduling.schedulers import new_scheduler
from tunekit.scheduling.swept_lengths import SweptLengths


@dataclass
class _Shown:
    """This is how much of one trial the scheduler has seen."""

    rewinds: int
    """The trial's count of rewinds at that time. If it has risen since, some of the shown scores no longer count."""
    scores: int = 0


class Pruner:
    def __init__(self, experiment: Experiment, weights: Weights | None = None) -> None:
        self._experiment = experiment
        self._end = experiment.axis.end
        self._weights = weights or Weights()
        self._scheduler = new_scheduler(experiment, self._weights)
        self._lengths = SweptLengths(self._end)
        self._trials: dict[int, TrialRecord] = {}
        """The trials that the scheduler knows."""
        self._shown: dict[int, _Shown] = {}
        self._unfinished: dict[int, TrialRecord] = {}
        self._first_scores_may_be_baselines = bool(experiment.command)
        """A program's first score may be of an untrained model. That is only settled once a trial has completed."""

    def judge(self, trial: TrialRecord, scores: int | None = None) -> Decision | None:
        """Show the scheduler the trial's new scores, and return the decision on them, or `None` if there is none.

        With `scores`, only the first so many are shown.
        """
        if self._lengths.learn(trial):
            self._trials = {each.id: each for each in self._trials.values() if not self._is_shorter(each)}
            self._start_over()
        if self._is_shorter(trial):
            return None  # A shorter schedule gains sooner, so its curve is no measure for the others'.
        self._trials[trial.id] = trial
        self._unfinished[trial.id] = trial
        self._shown.setdefault(trial.id, _Shown(trial.rewinds))
        self._forget_rewound_scores(judged=trial)
        decisions = self._show(trial, scores)
        if self._is_exempt(trial):
            return None
        return self._strictest(decisions, trial)

    def finish(self, trial: TrialRecord) -> None:
        """Show the scheduler the last scores of a trial that has ended, and tell it of the end."""
        self.judge(trial)
        if trial.status == "completed" and trial.may_begin_with_a_baseline:
            # A whole training has shown how the program counts, so from now on a baseline is placed as one.
            self._first_scores_may_be_baselines = False
        if trial.id in self._trials:
            self._unfinished.pop(trial.id, None)
            self._scheduler.finish(trial)

    def _is_shorter(self, trial: TrialRecord) -> bool:
        """Tell whether the trial follows a shorter schedule than the search's, by its config or from before a raise."""
        is_from_before_a_raise = 0 < trial.length < self._end
        if is_from_before_a_raise and trial.depends_on_length is not False:
            return True
        return self._lengths.is_short(trial)

    def _forget_rewound_scores(self, judged: TrialRecord) -> None:
        """Start over if a restart has made any trial's scores stop counting, as no trial may be judged against them."""
        rewound = [trial for trial in self._unfinished.values() if trial.rewinds != self._shown[trial.id].rewinds]
        for trial in rewound:
            # Only the latest score of the trial that is being judged still needs a decision.
            old_scores = trial.scores[:-1] if trial is judged else trial.scores
            self._shown[trial.id] = _Shown(trial.rewinds, len(old_scores))
        if rewound:
            self._start_over()

    def _show(self, trial: TrialRecord, up_to: int | None) -> set[Decision | None]:
        """Show the scheduler the trial's scores that it has not seen, among the first `up_to`. Return its decisions."""
        shown = self._shown[trial.id]
        unseen = trial.scores[shown.scores : up_to]
        shown.scores += len(unseen)
        return {self._scheduler.judge(trial, score) for score in unseen}

    def _start_over(self) -> None:
        """Replay all that still counts to a new scheduler, since the old one cannot forget the scores that do not."""
        self._scheduler = new_scheduler(self._experiment, self._weights)
        for trial in self._trials.values():
            shown_before = self._shown[trial.id].scores
            self._shown[trial.id].scores = 0
            self._show(trial, shown_before)
            if trial.id not in self._unfinished:
                self._scheduler.finish(trial)

    def _is_exempt(self, trial: TrialRecord) -> bool:
        """Tell whether the scheduler's decisions do not apply to this trial now."""
        if trial.position >= (trial.length or self._end):
            return True  # At its end a trial is complete, and not pruned.
        if trial.parent is not None or trial.origin.is_defaults:
            return True  # A fork is made in order to reach the end, and so is the trial of the defaults.
        # Its score so far may be that of the untrained model.
        return self._first_scores_may_be_baselines and trial.may_begin_with_a_baseline and trial.best_position == 1

    def _strictest(self, decisions: set[Decision | None], trial: TrialRecord) -> Decision | None:
        """Return the strictest of the decisions on several scores.

        A trial that may be on the Pareto front is spared.
        """
        if Decision.PRUNE in decisions and not self._may_be_on_the_front(trial):
            return Decision.PRUNE
        if Decision.PAUSE in decisions:
            return Decision.PAUSE
        if decisions - {None}:
            return Decision.GO
        return None

    def _may_be_on_the_front(self, trial: TrialRecord) -> bool:
        """Tell whether there is a `tradeoff`, and no other trial was better in every way when it had come as far."""
        if not trial.objective.tradeoff or trial.is_infeasible:
            return False
        own = _losses_at(trial, trial.position)
        if own is None:
            return True  # It has not reported all the metrics yet.
        for other in self._trials.values():
            if other.status == "failed" or other.is_infeasible:
                continue
            others = _losses_at(other, trial.position)
            if others and dominates(others, own):
                return False
        return True


def _losses_at(trial: TrialRecord, position: Position) -> list[float] | None:
    """Return the trial's loss by this position followed by its `tradeoff` losses, or `None` if it lacks any of them."""
    loss, other_losses = loss_at(trial, position), trial.other_losses
    if loss == math.inf or other_losses is None:
        return None
    return [loss, *other_losses]
