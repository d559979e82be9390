"""What all adapters do with a report once they know its position.

A *stray* value is a value of the objective that has no place, such as a second one in an epoch. To ignore it could name
the wrong winner. So it stops the search with the fix, unless the adapter knows that it cannot be the score.
"""

import math
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple

from tunekit.model.events import Position
from tunekit.protocol.attempt import Report
from tunekit.reports.progress import Advance, Placed, Progress

FOR_FOLDS = "if these are folds, set `score: mean` or `score: last`"


class Doubt(Enum):
    """Whether a stray value bears on the score."""

    NOT_ASKED_FOR = auto()
    MAY_BE_A_FINAL_TEST = auto()
    """One such value gets a warning. A second shows that they are none."""
    BEARS_ON_THE_SCORE = auto()


class Stray(NamedTuple):
    kind: str
    """The kind of its warning."""
    reason: str
    fix: str
    doubt: Doubt


class Adapter(ABC):
    def __init__(self, progress: Progress) -> None:
        self._progress, self._record, self._axis = progress, progress.record, progress.rules.axis
        self._has_forgiven_a_value = self._has_a_misplaced_value = False
        self._has_gone_back = False
        """Whether a score has come with a count that had started again."""

    def take(self, report: Report, now: float) -> Advance:
        """Place and record a report that comes while the code trains, and return what it has completed.

        A value that the code has returned is also compared with the score, as its author may have meant it as that.
        """
        if self._sums_up_the_training(report):
            self.take_a_summary(report)
            return "summary"
        advance = self._take_at(self._place(report), report, now)
        if report.is_returned:
            self._progress.check_final_value(report.metrics, report.source)
        return advance

    def take_a_summary(self, report: Report) -> None:
        """Record a report from after the loop as the trial's summary.

        Under `score: last`, a score that is not finite there is kept as divergence instead, which fails the trial.
        """
        objective = self._progress.rules.objective
        value = objective.value(report.metrics)
        if objective.rule == "last" and value is not None and not math.isfinite(value):
            self._progress.final_divergence = value
        else:
            self._progress.take_a_summary(report.metrics, report.source)

    @abstractmethod
    def take_after_the_end(self, report: Report) -> bool:
        """Take a report of code that was left to finish. Return whether it trains on, and so must be stopped."""

    def reveals_a_baseline(self, report: Report) -> bool:
        """Tell whether it shows that the first report, which was taken for an epoch's, came before the training."""
        return False

    @abstractmethod
    def _place(self, report: Report) -> Position | None:
        """Return 0 for a baseline, and `None` if the code's count has gone back."""

    @abstractmethod
    def _second_value(self, report: Report) -> Stray:
        """Describe a further value of the objective at one position, where only one counts."""

    def _gone_back(self, report: Report) -> Stray:
        return Stray("restarted_count", "its count has gone back", FOR_FOLDS, self._second_value(report).doubt)

    def _past_the_end(self, report: Report) -> Stray:
        reason = f"it is past the end, {self._axis.name(self._axis.end)}"
        return Stray("past_the_end", reason, f"raise `{self._axis.key}`", Doubt.NOT_ASKED_FOR)

    def _counts_as_a_further_value(self, report: Report) -> bool:
        """Tell whether a second value at one position counts. All do in a mean, and the last does under `last`."""
        return not report.is_returned and self._progress.rules.objective.rule != "best"

    def _sums_up_the_training(self, report: Report) -> bool:
        """Tell whether it is a summary. A returned value is, except where it can be one more epoch's score.

        Under `score: best`, a summary would never count, though the code may return its last epoch's score in this way.
        """
        is_one_more = self._axis.unit == "epoch" and self._progress.rules.objective.rule == "best"
        return report.is_returned and not is_one_more and bool(self._record.scores)

    def _take_at(self, position: Position | None, report: Report, now: float) -> Advance:
        """Record the report at this position. A value of the objective that has no place there goes to `_drop`."""
        progress = self._progress
        is_scored_already = position == progress.position and progress.value is not None
        if position is None or (self._has_gone_back and is_scored_already):
            self._has_gone_back |= self._value_in(report) is not None
            self._drop(report, self._gone_back(report))
            return "none"
        if position > self._axis.end:
            self._drop(report, self._past_the_end(report))
            progress.finish()
            return "none"
        if position == 0:
            progress.take_a_baseline(report.metrics)
            return "position"
        is_further = is_scored_already and self._counts_as_a_further_value(report)
        if is_scored_already and not is_further and self._value_in(report) != progress.value:
            self._drop(report, self._second_value(report))
        return progress.take(
            Placed(position, report.metrics, report.others, report.source, report.done, is_further), now
        )

    def _value_in(self, report: Report) -> float | None:
        return self._progress.rules.objective.value(report.metrics)

    def _drop(self, report: Report, stray: Stray) -> None:
        """Leave out the report's value of the objective: with a warning, or with a refusal if it might be the score.

        A value that is not finite, or that only repeats a recorded score, cannot change the winner, and so is no reason
        to refuse.
        """
        if (value := self._value_in(report)) is None:
            return
        repeats_a_score = any(math.isclose(each.value, value, rel_tol=1e-6) for each in self._record.scores)
        if math.isfinite(value) and not repeats_a_score and stray.doubt is not Doubt.NOT_ASKED_FOR:
            self._has_a_misplaced_value = stray.doubt is Doubt.BEARS_ON_THE_SCORE or self._has_forgiven_a_value
            self._has_forgiven_a_value = True
        where = f" ({report.source})" if report.source else ""
        dropped = f"{self._progress.rules.objective.metric} {value:.6g}{where}"
        if self._has_a_misplaced_value:
            self._refuse_a_stray(f"{dropped} has no place, as {stray.reason}", stray)
        else:
            self._progress.warn_once(stray.kind, f"{dropped} is ignored, as {stray.reason}; {stray.fix}")

    def _refuse_a_stray(self, problem: str, stray: Stray) -> None:
        self._refuse(problem, stray.fix)

    def _refuse(self, problem: str, fix: str) -> None:
        self._progress.refuse(problem, fix)
