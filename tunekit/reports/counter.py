"""Place the reports of code that runs its own loop on the search's axis, by the `step` or `epoch` that they carry."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tunekit.model.axis import Axis, as_position
from tunekit.model.events import Position
from tunekit.model.trial_record import TrialRecord

_COUNTS = ("epoch", "step", "global_step")
"""The last is the step of a log that is not in the search's unit."""


def counts_in(metrics: Mapping[str, float]) -> tuple[float, ...]:
    return tuple(metrics[name] for name in _COUNTS if name in metrics)


class _Count(NamedTuple):
    """What the code itself has counted. -1 stands for a count that it did not give."""

    epoch: float = -1
    step: float = -1

    @classmethod
    def of(cls, metrics: Mapping[str, float]) -> "_Count":
        return cls(*(value if 0 <= (value := metrics.get(name, -1)) < math.inf else -1 for name in cls._fields))


class OwnCounter:
    """A position moves as far as the code's count has moved, so it does not matter whether that began at 0 or 1."""

    def __init__(
        self, axis: Axis, record: TrialRecord, warn: Callable[[str, str], None], refuse: Callable[[str, str], None]
    ) -> None:
        self._axis, self._record, self._warn, self._refuse = axis, record, warn, refuse
        self._last: _Count | None = None

    @property
    def has_placed(self) -> bool:
        return self._last is not None

    @property
    def is_in_use(self) -> bool:
        """Then several reports can share a position."""
        return self._last is not None and self._own(self._last) >= 0

    def resumed_at(self, metrics: Mapping[str, float]) -> Position:
        """For an attempt's first report: code that resumed from files of its own shows it by its count."""
        name = next((name for name in (self._axis.unit, *_COUNTS) if 0 <= metrics.get(name, -1) < math.inf), "")
        history = self._record.history.items()
        earlier = (at for at, report in history if 0 <= report.metrics.get(name, -1) < metrics.get(name, -1))
        return max(earlier, default=0)

    def place(self, metrics: Mapping[str, float], current: Position, repeats_a_name: bool) -> Position | None:
        """0 for a baseline. `None` for a count that has gone back, unless the score takes in every fold.

        Without a count, the next epoch begins when the report `repeats_a_name` of the present one.
        """
        count, is_first = _Count.of(metrics), self._last is None
        if not self.is_in_use and (recorded := self._record.history.get(current)) and current:
            self._last = _Count.of(recorded.metrics)
        last = self._last or _Count()
        own, before = self._own(count), self._own(last)
        if count.step == 0 and (self._axis.unit == "step" or (is_first and not current and count.epoch <= 1)):
            is_a_new_fold = current and self._axis.unit == "step" and self._record.objective.rule != "best"
            self._last = count if is_a_new_fold else last
            return 0
        if own < 0:
            self._last = last
            is_in_a_counted_step = last.step >= 0 and self._axis.unit == "step"
            return current if is_in_a_counted_step or not repeats_a_name else self._next(current)
        if own > before or (is_first and self._axis.unit == "epoch") or self._continues_after_a_restart(own, before):
            self._last = count
            if own > before >= 0:
                return self._moved(count, current, distance=own - before)
            return self._moved(count, current, distance=None if current else own)
        if self._axis.unit == "epoch" and count.step > last.step >= 0:
            problem = "only `step` advanced between two reports, so each would use up an epoch"
            self._refuse(problem, "count in `steps`, or report a fractional `epoch`")
        return current if own == before else None

    def is_counted(self, metrics: Mapping[str, float]) -> bool:
        return self._own(_Count.of(metrics)) >= 0

    def is_unchanged(self, metrics: Mapping[str, float]) -> bool:
        return self._last is not None and 0 <= self._own(_Count.of(metrics)) == self._own(self._last)

    def has_restarted(self, metrics: Mapping[str, float]) -> bool:
        return self._last is not None and 0 <= self._own(_Count.of(metrics)) <= self._own(self._last)

    def _own(self, count: _Count) -> float:
        """The count that decides whether a report is new."""
        return count.step if self._axis.unit == "step" and count.step >= 0 else count.epoch

    def _continues_after_a_restart(self, own: float, before: float) -> bool:
        return own < before and self._record.objective.rule != "best"

    def _moved(self, count: _Count, current: Position, distance: float | None) -> Position:
        own = getattr(count, self._axis.unit)
        if own < 0 or self._began_past_the_end(own):
            return self._next(current)
        if distance is None:  # The count has started again, as in a new fold.
            distance = own if self._axis.unit == "step" or 0 < own < 1 else 1
        return as_position(current + distance) if distance else self._next(current)

    def _began_past_the_end(self, own: float) -> bool:
        """Such a count is not the search's, as when training goes on from a pretrained model's epoch 100."""
        unit = self._axis.unit
        first = next((report.metrics.get(unit, 0) for at, report in self._record.history.items() if at), own)
        if unit == "step" or first <= self._axis.end:
            return False
        message = f"its first report has epoch {first:g}, which is past the end, so each report counts as one epoch"
        self._warn("own_count", f"{message}; raise `epochs` if that count is the one that you mean")
        return True

    def _next(self, current: Position) -> Position:
        return math.floor(current) + 1
