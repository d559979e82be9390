"""Follow code that runs its own loop. Each report checks in, and raises `StopTrial` if the trial is over."""

import sys
from dataclasses import replace

from tunekit.model.events import Position
from tunekit.protocol.attempt import AskToProceed, Report
from tunekit.training.bytecode import look_ahead
from tunekit.training.checkpointer import Writer
from tunekit.training.loops.reporter import Reporter, callers_line


class OwnLoop:
    def __init__(self, reporter: Reporter) -> None:
        self.is_at_its_end = False
        """Whether the code has reported its last epoch or step."""
        self._reporter, self._checkpointer = reporter, reporter.checkpointer
        self._has_reported = False
        self._held: list[Report] = []
        """These reports are a baseline if a loop of tunekit's follows, and otherwise the first epochs."""

    def resume(self, load: Writer | None) -> Position:
        """Return the restored position, or 0. Code that asks only after it has reported starts over.

        Its reports have been counted from the start by then, and would not fit the restored state.
        """
        if self._has_reported:
            return 0
        return self._checkpointer.resume(load)

    def report(self, report: Report, checkpoint: Writer | None = None, is_written: bool = True) -> None:
        """Check in with this report, or hold it back if it may turn out to be a baseline.

        `checkpoint` fills the folder of the report's checkpoint. If `is_written`, the code has made that checkpoint
        already, and it is always kept. Otherwise the function is called only when a save is due.
        """
        has_a_checkpoint = checkpoint is not None and is_written
        report = replace(report, source=report.source or callers_line(), has_a_checkpoint=has_a_checkpoint)
        ends_an_epoch = checkpoint or report.done or report.is_returned
        if not ends_an_epoch and self._may_be_a_baseline(report):
            self._held.append(report)
            return
        self.send_held_reports_as_epochs()
        self._check_in(report, checkpoint, is_written)

    def send_held_reports_as_epochs(self) -> None:
        """Send the reports that were held back, now that no loop of tunekit's has followed them."""
        while self._held:
            self._check_in(self._held.pop(0), None, is_written=True)

    def send_held_reports_as_a_baseline(self) -> None:
        """Send the reports that were held back at position 0, now that a loop of tunekit's begins."""
        while self._held:
            self._reporter.link.tell(replace(self._held.pop(0), position=0))

    def _may_be_a_baseline(self, report: Report) -> bool:
        """Tell whether a loop of tunekit's may still follow this report.

        A name that comes twice shows that the code has a loop of its own instead.
        """
        repeats_a_name = any(report.metrics.keys() & held.metrics.keys() for held in self._held)
        if self._has_reported or repeats_a_name:
            return False
        return bool(self._held) or look_ahead.has_a_loop(sys._getframe())

    def _check_in(self, report: Report, checkpoint: Writer | None, is_written: bool) -> None:
        """Send the report, save its checkpoint if that is due, and ask the supervisor whether to go on."""
        score = self._reporter.send(report)
        if report.metrics.get("step") != 0:  # A report at step 0 is a baseline, after which the code may still resume.
            self._has_reported = True
        if self._reporter.guard:
            self._reporter.guard.begin_interval()
        self._checkpointer.save_with(checkpoint, score, offered=is_written)
        question = AskToProceed(in_loop=False, can_save=checkpoint is not None and not is_written)
        answer = self._reporter.ask(question, save=lambda: self._checkpointer.save_with(checkpoint, score))
        self.is_at_its_end = answer.verdict == "end"
