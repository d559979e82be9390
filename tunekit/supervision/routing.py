"""Give each of an attempt's reports to the adapter for its form of code."""

from collections.abc import Callable

from tunekit.model.timings import LearnedTimings
from tunekit.programs.adapter import ProgramAdapter
from tunekit.protocol.attempt import Report
from tunekit.reports.adapter import Adapter
from tunekit.reports.given_loop import GivenLoopAdapter
from tunekit.reports.optuna import OptunaAdapter
from tunekit.reports.own_loop import OwnLoopAdapter
from tunekit.reports.progress import Progress


class Reports:
    def __init__(self, progress: Progress, learned: Callable[[], LearnedTimings] = LearnedTimings) -> None:
        self._given_loop, self._own_loop = GivenLoopAdapter(progress), OwnLoopAdapter(progress)
        self._optuna, self._program = OptunaAdapter(progress), ProgramAdapter(progress, learned)

    def adapter_for(self, report: Report) -> Adapter:
        """Choose by the report itself, since one attempt can make several kinds.

        Only a report that was read from a program's output or logs has an `origin`. So a program that calls
        `trial.report` is taken as any other code.
        """
        if report.is_optunas:
            return self._optuna
        if report.origin:
            return self._program
        return self._own_loop if report.position is None else self._given_loop

    def end(self, is_by_itself: bool, now: float) -> None:
        """Call this when no more reports will come. `is_by_itself` is false if the code was stopped."""
        for adapter in (self._own_loop, self._optuna, self._program):
            adapter.end(is_by_itself, now)
