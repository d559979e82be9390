"""The one owner of a search's journal and of its checkpoints' lives."""

import os
import sys
import threading
import uuid
from contextlib import suppress
from functools import cached_property, partial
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
        # A lost line may have made any of these the best.
        self._spared = listed_checkpoints(self.record) if self.record.has_lost_lines else set()
        self._holders = {number: trial for number, trial in self.record.trials.items() if trial.checkpoints}
        self._doomed: list[Place] = []
        self._unsynced = self._out_of_room = False
        self._closing = threading.Event()
        self._tidier = threading.Thread(target=self._keep_tidy, name="tunekit-tidy", daemon=True)
        self._tidier.start()
        try:
            # Not yet the storage: until the search has started, that may be another copy's.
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
        """Open the journal, and record a start or a resume. With checkpoints off, earlier ones are all kept."""
        finalists = (experiment.get("confirm") or {}).get("top", 0)
        recorder = cls(folder, max(checkpoints.keep, finalists) if checkpoints else sys.maxsize)
        recorder.append(SearchStarted(experiment, versions, FORMAT))
        for removed in folder.cleaned_checkpoints(recorder.record):
            recorder.append(removed)
        return recorder

    def append(self, event: Event) -> None:
        with self.lock:
            self._complete(event)
            if self._closing.is_set() or not self._write(event):
                return
            self.record.apply(event)
            self._unsynced = True
            if isinstance(event, CheckpointSaved | TrialEnded | TrialCreated):
                holder = self._holders[event.trial] = self.record.trials[event.trial]
                self._retire_checkpoints(self._holders if holder.is_final else {holder.id: holder})

    def end_search(self, state: State, reason: str, message: str, spent: float | None = None) -> None:
        """Record the search's end, and close the journal. No trial may be running."""
        # An interrupt must be quick, so it leaves the storage to the next resume.
        may_sweep = state != "interrupted" and not self.record.has_lost_lines
        if may_sweep and isinstance(home := home_in_storage(self.record), Remote):
            try:
                self._journal.sync()
                call_within(_SECONDS_TO_SWEEP, partial(sweep_remote, home, listed_checkpoints(self.record)))
            except OSError as error:
                self.append(Warned(None, "storage", f"old checkpoints may be left in {home}: {error}"))
        self.append(SearchEnded(state, reason, message, spent and round(spent, 3)))
        self.close()

    def close(self) -> None:
        with self.lock:
            if self._closing.is_set():
                return
            self._closing.set()
        self._tidier.join(timeout=60)
        try:
            self._journal.sync()
            self._sweep(self.folder.path)
            if not self._out_of_room and isinstance(home := home_in_storage(self.record), Path):
                self._sweep(home)
            unfinished = [trial for trial in self.record.trials.values() if not trial.is_final]
            for trial in unfinished:
                self.folder.workdir(trial.id).take_files_out()  # Its supervisor may have been killed.
            remove_aliases(self.folder.path)
            self.folder.reserve.unlink(missing_ok=True)
        finally:
            self._journal.close()

    def _complete(self, event: Event) -> None:
        if isinstance(event, Reported | CheckpointSaved):
            trial = self.record.trials[event.trial]
            is_one_more = trial.unit == "step" and isinstance(event, Reported) and event.position > trial.position
            event.epoch = trial.epoch_at(event.position) + is_one_more
        elif isinstance(event, TrialCreated) and (config := by_reference(event.config)) != event.config:
            event.config, event.literal = config, event.literal and repr(by_reference(from_literal(event.literal)))
        elif isinstance(event, AttemptStarted):
            event.command = by_reference(event.command)
        elif isinstance(event, Incident | Warned | SearchEnded):  # Here, so that no view of an error shows a secret.
            for name in ("message", "fix", "stack", "log_tail", "signature"):
                if text := getattr(event, name, ""):
                    setattr(event, name, masked_text(text, self.record.secrets))

    def _write(self, event: Event) -> bool:
        for _ in range(0 if self._out_of_room else 2):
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
        self.failure = self.failure or error
        try:
            self.folder.reserve.unlink(missing_ok=True)
        except OSError:
            self._out_of_room = True

    def _retire_checkpoints(self, holders: dict[int, TrialRecord]) -> None:
        for saved in list(surplus(self.record, holders, self._keep)):
            if below_home(saved.path) in self._spared:
                continue
            self.append(CheckpointRemoved(saved.trial, saved.path))
            # A fork shares its parent's.
            is_held = any(other.path == saved.path for each in self._holders.values() for other in each.checkpoints)
            if not (self._out_of_room or is_held) and (own := self._own_copy(saved.path)):
                self._doomed.append(own)
        self._holders = {number: trial for number, trial in self._holders.items() if trial.checkpoints}

    def _own_copy(self, checkpoint: str) -> Place | None:
        """The journal of a project that was copied with its storage still names the original's checkpoints."""
        if not os.path.isabs(checkpoint):
            return self.folder.locate(checkpoint)
        home = home_in_storage(self.record)
        return home / below_home(checkpoint) if isinstance(home, Path) else None

    def _keep_tidy(self) -> None:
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
        if isinstance(checkpoint, Path):
            return remove_checkpoint(checkpoint)
        self._remover.submit(partial(_remove_or_leave_to_the_sweep, checkpoint))
        return True

    @cached_property
    def _remover(self) -> BackgroundCalls:
        """A slow store must not hold up the journal."""
        name = "deleting old checkpoints from storage"
        return BackgroundCalls(name, lambda text: self.append(Warned(None, "storage", text)), patience=120.0)

    def _sweep(self, home: Path) -> None:
        """Delete what the journal does not list: drafts, and checkpoints that a kill left unrecorded."""
        listed = listed_checkpoints(self.record)
        for entry in [found for unit in get_args(Unit) for found in home.glob(f"trials/*/checkpoints/*{unit}-*")]:
            may_be_on_a_lost_line = self.record.has_lost_lines and entry not in self._doomed
            if below_home(str(entry)) not in listed and not may_be_on_a_lost_line:
                remove_checkpoint(entry)


def _remove_or_leave_to_the_sweep(checkpoint: Remote) -> None:
    with suppress(OSError):
        checkpoint.remove_checkpoint()
