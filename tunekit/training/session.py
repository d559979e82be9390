"""One attempt as its own process sees it: the loop of epochs, the reports and the checkpoints.

Training code reaches it through `Trial`. tunekit's wrappers for the other forms of code use it directly.
"""

import dis
import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar

from tunekit.spec.units import parse_duration
from tunekit.store.checkpoints import CheckpointError, open_checkpoint, write_checkpoint
from tunekit.store.remote import Remote
from tunekit.training import protocol
from tunekit.training.link import Link, StopTrial
from tunekit.training.metrics import split_metrics
from tunekit.training.state import sharded
from tunekit.training.state.randomness import random_state, set_random_state

_RANDOM_STATE = "random-state.json"

Writer = Callable[[Path], object]


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, link: Link) -> None:
        Session.current = self
        self.link, self.job, self.rank = link, link.job, link.rank
        self.guard: Any = None
        self._staging = link.job.staging or link.folder.path
        self._write: Writer | None = None
        self._epoch: int | None = None
        self._reported = self._has_reported = self._past_loop = False
        self._allowances: list[float] = []
        self._noticed: set[str] = set()
        self._failure_on_leaving: BaseException | None = None

    @cached_property
    def dir(self) -> Path:
        self.job.files.mkdir(parents=True, exist_ok=True)
        return self.job.files

    @property
    def has_loop(self) -> bool:
        return self._write is not None

    def loop(self, write: Writer, load: Writer) -> Iterator[int]:
        """Resume now, and return the epochs still to run."""
        self._write = write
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
        if self._past_loop:
            self.link.tell(protocol.Summary(metrics))
            return
        if self.link.stopping:
            raise StopTrial
        if self.guard:
            metric = self.job.metric
            is_score = metric in metrics if metric else bool(metrics)
            metrics = self.guard.before_report(must_have_trained=is_score and self._epoch is not None) | metrics
        self.link.tell(protocol.Report(metrics, self._epoch, others, is_done))
        self._reported = self._has_reported = True
        if self._epoch is None:
            self._begin_epoch()
            self._save(checkpoint, offered=offered)
            self._may_proceed(in_loop=False)

    def resume(self, load: Writer) -> int:
        """Give `load` the newest whole checkpoint. Returns its epoch, or 0 if there is none."""
        if self._has_reported:
            return 0
        resumed = 0
        for epoch, place in self.job.resume_from:
            self.link.tell(protocol.Loading())
            try:
                folder = place.fetch_checkpoint(self._staging) if isinstance(place, Remote) else place
                # Kept for the life of the process, as the code may read the folder at any time.
                self._checkpoint_lock = open_checkpoint(folder)
            except CheckpointError as error:
                self.notice("damaged_checkpoint", f"{error}; going back to an earlier epoch")
            else:
                load(folder)
                self.restore_random_state(folder)
                resumed = epoch
                break
        self.link.tell(protocol.Resumed(resumed))
        return resumed

    def notice(self, kind: str, message: str) -> None:
        if kind not in self._noticed:
            self._noticed.add(kind)
            self.link.tell(protocol.Notice(kind, message))

    def finish(self) -> None:
        """The training code has returned."""
        if self._failure_on_leaving:
            raise self._failure_on_leaving
        self.leave_loop()

    def _epochs(self, done: int) -> Iterator[int]:
        while self._may_proceed(in_loop=True):
            done += 1
            self._epoch, self._reported = done, False
            self._begin_epoch()
            try:
                yield done
            except GeneratorExit:
                try:
                    if _is_leaving_on_purpose(sys._getframe().f_back):
                        self.leave_loop()
                except BaseException as error:  # noqa: BLE001 - Python would only print it, so `_finish` raises it
                    self._failure_on_leaving = error
                raise
            if not self._reported:
                self.report({})
            self._save(self._write)
        self._epoch, self._past_loop = None, True

    def _begin_epoch(self) -> None:
        if self.guard:
            self.guard.begin_epoch()

    def leave_loop(self) -> None:
        if self._epoch is not None:
            self._epoch, self._past_loop = None, True
            self._save(self._write)
            self.link.tell(protocol.LeftLoop())

    def _may_proceed(self, in_loop: bool) -> bool:
        verdict = self.link.ask(protocol.AskToProceed(in_loop)).verdict
        if verdict == "abort" or (verdict == "end" and not in_loop):
            self.link.stopping = True
            raise StopTrial
        return bool(verdict == "go")

    def _save(self, write: Writer | None, *, offered: bool = False) -> None:
        parent = self.job.checkpoints
        possible = write is not None and parent is not None
        epoch = self.link.ask(protocol.AskToSave(offered, possible)).epoch
        if epoch is None or write is None or parent is None:
            return

        def fill(folder: Path) -> None:
            write(folder)
            if not offered:
                (folder / _RANDOM_STATE).write_text(json.dumps(sharded.from_every_rank(random_state())))

        if self.rank == 0 and isinstance(parent, Remote):
            self.link.tell(protocol.Saved(*parent.write_checkpoint(self._staging, epoch, fill)))
        elif self.rank == 0 and isinstance(parent, Path):
            self.link.tell(protocol.Saved(*write_checkpoint(parent, epoch, fill)))
        elif not offered:
            with tempfile.TemporaryDirectory() as unused:  # The other ranks only take part in the collectives.
                fill(Path(unused))

    def restore_random_state(self, folder: Path) -> None:
        if (path := folder / _RANDOM_STATE).exists():
            states = json.loads(path.read_text())
            set_random_state(states[self.rank % len(states)])


def _is_leaving_on_purpose(frame: FrameType | None) -> bool:
    """Whether the loop's iterator is being dropped by `break` or `return`, rather than by an exception.

    A generator is told neither, but the instruction that drops it on purpose is one that cannot raise. If
    this guesses "no" wrongly, the epoch is merely saved later, when the function returns.
    """
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        # A wrapper such as tqdm passes the close on from a generator of its own.
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return False
