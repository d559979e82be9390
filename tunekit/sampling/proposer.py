"""A `Proposer` is one method of sampling, such as random search or TPE. It learns from each trial's `Outcome`.

All scores are turned into losses here, so a proposer always minimizes.
"""

import bisect
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from tunekit.model.events import Draws
from tunekit.model.trial_record import TrialRecord

_LOSS_OF_AN_INFEASIBLE_TRIAL = 1e100
_WEIGHT_OF_THE_SUM = 0.05


@dataclass(frozen=True)
class Outcome:
    """This is what a trial has shown of its config, be it completed, pruned, failed or still running."""

    trial: int
    draws: Draws
    curve: Sequence[float]
    """Its score so far, as a loss, at each milestone that it has reached. That takes a report there or later."""
    loss: float
    """Its score as a loss. That is infinite if it has no score, has failed or breaks a constraint."""
    is_completed: bool = False
    is_partial: bool = False
    """Whether it ranks below every completed trial, as an unfinished one does under any `score` but `best`."""
    other_losses: Sequence[float] | None = None
    """Its losses on the `tradeoff`'s metrics."""

    @classmethod
    def of(cls, trial: TrialRecord, milestones: Sequence[float], seeds: int | None = None) -> "Outcome":
        """Return the trial's outcome. A failure is the worst of all, and a broken constraint the next worst.

        With `seeds`, its score is the mean over only so many, so that a resume can teach the means as they once came.
        """
        if trial.status == "failed" or (trial.status == "pruned" and trial.score is None):
            return cls(trial.id, trial.draws, [math.inf] * len(milestones), math.inf)
        if trial.is_infeasible:
            # It ranks behind every feasible trial, and the nearer it is to the bounds, the better.
            return cls(trial.id, trial.draws, [_LOSS_OF_AN_INFEASIBLE_TRIAL * (1 + trial.violation)], math.inf)
        return cls.by_score(trial, milestones, seeds)

    @classmethod
    def by_score(cls, trial: TrialRecord, milestones: Sequence[float], seeds: int | None = None) -> "Outcome":
        """Return the outcome that the trial's scores give, whether or not it has failed or broken a constraint."""
        curve, loss = _losses_at_milestones(trial, milestones), math.inf
        if trial.score is not None:
            loss = trial.objective.loss(fmean(trial.repeat_scores[:seeds]))
        is_completed = trial.status == "completed"
        if is_completed:  # Its final score counts at the last milestone, and at any other that it did not reach.
            curve = curve[: len(milestones) - 1]
            curve += [loss] * (len(milestones) - len(curve))
        is_partial = trial.objective.rule != "best" and not is_completed
        return cls(trial.id, trial.draws, curve, loss, is_completed, is_partial, trial.other_losses)


def _losses_at_milestones(trial: TrialRecord, milestones: Sequence[float]) -> list[float]:
    """Return a loss for each milestone that the trial has reached: its score so far at its first report from there."""
    losses: list[float] = []
    for score in list(trial.scores):  # This is a copy, since another thread may add to a running trial's scores.
        newly_reached = bisect.bisect(milestones, score.position) - len(losses)
        losses += [trial.objective.loss(score.so_far)] * newly_reached
    return losses


class Proposer:
    """A subclass must implement `propose`. It overrides the other methods if it learns from trials."""

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws | None:
        """Return draws for a new trial that keep the values in `fixed`, or `None` if this method has no more."""
        raise NotImplementedError

    def start(self, trial: int, draws: Draws) -> None:
        """Note that a trial starts with these draws, which may not be the ones that were proposed."""

    def learn(self, outcome: Outcome) -> None:
        """Learn from a trial that has ended."""

    def revise(self, outcome: Outcome) -> None:
        """Learn that a further seed has changed a trial's score. By default that is learned like a new trial."""
        self.learn(outcome)

    def forget(self, trial: int) -> None:
        """Note that a trial has ended without saying anything about its config, as after a crash."""


class OutcomeWindow:
    """This keeps the best outcomes and the latest, so that a model costs the same however long the search is."""

    def __init__(self, size: int) -> None:
        self.outcomes: list[Outcome] = []
        """The outcomes, oldest first."""
        self._size = size

    def add(self, outcome: Outcome) -> None:
        """Add an outcome, in place of any earlier one of its trial. In a full window, an old one then gives way."""
        self.outcomes = [*(each for each in self.outcomes if each.trial != outcome.trial), outcome]
        if len(self.outcomes) > self._size:
            self._drop_the_oldest_outside_the_best_third()

    def _drop_the_oldest_outside_the_best_third(self) -> None:
        outcomes = self.outcomes
        best_first = sorted(range(len(outcomes)), key=lambda index: (outcomes[index].is_partial, outcomes[index].loss))
        unprotected = best_first[self._size // 3 :]
        del outcomes[min(unprotected)]


def ranked_losses(outcomes: Sequence[Outcome]) -> list[float]:
    """Return a finite loss for each outcome, such that no partial one beats a completed one, as on the leaderboard."""
    worst_completed = max((outcome.loss for outcome in outcomes if outcome.is_completed), default=-math.inf)
    return finite([max(outcome.loss, worst_completed) if outcome.is_partial else outcome.loss for outcome in outcomes])


def finite(losses: Sequence[float]) -> list[float]:
    """Replace each infinite loss by one that is a little worse than all others, since models need real numbers."""
    known = [loss for loss in losses if loss < math.inf] or [0.0]
    margin = (max(known) - min(known)) / 10 or 1
    stand_in = max(known) + margin
    return [min(loss, stand_in) for loss in losses]


def scalarised(outcomes: Sequence[Outcome], losses: Sequence[float], seed: int) -> list[float]:
    """Combine each outcome's loss with its `tradeoff` losses into one number. Without a tradeoff, nothing changes.

    Each objective counts by rank, under a weight that is drawn from the seed. So successive proposals aim at different
    parts of the Pareto front. An outcome's worst weighted rank decides, and the sum of them all breaks ties.
    """
    further_objectives = max((len(outcome.other_losses or ()) for outcome in outcomes), default=0)
    if not further_objectives:
        return list(losses)
    unknown = [math.inf] * further_objectives
    rows = [[loss, *(outcome.other_losses or unknown)] for outcome, loss in zip(outcomes, losses, strict=True)]
    generator = random.Random(seed)
    columns = [_weighted_ranks(column, generator.expovariate(1)) for column in zip(*rows, strict=True)]
    return [max(ranks) + _WEIGHT_OF_THE_SUM * sum(ranks) for ranks in zip(*columns, strict=True)]


def _weighted_ranks(losses: Sequence[float], weight: float) -> list[float]:
    """Return for each loss how many of them are lower, times the weight."""
    ordered = sorted(losses)
    return [weight * bisect.bisect_left(ordered, loss) for loss in losses]
