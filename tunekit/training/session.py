"""One attempt as its own process sees it: the loop of epochs and the reports.

Training code reaches it through `Trial`. tunekit's wrappers for the other forms of code use it directly.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tunekit.spec.units import parse_duration
from tunekit.training import protocol
from tunekit.training.checkpointer import Checkpointer, Writer
from tunekit.training.link import Link, StopTrial
from tunekit.training.loop_site import LoopSite, is_leaving_on_purpose
from tunekit.training.metrics import split_metrics


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, link: Link) -> None:
        Session.current = self
        self.link, self.job, self.rank = link, link.job, link.rank
        self.guard: Any = None
        self.checkpointer = Checkpointer(link)
        self.score: float | None = None
        """The objective in the latest report."""
        self.has_loop = False
        self._site: LoopSite | None = None
        self._write: Writer | None = None
        self._epoch: int | None = None
        self._reported = self._scored = self._has_reported = self._past_loop = False
        self._allowances: list[float] = []
        self._failure_on_leaving: BaseException | None = None

    @cached_property
    def dir(self) -> Path:
        self.job.files.mkdir(parents=True, exist_ok=True)
        return self.job.files

    def loop(self, write: Writer | None = None, load: Writer | None = None) -> Iterator[int]:
        """Resume now, and return the epochs still to run.

        The checkpointer's objects are saved, unless a framework gives `write` and `load`. A framework must take
        the next epoch right after its report.
        """
        self.has_loop, self._write = True, write
        return self._epochs(self.resume(load))

    @contextmanager
    def allow(self, duration: str | float) -> Iterator[None]:
        self._allowances.append(parse_duration(duration))
        try:
            self.link.tell(protocol.Allow(max(self._allowances)))
            yield
        finally:
            self._allowances.pop()
            self.link.tell(protocol.Allow(max(self._allowances, default=None)))

    def report(self, reported: Mapping[str, Any], checkpoint: Writer | None = None, *, offered: bool = True) -> None:
        """Outside `epochs` a report is a whole epoch, and raises `StopTrial` if that was the last.

        `checkpoint` writes this epoch's checkpoint; unless `offered`, only when one is due.
        """
        metrics, others = split_metrics(reported)
        is_done = bool(metrics.pop("done", False))
        if self._is_summary(metrics):
            self.link.tell(protocol.Summary(metrics))
            return
        self._report_epoch(metrics, others, is_done)
        if self._epoch is None:
            self._begin_epoch()
            self.checkpointer.save_with(checkpoint, self.score, offered=offered)
            self._may_proceed(in_loop=False)

    def resume(self, load: Writer | None) -> int:
        """Returns the epoch that was restored, or 0. Code that has already reported starts over."""
        return 0 if self._has_reported else self.checkpointer.resume(load)

    def finish(self) -> None:
        """The training code has returned."""
        if self._failure_on_leaving:
            raise self._failure_on_leaving
        self.leave_loop(can_save=False)

    def leave_loop(self, can_save: bool) -> None:
        """`can_save` if the state is still that of the loop's last epoch, and every rank makes this call."""
        if self._epoch is not None:
            self._epoch, self._past_loop, self._site, self.score = None, True, None, None
            if can_save:
                self._save()
            else:
                self.checkpointer.save_draft()
            self.link.tell(protocol.LeftLoop())

    def _epochs(self, done: int) -> Iterator[int]:
        while self._may_proceed(in_loop=True):
            done += 1
            self._epoch, self._site = done, LoopSite(sys._getframe(1))
            self._reported = self._scored = False
            self._begin_epoch()
            try:
                yield done
            except GeneratorExit:
                self._on_iterator_dropped(is_leaving_on_purpose(sys._getframe().f_back))
                raise
            if not self._reported:
                self._report_epoch({}, {}, is_done=False)
            self._save()
        self._epoch, self._past_loop = None, True

    def _on_iterator_dropped(self, on_purpose: bool) -> None:
        """After an exception the epoch is left open until `finish`, as the exception may yet fail the trial."""
        self._past_loop = True
        try:
            if on_purpose:
                # Another rank may keep its iterator and not get here, so ranks save together only if they must.
                self.leave_loop(can_save=self.job.ranks == 1 or bool(self.checkpointer.collective))
        except BaseException as error:  # noqa: BLE001 - Python would only print it, so `finish` raises it
            self._failure_on_leaving = error

    def _is_summary(self, metrics: Mapping[str, float]) -> bool:
        # An epoch's first score always counts, since code may take one epoch's batches in several `for` statements.
        is_first_score = self.job.metric in metrics and not self._scored
        return self._past_loop or bool(self._site and not is_first_score and self._site.is_left())

    def _report_epoch(self, metrics: dict[str, float], others: dict[str, Any], is_done: bool) -> None:
        if self.link.stopping:
            raise StopTrial
        metric = self.job.metric
        if self.guard:
            is_score = metric in metrics if metric else bool(metrics)
            metrics = self.guard.before_report(must_have_trained=is_score and self._epoch is not None) | metrics
        self.link.tell(protocol.Report(metrics, self._epoch, others, is_done))
        self._reported = self._has_reported = True
        self.score = metrics.get(metric) if metric else None
        if self._epoch is not None and self.score is not None and not self._scored:
            self._scored = True
            if not self._write:
                self.checkpointer.draft(self.score)

    def _save(self) -> None:
        if self._write:
            self.checkpointer.save_with(self._write, self.score)
        else:
            self.checkpointer.save_objects()

    def _begin_epoch(self) -> None:
        if self.guard:
            self.guard.begin_epoch()

    def _may_proceed(self, in_loop: bool) -> bool:
        verdict = self.link.ask(protocol.AskToProceed(in_loop)).verdict
        if verdict == "abort" or (verdict == "end" and not in_loop):
            self.link.stopping = True
            raise StopTrial
        return bool(verdict == "go")
