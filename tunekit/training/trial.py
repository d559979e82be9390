"""What training code sees of its trial."""

import dis
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from tunekit.spec.errors import TunekitError
from tunekit.spec.units import parse_duration
from tunekit.store.checkpoints import CheckpointError, open_checkpoint, write_checkpoint
from tunekit.store.remote import Remote
from tunekit.training import protocol
from tunekit.training.link import Link, StopTrial
from tunekit.training.metrics import split_metrics
from tunekit.training.state import sharded
from tunekit.training.state.objects import check_objects, load_objects, save_objects
from tunekit.training.state.randomness import random_state, set_random_state

if TYPE_CHECKING:
    import torch

    from tunekit.training.pytorch.guard import Guard

_RANDOM_STATE = "random-state.json"

Writer = Callable[[Path], object]

_current: "Trial | None" = None


def current_trial() -> "Trial":
    """The trial that this process is running."""
    if _current is None and protocol.ATTEMPT_VARIABLE in os.environ:
        from tunekit.training.in_program import join

        return join()
    if _current is None:
        raise TunekitError("no trial is running in this process; start this code with `tunekit search`")
    return _current


class Trial:
    def __init__(self, link: Link) -> None:
        global _current
        _current = self
        self.id = link.job.trial
        self.seed = link.job.seed
        self.attempt = link.job.attempt
        self.rank = link.rank
        self.ranks = link.job.ranks
        self._link = link
        self._staging = link.job.staging or link.folder.path
        self._objects: dict[str, Any] | None = None
        self._write: Writer = self._write_objects
        self._epoch: int | None = None
        self._guard: Guard | None = None
        self._reported = self._has_reported = self._past_loop = False
        self._allowances: list[float] = []
        self._failure_on_leaving: BaseException | None = None

    @cached_property
    def dir(self) -> Path:
        """A folder for this trial's own files, kept over all its attempts."""
        self._link.job.files.mkdir(parents=True, exist_ok=True)
        return self._link.job.files

    @property
    def device(self) -> "torch.device":
        """The GPU that was reserved for this trial, or else the CPU."""
        import torch

        if not self._link.job.gpu:
            return torch.device("cpu")
        # Ranks have equal shares of the trial's GPUs.
        return torch.device(
            "cuda", self.rank * len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")) // self.ranks
        )

    def epochs(self, **objects: Any) -> Iterator[int]:
        """Restore `objects` if the trial has a checkpoint, then yield the epochs still to run, from 1.

        The objects and the random state are saved when the loop comes round or ends. Pruning ends the loop
        normally, and `break` completes the trial.
        """
        if self._objects is not None:
            raise TunekitError("trial.epochs() can be called once per trial; put all phases into one loop")
        self._objects = {name: value for name, value in objects.items() if value is not None}
        check_objects(self._objects)
        self._objects = sharded.whole(self._objects)
        return self._loop(self._resume(lambda folder: load_objects(folder, self._objects or {})))

    def report(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record this epoch's metrics, or after the loop summary metrics such as a test score."""
        if not isinstance(metrics, Mapping | None):
            raise TunekitError("trial.report() needs names for its values, like trial.report(val_loss=0.1)")
        self._report({**(metrics or {}), **named})

    def guard(
        self,
        model: "torch.nn.Module",
        *optimizers: "torch.optim.Optimizer",
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> "Guard":
        """Fail before a step with a gradient that is not finite, and at the report of an epoch without a step."""
        from tunekit.training.pytorch.guard import Guard

        if self._guard is not None:
            raise TunekitError(
                "trial.guard() can be called once per trial; call it before the loop, with all optimizers, "
                "and with several models in a torch.nn.ModuleDict"
            )
        self._guard = Guard(self, model, optimizers, scaler)
        return self._guard

    def heartbeat(self) -> None:
        """Show progress in work that makes no optimizer step and no forward call."""
        self._link.beats[protocol.OTHER_BEATS] += 1

    @contextmanager
    def allow(self, duration: str | float) -> Iterator[None]:
        """Declare a quiet stretch, such as a download, that may last this long."""
        self._allowances.append(parse_duration(duration))
        try:
            self._link.tell(protocol.Allow(max(self._allowances)))
            yield
        finally:
            self._allowances.pop()
            self._link.tell(protocol.Allow(max(self._allowances, default=None)))

    # The rest is for tunekit's own wrappers.

    def _report(self, reported: Mapping[str, Any], checkpoint: Writer | None = None, *, offered: bool = True) -> None:
        """Outside `epochs` a report is a whole epoch, and raises `StopTrial` if that was the last.

        `checkpoint` writes this epoch's checkpoint; unless `offered`, only when one is due.
        """
        metrics, others = split_metrics(reported)
        if self._past_loop:
            self._link.tell(protocol.Summary(metrics))
            return
        if self._link.stopping:
            raise StopTrial
        if self._guard:
            metric = self._link.job.metric
            is_score = metric in metrics if metric else bool(metrics)
            metrics = self._guard._before_report(must_have_trained=is_score and self._epoch is not None) | metrics
        self._link.tell(protocol.Report(metrics, self._epoch, others))
        self._reported = self._has_reported = True
        if self._epoch is None:
            self._begin_epoch()
            self._save(checkpoint, offered=offered)
            self._may_proceed(in_loop=False)

    def _resume(self, load: Writer) -> int:
        """Give `load` the newest whole checkpoint. Returns its epoch, or 0 if there is none."""
        if self._has_reported:
            return 0
        resumed = 0
        for epoch, place in self._link.job.resume_from:
            self._link.tell(protocol.Loading())
            try:
                folder = place.fetch_checkpoint(self._staging) if isinstance(place, Remote) else place
                # Kept for the life of the process, as the code may read the folder at any time.
                self._checkpoint_lock = open_checkpoint(folder)
            except CheckpointError as error:
                self._notice("damaged_checkpoint", f"{error}; going back to an earlier epoch")
            else:
                load(folder)
                self._restore_random_state(folder)
                resumed = epoch
                break
        self._link.tell(protocol.Resumed(resumed))
        return resumed

    def _notice(self, kind: str, message: str) -> None:
        if self._link.is_first_notice(kind):
            self._link.tell(protocol.Notice(kind, message))

    def _finish(self) -> None:
        """The training code has returned."""
        if self._failure_on_leaving:
            raise self._failure_on_leaving
        self._leave_loop()

    def _loop(self, done: int) -> Iterator[int]:
        while self._may_proceed(in_loop=True):
            done += 1
            self._epoch, self._reported = done, False
            self._begin_epoch()
            try:
                yield done
            except GeneratorExit:
                try:
                    if _is_leaving_on_purpose(sys._getframe().f_back):
                        self._leave_loop()
                except BaseException as error:  # noqa: BLE001 - Python would only print it, so `_finish` raises it
                    self._failure_on_leaving = error
                raise
            if not self._reported:
                self._report({})
            self._save(self._write)
        self._epoch, self._past_loop = None, True

    def _begin_epoch(self) -> None:
        if self._guard:
            self._guard._begin_epoch()

    def _leave_loop(self) -> None:
        if self._epoch is not None:
            self._epoch, self._past_loop = None, True
            self._save(self._write)
            self._link.tell(protocol.LeftLoop())

    def _may_proceed(self, in_loop: bool) -> bool:
        verdict = self._link.ask(protocol.AskToProceed(in_loop)).verdict
        if verdict == "abort" or (verdict == "end" and not in_loop):
            self._link.stopping = True
            raise StopTrial
        return bool(verdict == "go")

    def _save(self, write: Writer | None, *, offered: bool = False) -> None:
        parent = self._link.job.checkpoints
        possible = write is not None and parent is not None
        epoch = self._link.ask(protocol.AskToSave(offered, possible)).epoch
        if epoch is None or write is None or parent is None:
            return

        def fill(folder: Path) -> None:
            write(folder)
            if not offered:
                (folder / _RANDOM_STATE).write_text(json.dumps(sharded.from_every_rank(random_state())))

        if self.rank == 0 and isinstance(parent, Remote):
            self._link.tell(protocol.Saved(*parent.write_checkpoint(self._staging, epoch, fill)))
        elif self.rank == 0 and isinstance(parent, Path):
            self._link.tell(protocol.Saved(*write_checkpoint(parent, epoch, fill)))
        elif not offered:
            with tempfile.TemporaryDirectory() as unused:  # The other ranks only take part in the collectives.
                fill(Path(unused))

    def _write_objects(self, folder: Path) -> None:
        save_objects(folder, self._objects or {}, write=self.rank == 0)

    def _restore_random_state(self, folder: Path) -> None:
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
