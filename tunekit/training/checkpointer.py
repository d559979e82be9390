"""Save and restore the checkpoints of one attempt.

A checkpoint serves two needs. Whoever loads the best one wants the state that gave its score, and a restart
wants each rank's state at the end of the loop's turn, after work such as `scheduler.step()`. So rank 0 writes the
objects into a draft at the report of the score. At the end of the turn the draft becomes the checkpoint, and subfolders
add what differs from it: `after-report` for rank 0, and on top of that `rank-<n>` for each other rank.
A large draft is only a copy in memory, which is written last, while the training goes on.
"""

import json
import os
import pickle
import re
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.basics.values import flatten
from tunekit.model.events import Position
from tunekit.protocol.attempt import AskToSave, Drafted, Loading, Resumed, SaveAnswer, Saved, Sealed
from tunekit.store.checkpoints import (
    CheckpointError,
    complete_checkpoint,
    fill_checkpoint,
    open_checkpoint,
    seal_checkpoint,
)
from tunekit.store.remote import Remote
from tunekit.training.background_save import SMALL_BYTES, BackgroundSave
from tunekit.training.link import Link, StopTrial
from tunekit.training.state import sharded
from tunekit.training.state.constants import Constants
from tunekit.training.state.gradients import Gradients
from tunekit.training.state.in_place import PartsInPlace
from tunekit.training.state.loader_generators import LoaderGenerators
from tunekit.training.state.loaders import Allow, OpenPasses
from tunekit.training.state.objects import Base, has_a_schedule, load_objects, save_states, saved_in, states_of
from tunekit.training.state.randomness import random_state, set_random_state
from tunekit.training.state.settings import Settings
from tunekit.training.state.snapshots import copied
from tunekit.training.state.trainable_parts import TrainableParts

Writer = Callable[[Path], object]

_RANDOM_STATE = "random-state.json"
_NOTES = "restart-notes.json"
_AFTER_REPORT = "after-report"
_NOT_RESUMABLE = ".not-resumable"


@dataclass(frozen=True)
class _Draft:
    folder: TemporaryDirectory[str]
    score: float
    seconds: float
    shards: int
    """A checksum that stands in for the models which rank 0 cannot save alone."""
    copy: Base | None
    """Of a small draft, which takes longer to read back than it took to write, or of one that is not yet written."""
    rest: Writer | None
    """What is still to be written."""


class Checkpointer:
    def __init__(self, link: Link, passes: OpenPasses, allow: Allow) -> None:
        self.background = BackgroundSave(allow)
        self.objects: dict[str, Any] = {}
        self.collective: dict[str, Any] = {}
        """The objects whose state all ranks must take together."""
        self.depends_on_length = bool(link.job.code.command and link.job.code.command.takes_the_length)
        """Whether a longer training might not pass through the same states."""
        self.passes, self.settings, self._constants = passes, Settings([]), Constants()
        self.notes: Callable[[], dict[str, Any]] = passes.places
        """What this rank needs at a restart besides the objects, as plain JSON values."""
        self.restored_notes: dict[str, Any] = {}
        self.can_restart = True
        """Whether a restart could go on exactly from the present state. If not, only a score's state is saved."""
        self.has_another_config = False
        """Than that of the restored checkpoint."""
        self._restored_settings: list[dict[str, Any]] = []
        self._link, self._job, self._rank = link, link.job, link.rank
        self._staging = link.job.staging or link.folder.path
        self._draft: _Draft | None = None
        self._in_place = PartsInPlace({})
        self.trainable_parts = TrainableParts()
        self._gradients, self.loader_generators = Gradients(), LoaderGenerators()
        self._rest: Writer | None = None
        """What `write` has left to the background."""

    def track(self, objects: dict[str, Any]) -> None:
        self.objects, self.settings = sharded.whole(objects), Settings(objects.values())
        self.note_constants(objects.values)
        self._in_place, self.trainable_parts = PartsInPlace(self.objects), TrainableParts(objects.values)
        self._gradients = Gradients(objects.values())
        self.passes.checkpointed = list(objects.values())
        self.collective = {name: value for name, value in self.objects.items() if sharded.is_collective(value)}

    def note_constants(self, objects: Callable[[], Iterable[Any]]) -> None:
        """Before any restore. Only in a population, or a user's own Tuner, can a checkpoint be another config's."""
        if self._job.is_in_a_population or self._job.tune_trial:
            self._constants = Constants(objects, with_tensors=self._job.is_in_a_population)

    def resume(self, load: Writer | None = None) -> Position:
        """Give the newest whole checkpoint to `load`, or load the objects. Returns its position, or 0 for none."""
        resumed: Position = 0
        for position, place in self._job.resume_from if load or self.objects else ():
            self._link.tell(Loading())
            try:
                folder = place.fetch_checkpoint(self._staging) if isinstance(place, Remote) else place
                # Kept for the life of the process, as the code may read the folder at any time.
                self._lock = open_checkpoint(folder)
            except CheckpointError as error:
                self._link.notice("damaged_checkpoint", f"{error}; going back to an earlier one")
                continue
            if (folder / _NOT_RESUMABLE).exists():
                self._lock.release()
                continue
            if (path := (self._own_part(folder) if self._rank else folder) / _NOTES).exists():
                noted = json.loads(path.read_text())
                config, self._restored_settings, constants, self.restored_notes = noted
                self.has_another_config = config != self._config
                self._constants.keep_own(constants if self.has_another_config else {})
            self.trainable_parts.read(folder)
            if load:
                load(folder)
            else:
                self._load_objects(folder)
            self.restore_random_state(folder)
            resumed = position
            break
        self._link.tell(Resumed(resumed))
        return resumed

    def _load_objects(self, folder: Path) -> None:
        with self._in_place.refilled_from(folder):
            load_objects(folder, self.objects, [folder / _AFTER_REPORT, self._own_part(folder)])
        self.passes.saved, self.passes.has_restored = self.restored_notes, True
        own_part = self._own_part(folder) if self._rank else folder
        self.loader_generators.read(own_part)
        self._gradients.restore(own_part)
        self.apply_own_settings()

    def apply_own_settings(self) -> None:
        """Call this once the optimizers and schedules have been restored, with the checkpoint's settings."""
        self.trainable_parts.restore()
        if self.has_another_config:
            self.settings.replace(self._restored_settings)
            self._constants.put_back()
            self.settings.compute_rates_again()

    def restore_random_state(self, folder: Path) -> None:
        # A rank without a part of its own finds its state in the top file.
        for path in (self._own_part(folder) / _RANDOM_STATE, folder / _RANDOM_STATE):
            if path.exists():
                states = json.loads(path.read_text())
                set_random_state(states[self._rank % len(states)])
                return

    @property
    def has_a_draft(self) -> bool:
        return self._draft is not None

    def draft(self, score: float, only_for_the_score: bool = False, is_needed: bool = False) -> None:
        """Write the objects as they are now, if a save is due. The other ranks may not report, so none takes part."""
        parent = self._job.checkpoints
        if self._rank or parent is None:
            return
        if self._ask(offered=is_needed, alone=True, only_for_the_score=only_for_the_score) is None:
            return
        began = time.monotonic()
        place = self._staging if isinstance(parent, Remote) else parent
        place.mkdir(parents=True, exist_ok=True)
        folder = TemporaryDirectory(prefix=".epoch-draft-", dir=place)  # A name that the search's sweep removes.
        local = {name: value for name, value in self.objects.items() if name not in self.collective}
        copy = self.write(Path(folder.name), states := states_of(local), local)
        if copy is None and sum(file.stat().st_size for file in os.scandir(folder.name)) <= SMALL_BYTES:
            copy = copied(states, [])
        rest, self._rest, shards = self._rest, None, sharded.checksum(self.collective)
        self._draft = _Draft(folder, score, time.monotonic() - began, shards, copy.get if copy else None, rest)
        self._link.tell(Drafted())

    def drop_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.folder.cleanup()

    def write(self, folder: Path, states: dict[str, Any], objects: dict[str, Any]) -> dict[str, Any] | None:
        """Into the top of the checkpoint that is being made: now, or later from a copy, which is returned."""
        if copy := self.background.copy(states):
            self._rest = partial(save_states, states=copy, objects=objects)
        else:
            save_states(folder, states, objects)
        return copy

    def save_objects(self, position: Position, is_complete: bool, is_the_last: bool = False) -> None:
        """Save at the end of a turn. Every rank must call this.

        Unless the state `is_complete`, it is saved only if it is a score's, or the last of the training.
        """
        draft, self._draft = self._draft, None
        if draft and draft.shards != sharded.checksum(self.collective):
            raise self._unsaved_score("changed between the report and the end of the turn", "report after training")
        self.can_restart = is_complete and self.passes.can_restart
        is_needed = draft is not None or is_the_last
        if self._ask(offered=is_needed, possible=self.can_restart or is_needed, position=position) is None:
            return
        states = states_of(self.objects)
        if self._rank:
            # Only rank 0 gets the unsharded states.
            own = {name: state for name, state in states.items() if not sharded.is_whole(self.objects[name])}
            self._add_own_part(own)
            return

        def write(folder: Path) -> None:
            drafted = {name: states.pop(name) for name in self.objects if draft and name not in self.collective}
            _move_files(draft, folder)
            save_states(folder / _AFTER_REPORT, drafted, self.objects, (draft and draft.copy) or saved_in(folder))
            (save_states if draft else self.write)(folder, states, self.objects)  # There is room for one copy.
            self._add_other_parts(folder)

        extendable = not (self.depends_on_length or has_a_schedule(self.objects))
        self._commit(position, write, draft.score if draft else None, draft, self.can_restart, extendable)

    def save_draft(self) -> None:
        """In mid-turn: keep the state of the score, though no restart can use it."""
        draft, self._draft = self._draft, None
        if draft and sharded.models_in(self.collective):
            fix = "report at the turn's own position, and keep the loop's iterator in no variable"
            raise self._unsaved_score("cannot be saved in mid-turn", fix)
        if draft and (position := self._ask(offered=True, alone=True)) is not None:
            self._commit(position, partial(_move_files, draft), draft.score, draft, resumable=False)

    def save_final(self, score: float) -> None:
        """After the loop, when the code may have changed the objects, as by loading their best weights."""
        if self.objects and self._job.ranks == 1 and (position := self._ask(is_final=True)) is not None:
            write = partial(save_states, states=states_of(self.objects), objects=self.objects)
            self._commit(position, write, score, resumable=False)

    def save_with(
        self, write: Writer | None, score: float | None, *, offered: bool = False, at: Position | None = None
    ) -> None:
        """Save in a format of the code's own, right after the report of `score`.

        If `offered`, `write` only copies what the code has written. Otherwise every rank must call this.
        """
        is_of_use = self.can_restart or score is not None
        position = self._ask(offered=offered, possible=write is not None and is_of_use, position=at)
        if position is None or write is None:
            return
        if self._rank == 0:
            whole = write if offered else partial(self._add_other_parts, first=write)
            self._commit(position, whole, score, resumable=self.can_restart)
        elif not offered:
            with TemporaryDirectory() as unused:  # The other ranks only take part in the collectives.
                write(Path(unused))
            self._add_own_part({})

    def _ask(self, *, offered: bool = False, possible: bool = True, **details: Any) -> Position | None:
        question = AskToSave(offered, possible and self._job.checkpoints is not None, **details)
        answer: SaveAnswer = self._link.ask(question)
        if answer.position is not None:
            self.background.wait()
            self.background.headroom = answer.headroom
        return answer.position

    def _commit(
        self,
        position: Position,
        write: Writer,
        score: float | None,
        draft: _Draft | None = None,
        resumable: bool = True,
        extendable: bool = False,
    ) -> None:
        parent, unit = self._job.checkpoints, self._job.axis.unit
        assert parent is not None

        def fill(folder: Path) -> None:
            write(folder)
            if not resumable:
                (folder / _NOT_RESUMABLE).touch()

        saved = partial(Saved, score=score, resumable=resumable, extendable=extendable)
        saved = partial(saved, draft_seconds=draft.seconds if draft else 0.0)
        if isinstance(parent, Remote):
            self._link.tell(saved(*parent.write_checkpoint(self._staging, position, fill, unit)))
            return
        folder, size = fill_checkpoint(parent, position, fill, unit)
        rest, self._rest = self._rest or (draft.rest if draft else None), None
        if not rest and size <= SMALL_BYTES:  # A large one would keep the supervisor from watching.
            self._link.tell(saved(folder, size, sealed_by="supervisor"))
        elif not rest and self.background.headroom is None:
            seal_checkpoint(folder, position)
            self._link.tell(saved(folder, size))
        else:
            self._link.tell(saved(folder, size, sealed_by="background", has_a_copy=bool(rest)))
            self.background.start(partial(self._complete, folder, position, rest))

    def _complete(self, folder: Path, position: Position, rest: Writer | None) -> None:
        """In the background."""
        try:
            outcome = Sealed(complete_checkpoint(folder, position, rest or (lambda folder: None)))
        except Exception as error:  # noqa: BLE001 - becomes the trial's incident
            outcome = Sealed(0, error if isinstance(error, OSError) else RuntimeError(str(error)))
        with suppress(StopTrial):  # The supervisor is gone, which the training thread sees too.
            self._link.tell(outcome)

    def _add_other_parts(self, folder: Path, first: Writer | None = None) -> None:
        """Rank 0's side: show the folder to the other ranks, and wait until they have written into it."""
        if first:
            first(folder)
        self._write_for_a_restart(folder)
        if self._job.ranks > 1:
            self._link.meet(folder)
            self._link.meet(folder)

    def _add_own_part(self, states: dict[str, Any]) -> None:
        """Another rank's side. All ranks are on one node, so it can compare its state with rank 0's files."""
        folder = self._link.meet()
        (own := self._own_part(folder)).mkdir()
        save_states(own, states, self.objects, saved_in(folder, folder / _AFTER_REPORT))
        self._write_for_a_restart(own)
        self._link.meet()

    @cached_property
    def _config(self) -> int:
        """A checksum that is the same in every process, which that of the pickle is not."""
        values = flatten(pickle.loads(self._job.config))
        text = repr(sorted(repr((name, value, getattr(value, "__dict__", None))) for name, value in values.items()))
        return zlib.crc32(re.sub(r" at 0x\w+", "", text).encode())

    def _write_for_a_restart(self, folder: Path) -> None:
        (folder / _RANDOM_STATE).write_text(json.dumps([random_state()]))
        self._in_place.write(folder)
        self.trainable_parts.write(folder)
        self._gradients.write(folder)
        self.loader_generators.write(folder)
        if any(notes := [self.settings.as_built, self._constants.as_built, self.notes()]):
            (folder / _NOTES).write_text(json.dumps([self._config, *notes]))

    def _own_part(self, folder: Path) -> Path:
        return folder / f"rank-{self._rank}"

    def _unsaved_score(self, problem: str, fix: str) -> TunekitError:
        names = ", ".join(f"`{name}`" for name in self.collective)
        message = f"the state that gave the score would be lost, as it takes all ranks to save {names}, which {problem}"
        return TunekitError(f"{message}; {fix}, or set `checkpoints: false`")


def _move_files(draft: _Draft | None, folder: Path) -> None:
    if draft:
        with draft.folder as source:
            for file in list(Path(source).iterdir()):
                file.rename(folder / file.name)
