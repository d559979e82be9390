"""Record an attempt's checkpoints once they are sealed, which means that they are whole on the disk.

The attempt writes the files. A small checkpoint is then sealed here, while the training goes on. A large one would keep
the supervisor from watching, so a thread of the attempt seals it and says when it has.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from tunekit.model.events import CheckpointSaved
from tunekit.protocol.attempt import Saved, Sealed
from tunekit.store.checkpoints import seal_checkpoint
from tunekit.supervision import findings
from tunekit.supervision.checkpointing import Checkpointing
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.system.background import call_within
from tunekit.training.ending import describe

_SECONDS_TO_SEAL = 1500.0
"""A shared disk can stall for minutes."""


class Sealing:
    def __init__(self, running: RunningAttempt, checkpointing: Checkpointing) -> None:
        self.has_held_a_copy = False
        """Whether the attempt has kept a second copy of its state in memory, for a save in the background."""
        self._running, self._checkpointing = running, checkpointing
        self._unsealed: tuple[Path, CheckpointSaved] | None = None
        self._in_the_background: list[CheckpointSaved] = []
        """The checkpoint that the attempt's thread is writing, and then any that waits for its turn."""
        self._has_lost_one = False

    @property
    def is_saving_in_the_background(self) -> bool:
        return bool(self._in_the_background)

    def on_saved(self, saved: Saved, now: float) -> None:
        """Record the checkpoint if it is whole already, and otherwise hold its event back until it is sealed.

        The journal must never list a checkpoint that a crash could still lose.
        """
        path = self._running.plan.placement.folder.as_recorded(saved.folder)
        event = self._checkpointing.saved(saved, path, now)
        self.has_held_a_copy |= saved.has_a_copy
        if saved.sealed_by == "supervisor" and isinstance(saved.folder, Path):
            self._unsealed = saved.folder, event
        elif saved.sealed_by == "background":
            self._in_the_background.append(event)
        else:
            self._running.emit(event)

    def on_sealed_in_the_background(self, sealed: Sealed) -> None:
        """Record the checkpoint that the attempt's thread has sealed, unless its reports were refused meanwhile.

        None is recorded after one that has failed. A restart from it would never save the lost one's score again.
        """
        event, progress = self._in_the_background.pop(0), self._running.progress
        if self._has_lost_one:
            return
        if sealed.error:
            self._has_lost_one = True
            self._fail(sealed.error)
        elif not progress.misreading:
            progress.has_news = True
            self._running.emit(replace(event, size=sealed.size))

    def on_replaced(self) -> None:
        """Forget the checkpoint that was waiting. The journal has never heard of it."""
        self._in_the_background.pop()

    def seal(self) -> None:
        """Seal and record the checkpoint that the attempt has left to its supervisor, if there is one."""
        if not self._unsealed:
            return
        (folder, event), self._unsealed = self._unsealed, None
        began = time.monotonic()
        try:
            call_within(_SECONDS_TO_SEAL, partial(seal_checkpoint, folder, event.position))
        except OSError as error:
            self._fail(error)
            return
        seconds = time.monotonic() - began
        self._running.watch.discard_silence(self._running.clock.now())  # The attempt may have waited for an answer.
        self._checkpointing.policy.sealed(seconds)
        self._running.emit(replace(event, seconds=round(event.seconds + seconds, 4)))

    def _fail(self, error: Exception) -> None:
        """Fail the attempt as if its own save had raised, so that a full disk gets its usual diagnosis."""
        finding = findings.raised(describe(error), self._running.plan.code.directory)
        message = f"its checkpoint could not be synced: {finding.message}"
        self._running.fail_for_an_error(replace(finding, message=message))
        self._running.abort()
