"""tunekit's loop as calls, for a framework that runs its own loop and has its own checkpoint format."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.model.axis import as_position, format_position
from tunekit.model.events import Position
from tunekit.training.checkpointer import Writer
from tunekit.training.current import current_session
from tunekit.training.loops.restartability import warn_of_new_groups
from tunekit.training.loops.trainer_loop import TrainerLoop
from tunekit.training.state.settings import Settings


class FrameworkLoop:
    """Call `begin` and `count_from`, then `advance` while `goes_on`, then `end`. Every rank makes each call."""

    def __init__(self, write: Writer, notes: Callable[[], dict[str, Any]] = dict) -> None:
        self._session = current_session()
        self._loop = TrainerLoop(self._session.reporter, write)
        self._notes, self._is_stopping = notes, False
        self._first_step = self._whole_epochs = 0
        self.objective, self.axis = self._session.job.metric, self._session.job.axis
        self.checkpointer, self.allow, self.ranks = (
            self._session.checkpointer,
            self._session.allow,
            self._session.job.ranks,
        )
        self.notice = self._session.link.notice
        self.position: Position = 0
        self.goes_on = False
        self.resumed_from: Path | None = None

    def begin(self, load: Callable[[Path], object] = lambda folder: None) -> None:
        """Fetch the trial's checkpoint, if it has one."""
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
        self.checkpointer.notes = lambda: self._notes() | {"has_stopped": self._is_stopping}
        if self.checkpointer.restored_notes.get("has_stopped") and not self.checkpointer.has_another_config:
            self.goes_on, self._is_stopping = False, True

    def note_settings(self, optimizers_and_schedules: Iterable[Any]) -> None:
        """As they were built, before any restore."""
        self.checkpointer.settings = Settings(optimizers_and_schedules)

    def count_from(self, step: int) -> None:
        """The framework's step as it begins, which is ahead of the trial's if it began from a checkpoint of its own."""
        self._first_step = step - int(self.position)

    def is_last(self, step: int) -> bool:
        return self.axis.unit == "step" and step - self._first_step >= self.axis.end

    def advance(
        self, step: int, part_of_epoch: float, metrics: Mapping[str, Any], can_restart: bool, stops: bool = False
    ) -> None:
        """After a step and any evaluation that followed it. A `part_of_epoch` of 1 ends the epoch.

        `stops` if the framework ends its training early here, as a restart then must too.
        """
        if not self.goes_on:
            return
        position = step - self._first_step if self.axis.unit == "step" else self._whole_epochs + part_of_epoch
        self._whole_epochs += part_of_epoch == 1
        self.position = self._loop.position = min(max(as_position(position), self.position), self.axis.end)
        if self.checkpointer.trainable_parts.has_gained_groups:
            warn_of_new_groups(self._session.link)
            can_restart = False
        self.checkpointer.can_restart, self._is_stopping = can_restart, stops and self.position < self.axis.end
        if metrics:
            self._session.report(metrics)
        self.goes_on = self._loop.end_turn(self.position, can_restart)

    def end(self) -> None:
        """From here on, reports are summary metrics."""
        self._loop.leave(can_save=True)

    def restore_random_state(self) -> None:
        """Again, for a framework that seeds or draws between `begin` and its first step."""
        if self.resumed_from:
            self.checkpointer.restore_random_state(self.resumed_from)

    def warn_if_shorter(self, setting: str, length: float) -> None:
        """`length` is what the framework's `setting` comes to, in the search's unit."""
        axis = self.axis
        if 0 < length < axis.end:
            message = (
                f"its Trainer ends after {axis.unit} {format_position(length)}, though the search allows {axis.end:,}"
            )
            fix = "count in `steps`" if axis.unit == "epoch" and "steps" in setting else f"lower `{axis.key}`"
            self.notice("short_trainer", f"{message}; raise `{setting}`, or {fix}")
