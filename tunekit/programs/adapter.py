"""Place the reports that were parsed from a program's output or files, and so may not be what they seem.

A line with the objective may be an epoch's score, a baseline from before the training, or an aside such as "saved the
model with loss=0.5". Often only a later line tells which.
"""

from collections.abc import Callable
from dataclasses import replace

from tunekit.model.events import Position
from tunekit.model.timings import LearnedTimings
from tunekit.protocol.attempt import LateRow, Report
from tunekit.reports.adapter import Doubt, Stray
from tunekit.reports.counter import counts_in
from tunekit.reports.own_loop import OwnLoopAdapter
from tunekit.reports.progress import Advance, Progress

_AN_ASIDE = Stray(
    "second_report", "the lines around it show their count", "report each score once", Doubt.MAY_BE_A_FINAL_TEST
)


class ProgramAdapter(OwnLoopAdapter):
    def __init__(self, progress: Progress, learned: Callable[[], LearnedTimings]) -> None:
        super().__init__(progress)
        self._learned = learned
        self._latest: Report | None = None
        self._has_baseline = False
        self._has_passed_the_end = False
        self._one_too_many: Report | None = None
        """A report one epoch past the end. If the program ends with it, its epoch 0 was a baseline."""
        self._uncounted: list[Report] = []
        """Lines without a count after ones with it. They are reports only if no counted one follows."""
        self._asides: set[str] = set()
        """The origins of the lines that turned out to be asides."""

    def take(self, report: Report, now: float) -> Advance:
        """Record a report that comes while the program trains, and return what it has completed.

        One that lacks the usual count is held back. If a counted one follows, it was an aside, and is dropped.
        """
        if isinstance(report, LateRow):
            self._take_a_late_row(report)
            return "none"
        if self._lacks_the_count(report):
            self._uncounted.append(report)
            return "none"
        for aside in self._uncounted:
            self._asides.add(aside.origin)
            self._drop(aside, _AN_ASIDE)
        self._uncounted.clear()
        return self._take_a_line(report, now)

    def take_after_the_end(self, report: Report) -> bool:
        """Tell whether a report from a program that was left to finish shows that it trains on, and so must be stopped.

        An aside does not. Nor does one epoch too many in a count from 0, whose first report may have been a baseline.
        That report is held back, and `end` records it if no other follows.
        """
        if isinstance(report, LateRow):
            self._take_a_late_row(report)
            return False
        if report.origin in self._asides:
            return False
        if not self._has_passed_the_end and self._is_one_epoch_too_many(report):
            self._one_too_many, self._has_passed_the_end = report, True
            return False
        self._one_too_many = None
        return super().take_after_the_end(report)

    def take_a_summary(self, report: Report) -> None:
        """Record the rows after the last score, unless they show that each such row was given to the next score."""
        for name in self._progress.rules.objective.ranked_metrics[1:]:
            has_it = [name in self._record.history[score.position].metrics for score in self._record.scores]
            if name in report.metrics and len(has_it) > 1 and not has_it[0] and all(has_it[1:]):
                problem = f"the rows with `{name}` have no count, and may belong to the score before or after them"
                self._progress.refuse(problem, f"log `{name}` in the score's row, or give its row the same count")
                return
        super().take_a_summary(report)

    def end(self, is_by_itself: bool, now: float) -> None:
        """Record the reports that were held back, now that the program has ended and no later line can explain them.

        Then refuse scores that cannot be right. A program that was stopped might have printed more, so nothing is
        concluded.
        """
        if not is_by_itself:
            return
        if self._one_too_many:
            self.take(self._one_too_many, now)
        if self._progress.position:
            for report in self._uncounted:
                if report.origin not in self._asides:
                    self._take_a_line(report, now)
        super().end(is_by_itself, now)
        if self._has_only_the_last_frame:
            problem = "its only score is the last frame of a progress bar, which cannot stand for its best one"
            fix = "name the program's own log in `command`'s `metrics`, or set `score: last`"
            self._progress.refuse(problem, fix)
        if self._has_too_few_reports_to_be_steps:
            reports, steps = self._progress.position, self._axis.end
            problem = f"its {reports:,} reports show no `step`, and are not one for each of {steps:,}"
            self._refuse(problem, "count in `epochs`, if they are epochs")

    def reveals_a_baseline(self, report: Report) -> bool:
        """Tell whether the first report was a baseline: this one counts otherwise, or other trials have shown it.

        A program may evaluate once before it trains. Counted as epoch 1, that would shift every later score by one.
        """
        first = self._doubtful_count
        if first is None or isinstance(report, LateRow):
            return False
        own = _counts(report.metrics)
        is_counted_otherwise = bool(own.keys() - first.keys()) or 0 < own.get("epoch", 0) < 1
        if self._progress.position == 1 and is_counted_otherwise:
            return True
        return bool(first) and self._learned().has_epoch_0_baseline

    def _take_a_late_row(self, row: LateRow) -> None:
        """Add its metrics to the latest score, wherever that has been placed or is held back."""
        progress = self._progress
        if self._one_too_many:
            self._one_too_many = replace(self._one_too_many, metrics=row.metrics | self._one_too_many.metrics)
        elif progress.position:
            progress.add_to_the_epoch(row)
            progress.add_metrics(row.metrics, row.others)
        else:
            progress.take_a_baseline(row.metrics)

    def _take_a_line(self, report: Report, now: float) -> Advance:
        """Record a report. If it shows that the first was a baseline, the earlier ones move back by one epoch."""
        self._latest = report
        if self.reveals_a_baseline(report) or self._is_one_epoch_too_many(report):
            self._progress.make_the_first_report_a_baseline()
            self._has_baseline = True
            self._count_anew()
        advance = super().take(report, now)
        if not self._progress.position:
            self._has_baseline = True  # This report has been placed before the training.
        return advance

    def _place(self, report: Report) -> Position | None:
        """Return the report's position: 0 for a baseline, and `None` if the program's count has gone back.

        A first "epoch 0" is a baseline if it was one in earlier trials.
        """
        is_the_first = not (self._progress.position or self._has_baseline)
        if is_the_first and self._learned().has_epoch_0_baseline and _counts(report.metrics) == {"epoch": 0}:
            return 0
        return super()._place(report)

    def _take_past_the_end(self, report: Report) -> bool:
        """Drop a report past the end, and tell whether the program must be stopped.

        The first is let pass, as a program that counts from 0 to the end itself is about to save. So is a final test.
        """
        self._drop(report, self._past_the_end(report))
        had_passed_the_end, self._has_passed_the_end = self._has_passed_the_end, True
        is_its_test = self._progress.rules.objective.rule == "last" and self._counter.has_restarted(report.metrics)
        return had_passed_the_end and not is_its_test

    def _past_the_end(self, report: Report) -> Stray:
        """Describe a report past the end. One that shows no count casts doubt on how the earlier ones were counted."""
        stray = super()._past_the_end(report)
        if stray.kind == "later_fold":
            return stray._replace(doubt=Doubt.MAY_BE_A_FINAL_TEST)
        if not self._counter.is_counted(report.metrics):
            return stray._replace(doubt=Doubt.BEARS_ON_THE_SCORE)
        return stray

    def _refuse(self, problem: str, fix: str) -> None:
        """Refuse the reports, and add the fixes that only a program has."""
        other = f"Let the reports show their `{self._axis.unit}`, or give `command` a `pattern` or `metrics`"
        super()._refuse(problem, f"{fix}. {other} that reads only the scores")

    def _source_of(self, report: Report) -> str:
        """Return where a report comes from. Its line differs each time, so that is the line without its numbers."""
        return report.origin

    def _lacks_the_count(self, report: Report) -> bool:
        """Tell whether this is another kind of line than the scores so far, and has no count though they had one."""
        latest = self._record.history.get(self._record.position or -1)
        is_another_line = report.origin != self._source_of_the_score
        return bool(is_another_line and latest and counts_in(latest.metrics) and not counts_in(report.metrics))

    def _is_one_epoch_too_many(self, report: Report) -> bool:
        """Tell whether a count from 0 has reached the length itself, so that its first report may be a baseline."""
        is_the_last = self._axis.unit == "epoch" and report.metrics.get("epoch") == self._axis.end
        return is_the_last and bool(self._doubtful_count)

    @property
    def _doubtful_count(self) -> dict[str, float] | None:
        """The count of a first report that may or may not be of the first epoch. Only a later report tells."""
        is_open = self._progress.position and not self._has_baseline and self._record.may_begin_with_a_baseline
        return _counts(self._record.history[1].metrics) if is_open else None

    @property
    def _has_only_the_last_frame(self) -> bool:
        """Whether the only score is a bar's last state, which is all that some bars print through a pipe.

        That is the last epoch's value, which cannot stand for the best one. Under `score: last` it is just what is
        wanted.
        """
        scores, end = self._record.scores, self._axis.end
        is_from_a_bar = self._latest is not None and self._latest.is_from_a_bar
        if not is_from_a_bar or len(scores) != 1 or end == 1 or self._progress.rules.objective.rule == "last":
            return False
        position = scores[0].position
        return position > 1 or self._record.history[position].metrics.get("epoch") == end - 1

    @property
    def _has_too_few_reports_to_be_steps(self) -> bool:
        """Whether reports without a `step` were counted as steps, and ended short of the length.

        Once any trial has reported each step, one that ends short has only stopped early.
        """
        position = self._progress.position
        last = self._record.history.get(position)
        if not (self._latest and self._axis.unit == "step" and last and "step" not in last.metrics):
            return False
        return position > 1 and max(position, self._learned().furthest) < self._axis.end


def _counts(metrics: dict[str, float]) -> dict[str, float]:
    return {name: metrics[name] for name in ("epoch", "step") if name in metrics}
