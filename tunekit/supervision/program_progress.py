"""The progress of a program whose reports are parsed, and so may not be what they seem."""

from dataclasses import replace

from tunekit.supervision.counter import OwnCounter, counts_in
from tunekit.supervision.progress import Advance, Progress
from tunekit.training.protocol import Report


class ProgramProgress(Progress):
    """Reports without an `origin` come from the program's own calls, and are taken as any code's."""

    _has_baseline = _is_parsed = _is_from_a_bar = False
    _held: Report | None = None
    """One past the end. If the program ends with it, its epoch 0 was a baseline."""

    _uncounted: tuple[Report, ...] = ()
    """Lines without a count after ones with it. They are reports only if no counted one follows."""
    _asides: frozenset[str] = frozenset()
    """The origins of those that were none, such as "saved the model with loss=0.5"."""

    def count(self, report: Report, now: float) -> Advance:
        if self._lacks_the_count(report):
            self._uncounted += (report,)
            return "none"
        for aside in self._uncounted:
            self._asides |= {aside.origin}
            self._drop(aside, "second_report", "the lines around it show their count", "report each score once")
        self._uncounted = ()
        return self._count(report, now)

    def _lacks_the_count(self, report: Report) -> bool:
        latest = self._record.history.get(self._record.position or -1)
        is_another_line = report.origin and report.origin != self._last_source
        return bool(is_another_line and latest and counts_in(latest.metrics) and not counts_in(report.metrics))

    def _count(self, report: Report, now: float) -> Advance:
        self._is_parsed, self._is_from_a_bar = bool(report.origin), report.is_from_a_bar
        if self.reveals_a_baseline(report) or self._is_one_epoch_too_many(report):
            self._make_the_first_report_a_baseline()
        is_first = self._is_parsed and not (self.position or self._has_baseline)
        if is_first and self._learned().has_epoch_0_baseline and _counts(report.metrics) == {"epoch": 0}:
            report = replace(report, position=0)
        advance = super().count(report, now)
        self._has_baseline |= not self.position
        return advance

    def goes_past_the_end(self, report: Report) -> bool:
        if report.origin in self._asides:
            return False
        if not self._reports_past_the_end and self._is_one_epoch_too_many(report):
            self._held, self._reports_past_the_end = report, 1
            return False
        self._held = None
        return super().goes_past_the_end(report)

    def ended(self, is_by_itself: bool, now: float) -> None:
        if self._held and is_by_itself:
            self.count(self._held, now)
        for report in self._uncounted if is_by_itself and self.position else ():
            if report.origin not in self._asides:
                self._count(report, now)
        super().ended(is_by_itself, now)
        if is_by_itself and self._has_only_the_last_frame:
            problem = "its only score is the last frame of a progress bar, which cannot stand for its best one"
            Progress._refuse(self, problem, "name the program's own log in `command`'s `metrics`, or set `score: last`")
        # Once any trial has reported each step, one that ends early has only stopped early.
        is_short = is_by_itself and self.position > 1 and max(self.position, self._learned().furthest) < self._axis.end
        last = self._record.history.get(self.position)
        if is_short and self._is_parsed and self._axis.unit == "step" and last and "step" not in last.metrics:
            problem = f"its {self.position:,} reports show no `step`, and are not one for each of {self._axis.end:,}"
            self._refuse(problem, "count in `epochs`, if they are epochs")

    @property
    def _has_only_the_last_frame(self) -> bool:
        """Through a pipe, some bars print nothing but their last state."""
        scores = self._record.scores
        if not (
            self._is_from_a_bar and len(scores) == 1 and self.rules.objective.rule != "last" and self._axis.end > 1
        ):
            return False
        return (
            scores[0].position > 1
            or self._record.history[scores[0].position].metrics.get("epoch") == self._axis.end - 1
        )

    def reveals_a_baseline(self, report: Report) -> bool:
        if (first := self._doubtful_count(report)) is None:
            return False
        own = _counts(report.metrics)
        is_counted_otherwise = self.position == 1 and bool(own.keys() - first.keys() or 0 < own.get("epoch", 0) < 1)
        return is_counted_otherwise or bool(first and self._learned().has_epoch_0_baseline)

    def _is_one_epoch_too_many(self, report: Report) -> bool:
        is_the_last = self._axis.unit == "epoch" and report.metrics.get("epoch") == self._axis.end
        return is_the_last and bool(self._doubtful_count(report))

    def _doubtful_count(self, later: Report) -> dict[str, float] | None:
        """That of a first report which may or may not be of the first epoch. Only a later report tells."""
        is_open = later.origin and self.position and not self._has_baseline and self._record.may_begin_with_a_baseline
        return _counts(self._record.history[1].metrics) if is_open else None

    def _make_the_first_report_a_baseline(self) -> None:
        reports = [report for at, report in self._record.history.items() if 0 < at <= self.position]
        self._rewind(0)
        for report in reports:
            self._emit(replace(report, position=report.position - 1))
        self.position, self.sources = self.position - 1, {at - 1: source for at, source in self.sources.items()}
        self._has_baseline, self._counter = True, OwnCounter(self._axis, self._record, self.warn_once, self._refuse)

    def _weight_of_dropping(self, report: Report, kind: str) -> int:
        """A line past the end that shows no count cannot be what it was taken for."""
        if kind == "past_the_end" and not self._counter.is_counted(report.metrics):
            return 2
        return 1 if kind == "later_fold" and report.origin else super()._weight_of_dropping(report, kind)

    def _refuse(self, problem: str, fix: str) -> None:
        other = f"Let the reports show their `{self._axis.unit}`, or give `command` a `pattern` or `metrics`"
        super()._refuse(problem, f"{fix}. {other} that reads only the scores")


def _counts(metrics: dict[str, float]) -> dict[str, float]:
    return {name: metrics[name] for name in ("epoch", "step") if name in metrics}
