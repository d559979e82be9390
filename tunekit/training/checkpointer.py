"""Save and restore the checkpoints of one attempt. The supervisor decides when a save is due.

A checkpoint serves two needs. Whoever loads the best one wants the state that gave its score, and a restart
wants each rank's state at the end of the loop's turn, after work such as `scheduler.step()`. So rank 0 writes the
objects into a draft at the report of the score. At the end of the turn the draft becomes the checkpoint, and subfolders
add what differs from it: `after-report` for rank 0, and on top of that `rank-<n>` for each other rank.
A large draft is only a copy in memory, which is written last, while the training goes on.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.model.events import Position
from tunekit.protocol.attempt import AskToSave, Drafted, Loading, Replaced, Resumed, SaveAnswer, Saved, Sealed
from tunekit.store.checkpoints import (
    CheckpointError,
    complete_checkpoint,
    discard_checkpoint,
    fill_checkpoint,
    open_checkpoint,
    seal_checkpoint,
)
from tunekit.store.remote import Place, Remote
from tunekit.training.background_save import SMALL_BYTES, BackgroundSave
from tunekit.training.link import Link, StopTrial
from tunekit.training.state import sharded
from tunekit.training.state.loaders import Allow
from tunekit.training.state.objects import has_a_schedule, load_objects, save_states, saved_in, states_of
from tunekit.training.state.open_passes import OpenPasses
from tunekit.training.state.restart_state import RestartState, rank_folder
from tunekit.training.state.snapshots import copied

Writer = Callable[[Path], object]
"""A function that writes into a checkpoint's folder, or loads from it."""

_AFTER_REPORT = "after-report"
_NOT_RESUMABLE = ".not-resumable"


@dataclass(frozen=True)
class _Draft:
    """The objects as they were at the report of a score, until the end of the turn makes a checkpoint of them."""

    folder: TemporaryDirectory[str]
    score: float
    seconds: float
    """The time that it took to make."""
    checksum_of_shards: int
    """Rank 0 cannot save a sharded model alone. This checksum shows later whether such a model has changed."""
    copy: dict[str, Any] | None
    """The states in memory, if they are small and so slow to read back, or if they are not written yet."""
    unwritten: Writer | None
    """Writes the files that are left to the background."""

    def move_to(self, checkpoint: Path) -> None:
        with self.folder as source:
            for file in list(Path(source).iterdir()):
                file.rename(checkpoint / file.name)


class Checkpointer:
    def __init__(self, link: Link, passes: OpenPasses, allow: Allow) -> None:
        self.background = BackgroundSave(allow)
        self.restart_state = RestartState(link.job, link.rank, passes)
        self.passes = passes
        self.objects: dict[str, Any] = {}
        self.collective: dict[str, Any] = {}
        """The objects whose state all ranks must take together."""
        self.depends_on_length = bool(link.job.code.command and link.job.code.command.takes_the_length)
        """Whether a longer training might not pass through the same states."""
        self.can_restart = True
        """Whether a restart could go on exactly from the present state. If not, only a score's state is saved."""
        self._link, self._job, self._rank = link, link.job, link.rank
        self._staging = link.job.staging or link.folder.path
        self._draft: _Draft | None = None
        self._unwritten: Writer | None = None
        """Writes the states that `write_now_or_later` has left to the background."""
        self._is_the_latest_resumable = False
        """Whether a restart could go on from the latest checkpoint."""

    def track(self, objects: dict[str, Any]) -> None:
        """Make these the objects that every checkpoint holds, and find those that need all ranks to save.

        Call this before `resume`, since it also records how they were built.
        """
        self.objects = sharded.with_unsharded_views(objects)
        self.restart_state.track(objects)
        self.collective = {name: value for name, value in self.objects.items() if sharded.is_collective(value)}

    # Restoring

    def resume(self, load: Writer | None = None) -> Position:
        """Restore the newest usable checkpoint, and return its position, or 0 if there is none.

        With `load`, that function reads the checkpoint's folder. Otherwise the tracked objects are loaded.
        """
        position: Position = 0
        if load or self.objects:
            position = self._restore_the_newest(load or self._load_objects)
        self._link.tell(Resumed(position))
        return position

    def _restore_the_newest(self, load: Writer) -> Position:
        """Load the first checkpoint that is usable, and return its position, or 0 to start over.

        The watchdog is told, as loading may be slow. The random state comes last, since loading may draw random
        numbers.
        """
        for position, place in self._job.resume_from:
            self._link.tell(Loading())
            folder = self._open_for_a_restart(place)
            if folder is not None:
                self.restart_state.read(folder)
                load(folder)
                self.restart_state.restore_random_state(folder)
                return position
        return 0

    def _open_for_a_restart(self, place: Place) -> Path | None:
        """Return the checkpoint's local folder, or `None` if it is damaged or holds only the state of a score."""
        try:
            folder = place.fetch_checkpoint(self._staging) if isinstance(place, Remote) else place
            # The lock is kept for the life of the process, as the code may read the folder at any time.
            self._lock = open_checkpoint(folder)
        except CheckpointError as error:
            self._link.notice("damaged_checkpoint", f"{error}; going back to an earlier one")
            return None
        if (folder / _NOT_RESUMABLE).exists():
            self._lock.release()
            return None
        return folder

    def _load_objects(self, folder: Path) -> None:
        """Load the objects as this rank had them at the end of the turn."""
        with self.restart_state.restoring_objects(folder):
            load_objects(folder, self.objects, [folder / _AFTER_REPORT, rank_folder(folder, self._rank)])

    # Drafting, at the report of a score

    @property
    def has_a_draft(self) -> bool:
        return self._draft is not None

    def draft(self, score: float, only_for_the_score: bool = False, is_needed: bool = False) -> None:
        """Write the objects as they are now into a draft, if a save is due or `is_needed`.

        Only rank 0 does so, as the other ranks may not report. `only_for_the_score` says that no restart could use it.
        """
        if self._rank or self._job.checkpoints is None:
            return
        if self._ask_to_save(score, offered=is_needed, alone=True, only_for_the_score=only_for_the_score) is None:
            return
        began = time.monotonic()
        folder = self._new_draft_folder(self._job.checkpoints)
        copy = self._write_the_draft(Path(folder.name))
        unwritten, self._unwritten = self._unwritten, None
        checksum = sharded.checksum(self.collective)
        self._draft = _Draft(folder, score, time.monotonic() - began, checksum, copy, unwritten)
        self._link.tell(Drafted())

    def drop_draft(self) -> None:
        """Delete any draft. This is for when its objects have turned out not to be the state that gave the score."""
        draft, self._draft = self._draft, None
        if draft:
            draft.folder.cleanup()

    def _new_draft_folder(self, checkpoints: Place) -> TemporaryDirectory[str]:
        """Make it where the checkpoint will be made, so that its files can be renamed into that."""
        parent = self._staging if isinstance(checkpoints, Remote) else checkpoints
        parent.mkdir(parents=True, exist_ok=True)
        # The search removes folders with this prefix, should the attempt die and leave one behind.
        return TemporaryDirectory(prefix=".epoch-draft-", dir=parent)

    def _write_the_draft(self, folder: Path) -> dict[str, Any] | None:
        """Write the objects that rank 0 can save alone, and return a copy of their states if one is kept.

        The end of the turn compares its states with that copy, which is quicker than reading the files back.
        """
        objects = {name: value for name, value in self.objects.items() if name not in self.collective}
        states = states_of(objects)
        copy = self.write_now_or_later(folder, states, objects)
        if copy is None and sum(file.stat().st_size for file in os.scandir(folder)) <= SMALL_BYTES:
            copy = copied(states, [])
        return copy

    # Saving

    def save_objects(self, position: Position, is_complete: bool, is_the_last: bool = False) -> None:
        """Save the tracked objects at the end of a turn, if a save is due. Every rank must call this.

        `is_complete` says that they hold all that a restart needs. If they do not, they are saved only as the state
        of a score, or as the last state of the training.
        """
        draft, self._draft = self._draft, None
        if draft and draft.checksum_of_shards != sharded.checksum(self.collective):
            raise self._lost_score("changed between the report and the end of the turn", "report after training")
        self.can_restart = is_complete and self.passes.can_restart
        is_needed = draft is not None or is_the_last
        if self._ask_to_save(offered=is_needed, possible=self.can_restart or is_needed, position=position) is None:
            return
        states = states_of(self.objects)
        if self._rank:
            self._add_own_part(self._without_unsharded(states))
            return
        write = partial(self._write_the_turn, states=states, draft=draft)
        score = draft.score if draft else None
        is_extendable = not (self.depends_on_length or has_a_schedule(self.objects))
        self._commit(position, write, score, draft, resumable=self.can_restart, extendable=is_extendable)

    def save_draft(self) -> None:
        """Make a checkpoint of the draft in mid-turn. It keeps the state of the score, though no restart can use it."""
        draft, self._draft = self._draft, None
        if draft is None:
            return
        if sharded.models_in(self.collective):
            fix = "report at the turn's own position, and keep the loop's iterator in no variable"
            raise self._lost_score("cannot be saved in mid-turn", fix)
        position = self._ask_to_save(offered=True, alone=True)
        if position is not None:
            self._commit(position, draft.move_to, draft.score, draft, resumable=False)

    def save_final(self, score: float) -> None:
        """Save the state behind a score from after the loop, as when the code has loaded its best weights again.

        It is not done with several ranks, since saving takes them all, and only one may have made this report.
        """
        if not self.objects or self._job.ranks > 1:
            return
        position = self._ask_to_save(is_final=True)
        if position is not None:
            write = partial(save_states, states=states_of(self.objects), objects=self.objects)
            self._commit(position, write, score, resumable=False)

    def save_with(
        self, write: Writer | None, score: float | None, *, offered: bool = False, at: Position | None = None
    ) -> None:
        """Save in a format of the code's own, right after the report of `score`, if a save is due.

        If `offered`, `write` only copies what the code has written. Otherwise every rank must call this.
        """
        is_of_use = self.can_restart or score is not None
        position = self._ask_to_save(score, offered=offered, possible=write is not None and is_of_use, position=at)
        if position is None or write is None:
            return
        if not offered:
            self._save_on_all_ranks(position, write, score)
        elif self._rank == 0:
            self._commit(position, write, score, resumable=self.can_restart)

    def write_now_or_later(
        self, folder: Path, states: dict[str, Any], objects: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Write the states into the top of the checkpoint that is being made, and return `None`.

        Large states are only copied, if there is room. The copy is returned, and the background writes it later.
        """
        copy = self.background.copy(states)
        if copy:
            self._unwritten = partial(save_states, states=copy, objects=objects)
        else:
            save_states(folder, states, objects)
        return copy

    def _ask_to_save(
        self, score: float | None = None, *, offered: bool = False, possible: bool = True, **details: Any
    ) -> Position | None:
        """Return the position for which the supervisor wants a checkpoint, or `None` if it wants none.

        `score` is given if the state that is about to be taken gave it. The other arguments are fields of `AskToSave`.
        """
        question = AskToSave(offered, possible and self._job.checkpoints is not None, **details)
        answer: SaveAnswer = self._link.ask(question)
        if answer.position is None:
            return None
        if answer.headroom is None:  # This state is written in place, and the earlier ones come first.
            self.background.wait()
        # A place to restart from is not given up for a state that no restart could use.
        loses_a_restart = self._is_the_latest_resumable and (question.only_for_the_score or not self.can_restart)
        self.background.may_replace = answer.may_replace and score is not None and not loses_a_restart
        self.background.headroom = answer.headroom
        return answer.position

    def _write_the_turn(self, folder: Path, states: dict[str, Any], draft: _Draft | None) -> None:
        """Fill a checkpoint with the states at the end of a turn. This is rank 0's side."""
        if draft:
            self._write_on_top_of(draft, folder, states)
        else:
            self.write_now_or_later(folder, states, self.objects)
        self._add_all_parts(folder)

    def _write_on_top_of(self, draft: _Draft, folder: Path, states: dict[str, Any]) -> None:
        """Move the draft into the checkpoint, and add what has changed since and what the draft could not hold."""
        drafted = {name: state for name, state in states.items() if name not in self.collective}
        collective = {name: state for name, state in states.items() if name in self.collective}
        draft.move_to(folder)
        at_the_report = draft.copy.get if draft.copy else saved_in(folder)
        save_states(folder / _AFTER_REPORT, drafted, self.objects, base=at_the_report)
        # These are written at once, as a checkpoint has only one copy in memory, which the draft may have.
        save_states(folder, collective, self.objects)

    def _save_on_all_ranks(self, position: Position, write: Writer, score: float | None) -> None:
        """Call `write` on every rank, as it may make collective calls. Only rank 0's files are kept."""
        if self._rank:
            with TemporaryDirectory() as unused:
                write(Path(unused))
            self._add_own_part({})
            return

        def write_with_all_parts(folder: Path) -> None:
            write(folder)
            self._add_all_parts(folder)

        self._commit(position, write_with_all_parts, score, resumable=self.can_restart)

    def _add_all_parts(self, folder: Path) -> None:
        """Add rank 0's restart state to the checkpoint, and let each other rank add its part."""
        self.restart_state.write(folder)
        if self._job.ranks > 1:
            self._link.meet(folder)  # The others learn the folder here.
            self._link.meet(folder)  # They have written their parts when they come here.

    def _add_own_part(self, states: dict[str, Any]) -> None:
        """Add to rank 0's checkpoint what differs on this other rank. All ranks share a node, and so its files."""
        checkpoint = self._link.meet()
        own = rank_folder(checkpoint, self._rank)
        own.mkdir()
        save_states(own, states, self.objects, base=saved_in(checkpoint, checkpoint / _AFTER_REPORT))
        self.restart_state.write(own)
        self._link.meet()

    def _without_unsharded(self, states: dict[str, Any]) -> dict[str, Any]:
        """Leave out the states that were gathered from all ranks, as only rank 0 has received them."""
        return {name: state for name, state in states.items() if not sharded.is_unsharded_view(self.objects[name])}

    def _commit(
        self,
        position: Position,
        write: Writer,
        score: float | None,
        draft: _Draft | None = None,
        resumable: bool = True,
        extendable: bool = False,
    ) -> None:
        """Make a checkpoint, let `write` fill it, and tell the supervisor of it in a `Saved` message."""
        checkpoints, unit = self._job.checkpoints, self._job.axis.unit
        assert checkpoints is not None

        def fill(folder: Path) -> None:
            write(folder)
            if not resumable:
                (folder / _NOT_RESUMABLE).touch()

        draft_seconds = draft.seconds if draft else 0.0
        saved = partial(Saved, score=score, draft_seconds=draft_seconds, resumable=resumable, extendable=extendable)
        if isinstance(checkpoints, Remote):
            place, size = checkpoints.write_checkpoint(self._staging, position, fill, unit)
            self._link.tell(saved(place, size))
            return
        folder, size = fill_checkpoint(checkpoints, position, fill, unit)
        unwritten, self._unwritten = self._unwritten, None
        if draft and unwritten is None:
            unwritten = draft.unwritten
        self._is_the_latest_resumable = resumable
        self._have_it_sealed(folder, position, saved(folder, size), unwritten)

    def _have_it_sealed(self, folder: Path, position: Position, saved: Saved, unwritten: Writer | None) -> None:
        """Choose who syncs a local checkpoint to the disk, so that the training waits as little as possible.

        The supervisor seals a small one. A large one would keep it from watching, so a thread here seals that.
        """
        is_written = unwritten is None
        if is_written:
            self.background.wait()  # Checkpoints are recorded in order, and only a copy can wait for its turn.
        if is_written and saved.size <= SMALL_BYTES:
            self._link.tell(replace(saved, sealed_by="supervisor"))
        elif is_written and self.background.headroom is None:  # Nothing may be left to the background.
            seal_checkpoint(folder, position)
            self._link.tell(saved)
        else:
            self._link.tell(replace(saved, sealed_by="background", has_a_copy=not is_written))
            complete = partial(self._complete_in_the_background, folder, position, unwritten)
            self.background.start(complete, partial(self._discard, folder), has_a_copy=not is_written)

    def _discard(self, folder: Path) -> None:
        """Give up the checkpoint whose copy was waiting, as a newer state takes its place."""
        self._link.tell(Replaced())
        discard_checkpoint(folder)

    def _complete_in_the_background(self, folder: Path, position: Position, unwritten: Writer | None) -> None:
        """Write what the checkpoint still lacks, seal it, and tell the supervisor its size or the error."""
        try:
            outcome = Sealed(complete_checkpoint(folder, position, unwritten or _write_nothing))
        except OSError as error:
            outcome = Sealed(0, error)
        except Exception as error:  # noqa: BLE001 - it becomes the trial's incident
            outcome = Sealed(0, RuntimeError(str(error)))  # The supervisor may be unable to unpickle the original.
        with suppress(StopTrial):  # The supervisor is gone, which the training thread sees too.
            self._link.tell(outcome)

    def _lost_score(self, problem: str, fix: str) -> TunekitError:
        """Return the error for a score whose state cannot be kept, because some objects need all ranks to save."""
        names = ", ".join(f"`{name}`" for name in self.collective)
        message = f"the state that gave the score would be lost, as it takes all ranks to save {names}, which {problem}"
        return TunekitError(f"{message}; {fix}, or set `checkpoints: false`")


def _write_nothing(folder: Path) -> None:
    pass
