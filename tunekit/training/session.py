"""A session is one attempt as its own process sees it. It gives each report to the loop that the code has.

Training code reaches it through `Trial`. tunekit's wrappers for the other forms of code use it directly.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tunekit.basics.units import parse_duration
from tunekit.protocol.attempt import ATTEMPT_VARIABLE, Allow, Report
from tunekit.training.checkpointer import Checkpointer, Writer
from tunekit.training.link import Link
from tunekit.training.loops.given_loop import GivenLoop
from tunekit.training.loops.own_loop import OwnLoop
from tunekit.training.loops.plain_loop import PlainLoop
from tunekit.training.loops.reporter import Reporter
from tunekit.training.metrics import split_metrics
from tunekit.training.state.open_passes import OpenPasses


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, link: Link) -> None:
        Session.current = self
        self.link, self.rank = link, link.rank
        self.loop: GivenLoop | None = None
        """The loop of tunekit's that the code has asked for. A trial has at most one."""
        self.restores_data_order = False
        """Whether tunekit's managed loop runs, which keeps the place of its loaders itself."""
        self.is_used = False
        """Whether the code has been given anything that belongs to this trial."""
        self._allowances: list[float] = []
        self._begin_the_job(OpenPasses(self.allow))

    def join_another_attempt(self) -> None:
        """Turn to the attempt that the environment now names, in a fork of a process that has only imported the code.

        This session is reused, because the hooks in the libraries hold it.
        """
        self.link.heartbeats.attach(os.environ[ATTEMPT_VARIABLE])
        self.link.connect()
        self._begin_the_job(self.checkpointer.passes)

    @cached_property
    def dir(self) -> Path:
        """The folder for the trial's own files, which is made when it is first asked for.

        Code that has this path belongs to this trial alone, which `is_used` notes, so its import cannot be shared with
        others.
        """
        self.is_used = True
        self.job.files.mkdir(parents=True, exist_ok=True)
        return self.job.files

    @contextmanager
    def allow(self, duration: str | float) -> Iterator[None]:
        """Tell the watchdog that this block may be quiet for so long. In nested blocks, the longest time holds."""
        self._allowances.append(parse_duration(duration))
        try:
            self.link.tell(Allow(max(self._allowances)))
            yield
        finally:
            self._allowances.pop()
            self.link.tell(Allow(max(self._allowances, default=None)))

    def begin_loop(self, loop: GivenLoop) -> None:
        """Make this the trial's loop. What the code has reported before it is now known to be a baseline."""
        self.own_loop.send_held_reports_as_a_baseline()
        self.loop = loop

    def report(
        self,
        values: Mapping[str, Any],
        checkpoint: Writer | None = None,
        *,
        is_written: bool = True,
        is_returned: bool = False,
        repeats_the_restored_checkpoint: bool = False,
        source: str = "",
    ) -> None:
        """Give a report to tunekit's loop if that has begun, and otherwise take it as one from the code's own loop.

        `checkpoint` and `is_written` are those of `OwnLoop.report`. A loop of tunekit's saves by itself.
        """
        metrics, others = split_metrics(values)
        is_done = bool(metrics.pop("done", False))
        report = Report(
            metrics,
            others=others,
            done=is_done,
            source=source,
            is_returned=is_returned,
            repeats_the_restored_checkpoint=repeats_the_restored_checkpoint,
        )
        if self.loop and self.loop.has_begun:
            self.loop.report(report)
        else:
            self.own_loop.report(report, checkpoint, is_written)

    def finish(self) -> None:
        """Send the reports that were held back, leave any open loop, and wait for the save in flight.

        Call this when the training code has returned, as the process exits soon after. An error from leaving the loop
        is raised here.
        """
        if isinstance(self.loop, PlainLoop) and self.loop.failure_on_leaving:
            raise self.loop.failure_on_leaving
        self.own_loop.send_held_reports_as_epochs()
        if self.loop:
            self.loop.leave(can_save=False)
        self.checkpointer.background.wait()

    def _begin_the_job(self, passes: OpenPasses) -> None:
        """Make the parts that belong to one attempt. `passes` outlasts an attempt, as the patched loaders hold it."""
        self.job = self.link.job
        self.checkpointer = Checkpointer(self.link, passes, self.allow)
        self.reporter = Reporter(self.link, self.checkpointer)
        self.own_loop = OwnLoop(self.reporter)
