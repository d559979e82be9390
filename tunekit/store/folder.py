"""Lay out a search folder, and lock it so that only one search uses it at a time."""

import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from tunekit.basics.errors import refusal
from tunekit.model.events import CheckpointRemoved
from tunekit.model.search_record import SearchRecord
from tunekit.store.journal import JournalReader
from tunekit.store.remote import Place, Remote, place
from tunekit.store.spool import Spool
from tunekit.system.files import FileLock, copy_entry, entries_below, has_locks
from tunekit.workspace.workdir import NOTES, Workdir


class SearchFolder:
    """Knows where each file of a search lies, and who holds the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal.jsonl"
        self.lock = path / "search.lock"
        self.live = path / "live.json"
        self.stop_request = path / "stop"
        self.requests = path / ".requests"
        self.workers = path / ".workers"
        self.launches = path / "launches"
        self.launch_status = self.launches / "status.json"
        self.tracking = path / "mlflow.json"
        self.sync_lock = path / ".mlflow.lock"
        self.driver_log = path / "driver.log"
        self.reserve = path / ".reserve"

    def code(self, version: str) -> Path:
        """Return the folder in which this version of the code is stored."""
        return self.path / "code" / version

    def permit(self, launch: str) -> Path:
        """Return the file that lets a launched worker stay. The search removes it to dismiss that worker."""
        return self.workers / f"{launch}.permit"

    def trial(self, trial: int) -> Path:
        return self.path / "trials" / str(trial)

    def log(self, trial: int) -> Path:
        return self.trial(trial) / "output.log"

    def files(self, trial: int) -> Path:
        """Return the folder that training code knows as `trial.dir`."""
        return self.trial(trial) / "files"

    def workdir(self, trial: int) -> Workdir:
        return Workdir(self.trial(trial))

    def make_the_folders_of(self, trial: int) -> None:
        """Create those that an ended trial has left empty, so that `dir` and `workdir` of its result can be opened."""
        for folder in self.files(trial), self.workdir(trial).path:
            with suppress(OSError):  # They hold nothing, so a full disk need not fail the trial over them.
                folder.mkdir(parents=True, exist_ok=True)

    def made_by(self, trial: int) -> list[Path]:
        """Return the files that the trial has made, in `trial.dir` and in its working folder.

        For a program, these files are its checkpoint.
        """
        in_its_dir = map(Path, entries_below(self.files(trial)))
        workdir = self.workdir(trial)
        return [*filter(Path.is_file, in_its_dir), *workdir.made(), *workdir.made_above()]

    def entries_of(self, trial: int) -> dict[str, Path]:
        """Map all that a restart needs of the trial's files, by its place in the trial's folder, to where it is now.

        This is what travels to and from a node that cannot see the search folder.
        """
        folder, workdir = self.trial(trial), self.workdir(trial)
        places = {Path(entry.path): Path(entry.path) for entry in entries_below(self.files(trial))}
        places |= {workdir.place_of(name): path for name, path in workdir.entries().items()}
        if (folder / NOTES).exists():
            places[folder / NOTES] = folder / NOTES
        return {str(place.relative_to(folder)): path for place, path in places.items()}

    def cleaned(self, trial: int) -> Path:
        """Return the file with which `tunekit clean` marks a trial, since it does not write to the journal."""
        return self.trial(trial) / "cleaned"

    def cleaned_checkpoints(self, record: SearchRecord) -> list[CheckpointRemoved]:
        """Return an event for each checkpoint that `tunekit clean` has deleted, and that the record still lists.

        That command does not write to the journal, so without these events a deleted checkpoint would still be offered.
        """
        removed = []
        for trial in record.trials.values():
            if not (trial.checkpoints and self.cleaned(trial.id).exists()):
                continue
            for saved in trial.checkpoints:
                lies_in_this_folder = saved.path.startswith("trials/")
                if lies_in_this_folder and not (self.path / saved.path).exists():
                    removed.append(CheckpointRemoved(trial.id, saved.path))
        return removed

    def spool(self, trial: int) -> Spool:
        """Return the spool in which the trial's own MLflow calls wait to be sent."""
        return Spool(self.trial(trial) / "mlflow")

    def locate(self, recorded: str) -> Place:
        """Return where a checkpoint is now, given its path in the journal."""
        found = place(recorded, self.path)
        if isinstance(found, Remote) or not Path(recorded).is_absolute() or os.path.exists(found):
            return found
        return self._after_a_move(found)

    def _after_a_move(self, missing: Path) -> Path:
        """Look for a missing checkpoint near this folder, since a `storage` folder may have moved along with it.

        At least the path's last five parts must fit. They name the search, so no other search's checkpoint does.
        """
        tails = [missing.parts[start:] for start in range(1, len(missing.parts) - 4)]
        for parent in self.path.parents:
            for tail in tails:
                moved = parent.joinpath(*tail)
                if os.path.exists(moved):
                    return moved
        return missing

    def as_recorded(self, checkpoint: Place) -> str:
        """Return a checkpoint's path for the journal. One in this folder is relative, so that the folder can move."""
        if isinstance(checkpoint, Path) and checkpoint.is_relative_to(self.path):
            return os.path.relpath(checkpoint, self.path)
        return str(checkpoint)

    def copy_files(self, parent: int, fork: int) -> None:
        """Give a fork a copy of its parent's files, unless it has got one already.

        This must happen before either goes on, so that the files belong to the checkpoint from which the fork starts.
        """
        done = self.trial(fork) / ".copied"
        if done.exists():
            return
        self.workdir(parent).take_files_out()  # A kill may have left its sandbox.
        self.workdir(parent).copy_to(self.workdir(fork))
        for entry in entries_below(self.files(parent)):
            copy_entry(Path(entry.path), self.files(fork) / os.path.relpath(entry.path, self.files(parent)))
        done.touch()

    def lend_files(self, trial: int) -> Path:
        """Return a new link to the trial's files. Once it is taken back, a lost node cannot write through it."""
        self.files(trial).mkdir(parents=True, exist_ok=True)
        link = self.trial(trial) / f".files-{secrets.token_hex(3)}"
        link.symlink_to(self.files(trial).name)
        return link

    def take_back_files(self, trial: int) -> None:
        """Remove the links that `lend_files` has made, so that no earlier attempt can write to the trial's files."""
        for link in self.trial(trial).glob(".files-*"):
            if link.is_symlink():
                link.unlink()

    @property
    def is_held(self) -> bool:
        """Whether a live process holds the folder's lock, which means that a search is running in it."""
        return FileLock.is_held(self.lock)

    def holder(self) -> str:
        """Describe, for a message, the process that holds the folder.

        The lock is taken before its file is written, so for a moment that may be empty.
        """
        try:
            holder = json.loads(self.lock.read_text())
            return f"process {holder['pid']} on {holder['host']}, since {holder['since']}"
        except (OSError, ValueError):
            return "a process that is just starting"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take the folder for one search. If that never begins, what was created for it is removed."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = self._take()
        try:
            yield
        finally:
            with suppress(OSError):  # It holds something else by now, so it stays.
                self.stop_request.unlink(missing_ok=True)
                has_begun = self.journal.exists() or self.driver_log.exists()
                if not has_begun:
                    self._remove_all_traces(created)
            lock.release()

    def _remove_all_traces(self, created: list[Path]) -> None:
        """Remove the locks and the stored code of a search that never began, and the folders `created` for it."""
        self.lock.unlink(missing_ok=True)
        self.sync_lock.unlink(missing_ok=True)
        shutil.rmtree(self.code(""), ignore_errors=True)
        for folder in created:
            folder.rmdir()

    def _take(self) -> FileLock:
        """Lock the folder, write who holds it into the lock's file, and delete the requests to an earlier search.

        Refuse the search if another one holds the folder, or if that cannot be written to.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.refuse_other_files()
            refuse_a_disk_without_locks(self.path)
            # The wait outlasts a reader that is only checking for the lock.
            lock = FileLock.acquire(self.lock, seconds=1.0)
            if lock is None:
                message = f"a search is already running in {self.path}: {self.holder()}"
                raise refusal(message, "wait for it, end it with `tunekit stop`, or give another output")
            holder = {"pid": os.getpid(), "host": socket.gethostname(), "since": time.strftime("%F %T")}
            self.lock.write_text(json.dumps(holder))
            self.stop_request.unlink(missing_ok=True)
            shutil.rmtree(self.requests, ignore_errors=True)  # Their senders are gone.
        except OSError as error:
            message = f"cannot write to {self.path}: {error.strerror}"
            raise refusal(message, "choose another folder, or make room", ("output",)) from None
        return lock

    def refuse_other_files(self) -> None:
        """Refuse a folder that has visible files and is no search, so that no search mixes with the user's files."""
        is_a_search = self.journal.exists() or self.lock.exists()
        if not is_a_search and any(self.path.glob("[!.]*")):
            message = f"{self.path} already holds files that are not a search"
            raise refusal(message, "choose a new or empty folder", ("output",))

    def move_aside(self) -> Path:
        """Rename the folder to the first free `<name>.<n>`.

        This makes room for a fresh search without deleting the earlier one.
        """
        number = 1
        while (target := self.path.with_name(f"{self.path.name}.{number}")).exists():
            number += 1
        return self.path.rename(target)

    def read(self) -> SearchRecord:
        """Build the search's record from its journal. If it seems to run and has no holder, its driver has died."""
        held = self.is_held
        record = SearchRecord()
        for event in JournalReader(self.journal).read(is_at_rest=not held):
            record.apply(event)
        for removed in self.cleaned_checkpoints(record):
            record.trials[removed.trial].apply(removed)
        # The lock is tested again, as a search may have started while the journal was being read.
        if record.state == "running" and not held and not self.is_held:
            record.note_driver_death()
        return record


def refuse_a_disk_without_locks(folder: Path) -> None:
    """Refuse a disk on which nothing would keep two searches from writing to one journal."""
    if not has_locks(folder):
        fix = "choose a folder on another disk (`storage` may stay on this one), or have it mounted with `flock`"
        raise refusal(f"the disk of {folder} has no flock, which keeps a second search out", fix, ("output",))


def pickle_file(files: Path, name: str) -> Path:
    """Return the file among a trial's `files` for an Optuna objective's object that the journal has only as text."""
    return files / f"{quote(name, safe='')}.pickle"
