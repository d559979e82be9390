"""What a sampling method provides, and what it is told."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tunekit.spec.events import Draws
from tunekit.store.records import TrialRecord


@dataclass(frozen=True)
class Outcome:
    """What a trial has shown of its config, be it completed, pruned, diverged or still running."""

    trial: int
    draws: Draws
    curve: Sequence[float]
    """The least loss at each milestone that it has reached. As at a rung, that takes a score there or later."""
    loss: float
    """The least loss of all. Infinite if the config is to blame for a failure."""
    is_completed: bool = False

    @classmethod
    def of(cls, trial: TrialRecord, milestones: Sequence[int]) -> "Outcome":
        if trial.status == "failed":
            return cls(trial.id, trial.draws, [math.inf] * len(milestones), math.inf)
        curve: list[float] = []
        least, is_completed = math.inf, trial.status == "completed"
        for epoch in list(trial.history):
            if (score := trial.score_at(epoch)) is not None:
                least = min(least, trial.objective.loss(score))
                curve += [least] * (bisect.bisect(milestones, epoch) - len(curve))
        if is_completed:  # It would be no better at any later epoch.
            curve += [least] * (len(milestones) - len(curve))
        return cls(trial.id, trial.draws, curve, least, is_completed)


class Proposer:
    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws | None:
        """Draws that agree with `fixed` wherever both have a value. `None`: it has no more."""
        raise NotImplementedError

    def start(self, trial: int, draws: Draws) -> None:
        """The trial has these draws, which may not be the ones proposed."""

    def learn(self, outcome: Outcome) -> None:
        """The trial has ended."""

    def forget(self, trial: int) -> None:
        """The trial has ended, and says nothing about its config."""


class OutcomeWindow:
    """The best outcomes and the latest, so that a model costs the same however long the search is."""

    def __init__(self, size: int) -> None:
        self.outcomes: list[Outcome] = []
        self._size = size

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if len(self.outcomes) > self._size:
            losses = [outcome.loss for outcome in self.outcomes]
            del self.outcomes[min(sorted(range(len(losses)), key=losses.__getitem__)[self._size // 3 :])]


def finite(losses: Sequence[float]) -> list[float]:
    """The losses with each infinite one somewhat worse than all others, for models that need numbers."""
    known = [loss for loss in losses if loss < math.inf] or [0.0]
    worse = max(known) + ((max(known) - min(known)) / 10 or 1)
    return [min(loss, worse) for loss in losses]
