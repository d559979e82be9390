"""Send an attempt's reports to its supervisor, and ask whether to go on. Every kind of loop does both through this."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from types import FrameType
from typing import Any

from tunekit.protocol.attempt import AskToProceed, ProceedAnswer, Report
from tunekit.training.bytecode.look_ahead import users_frames
from tunekit.training.checkpointer import Checkpointer
from tunekit.training.link import Link, StopTrial

_MOST_CALLERS = 3


class Reporter:
    def __init__(self, link: Link, checkpointer: Checkpointer) -> None:
        self.link, self.checkpointer = link, checkpointer
        self.guard: Any = None
        """The guard of `trial.guard`, which adds its own metrics to each report."""

    def send(self, report: Report) -> float | None:
        """Send the report, and return the value of the objective in it.

        The thread that reports a score is taken for the one that trains, whose work the watchdog counts as progress.
        """
        if self.link.stopping:
            raise StopTrial
        objective, metrics = self.link.job.metric, report.metrics
        if objective in metrics:
            self.link.heartbeats.training_thread = threading.get_ident()
        if self.guard:
            report = replace(report, metrics=self.guard.before_report(self._must_have_trained(report)) | metrics)
        self.link.tell(report)
        return metrics.get(objective) if objective else None

    def ask(self, question: AskToProceed, save: Callable[[], None] | None = None) -> ProceedAnswer:
        """Return an answer whose verdict is `go` or `end`. Raise `StopTrial` if the attempt is to abort.

        The supervisor may first want a `save` for an interrupt, or a `wait` for the save in flight. Then it is asked
        again.
        """
        answer: ProceedAnswer = self.link.ask(question)
        if answer.verdict == "save" and save:
            save()
            question = replace(question, can_save=False)
            answer = self.link.ask(question)
        if answer.verdict == "wait":
            self.checkpointer.background.wait()
            answer = self.link.ask(question)
        if answer.verdict == "abort":
            self.link.stopping = True
            raise StopTrial
        return answer

    def _must_have_trained(self, report: Report) -> bool:
        """Tell whether the guard is to insist on an optimizer step before this report.

        It does for a score, unless that is a baseline or comes in the first step.
        """
        job = self.link.job
        is_a_score = job.metric in report.metrics if job.metric else bool(report.metrics)
        last_untrained_position = 1 if job.axis.unit == "step" else 0
        return is_a_score and (report.position or 0) > last_untrained_position


def callers_line() -> str:
    """Return the line of the user's code that has called tunekit, such as `train.py:12`.

    A report carries it, so that warnings can name the line, and a report from after the loop is told from the loop's. A
    helper function reports from one line whoever calls it, so the lines of its callers are named too.
    """
    frames = islice(users_frames(sys._getframe()), _MOST_CALLERS)
    return ", called from ".join(map(line_of, frames))


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
