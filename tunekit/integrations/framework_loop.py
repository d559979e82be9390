"""Offer tunekit's loop as calls, for a framework that runs its own loop and has its own checkpoint format."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.model.axis import as_position, format_position
from tunekit.model.events import Position
from tunekit.training.checkpointer import Writer
from tunekit.training.current import current_session
from tunekit.training.loops.restartability import warn_of_new_groups, warn_of_starting_over
from tunekit.training.loops.trainer_loop import TrainerLoop
from tunekit.training.state.settings import OptimizerSettings


class FrameworkLoop:
    """Call `begin` and `count_from`, then `advance` while `goes_on`, then `end`. Every rank makes each call."""

    def __init__(self, write: Writer, notes: Callable[[], dict[str, Any]] = dict) -> None:
        """Join the trial. `write` saves the framework's checkpoint, and `notes` gives JSON values to save with it."""
        session = current_session()
        self.objective = session.job.metric
        self.axis = session.job.axis
        self.ranks = session.job.ranks
        self.restart_state = session.checkpointer.restart_state
        self.allow = session.allow
        self.notice = session.link.notice
        self.position: Position = 0
        self.goes_on = False
        self.resumed_from: Path | None = None
        self._session = session
        self._loop = TrainerLoop(session.reporter, write)
        self._frameworks_notes = notes
        self._has_stopped_early = False
        """Whether the framework has ended the training before the trial's end, as by its own early stopping."""
        self._step_offset = 0
        """The framework's step at the trial's position 0."""
        self._whole_epochs = 0

    def begin(self, load: Callable[[Path], object] = lambda folder: None) -> None:
        """Give the trial's checkpoint to `load`, if it has one, and learn whether there is anything left to train."""
        if self._session.loop:
            raise TunekitError(
                "a trial has one loop, and this one has had it; "
                f"give the callback to one training run, outside any trial.{self.axis.key}()"
            )

        def remember_and_load(folder: Path) -> None:
            self.resumed_from = folder
            load(folder)

        self._session.begin_loop(self._loop)
        self.position, self.goes_on = self._loop.enter(remember_and_load)
        self._whole_epochs = math.floor(self.position)
        self.restart_state.notes = self._notes
        # A training that has stopped early stays stopped, unless a fork goes on with another config.
        if self.restart_state.restored_notes.get("has_stopped") and not self.restart_state.is_from_another_config:
            self.goes_on = False
            self._has_stopped_early = True

    def note_settings(self, optimizers_and_schedules: Iterable[Any]) -> None:
        """Note their settings before any restore, so that a fork can keep its own in place of its parent's."""
        self.restart_state.settings = OptimizerSettings(optimizers_and_schedules)

    def count_from(self, step: int) -> None:
        """Take the framework's step as it begins. It is ahead of the trial's if the user gave it a checkpoint."""
        self._step_offset = step - int(self.position)

    def is_last(self, step: int) -> bool:
        """Tell whether this step of the framework's is the trial's last, in a search that counts steps."""
        return self.axis.unit == "step" and step - self._step_offset >= self.axis.end

    def advance(
        self, step: int, part_of_epoch: float, metrics: Mapping[str, Any], can_restart: bool, stops: bool = False
    ) -> None:
        """Report the metrics, save if that is due, and update `goes_on`. Call this after a step and its evaluation.

        A `part_of_epoch` of 1 ends the epoch. `can_restart` says that a checkpoint from here would resume exactly.
        `stops` says that the framework ends its training early here, as a restart then must too.
        """
        if not self.goes_on:
            return
        self._move_to(step, part_of_epoch)
        # A new process builds its optimizer without the groups that were added since, and could not load this state.
        if self.restart_state.trainable_parts.has_gained_groups:
            warn_of_new_groups(self._session.link)
            can_restart = False
        self._session.checkpointer.can_restart = can_restart
        self._has_stopped_early = stops and self.position < self.axis.end
        if metrics:
            self._session.report(metrics)
        self.goes_on = self._loop.end_turn(self.position, can_restart)

    def end(self) -> None:
        """Leave the loop when the framework's training has ended. From here on, reports are summary metrics."""
        self._loop.leave(can_save=True)

    def restore_random_state(self) -> None:
        """Restore the random state again, for a framework that seeds or draws between `begin` and its first step."""
        if self.resumed_from:
            self.restart_state.restore_random_state(self.resumed_from)

    def warn_if_shorter(self, setting: str, length: float) -> None:
        """Warn if the framework's `setting`, which comes to `length` in the search's unit, ends the trial early."""
        axis = self.axis
        if not 0 < length < axis.end:
            return
        message = f"its Trainer ends after {axis.unit} {format_position(length)}, though the search allows {axis.end:,}"
        counts_in_another_unit = axis.unit == "epoch" and "steps" in setting
        fix = "count in `steps`" if counts_in_another_unit else f"lower `{axis.key}`"
        self.notice("short_trainer", f"{message}; raise `{setting}`, or {fix}")

    def warn_of_starting_over(self, problem: str, fix: str) -> None:
        """Warn that the framework has state which no checkpoint holds, so that a restart cannot go on from here."""
        warn_of_starting_over(self._session.link, problem, fix)

    def _move_to(self, step: int, part_of_epoch: float) -> None:
        """Turn the framework's progress into the trial's position, which never goes back or past the trial's end."""
        position = step - self._step_offset if self.axis.unit == "step" else self._whole_epochs + part_of_epoch
        if part_of_epoch == 1:
            self._whole_epochs += 1
        self.position = min(max(as_position(position), self.position), self.axis.end)
        self._loop.position = self.position

    def _notes(self) -> dict[str, Any]:
        """Return what a checkpoint notes for a restart: the framework's own notes, and whether it has stopped early."""
        return self._frameworks_notes() | {"has_stopped": self._has_stopped_early}
