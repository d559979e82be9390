"""Reports of code that runs its own loop.

`OwnCounter` places a report by its `step` or `epoch`, and `UncountedReports` decides about one that has neither.
"""

from tunekit.basics.units import count
from tunekit.model.events import Position
from tunekit.protocol.attempt import Report
from tunekit.reports.adapter import FOR_FOLDS, Adapter, Doubt, Stray
from tunekit.reports.counter import OwnCounter
from tunekit.reports.progress import Advance, Progress
from tunekit.reports.restored_epoch import find_a_repeat
from tunekit.reports.uncounted import UncountedReports

_LONGEST_OVERRUN = 1.25
"""A rollout may end past the last step. Up to this multiple of the length, its report is taken for the last one."""


class OwnLoopAdapter(Adapter):
    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        self._count_anew()
        self._sources_of_the_loop: set[str] = set()
        self._source_of_the_score: str | None = None
        self._held_refusal: tuple[str, str] | None = None
        """A refusal of several values at one count waits until that moves on. Otherwise the trial is only stale."""

    def take(self, report: Report, now: float) -> Advance:
        """Record a report, or hold it back if only the next report with a count can tell where it belongs."""
        if repeat := find_a_repeat(report, self._progress, self._counter):
            self._progress.start_over(repeat.problem, repeat.fix)
            return "none"
        if self._uncounted_reports.hold_back(report):
            return self._note_a_held_report(report)
        return super().take(self._uncounted_reports.with_the_held_metrics(report), now)

    def take_a_summary(self, report: Report) -> None:
        """Record a report from after the loop, which shows that the last epoch is over."""
        self._progress.epoch.close()
        self._progress.has_an_unplaced_checkpoint = report.has_a_checkpoint
        super().take_a_summary(report)

    def take_after_the_end(self, report: Report) -> bool:
        """Tell whether a report shows that code which was left to finish trains on, and so must be stopped.

        A report from after the loop is recorded as a summary, and one with further metrics of the last epoch is added
        to that epoch. Any other shows that the code trains on.
        """
        is_counted = self._counter.is_counted(report.metrics)
        if report.is_returned or not (is_counted or self._source_of(report) in self._sources_of_the_loop):
            self.take_a_summary(report)
            return False
        value, has_the_last_count = self._value_in(report), self._counter.is_unchanged(report.metrics)
        is_of_the_last_epoch = has_the_last_count if is_counted else not self._uncounted_reports.begins_an_epoch(report)
        if value is None and is_of_the_last_epoch:
            self._progress.add_to_the_epoch(report)
            self._progress.add_metrics(report.metrics, report.others)
            return False
        if value is not None and has_the_last_count and self._counts_as_a_further_value(report):
            self._progress.add_to_the_epoch(report)
            self._progress.add_a_further_value(value)
            return False
        return self._take_past_the_end(report)

    def end(self, is_by_itself: bool, now: float) -> None:
        """Carry out a refusal that was waiting for the count to move on, now that the code has ended by itself.

        Code that was stopped is not refused, since its real fault may be a stuck count.
        """
        if is_by_itself:
            self._progress.epoch.close()
            self._refuse_if_held()

    def _note_a_held_report(self, report: Report) -> Advance:
        """Its checkpoint cannot wait, and so is of no epoch. It is progress only where it repeats recorded epochs."""
        progress, uncounted = self._progress, self._uncounted_reports
        progress.has_an_unplaced_checkpoint = report.has_a_checkpoint
        if report.has_a_checkpoint and progress.position:
            problem = f"a restart cannot use most checkpoints from {report.source}, as that report has no position"
            progress.warn_once("uncounted_checkpoint", f"{problem}; add `{self._axis.unit}` to it")
        repeats_an_epoch = uncounted.may_have_resumed_by_itself and uncounted.held_reports <= self._record.position
        return "position" if repeats_an_epoch else "none"

    def _take_past_the_end(self, report: Report) -> bool:
        """Return whether the code must be stopped. It may simply loop for ever, so only a later fold is remarked on.

        Under `score: last`, a count that starts again after the end is taken for the final test, which may run on.
        """
        if not self._counter.has_restarted(report.metrics):
            self._refuse_a_counted_baseline()
            self._warn_if_a_validation_was_counted(report)
            self._warn_if_batches_were_counted()
            return True
        self._drop(report, self._past_the_end(report))
        return self._progress.rules.objective.rule != "last"

    def _refuse_a_counted_baseline(self) -> None:
        """Stop the search if the trial's first score may have been a baseline that has used up one of its epochs.

        The sign is that it came from a line of its own, and that the code now reports past the end. The score would
        then be that of a training which is one epoch short.
        """
        first = self._line_of_its_own(1)
        later_scores = len(self._progress.sources) - 1
        has_seen_a_loop = later_scores > 1
        if first is None or not has_seen_a_loop:
            return
        if self._record.history[1].metrics.get(self._axis.unit, 0) < 1:
            problem = f"its first score ({first}) may be a baseline, but was counted as a part of the training"
            self._refuse(problem, f"add step=0 to that report if it is one, and otherwise {self._axis.unit}=1")

    def _warn_if_a_validation_was_counted(self, past_the_end: Report) -> None:
        """Warn if the code may have validated its restored state, and so used up one of its epochs.

        The sign is that the restored score came again from a line of its own, without a count. Healthy code that
        reports from two lines shows the same on a plateau, so this is no ground to stop the search.
        """
        began_at = self._progress.began_at
        if not began_at or self._counter.has_counted:
            return
        first = self._line_of_its_own(began_at + 1)
        if first is None or first == past_the_end.source:
            return
        if self._record.score_at(began_at + 1) == self._record.score_at(began_at):
            problem = f"its first score after a restart ({first}) equals the restored one, and was counted as training"
            fix = f"if it only validates there, add `{self._axis.unit}` to each report"
            self._progress.warn_once("counted_validation", f"{problem}; {fix}")

    def _line_of_its_own(self, position: Position) -> str | None:
        """Return the line that gave the score at this position, unless it has given another score of this attempt."""
        sources = dict(self._progress.sources)
        line = sources.pop(position, None)
        return None if line in sources.values() else line

    def _warn_if_batches_were_counted(self) -> None:
        """Few scores in many epochs suggest that reports of single batches have used the epochs up."""
        scores = len(self._record.scores)
        if self._axis.unit == "epoch" and not self._counter.is_in_use and 0 < scores <= self._axis.end / 2:
            problem = f"it was stopped after {count(scores, 'score')}, as each repeated report counted as an epoch"
            self._progress.warn_once("counted_reports", f"{problem}; if some were of batches, add `epoch` to each")

    def _place(self, report: Report) -> Position | None:
        """Return the report's position by the code's own count: 0 for a baseline, and `None` if that has gone back.

        The first count also shows whether the code has resumed further on than tunekit knows.
        """
        progress, end, counter = self._progress, self._axis.end, self._counter
        had_counted = counter.has_counted
        if not had_counted and self._has_an_unsure_start:
            resumed_at = counter.resumed_at(report.metrics)
            if resumed_at > progress.began_at:
                progress.resumed_by_itself(resumed_at)
        position = counter.place(report.metrics, self._uncounted_reports.begins_an_epoch(report))
        if position and position < progress.position:
            # A first count from 0 is one behind the reports before it, though these are epochs.
            self._uncounted_reports.are_no_epochs |= had_counted or not self._axis.is_whole_epoch(position)
            progress.go_back(position)
        progress.score_may_follow = self._counter.has_placed
        ends_a_rollout = progress.position < end < (position or 0) <= end * _LONGEST_OVERRUN
        return end if ends_a_rollout and self._axis.unit == "step" else position

    @property
    def _has_an_unsure_start(self) -> bool:
        """Whether the code may have gone on from files of its own, or from a checkpoint that is filed too early.

        A checkpoint that came without the score may be of the training that followed that score.
        """
        progress = self._progress
        if not progress.began_at:
            return not progress.position
        restored = [saved for saved in self._record.restart_points if saved.position == progress.began_at]
        return bool(restored) and not (restored[-1].scored or progress.sources)

    def _take_at(self, position: Position | None, report: Report, now: float) -> Advance:
        """Record the report at this position, and remember its names and its line, by which later ones are placed.

        If the count has moved on, a refusal that was waiting for that is carried out.
        """
        progress = self._progress
        if self._value_in(report) is not None and (position != progress.position or progress.value is None):
            self._source_of_the_score = self._source_of(report)
        is_in_the_training = bool(position and position <= self._axis.end)
        if position and is_in_the_training and position > progress.position:
            self._refuse_if_held()
        advance = super()._take_at(position, report, now)
        if is_in_the_training:
            progress.add_to_the_epoch(report)
            self._sources_of_the_loop.add(self._source_of(report))
        return advance

    def _counts_as_a_further_value(self, report: Report) -> bool:
        """Tell whether a second value of the objective at one position counts towards the score, and so is no stray.

        It does under any rule but `best`. Under `best`, it does if it comes from the same place in the code at the same
        step, as the values of parallel episodes do.
        """
        is_at_a_counted_step = self._axis.unit == "step" and self._counter.is_in_use
        is_an_episode = is_at_a_counted_step and self._source_of(report) == self._source_of_the_score
        return super()._counts_as_a_further_value(report) or (is_an_episode and not report.is_returned)

    def _second_value(self, report: Report) -> Stray:
        """Describe a second value of the objective at one position, where only one counts, for a warning or a refusal.

        In the first epoch it may show that the value before it was a baseline, and so bears on the score. Later it may
        be a final test's.
        """
        unit = self._axis.unit
        if self._follows_a_baseline(report):
            fix = "add step=0 to the report before it, if that is a baseline"
            return Stray("second_report", f"it is a second value in the first {unit}", fix, Doubt.BEARS_ON_THE_SCORE)
        other_ways = f"let the reported `{unit}` advance, or set `score: recent` if these are episodes"
        fix = f"report once per {unit}, or {other_ways}"
        return Stray("second_report", f"it is a second value in one {unit}", fix, Doubt.MAY_BE_A_FINAL_TEST)

    def _follows_a_baseline(self, report: Report) -> bool:
        """Code may give its baseline the same count as its first epoch."""
        return self._progress.position == 1 and not report.origin and report.source != self._source_of_the_score

    def _past_the_end(self, report: Report) -> Stray:
        """Describe a value past the trial's length, for the warning or the refusal with which it is dropped.

        If its count has started again, it is a fold that the score would lack.
        """
        stray = super()._past_the_end(report)
        if self._counter.has_restarted(report.metrics) and self._progress.rules.objective.rule != "last":
            fix = f"{stray.fix} to the length of all folds together; {FOR_FOLDS}"
            return Stray("later_fold", stray.reason, fix, Doubt.BEARS_ON_THE_SCORE)
        return stray

    def _refuse_a_stray(self, problem: str, stray: Stray) -> None:
        """Refuse the value, but hold that back for a second value at one count until the count moves on.

        If it never does, the real fault is a stuck count, which the watchdog reports as a stale trial.
        """
        if stray.kind == "second_report" and self._counter.is_in_use:
            self._held_refusal = self._held_refusal or (problem, stray.fix)
        else:
            self._refuse(problem, stray.fix)

    def _refuse_if_held(self) -> None:
        if self._held_refusal and not self._progress.misreading:
            self._refuse(*self._held_refusal)

    def _source_of(self, report: Report) -> str:
        return report.source

    def _count_anew(self) -> None:
        self._counter = OwnCounter(self._progress, self._refuse)
        self._uncounted_reports = UncountedReports(self._progress, self._counter)
