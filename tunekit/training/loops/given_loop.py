"""Run a loop whose turns tunekit knows. So each report has a position, and what comes after the loop is a summary."""

import math
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import replace

from tunekit.model.events import Position
from tunekit.protocol.attempt import ATTENTION, CHECK_IN, NO_MORE_TURNS, TURNS, AskToProceed, LeftLoop, Report, Summary
from tunekit.training.checkpointer import Writer
from tunekit.training.loops.reporter import Reporter, callers_line


class GivenLoop(ABC):
    def __init__(self, reporter: Reporter, turns_are_steps: bool) -> None:
        self.position: Position | None = None
        """The position of the current turn. It is `None` before the first turn and after the last."""
        self.is_over = False
        self._reporter, self._checkpointer = reporter, reporter.checkpointer
        self._link, self._job = reporter.link, reporter.link.job
        self._turns_are_steps = turns_are_steps
        self._turns = 0
        self._score: float | None = None
        """The first value of the objective in this turn, or under `score: last` the latest."""
        self._reported_at: Position | None = None
        self._next_check_in: Position = 0

    @property
    def has_begun(self) -> bool:
        return self.position is not None or self.is_over

    def report(self, report: Report) -> None:
        """Send a report with its position in the loop, or as a summary if the loop is over."""
        is_a_score = self._job.metric in report.metrics
        # Finding the line takes time, and only a message about a score names it.
        if not report.source and (is_a_score or self.position is None):
            report = replace(report, source=callers_line())
        if self._is_past_the_loop(is_a_score):
            self._send_a_summary(report)
            return
        report = replace(report, position=self._position_of(report))
        score = self._send(report)
        # Without an objective no report is a score, so any report with metrics calls for a check-in.
        if report.done or (self._job.metric is None and report.metrics):
            self._next_check_in = 0
        if score is not None and report.position:
            self._take_a_score(score, report.position)

    def end_turn(self, position: Position, can_check_in: bool = True) -> bool:
        """End a turn, check in if that is due, and return whether the loop goes on. Every rank must call this."""
        self._turns += 1
        if self._turns_are_steps:
            self._link.heartbeats.step_ended("turn")
        is_due = self._follow_rank_0() if self._link.rank else self._announce_the_turn(position, can_check_in)
        if not is_due:
            return True
        return self._check_in(position)

    def leave(self, can_save: bool) -> None:
        """End the loop early. `can_save` means that the state is still the last turn's, and all ranks call this."""
        position = self.position
        if position is None:
            return
        self._close()
        self._checkpointer.depends_on_length = True  # A longer training would leave here too, and not go on.
        if can_save:
            self._save_the_turn(position)
        else:
            self._save_only_the_score()
        self._checkpointer.background.wait()
        self._link.tell(LeftLoop())

    @abstractmethod
    def _save(self, position: Position, score: float | None) -> None:
        """Save the state at the end of a turn, if the supervisor wants it."""

    @abstractmethod
    def _save_only_the_score(self) -> None:
        """Save the state behind this turn's score, if that was taken at the report."""

    def _restore(self, load: Writer | None) -> Position:
        """Note which thread trains, restore the trial's checkpoint, and return its position, or 0 without one.

        Only that thread's forward calls and heartbeats count as progress, since another may go on while the training
        hangs.
        """
        self._link.heartbeats.training_thread = threading.get_ident()
        return self._checkpointer.resume(load)

    def _is_past_the_loop(self, is_a_score: bool) -> bool:
        """Tell whether a report that comes now is a summary. A subclass may know of other signs."""
        return self.is_over

    def _position_of(self, report: Report) -> Position | None:
        """Return the position at which to record this report. By default it is that of the current turn."""
        return self.position

    def _take_a_score(self, score: float, position: Position) -> None:
        """Remember the turn's score, for the checkpoint at the end of the turn."""
        if self._counts_as_the_turns_score:
            self._score = score

    @property
    def _counts_as_the_turns_score(self) -> bool:
        """Whether a score that comes now is the turn's. The first counts, or under `score: last` the latest."""
        return self._score is None or self._job.rule == "last"

    def _send_a_summary(self, report: Report) -> None:
        """Send a report from after the loop. Under `score: last` it can be the score, and then its state is saved."""
        self._link.tell(Summary(report.metrics, source=report.source))
        score = report.metrics.get(self._job.metric or "", math.nan)
        if self._job.rule == "last" and self.position is None and math.isfinite(score):
            self._save_the_final_state(score)

    def _save_the_final_state(self, score: float) -> None:
        self._checkpointer.save_final(score)

    def _announce_the_turn(self, position: Position, can_check_in: bool) -> bool:
        """Return whether rank 0 checks in after this turn, and tell the other ranks through shared memory."""
        beats = self._link.beats
        is_wanted = can_check_in and beats[ATTENTION] > 0
        is_due = self._score is not None or position >= self._next_check_in or is_wanted
        if is_due:
            beats[CHECK_IN] = self._turns
        beats[TURNS] = self._turns
        return is_due

    def _follow_rank_0(self) -> bool:
        """Wait until rank 0 has ended this turn, and return whether it checks in, as this rank then must too.

        Only rank 0 knows whether it has reported. The watchdog bounds this wait.
        """
        beats = self._link.beats
        while beats[TURNS] < self._turns:
            time.sleep(1e-4)
        return bool(beats[CHECK_IN] == self._turns)

    def _check_in(self, position: Position) -> bool:
        """Save the turn if the supervisor wants that, and return whether it lets the loop go on."""
        if self._job.ranks > 1:
            # The ranks meet here. Otherwise rank 0 could be at its next check-in before another has seen this one.
            self._link.meet(self._job.files)
        is_a_whole_epoch = self._job.axis.is_whole_epoch(position)
        if is_a_whole_epoch and self._reported_at != position:
            self._send(Report({}, position))  # The supervisor must learn of an epoch that has reported nothing.
        if self._reporter.guard and (is_a_whole_epoch or self._score is not None):
            self._reporter.guard.begin_interval()
        self._save_the_turn(position)
        return self._ask_to_go_on()

    def _save_the_turn(self, position: Position) -> None:
        """Save if that is due, and forget the turn's score, so that no later checkpoint is taken for its state."""
        score, self._score = self._score, None
        self._save(position, score)

    def _send(self, report: Report) -> float | None:
        """Send the report, note that its position has one, and return the value of the objective in it."""
        score = self._reporter.send(report)
        self._reported_at = report.position
        return score

    def _ask_to_go_on(self) -> bool:
        """Ask the supervisor whether to train on and where to check in next. Close the loop if the trial is over."""
        question = AskToProceed(in_loop=True, polls_interrupt_flag=self._turns_are_steps, can_save=True)
        answer = self._reporter.ask(question, save=lambda: self._save_the_turn(self.position or 0))
        self._next_check_in = answer.next_stop
        if answer.verdict == "end":
            self._close()
        return answer.verdict == "go"

    def _close(self) -> None:
        """Mark the loop as over. Rank 0 also frees any other rank that waits for its next turn."""
        self.position, self.is_over = None, True
        self._checkpointer.passes.turn = None
        self._link.heartbeats.stop_tracing()
        if not self._link.rank:
            self._link.beats[TURNS] = NO_MORE_TURNS
