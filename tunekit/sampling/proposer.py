"""What a sampling method provides, and what it is told."""

import bisect
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from tunekit.model.events import Draws
from tunekit.model.trial_record import TrialRecord

_INFEASIBLE = 1e100


@dataclass(frozen=True)
class Outcome:
    """What a trial has shown of its config, be it completed, pruned, diverged or still running."""

    trial: int
    draws: Draws
    curve: Sequence[float]
    """Its score so far, as a loss, at each milestone that it has reached. That takes a report there or later."""
    loss: float
    """Its score as a loss. Infinite if the config is to blame for a failure."""
    is_completed: bool = False
    is_partial: bool = False
    """Whether it ranks below every completed trial, as under `score: last` and `mean`."""
    others: Sequence[float] | None = None
    """Its losses on the `tradeoff`'s metrics."""

    @classmethod
    def of(cls, trial: TrialRecord, milestones: Sequence[float], seeds: int | None = None) -> "Outcome":
        """With `seeds`, as it stood after so many of its repeats."""
        if trial.status == "failed" or (trial.status == "pruned" and trial.score is None):
            return cls(trial.id, trial.draws, [math.inf] * len(milestones), math.inf)
        if trial.is_infeasible:  # Behind every feasible trial, and the nearer the better.
            return cls(trial.id, trial.draws, [_INFEASIBLE * (1 + trial.violation)], math.inf)
        return cls.by_score(trial, milestones, seeds)

    @classmethod
    def by_score(cls, trial: TrialRecord, milestones: Sequence[float], seeds: int | None = None) -> "Outcome":
        curve: list[float] = []
        loss, is_completed = trial.objective.loss, trial.status == "completed"
        for score in list(trial.scores):
            curve += [loss(score.so_far)] * (bisect.bisect(milestones, score.position) - len(curve))
        final = math.inf if trial.score is None else loss(fmean(trial.repeat_scores[:seeds]))
        is_partial = trial.objective.rule != "best" and not is_completed
        if is_completed:  # Its score is its loss at the end, and at any milestone that it did not reach.
            curve = curve[: len(milestones) - 1]
            curve += [final] * (len(milestones) - len(curve))
        return cls(trial.id, trial.draws, curve, final, is_completed, is_partial, trial.other_losses)


class Proposer:
    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws | None:
        """Draws that agree with `fixed` wherever both have a value. `None`: it has no more."""
        raise NotImplementedError

    def start(self, trial: int, draws: Draws) -> None:
        """The trial has these draws, which may not be the ones proposed."""

    def learn(self, outcome: Outcome) -> None:
        """The trial has ended."""

    def revise(self, outcome: Outcome) -> None:
        """A further seed has changed the trial's score."""
        self.learn(outcome)

    def forget(self, trial: int) -> None:
        """The trial has ended, and says nothing about its config."""


class OutcomeWindow:
    """The best outcomes and the latest, so that a model costs the same however long the search is."""

    def __init__(self, size: int) -> None:
        self.outcomes: list[Outcome] = []
        self._size = size

    def add(self, outcome: Outcome) -> None:
        self.outcomes = [*(each for each in self.outcomes if each.trial != outcome.trial), outcome]
        if len(self.outcomes) > self._size:
            losses = [(outcome.is_partial, outcome.loss) for outcome in self.outcomes]
            del self.outcomes[min(sorted(range(len(losses)), key=losses.__getitem__)[self._size // 3 :])]


def ranked_losses(outcomes: Sequence[Outcome]) -> list[float]:
    """Finite numbers that order the outcomes as the leaderboard does."""
    worst = max((outcome.loss for outcome in outcomes if outcome.is_completed), default=-math.inf)
    return finite([max(outcome.loss, worst) if outcome.is_partial else outcome.loss for outcome in outcomes])


def scalarised(outcomes: Sequence[Outcome], losses: Sequence[float], seed: int) -> list[float]:
    """One loss for each, by ranks under random weights, so that successive proposals aim at all parts of the front."""
    if not (width := max((len(outcome.others or ()) for outcome in outcomes), default=0)):
        return list(losses)
    rows = [[loss, *(each.others or [math.inf] * width)] for each, loss in zip(outcomes, losses, strict=True)]
    columns, generator = [sorted(column) for column in zip(*rows, strict=True)], random.Random(seed)
    weights = [generator.expovariate(1) for _ in columns]
    shares = [[w * bisect.bisect_left(c, v) for w, c, v in zip(weights, columns, row, strict=True)] for row in rows]
    return [max(row) + 0.05 * sum(row) for row in shares]


def finite(losses: Sequence[float]) -> list[float]:
    """The losses with each infinite one somewhat worse than all others, for models that need numbers."""
    known = [loss for loss in losses if loss < math.inf] or [0.0]
    worse = max(known) + ((max(known) - min(known)) / 10 or 1)
    return [min(loss, worse) for loss in losses]
