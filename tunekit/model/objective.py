"""The objective says which metric a search optimizes, in which direction, and which of its values counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunekit.model.events import Mode, ScoreRule


class Constraint(NamedTuple):
    """A trial can only win if this metric lies within these bounds."""

    metric: str
    low: float | None
    high: float | None


class FurtherObjective(NamedTuple):
    """This metric is traded off against the objective, for a Pareto front."""

    metric: str
    mode: Mode


@dataclass(frozen=True)
class Objective:
    metric: str | None = None
    """The metric's name. It is `None` inside a user's own Tuner that did not name one."""
    mode: Mode = "min"
    rule: ScoreRule = "best"
    """Which of a trial's values is its score."""
    constraints: tuple[Constraint, ...] = ()
    tradeoff: tuple[FurtherObjective, ...] = ()
    repeats: int = 1
    """The most seeds over which a config's score is averaged."""

    @classmethod
    def of(cls, experiment: Mapping[str, Any]) -> "Objective":
        """Return the objective of an experiment as the journal records it."""
        constraints, tradeoff = experiment.get("constraints", {}), experiment.get("tradeoff", {})
        return cls(
            metric=experiment["metric"],
            mode=experiment["mode"],
            rule=experiment.get("score", "best"),
            constraints=tuple(Constraint(name, bounds["min"], bounds["max"]) for name, bounds in constraints.items()),
            tradeoff=tuple(FurtherObjective(name, mode) for name, mode in tradeoff.items()),
            repeats=experiment.get("repeats", 1),
        )

    @property
    def is_a_mean(self) -> bool:
        """Whether a trial's score is a mean of its values, and not a single one of them."""
        return self.rule in ("mean", "recent")

    @property
    def ranked_metrics(self) -> list[str]:
        """The names of all metrics that decide a trial's rank: the objective, the constraints and the `tradeoff`."""
        others = [each.metric for each in self.constraints] + [each.metric for each in self.tradeoff]
        return others if self.metric is None else [self.metric, *others]

    def may_be_in(self, metrics: Mapping[str, float]) -> bool:
        """Tell whether a report has the objective. Where none is named, any report may have what a scheduler wants."""
        return self.metric is None or self.metric in metrics

    def value(self, metrics: Mapping[str, float]) -> float | None:
        """Return the objective's value among a report's metrics, or `None` if the report lacks it."""
        if self.metric is None:
            return None
        return metrics.get(self.metric)

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """Return the objective's value if it can be ranked. A missing, infinite or NaN one gives `None`."""
        value = self.value(metrics)
        if value is None or not math.isfinite(value):
            return None
        return value

    def loss(self, score: float) -> float:
        """Return the score turned so that lower is better. All comparisons can then ignore the mode."""
        return score if self.mode == "min" else -score

    def reaches(self, score: float | None, target: float | None) -> bool:
        """Tell whether the score is at least as good as the target. It is not if either is missing."""
        return score is not None and target is not None and self.loss(score) <= self.loss(target)


def dominates(losses: Sequence[float], other: Sequence[float]) -> bool:
    """Tell whether these losses are nowhere worse than the others and somewhere better, as Pareto's rule has it."""
    return losses != other and all(own <= theirs for own, theirs in zip(losses, other, strict=True))
