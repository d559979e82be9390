"""Record an attempt's checkpoints once they are sealed, which means that they are whole on the disk.

The attempt writes the files. A small checkpoint is then sealed here, while the training goes on. A large one would keep
the supervisor from watching, so a thread of the attempt seals it and says when it has.

A checkpoint that the code gives in an open epoch also waits for the rest of that epoch. A restart from it would never
report that rest. So a checkpoint is first unsealed or in the background, then sealed, and last recorded.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tunekit.model.events import CheckpointSaved
from tunekit.protocol.attempt import Saved, Sealed
from tunekit.reports.epoch import COUNTS, Epoch
from tunekit.store.checkpoints import seal_checkpoint
from tunekit.supervision import findings
from tunekit.supervision.checkpointing import Checkpointing
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.system.background import call_within
from tunekit.training.ending import describe

_SECONDS_TO_SEAL = 1500.0
"""A shared disk can stall for minutes."""


class _Unrecorded(NamedTuple):
    event: CheckpointSaved
    epoch: Epoch | None
    """The epoch in which it was given, if any."""
    names: frozenset[str]
    """The metrics of the report that has given it, if it came with one."""

    def changed(self, **fields: Any) -> "_Unrecorded":
        return self._replace(event=replace(self.event, **fields))


class Sealing:
    def __init__(self, running: RunningAttempt, checkpointing: Checkpointing) -> None:
        self.has_held_a_copy = False
        """Whether the attempt has kept a second copy of its state in memory, for a save in the background."""
        self._running, self._checkpointing = running, checkpointing
        self._unsealed: tuple[Path, _Unrecorded] | None = None
        self._in_the_background: list[_Unrecorded] = []
        """The checkpoint that the attempt's thread is writing, and then any that waits for its turn."""
        self._sealed: _Unrecorded | None = None
        """The checkpoint that is whole on the disk, and waits for the rest of its epoch."""
        self._has_lost_one = False

    @property
    def is_saving_in_the_background(self) -> bool:
        return bool(self._in_the_background)

    def on_saved(self, saved: Saved, now: float) -> None:
        """Record the checkpoint if it is whole already, and otherwise hold its event back until it is sealed.

        The journal must never list a checkpoint that a crash could still lose.
        """
        path = self._running.plan.placement.folder.as_recorded(saved.folder)
        progress = self._running.progress
        epoch = None if progress.has_an_unplaced_checkpoint else progress.epoch
        event = self._checkpointing.saved(saved, path, now)
        checkpoint = _Unrecorded(event, epoch, progress.epoch.names_beside_the_checkpoint)
        self.has_held_a_copy |= saved.has_a_copy
        if saved.sealed_by == "supervisor" and isinstance(saved.folder, Path):
            self._unsealed = saved.folder, checkpoint
        elif saved.sealed_by == "background":
            self._in_the_background.append(checkpoint)
        else:
            self._take_a_sealed_one(checkpoint)

    def on_sealed_in_the_background(self, sealed: Sealed) -> None:
        """Record the checkpoint that the attempt's thread has sealed, unless its reports were refused meanwhile.

        None is recorded after one that has failed. A restart from it would never save the lost one's score again.
        """
        checkpoint, progress = self._in_the_background.pop(0), self._running.progress
        if self._has_lost_one:
            return
        if sealed.error:
            self._has_lost_one = True
            self._fail(sealed.error)
        elif not progress.misreading:
            progress.has_news = True
            self._take_a_sealed_one(checkpoint.changed(size=sealed.size))

    def on_replaced(self) -> None:
        """Forget the checkpoint that was waiting. The journal has never heard of it."""
        self._in_the_background.pop()

    def seal(self) -> None:
        """Record any checkpoint whose epoch is now whole, and seal any that the attempt has left to its supervisor."""
        self._journal_it_unless_its_epoch_is_open()
        if not self._unsealed:
            return
        (folder, checkpoint), self._unsealed = self._unsealed, None
        began = time.monotonic()
        try:
            call_within(_SECONDS_TO_SEAL, partial(seal_checkpoint, folder, checkpoint.event.position))
        except OSError as error:
            self._fail(error)
            return
        seconds = time.monotonic() - began
        self._running.watch.discard_silence(self._running.clock.now())  # The attempt may have waited for an answer.
        self._checkpointing.policy.sealed(seconds)
        self._take_a_sealed_one(checkpoint.changed(seconds=round(checkpoint.event.seconds + seconds, 4)))

    def close(self) -> None:
        """Record what is left, now that the attempt has ended."""
        self.seal()
        self._journal_it()

    def _take_a_sealed_one(self, checkpoint: _Unrecorded) -> None:
        """Only the latest checkpoint waits for its epoch, so that retention can delete those before it."""
        self._journal_it()
        self._sealed = checkpoint
        self._journal_it_unless_its_epoch_is_open()

    def _journal_it_unless_its_epoch_is_open(self) -> None:
        if self._sealed and not (self._sealed.epoch and self._sealed.epoch.is_open):
            self._journal_it()

    def _journal_it(self) -> None:
        """Record the sealed checkpoint, unless the reports at its position no longer count.

        No restart goes on from an epoch that is open.
        """
        if self._sealed is None:
            return
        (event, epoch, names), self._sealed = self._sealed, None
        progress = self._running.progress
        if epoch and epoch.has_a_checkpoint:
            if progress.misreading or event.position > progress.position:
                return
            event = replace(event, resumable=event.resumable and not epoch.is_open)
            if not event.scored:
                event = self._without_its_score(event, epoch, names)
        self._running.emit(event)

    def _without_its_score(self, event: CheckpointSaved, epoch: Epoch, names: frozenset[str]) -> CheckpointSaved:
        """Return the event for a checkpoint whose report had these names, and not the score.

        A restart from it must neither skip nor repeat an epoch. A report with no metric, or only a count, is of no
        epoch. Any other may come before the epoch's training or after it, so it needs a count, or must be the report
        that usually has the score.
        """
        progress, record = self._running.progress, self._running.progress.record
        axis, has_a_metric = progress.rules.axis, bool(names.difference(COUNTS))
        if has_a_metric and (axis.unit in names or epoch.saves_where_it_usually_scores):
            if epoch.has_a_score:
                self._warn_that_it_comes_apart("none is offered as the score's")
            return event
        if has_a_metric and not epoch.has_a_score:
            problem = f"a restart cannot use the checkpoint of {axis.name(event.position)}, as it came without a score"
            progress.warn_once("checkpoint_apart", f"{problem}; add `{axis.unit}` to its report")
        else:
            self._warn_that_it_comes_apart("neither the result nor a restart can use it")
        self._checkpointing.policy.fall_back_to(max((saved.position for saved in record.restart_points), default=0))
        return replace(event, resumable=False)

    def _warn_that_it_comes_apart(self, loss: str) -> None:
        """Code that also gives checkpoints with their scores loses little, and is not warned."""
        progress = self._running.progress
        if not progress.record.best_saved():
            problem = f"its checkpoint and its score come in different reports, so {loss}"
            progress.warn_once("checkpoint_apart", f"{problem}; give the checkpoint with all the epoch's metrics")

    def _fail(self, error: Exception) -> None:
        """Fail the attempt as if its own save had raised, so that a full disk gets its usual diagnosis."""
        finding = findings.raised(describe(error), self._running.plan.code.directory)
        message = f"its checkpoint could not be synced: {finding.message}"
        self._running.fail_for_an_error(replace(finding, message=message))
        self._running.abort()
