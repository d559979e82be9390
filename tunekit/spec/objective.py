"""Which metric a search optimizes, and in which direction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tunekit.spec.events import Mode


@dataclass(frozen=True)
class Objective:
    metric: str | None = None
    """`None` inside a user's own Tuner that did not name one."""
    mode: Mode = "min"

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
