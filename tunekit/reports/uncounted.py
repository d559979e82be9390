"""Decide to which epoch a report without `epoch` or `step` belongs.

In code that never counts, it begins the next epoch if it repeats a name. Other code counts in some reports only:

    trial.report(train_loss=0.3)  # This line *leads*, as it has reported before the first score.
    trial.report(loss=0.1, epoch=epoch)
    trial.report(latency=50)

There it begins the next epoch only if its line has reported in the present one too. Where such reports are no epochs,
as under `steps`, those of a leading line are *held back* for the next count, and any other stays with the last count.
"""

from dataclasses import replace

from tunekit.protocol.attempt import Report
from tunekit.reports.counter import OwnCounter, counts_in
from tunekit.reports.progress import Progress


class UncountedReports:
    def __init__(self, progress: Progress, counter: OwnCounter) -> None:
        self.are_no_epochs = progress.rules.axis.unit == "step"
        """Under `epochs`, this is set once a count has shown that they had run ahead of it, as batches do."""
        self.held_reports = 0
        self._progress, self._counter = progress, counter
        self._leading_lines: set[str] = set()
        self._held_metrics: dict[str, float] = {}

    def begins_an_epoch(self, report: Report) -> bool:
        progress = self._progress
        if progress.rules.objective.metric is None:
            return True  # In a Tuner that names no objective, any report may be what its scheduler wants.
        repeats_a_name = progress.epoch.is_repeated_by(report)
        if not (self._counter.is_in_use and self._lacks_a_place(report)):
            return repeats_a_name
        is_just_restored = not progress.epoch.sources
        return repeats_a_name and (is_just_restored or report.source in progress.epoch.sources)

    def hold_back(self, report: Report) -> bool:
        """Keep the report's metrics for the next count if only that can tell their position, and return whether so."""
        if not self._lacks_a_place(report):
            return False
        if not self._progress.sources:
            self._leading_lines.add(report.source)
        if not self._must_wait(report):
            return False
        self._held_metrics |= report.metrics
        self.held_reports += 1
        return True

    def with_the_held_metrics(self, report: Report) -> Report:
        """Return the report, with the metrics that were held back if it has the count or the score that they led to."""
        if self._lacks_a_place(report) or report.is_returned:
            return report
        held, self._held_metrics, self.held_reports = self._held_metrics, {}, 0
        return replace(report, metrics=held | report.metrics) if held else report

    @property
    def may_have_resumed_by_itself(self) -> bool:
        """Whether only the attempt's first count can tell if it goes on from files of its own, or starts over."""
        progress = self._progress
        if progress.position or progress.can_resume or not progress.record.scores:
            return False
        return bool(counts_in(progress.record.history[progress.record.scores[-1].position].metrics))

    def _lacks_a_place(self, report: Report) -> bool:
        """Tell whether the report has neither a count nor a score, and does not end the trial."""
        is_a_score = self._progress.rules.objective.may_be_in(report.metrics)
        return not (self._counter.is_counted(report.metrics) or is_a_score or report.done or report.is_returned)

    def _must_wait(self, report: Report) -> bool:
        """Tell whether the report might be misplaced now. In code that counts, none of these ends the trial either."""
        progress = self._progress
        if self.may_have_resumed_by_itself:
            return True
        if not self._counter.is_in_use:
            return False
        if self.are_no_epochs:
            is_leading = report.source in self._leading_lines
            return self.begins_an_epoch(report) or (is_leading and progress.value is not None)
        return progress.position + 1 > progress.rules.axis.end and self.begins_an_epoch(report)
