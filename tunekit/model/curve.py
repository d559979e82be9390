"""The reports of one training, and the score that they add up to under the objective's rule."""

import bisect
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tunekit.model.events import Position, Reported
from tunekit.model.objective import Objective
from tunekit.model.running_mean import RunningMean


class Score(NamedTuple):
    """The objective at one position. A baseline has none, and neither has a value that is not finite."""

    position: Position
    value: float
    so_far: float
    """The trial's score if it ended here."""
    compared: float
    """What a scheduler compares here: the value, or under `score: mean` and `recent` the score so far."""


@dataclass
class Curve:
    objective: Objective = field(compare=False)
    history: dict[Position, Reported] = field(default_factory=dict)
    """The reports by position, in order. In the driver another thread adds to it, so copy it before iterating."""
    position: Position = 0
    """The last position in `history`."""
    scores: list[Score] = field(default_factory=list)
    summary: dict[str, float] = field(default_factory=dict)
    """The metrics from after the loop."""
    score: float | None = None
    score_position: Position | None = None
    """Where the score was reached. Under any rule but `best`, that is at the last value."""
    warm_up: float | None = None
    """The seconds from the launch to the first score or whole epoch."""
    _peak: int = 0
    """The index of the best value in `scores`."""
    _mean: RunningMean = field(default_factory=RunningMean, compare=False)
    _positions: list[Position] = field(default_factory=list)
    """The positions in `history`, without a baseline's."""

    def up_to(self, position: Position) -> "Curve":
        """Return the curve as it stood at this position, without a summary."""
        curve = Curve(self.objective)
        for report in self.history.values():
            if report.position <= position:
                curve.add_report(report)
        return curve

    @property
    def peak(self) -> Score:
        return self.scores[self._peak]

    @property
    def scores_since_the_peak(self) -> int:
        return len(self.scores) - 1 - self._peak

    def reports_up_to(self, position: Position) -> int:
        return bisect.bisect(self._positions, position)

    def score_at(self, position: Position) -> float | None:
        """Return the value of the objective that counts at this position."""
        report = self.history.get(position)
        if report and report.further and self.objective.rule == "last":
            return report.further[-1]
        is_a_baseline = position == 0
        return None if report is None or is_a_baseline else self.objective.score(report.metrics)

    def metric(self, name: str) -> float | None:
        """Return the value that goes with the score: the summary's, the one at the score, or else the latest."""
        at_the_score = self.history.get(self.score_position or -1)
        if name in self.summary:
            value = self.summary[name]
        elif at_the_score and name in at_the_score.metrics:
            value = at_the_score.metrics[name]
        else:
            newest_first = reversed(list(self.history.values()))
            value = next((report.metrics[name] for report in newest_first if name in report.metrics), math.nan)
        return value if math.isfinite(value) else None

    def awaits(self, name: str) -> bool:
        """Tell whether this metric may still follow the score in a later report, as the two scores before had it."""
        if len(self.scores) < 2 or self.score_position != self.position or name in self.summary:
            return False
        had_it = all(name in self.history[score.position].metrics for score in self.scores[-3:-1])
        return had_it and name not in self.history[self.position].metrics

    def add_summary(self, metrics: dict[str, float]) -> None:
        """Under `score: last`, a value of the objective from after the loop becomes the score."""
        self.summary |= metrics
        value = self.objective.value(metrics)
        if self.objective.rule == "last" and value is not None and not math.isnan(value):
            self.score = value
            self.score_position = self.score_position or self.position

    def add_report(self, report: Reported) -> None:
        position = report.position
        had_a_score = self.score_at(position) is not None
        self._add_to_the_history(report)
        self.warm_up = self.warm_up or report.seconds or None
        value = self.objective.score(report.metrics)
        if value is not None and position > 0 and not had_a_score:
            self._add_value(position, value)
        for further in report.further:
            self._add_value(position, further)

    def _add_to_the_history(self, report: Reported) -> None:
        """Several reports at one position become one, in which the first value of each name stands."""
        if first := self.history.get(report.position):
            self.history[report.position] = replace(
                first,
                metrics=report.metrics | first.metrics,
                seconds=first.seconds + report.seconds,
                further=first.further + report.further,
            )
            return
        self.history[report.position] = report
        self.position = report.position
        if report.position > 0:
            self._positions.append(report.position)

    def _add_value(self, position: Position, value: float) -> None:
        """A position has one entry in `scores`, however many values it has."""
        objective = self.objective
        loss_at_the_peak = objective.loss(self.peak.value) if self.scores else math.inf
        compared = value
        if objective.is_a_mean:
            compared = self._mean.add(position, value, objective.rule == "recent")
        if self.scores and self.scores[-1].position == position:
            earlier = self.scores.pop()
            if objective.rule == "best":
                value = compared = min(value, earlier.value, key=objective.loss)
        if objective.loss(value) < loss_at_the_peak:
            self._peak = len(self.scores)
        is_the_peak = self._peak == len(self.scores)
        if objective.rule != "best" or is_the_peak:
            self.score, self.score_position = compared, position
        assert self.score is not None
        self.scores.append(Score(position, value, self.score, compared))
