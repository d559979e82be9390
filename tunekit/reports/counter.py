"""Place the reports of code that runs its own loop on the search's axis, by the `step` or `epoch` that they carry."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tunekit.model.axis import as_position
from tunekit.model.events import Position
from tunekit.reports.epoch import COUNTS
from tunekit.reports.progress import Progress

_NOT_GIVEN = -1


def counts_in(metrics: Mapping[str, float]) -> tuple[float, ...]:
    """Return the counts that a report carries, in an order in which later reports compare as greater."""
    return tuple(metrics[name] for name in COUNTS if name in metrics)


class _Count(NamedTuple):
    """What the code itself has counted."""

    epoch: float = _NOT_GIVEN
    step: float = _NOT_GIVEN

    @classmethod
    def of(cls, metrics: Mapping[str, float]) -> "_Count":
        return cls(_count_in(metrics, "epoch"), _count_in(metrics, "step"))


def _count_in(metrics: Mapping[str, float], name: str) -> float:
    value = metrics.get(name, _NOT_GIVEN)
    return value if 0 <= value < math.inf else _NOT_GIVEN


class OwnCounter:
    """A position moves as far as the code's count has moved, so it does not matter whether that began at 0 or 1.

    It moves from the *anchor*, which is the position of the last report with a count or a score. Any other report may
    be a batch's, and so does not shift the scores.
    """

    def __init__(self, progress: Progress, refuse: Callable[[str, str], None]) -> None:
        self._progress, self._axis, self._record, self._refuse = progress, progress.rules.axis, progress.record, refuse
        self._last: _Count | None = None
        self.has_counted = False
        """Whether a report of this attempt has had a count."""
        self._anchor: Position = 0
        self._anchor_lacks_a_count = False

    @property
    def has_placed(self) -> bool:
        return self._last is not None

    @property
    def is_in_use(self) -> bool:
        """Whether the code gives its count. Then several reports can share a position."""
        return self._last is not None and self._own(self._last) >= 0

    def resumed_at(self, metrics: Mapping[str, float]) -> Position:
        """Return where code has resumed from files of its own, judged by the count of the attempt's first report.

        That is the last recorded report with a lower count. tunekit has not restored such code, and so has no other way
        to know.
        """
        given = [name for name in (self._axis.unit, *COUNTS) if _count_in(metrics, name) != _NOT_GIVEN]
        if not given:
            return 0
        name, history = given[0], self._record.history.items()
        return max((at for at, report in history if 0 <= _count_in(report.metrics, name) < metrics[name]), default=0)

    def place(self, metrics: Mapping[str, float], begins_an_epoch: bool) -> Position | None:
        """Return the report's position: 0 for a baseline, and `None` if its count has gone back without being a fold.

        `begins_an_epoch` decides about a report without a count. A later count may show that this was wrong, and so
        give a position before the present one.
        """
        count, current, is_the_first = _Count.of(metrics), self._progress.position, self._last is None
        if is_the_first or (current == self._progress.began_at and not self.has_counted):
            self._recall_the_anchor()
        if self._is_a_baseline(count, is_the_very_first=is_the_first and not current):
            if current and self._axis.unit == "step" and self._takes_folds:
                self._last = count  # A new fold begins with it.
            return 0
        if self._own(count) == _NOT_GIVEN:
            return self._place_without_a_count(metrics, begins_an_epoch)
        position = self._place_by_its_count(count, begins_an_epoch)
        self.has_counted = True
        if position is not None:
            self._anchor, self._anchor_lacks_a_count = position, False
        return position

    def is_counted(self, metrics: Mapping[str, float]) -> bool:
        return self._own(_Count.of(metrics)) >= 0

    def is_unchanged(self, metrics: Mapping[str, float]) -> bool:
        return self._last is not None and 0 <= self._own(_Count.of(metrics)) == self._own(self._last)

    def has_restarted(self, metrics: Mapping[str, float]) -> bool:
        """Tell whether the report's count is no further than the last, as in a new fold."""
        return self._last is not None and 0 <= self._own(_Count.of(metrics)) <= self._own(self._last)

    def _own(self, count: _Count) -> float:
        """Return the count that decides whether a report is new."""
        return count.step if self._axis.unit == "step" and count.step >= 0 else count.epoch

    def _recall_the_anchor(self) -> None:
        """After a restart, the count goes on from that of the recorded reports up to the restored position."""
        self._last = _Count()
        for position, report in reversed(self._record.history.items()):
            is_an_anchor = self.is_counted(report.metrics) or self._record.objective.may_be_in(report.metrics)
            if 0 < position <= self._progress.position and is_an_anchor:
                self._last, self._anchor = _Count.of(report.metrics), position
                return

    def _place_without_a_count(self, metrics: Mapping[str, float], begins_an_epoch: bool) -> Position:
        assert self._last is not None
        current = self._progress.position
        is_in_a_counted_step = self._last.step != _NOT_GIVEN and self._axis.unit == "step"
        position = self._next(current) if begins_an_epoch and not is_in_a_counted_step else current
        if self._record.objective.may_be_in(metrics) and position > self._anchor:
            self._anchor, self._anchor_lacks_a_count = position, True
        return position

    def _place_by_its_count(self, count: _Count, begins_an_epoch: bool) -> Position | None:
        assert self._last is not None
        last, current, began_at = self._last, self._progress.position, self._progress.began_at
        own, before, anchor = self._own(count), self._own(last), min(self._anchor, current)
        if self._anchor_lacks_a_count and anchor == current and self._axis.unit == "epoch" and not begins_an_epoch:
            self._last = count
            return current  # The score of this epoch has come first, without the count.
        if own > before >= 0:
            position = self._moved(count, anchor, distance=own - before)
        elif self._begins_to_count(own, before):
            position = self._moved(count, anchor, distance=None if anchor else own)
        else:
            if self._axis.unit == "epoch" and count.step > last.step >= 0:
                problem = "only `step` advanced between two reports, so each would use up an epoch"
                self._refuse(problem, "count in `steps`, or report a fractional `epoch`")
            return max(anchor, began_at) if own == before else None
        self._last = count
        return position if position > began_at else self._next(began_at)

    def _is_a_baseline(self, count: _Count, is_the_very_first: bool) -> bool:
        """Step 0 comes before any training. Under `epochs`, code may count its steps from 0 in each epoch."""
        return count.step == 0 and (self._axis.unit == "step" or (is_the_very_first and count.epoch <= 1))

    def _begins_to_count(self, own: float, before: float) -> bool:
        """Tell whether this is the code's first count, the first epoch of this attempt, or the start of a new fold."""
        begins_a_fold = own < before and self._takes_folds
        return before == _NOT_GIVEN or (not self.has_counted and self._axis.unit == "epoch") or begins_a_fold

    @property
    def _takes_folds(self) -> bool:
        """Under `score: best`, the luckiest fold would be the score. Any other rule takes them one after the other."""
        return self._record.objective.rule != "best"

    def _moved(self, count: _Count, start: Position, distance: float | None) -> Position:
        """Return the position that lies this far on. Without a `distance`, the count has begun anew.

        If the code gives no count in the search's unit, or one that is not the search's, the position moves on by one.
        """
        own = getattr(count, self._axis.unit)
        if own < 0 or self._began_past_the_end(own):
            return self._next(start)
        if distance is None:
            is_from_zero = self._axis.unit == "step" or 0 < own < 1  # Whole epochs may be counted from 0 or from 1.
            distance = own if is_from_zero else 1
        return as_position(start + distance) if distance else self._next(start)

    def _began_past_the_end(self, own: float) -> bool:
        """Tell whether the code's first epoch was already past the trial's length, and warn if so.

        Such a count is not the search's, as from a pretrained model's epoch 100. To follow it would end the trial at
        once.
        """
        unit = self._axis.unit
        history = self._record.history.items()
        first = next((report.metrics.get(unit, 0) for at, report in history if 0 < at <= self._anchor), own)
        if unit == "step" or first <= self._axis.end:
            return False
        message = f"its first report has epoch {first:g}, which is past the end, so each report counts as one epoch"
        self._progress.warn_once("own_count", f"{message}; raise `epochs` if that count is the one that you mean")
        return True

    def _next(self, current: Position) -> Position:
        return math.floor(current) + 1
