"""Which metric a search optimizes, in which direction, and which of its values counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunekit.model.events import Mode, ScoreRule


@dataclass(frozen=True)
class Objective:
    metric: str | None = None
    """`None` inside a user's own Tuner that did not name one."""
    mode: Mode = "min"
    rule: ScoreRule = "best"
    """Which of a trial's values is its score."""
    constraints: tuple[tuple[str, float | None, float | None], ...] = ()
    """Each a metric, and its lowest and highest allowed value."""
    tradeoff: tuple[tuple[str, Mode], ...] = ()
    repeats: int = 1

    @classmethod
    def of(cls, experiment: Mapping[str, Any]) -> "Objective":
        """From an experiment as the journal records it."""
        bounds = tuple((name, ends["min"], ends["max"]) for name, ends in experiment.get("constraints", {}).items())
        others = tuple(experiment.get("tradeoff", {}).items())
        return cls(
            experiment["metric"],
            experiment["mode"],
            experiment.get("score", "best"),
            bounds,
            others,
            experiment.get("repeats", 1),
        )

    @property
    def is_a_mean(self) -> bool:
        return self.rule in ("mean", "recent")

    def value(self, metrics: Mapping[str, float]) -> float | None:
        return None if self.metric is None else metrics.get(self.metric)

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """The value, if it is finite."""
        value = self.value(metrics)
        return value if value is not None and math.isfinite(value) else None

    def loss(self, score: float) -> float:
        """The score turned so that lower is better."""
        return score if self.mode == "min" else -score

    def reaches(self, score: float | None, target: float | None) -> bool:
        return score is not None and target is not None and self.loss(score) <= self.loss(target)


def dominates(losses: Sequence[float], other: Sequence[float]) -> bool:
    return losses != other and all(own <= theirs for own, theirs in zip(losses, other, strict=True))
