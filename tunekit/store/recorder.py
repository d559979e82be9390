"""Record a search's events in its journal, and delete the checkpoints that it no longer needs.

Nothing else does either while a search runs, so the journal and the checkpoints on the disk always agree.
"""

import os
import sys
import threading
import uuid
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from tunekit.basics.secrets import by_reference, masked_text
from tunekit.basics.values import from_literal
from tunekit.experiment.settings import Checkpoints
from tunekit.model.events import (
    AttemptStarted,
    CheckpointRemoved,
    CheckpointSaved,
    Event,
    Incident,
    Reported,
    SearchCreated,
    SearchEnded,
    SearchStarted,
    State,
    TrialCreated,
    TrialEnded,
    Unit,
    Warned,
)
from tunekit.model.retention import surplus
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.checkpoints import remove_checkpoint
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import FORMAT, JournalWriter
from tunekit.store.remote import Place, Remote
from tunekit.store.storage import below_home, home_in_storage, listed_checkpoints, sweep_remote
from tunekit.system.background import BackgroundCalls, call_within
from tunekit.system.files import DISK
from tunekit.workspace.format3 import remove_aliases

_RESERVE_BYTES = 256 * 1024
_TIDY_SECONDS = 0.5
_SECONDS_TO_SWEEP = 30.0


class Recorder:
    """Appends events and keeps `record` current. Safe to call from several threads.

    A background thread syncs the journal and only then deletes checkpoints, so that after a power cut the
    journal never relies on one that is gone. If the disk fails, `failure` says how, and a small reserve
    is freed so that the search can still write down why it ended.
    """

    def __init__(self, folder: SearchFolder, keep: int) -> None:
        """Lock and replay the folder's journal, and delete the drafts and unlisted checkpoints that a kill has left.

        The `keep` best trials keep a checkpoint.
        """
        self.folder = folder
        self.record = SearchRecord()
        self.lock = threading.RLock()
        self.failure: OSError | None = None
        self._keep = keep
        self._journal = JournalWriter(folder.journal)
        for event in self._journal.earlier_events:
            self.record.apply(event)
        self._journal.earlier_events = []
        self.record.next_trial = self._journal.next_trial
        self._spared: set[str] = set()
        """These checkpoints are never retired."""
        if self.record.has_lost_lines:  # A lost line may have made any of them the best.
            self._spared = listed_checkpoints(self.record)
        self._holders = _with_checkpoints(self.record.trials)
        self._doomed: list[Place] = []
        """The checkpoints to delete once the journal, which says that they are removed, has been synced."""
        self._unsynced = False
        self._out_of_room = False
        self._closing = threading.Event()
        self._tidier = threading.Thread(target=self._keep_tidy, name="tunekit-tidy", daemon=True)
        self._tidier.start()
        try:
            # The storage is not swept yet. Until the search has started, it may belong to another copy of the search.
            self._sweep(folder.path)
            folder.reserve.write_bytes(os.urandom(_RESERVE_BYTES))
        except OSError as error:
            self._fail(error)
        if not self.record.uid:
            self.append(SearchCreated(FORMAT, uuid.uuid4().hex))

    @classmethod
    def start_search(
        cls, folder: SearchFolder, checkpoints: Checkpoints | None, experiment: dict[str, Any], versions: dict[str, str]
    ) -> "Recorder":
        """Open the journal, and record a start or a resume. With checkpoints off, earlier ones are all kept.

        At least as many trials keep a checkpoint as there will be finalists, since any of those may turn out to be the
        winner.
        """
        keep = sys.maxsize
        if checkpoints:
            finalists = (experiment.get("confirm") or {}).get("top", 0)
            keep = max(checkpoints.keep, finalists)
        recorder = cls(folder, keep)
        recorder.append(SearchStarted(experiment, versions, FORMAT))
        for removed in folder.cleaned_checkpoints(recorder.record):
            recorder.append(removed)
        return recorder

    def append(self, event: Event) -> None:
        """Write the event and apply it to `record`. It is dropped if the journal is closed or cannot be written."""
        with self.lock:
            self._complete(event)
            if self._closing.is_set() or not self._write(event):
                return
            self.record.apply(event)
            self._unsynced = True
            if isinstance(event, CheckpointSaved | TrialEnded | TrialCreated):
                trial = self.record.trials[event.trial]
                self._holders[event.trial] = trial
                if trial.is_final:  # It may have pushed any other trial out of the best.
                    self._retire_checkpoints(self._holders)
                else:
                    self._retire_checkpoints({trial.id: trial})

    def end_search(self, state: State, reason: str, message: str, spent: float | None = None) -> None:
        """Record the search's end, and close the journal. No trial may be running."""
        # An interrupt must be quick, so it leaves the storage to the next resume.
        if state != "interrupted" and not self.record.has_lost_lines:
            self._sweep_remote_storage()
        if spent is not None:
            spent = round(spent, 3)
        self.append(SearchEnded(state, reason, message, spent))
        self.close()

    def _sweep_remote_storage(self) -> None:
        """Delete the checkpoints that the journal does not list from a remote `storage`, or warn if that fails.

        Those are left by kills and by failed deletions. The journal is synced first, so that it never lists one that is
        gone.
        """
        home = home_in_storage(self.record)
        if not isinstance(home, Remote):
            return
        try:
            self._journal.sync()
            call_within(_SECONDS_TO_SWEEP, partial(sweep_remote, home, listed_checkpoints(self.record)))
        except OSError as error:
            self.append(Warned(None, "storage", f"old checkpoints may be left in {home}: {error}"))

    def close(self) -> None:
        """Sync and close the journal, delete unlisted checkpoints, and move trials' files out of abandoned sandboxes.

        A second call does nothing.
        """
        with self.lock:
            if self._closing.is_set():
                return
            self._closing.set()
        self._tidier.join(timeout=60)
        try:
            self._journal.sync()
            self._sweep(self.folder.path)
            home = home_in_storage(self.record)
            if isinstance(home, Path) and not self._out_of_room:
                self._sweep(home)
            unfinished = [trial for trial in self.record.trials.values() if not trial.is_final]
            for trial in unfinished:
                self.folder.workdir(trial.id).take_files_out()  # Its supervisor may have been killed.
            remove_aliases(self.folder.path)
            self.folder.reserve.unlink(missing_ok=True)
        finally:
            self._journal.close()

    def _complete(self, event: Event) -> None:
        """Fill in the event's epoch, and mask any secret in it, before it is written to the journal."""
        if isinstance(event, Reported | CheckpointSaved):
            event.epoch = self._epoch_of(event)
        elif isinstance(event, TrialCreated):
            _refer_to_secrets(event)
        elif isinstance(event, AttemptStarted):
            event.command = by_reference(event.command)
        elif isinstance(event, Incident | Warned | SearchEnded):
            self._mask_secrets(event)

    def _epoch_of(self, event: Reported | CheckpointSaved) -> int:
        """Return the epoch of the event's position. Under `steps`, that is the number of reports up to it."""
        trial = self.record.trials[event.trial]
        epoch = trial.epoch_at(event.position)
        if trial.unit == "step" and isinstance(event, Reported) and event.position > trial.position:
            return epoch + 1  # The record does not have this report yet.
        return epoch

    def _mask_secrets(self, event: Incident | Warned | SearchEnded) -> None:
        """Mask the secrets in the event's texts before it is recorded, so that no view of an error shows one."""
        for name in ("message", "fix", "stack", "log_tail", "signature"):
            if text := getattr(event, name, ""):
                setattr(event, name, masked_text(text, self.record.secrets))

    def _write(self, event: Event) -> bool:
        """Write the event to the journal, and tell whether that has worked.

        A failure frees the reserve, so there is a second try.
        """
        if self._out_of_room:
            return False
        for _ in range(2):
            try:
                with DISK.in_use():
                    self._journal.append(event)
            except OSError as error:
                self._fail(error)
            else:
                return True
        # Nothing may follow a lost event, or the journal would have a hole.
        self._out_of_room = True
        return False

    def _fail(self, error: OSError) -> None:
        """Keep the disk's first error, and free the reserve so that the search can still record why it ends."""
        self.failure = self.failure or error
        try:
            self.folder.reserve.unlink(missing_ok=True)
        except OSError:
            self._out_of_room = True

    def _retire_checkpoints(self, holders: dict[int, TrialRecord]) -> None:
        """Record the removal of these trials' surplus checkpoints, and queue those that no trial uses for deletion.

        They are deleted only after the journal has been synced, so that a power cut cannot leave it listing one that is
        gone.
        """
        for saved in list(surplus(self.record, holders, self._keep)):
            if below_home(saved.path) in self._spared:
                continue
            self.append(CheckpointRemoved(saved.trial, saved.path))
            if self._out_of_room or self._is_held(saved.path):
                continue
            if own := self._own_copy(saved.path):
                self._doomed.append(own)
        self._holders = _with_checkpoints(self._holders)

    def _is_held(self, checkpoint: str) -> bool:
        """Tell whether any trial still lists the checkpoint, as a fork does that shares its parent's."""
        held = chain.from_iterable(trial.checkpoints for trial in self._holders.values())
        return any(saved.path == checkpoint for saved in held)

    def _own_copy(self, checkpoint: str) -> Place | None:
        """Return the place at which this search may delete a checkpoint that its journal names, if there is one.

        The journal of a project that was copied with its storage still names the original's checkpoints. So an absolute
        path is never deleted as it stands, but is looked up in this search's own storage.
        """
        if not os.path.isabs(checkpoint):
            return self.folder.locate(checkpoint)
        home = home_in_storage(self.record)
        if isinstance(home, Path):
            return home / below_home(checkpoint)
        return None

    def _keep_tidy(self) -> None:
        """Until closing, sync the journal and then delete retired checkpoints. One that is in use is tried again."""
        while not self._closing.wait(_TIDY_SECONDS):
            with self.lock:
                doomed, self._doomed = self._doomed, []
                unsynced, self._unsynced = self._unsynced, False
            try:
                if unsynced:
                    self._journal.sync()
                in_use = [folder for folder in doomed if not self._remove(folder)]
            except OSError as error:
                self._fail(error)
            else:
                with self.lock:
                    self._doomed += in_use

    def _remove(self, checkpoint: Place) -> bool:
        """Delete a checkpoint, or queue that for a remote one. Return false if it is in use and must be tried again."""
        if isinstance(checkpoint, Path):
            return remove_checkpoint(checkpoint)
        self._remover.submit(partial(_remove_or_leave_to_the_sweep, checkpoint))
        return True

    @cached_property
    def _remover(self) -> BackgroundCalls:
        """The thread that deletes remote checkpoints, since a slow store must not hold up the journal."""
        name = "deleting old checkpoints from storage"
        return BackgroundCalls(name, lambda text: self.append(Warned(None, "storage", text)), patience=120.0)

    def _sweep(self, home: Path) -> None:
        """Delete what the journal does not list: drafts, and checkpoints that a kill left unrecorded."""
        listed = listed_checkpoints(self.record)
        found: list[Path] = []
        for unit in get_args(Unit):
            found += home.glob(f"trials/*/checkpoints/*{unit}-*")
        for entry in found:
            may_be_on_a_lost_line = self.record.has_lost_lines and entry not in self._doomed
            if below_home(str(entry)) not in listed and not may_be_on_a_lost_line:
                remove_checkpoint(entry)


def _with_checkpoints(trials: dict[int, TrialRecord]) -> dict[int, TrialRecord]:
    return {number: trial for number, trial in trials.items() if trial.checkpoints}


def _refer_to_secrets(created: TrialCreated) -> None:
    """Replace each secret in a new trial's config with a reference to it, so that the journal never has its value."""
    config = by_reference(created.config)
    if config == created.config:
        return
    created.config = config
    if created.literal:
        created.literal = repr(by_reference(from_literal(created.literal)))


def _remove_or_leave_to_the_sweep(checkpoint: Remote) -> None:
    """Delete a remote checkpoint. If that fails, the sweep at the search's end tries again."""
    with suppress(OSError):
        checkpoint.remove_checkpoint()
