"""One attempt as its own process sees it: the loop and the reports.

Training code reaches it through `Trial`. tunekit's wrappers for the other forms of code use it directly.

A loop *checks in* with the supervisor to save and to learn whether it goes on: after each epoch or score, at positions
that the supervisor has named, and when it asks for attention. Any other step only touches shared memory.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tunekit.spec.axis import as_position
from tunekit.spec.events import Position
from tunekit.spec.units import parse_duration
from tunekit.training import look_ahead, protocol
from tunekit.training.checkpointer import Checkpointer, Writer
from tunekit.training.link import Link, StopTrial
from tunekit.training.loop_site import LoopSite, is_leaving_on_purpose
from tunekit.training.metrics import split_metrics
from tunekit.training.protocol import ATTENTION, CHECK_IN, TURNS
from tunekit.training.restartability import Restartability
from tunekit.training.state.loaders import OpenPasses


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, link: Link) -> None:
        Session.current = self
        self.link, self.job, self.rank = link, link.job, link.rank
        self.guard: Any = None
        self.checkpointer = Checkpointer(link, OpenPasses(self.allow), self.allow)
        self.position: Position | None = None
        """Of the loop's current turn. `None` outside the loop."""
        self.has_loop = self.restores_data_order = False
        self.is_at_its_end = False
        """Whether code that runs its own loop has reported its last epoch or step."""
        self._site: LoopSite | None = None
        self._restartability: Restartability | None = None
        self._write: Writer | None = None
        self._score: float | None = None
        """The first value of the objective in this turn, or under `score: last` the latest."""
        self._reported_at: Position | None = None
        self._before_the_loop: list[protocol.Report] = []
        self._next_stop: Position = 0
        self._turns = 0
        self._has_reported = self._past_loop = self._polls_interrupt_flag = False
        self._allowances: list[float] = []
        self._failure_on_leaving: BaseException | None = None
        self.is_used = False
        """Whether the code has been given anything that belongs to this trial."""

    def join_another_attempt(self) -> None:
        """In a fork of a process that has only imported the code. The libraries' hooks keep this session."""
        self.link.heartbeats.attach(os.environ[protocol.ATTEMPT_VARIABLE])
        self.link.connect()
        self.job, self.checkpointer = self.link.job, Checkpointer(self.link, self.checkpointer.passes, self.allow)

    @cached_property
    def dir(self) -> Path:
        self.is_used = True
        self.job.files.mkdir(parents=True, exist_ok=True)
        return self.job.files

    @contextmanager
    def allow(self, duration: str | float) -> Iterator[None]:
        self._allowances.append(parse_duration(duration))
        try:
            self.link.tell(protocol.Allow(max(self._allowances)))
            yield
        finally:
            self._allowances.pop()
            self.link.tell(protocol.Allow(max(self._allowances, default=None)))

    def report(
        self,
        reported: Mapping[str, Any],
        checkpoint: Writer | None = None,
        *,
        offered: bool = True,
        returned: bool = False,
    ) -> None:
        """Outside a loop of tunekit's, a report checks in, and raises `StopTrial` if the trial is over.

        `checkpoint` writes the checkpoint for this report; unless `offered`, only when one is due.
        """
        metrics, others = split_metrics(reported)
        is_done, is_score = bool(metrics.pop("done", False)), self.job.metric in metrics
        is_in_a_loop = self.position is not None
        source = "the returned value" if returned else "" if is_in_a_loop and not is_score else _callers_line()
        report = protocol.Report(metrics, self._place(metrics), others, is_done, source, returned)
        if self._is_summary(is_score):
            self.link.tell(protocol.Summary(metrics, source=source))
            if self.job.rule == "last" and self.job.metric in metrics and self.position is None:
                self._save_final(metrics[self.job.metric])
        elif self.position is not None:
            self._report_in_loop(report)
        elif not (checkpoint or is_done or returned) and self._may_be_a_baseline(report):
            self._before_the_loop.append(report)
        else:
            self._count_held_reports()
            self._report_and_check_in(report, checkpoint, offered)

    def report_for_optuna(self, metrics: dict[str, float], is_returned: bool = False) -> None:
        """An objective asks `is_pruned` by itself, if at all."""
        self._send(protocol.Report(metrics, source=_callers_line(), is_returned=is_returned, is_optunas=True))
        if not is_returned:
            self._ask(protocol.AskToProceed(in_loop=False, can_be_pruned=False))

    def is_pruned(self) -> bool:
        return self._ask(protocol.AskToProceed(in_loop=False)).is_pruned

    def resume(self, load: Writer | None) -> Position:
        """For code with its own loop. Returns the restored position, or 0. Code that has reported starts over."""
        return 0 if self._has_reported else self.checkpointer.resume(load)

    def finish(self) -> None:
        """The training code has returned."""
        if self._failure_on_leaving:
            raise self._failure_on_leaving
        self._count_held_reports()
        self.leave_loop(can_save=False)
        self.checkpointer.background.wait()

    def loop(self) -> Iterator[int]:
        """Restore the checkpointer's objects now, and return the epochs or steps still to run."""
        self._polls_interrupt_flag = self.job.axis.unit == "step"
        self._restartability = Restartability(self.link, self.checkpointer.objects, self.checkpointer.trainable_parts)
        return self._loop(int(self._enter_loop(None)), self._restartability)

    def enter_framework_loop(self, write: Writer, load: Writer) -> tuple[Position, bool]:
        """The restored position, and whether to train on. The framework then sets `position` and calls `end_turn`."""
        self._write, self._polls_interrupt_flag = write, True
        self.position = position = self._enter_loop(load)
        return position, self._go_on()

    def end_turn(self, position: Position, can_check_in: bool = True) -> bool:
        """Returns whether the loop goes on. Every rank must call it."""
        beats = self.link.beats
        self._turns = turn = self._turns + 1
        if self._polls_interrupt_flag:  # Then a turn is a step.
            self.link.heartbeats.step_ended("turn")
        if self.rank:
            while beats[TURNS] < turn:  # Only rank 0 knows whether it has reported. The watchdog bounds this wait.
                time.sleep(1e-4)
            is_due = beats[CHECK_IN] == turn
        else:
            is_due = self._score is not None or position >= self._next_stop or (can_check_in and beats[ATTENTION] > 0)
            if is_due:
                beats[CHECK_IN] = turn
            beats[TURNS] = turn
        return self._check_in(position) if is_due else True

    def leave_loop(self, can_save: bool) -> None:
        """`can_save` if the state is still that of the loop's last turn, and every rank makes this call."""
        if (position := self.position) is not None:
            self._close_loop()
            self.checkpointer.depends_on_length = True  # A longer training would leave here too, and not go on.
            if can_save:
                self._save(position)
            else:
                self._drop_an_untrained_draft()
                self.checkpointer.save_draft()
            self.checkpointer.background.wait()
            self.link.tell(protocol.LeftLoop())

    def _enter_loop(self, load: Writer | None) -> Position:
        self.has_loop, self.link.heartbeats.training_thread = True, threading.get_ident()
        for report in self._before_the_loop:
            self.link.tell(replace(report, position=0))
        self._before_the_loop.clear()
        return self.checkpointer.resume(load)

    def _loop(self, done: int, restartability: Restartability) -> Iterator[int]:
        restartability.enter(LoopSite(sys._getframe(1)))
        self.position, goes_on = done, self._go_on()
        if done and not goes_on and restartability.needs_a_turn:
            raise UnboundLocalError("the code after the loop needs a variable of the loop's last turn")
        site, is_epoch = None, self.job.axis.unit == "epoch"
        while goes_on:
            self.position = done = done + 1
            if not self.restores_data_order:
                self.checkpointer.passes.turn = done
            if is_epoch or not site:
                self._site = site = LoopSite(sys._getframe(1))
            try:
                yield done
            except GeneratorExit:
                self._on_iterator_dropped(is_leaving_on_purpose(sys._getframe().f_back))
                raise
            goes_on = self.end_turn(done)
        self._close_loop()

    def _check_in(self, position: Position) -> bool:
        if self.job.ranks > 1:  # Or rank 0 could be at its next check-in before another has seen this one.
            self.link.meet(self.job.files)
        is_whole_epoch = self.job.axis.is_whole_epoch(position)
        if is_whole_epoch and self._reported_at != position:
            self._send(protocol.Report({}, position))
        if self.guard and (is_whole_epoch or self._score is not None):
            self.guard.begin_interval()
        self._save(position)
        return self._go_on()

    def _go_on(self) -> bool:
        question = protocol.AskToProceed(in_loop=True, polls_interrupt_flag=self._polls_interrupt_flag, can_save=True)
        answer = self._ask(question, lambda: self._save(self.position or 0))
        self._next_stop = answer.next_stop
        if answer.verdict == "end":
            self._close_loop()
        return answer.verdict == "go"

    def _close_loop(self) -> None:
        self.position, self._site, self._past_loop = None, None, True
        self.checkpointer.passes.turn = None
        self.link.heartbeats.stop_tracing()
        if not self.rank:
            self.link.beats[TURNS] = protocol.NO_MORE_TURNS

    def _on_iterator_dropped(self, on_purpose: bool) -> None:
        """After an exception the turn is left open until `finish`, as the exception may yet fail the trial."""
        self._past_loop = True
        try:
            if on_purpose:
                # Another rank may keep its iterator and not get here, so ranks save together only if they must.
                self.leave_loop(can_save=self.job.ranks == 1 or bool(self.checkpointer.collective))
        except BaseException as error:  # noqa: BLE001 - Python would only print it, so `finish` raises it
            self._failure_on_leaving = error

    def _place(self, metrics: Mapping[str, float]) -> Position | None:
        """Inside `trial.epochs`, a report can name a fractional `epoch` of the current one."""
        position, own = self.position, metrics.get("epoch", math.nan)
        is_inside = position and not self._write and self.job.axis.unit == "epoch" and position - 1 < own < position
        return as_position(own) if is_inside else position

    def _is_summary(self, is_score: bool) -> bool:
        # A turn's first score always counts, since code may take one epoch's batches in several `for` statements.
        is_first_score = is_score and self._score is None
        return self._past_loop or bool(self._site and not is_first_score and self._site.is_left())

    def _may_be_a_baseline(self, report: protocol.Report) -> bool:
        """It is then held until the loop begins. A name that comes twice shows that the code has a loop of its own."""
        if self._has_reported or any(report.metrics.keys() & held.metrics for held in self._before_the_loop):
            return False
        return bool(self._before_the_loop) or look_ahead.has_a_loop(sys._getframe())

    def _count_held_reports(self) -> None:
        while self._before_the_loop:
            self._report_and_check_in(self._before_the_loop.pop(0), None, offered=True)

    def _report_and_check_in(self, report: protocol.Report, checkpoint: Writer | None, offered: bool) -> None:
        score = self._send(report)
        self._has_reported |= report.metrics.get("step") != 0
        if self.guard:
            self.guard.begin_interval()
        self.checkpointer.save_with(checkpoint, score, offered=offered)
        question = protocol.AskToProceed(in_loop=False, can_save=checkpoint is not None and not offered)
        answer = self._ask(question, lambda: self.checkpointer.save_with(checkpoint, score))
        self.is_at_its_end = answer.verdict == "end"

    def _report_in_loop(self, report: protocol.Report) -> None:
        score = self._send(report)
        if report.done or (self.job.metric is None and report.metrics):
            self._next_stop = 0
        if score is None or not report.position:
            return
        is_held = self._holds(score)
        if report.position != self.position and is_held:
            self.checkpointer.draft(score, only_for_the_score=True)
            self._drop_an_untrained_draft()
            self.checkpointer.save_draft()
        elif report.position == self.position and (self._score is None or self.job.rule == "last"):
            self._score = score
            if is_held and not self._write:
                self.checkpointer.draft(score)

    def _holds(self, score: float) -> bool:
        return not self._restartability or self._restartability.holds_the_score(score)

    def _drop_an_untrained_draft(self) -> None:
        if self._restartability and not self._restartability.has_moved:
            self.checkpointer.drop_draft()

    def _save_final(self, score: float) -> None:
        if math.isfinite(score) and (not self._restartability or self._restartability.has_moved):
            self.checkpointer.save_final(score)

    def _send(self, report: protocol.Report) -> float | None:
        """Returns its objective."""
        if self.link.stopping:
            raise StopTrial
        metric, metrics = self.job.metric, report.metrics
        if metric in metrics:
            self.link.heartbeats.training_thread = threading.get_ident()
        if self.guard:
            is_score = metric in metrics if metric else bool(metrics)
            has_trained = (report.position or 0) > (self.job.axis.unit == "step")
            report = replace(report, metrics=self.guard.before_report(is_score and has_trained) | metrics)
        self.link.tell(report)
        self._reported_at = report.position
        return metrics.get(metric) if metric else None

    def _save(self, position: Position) -> None:
        score, self._score = self._score, None
        if self._write:
            self.checkpointer.save_with(self._write, score, at=position)
        else:
            assert self._restartability
            self._drop_an_untrained_draft()
            # A restart from a turn that ended in `break` would train on, so it must run that turn again.
            has_left_the_loop = self.position is None
            self.checkpointer.save_objects(position, not has_left_the_loop and self._restartability.is_complete())

    def _ask(self, question: protocol.AskToProceed, save: Callable[[], None] | None = None) -> protocol.ProceedAnswer:
        answer: protocol.ProceedAnswer = self.link.ask(question)
        if answer.verdict == "save" and save:
            save()
            answer = self.link.ask(question := replace(question, can_save=False))
        if answer.verdict == "wait":
            self.checkpointer.background.wait()
            answer = self.link.ask(question)
        if answer.verdict == "abort":
            self.link.stopping = True
            raise StopTrial
        return answer


def _callers_line() -> str:
    frame = next(look_ahead.users_frames(sys._getframe()), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
