"""Reports of an Optuna objective. Its score is what it returns, and its other reports only serve pruning."""

from tunekit.protocol.attempt import Report
from tunekit.reports.adapter import Stray
from tunekit.reports.own_loop import OwnLoopAdapter
from tunekit.reports.progress import Advance

_MOST_FOLDS = 1000
"""An objective that reports for more than this many lengths goes stale."""


class OptunaAdapter(OwnLoopAdapter):
    _reports_without_a_place = 0

    def take(self, report: Report, now: float) -> Advance:
        """Record a report for pruning, or the returned value as the result.

        Optuna takes any step, so a report without a place is no mistake here. It still counts as progress for the
        watchdog, though not for ever, so that an endless objective goes stale.
        """
        if self._sums_up_the_training(report):
            self.take_a_summary(report)
            return "summary"
        self._progress.awaits_result = True
        position = None if self._value_in(report) is None else self._place(report)
        if position is not None and position <= self._axis.end:
            advance = self._take_at(position, report, now)
        else:
            self._reports_without_a_place += 1
            advance = "position" if self._reports_without_a_place < _MOST_FOLDS * self._axis.end else "none"
        if report.is_returned and self._record.score is None:
            self.take_a_summary(report)
        elif report.is_returned:
            self._progress.check_final_value(report.metrics, report.source)
        return advance

    def take_a_summary(self, report: Report) -> None:
        """Record the objective's result as the summary. As in Optuna, an infinite one is a score and no divergence."""
        self._progress.take_a_summary(report.metrics, report.source)

    def _drop(self, report: Report, stray: Stray) -> None:
        """No value that it reports on its way is the score, so none can be missed."""
