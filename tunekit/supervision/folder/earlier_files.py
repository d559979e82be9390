"""The files of a trial's earlier attempts: a restart goes on from them, or they are set aside."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import Code
from tunekit.reports.counter import counts_in
from tunekit.store.folder import SearchFolder
from tunekit.system.files import copy_entry, move_into
from tunekit.workspace.format3 import MIRROR
from tunekit.workspace.namespace import seen_from_outside
from tunekit.workspace.read_watch import ReadWatch
from tunekit.workspace.workdir import ABOVE, NOTES, WORK

_LOG = re.compile(r"\.(log|csv|jsonl)$|tfevents")


class EarlierFiles:
    def __init__(self, folder: SearchFolder, record: TrialRecord) -> None:
        self.kept: dict[Path, int] = {}
        """What a program had made before this attempt, with the times."""
        self._folder, self._record = folder, record
        self._watch = ReadWatch({})
        self._holder: int | None = None

    def take_stock(self, code: Code) -> None:
        """Set aside what no attempt can go on from, and note a program's other files, to see which it uses."""
        record, command, folder = self._record, code.command, self._folder
        # An attempt that began as the driver died can have left files, and no line in the journal.
        are_stale = record.has_stale_files or not (record.attempts or record.start)
        are_stale |= record.has_unsaved_state and not record.restart_points
        self.kept = {}
        if not (are_stale or (command and record.attempts)):
            return
        files = folder.made_by(record.id)
        has_saved = record.position and any(not _LOG.search(file.name) for file in files)
        # Without a count, nothing would show from where a program has gone on.
        is_uncounted = record.position and not (
            record.restart_points or counts_in(record.history[record.position].metrics)
        )
        if are_stale or is_uncounted or (command and command.resume and not has_saved):
            self.set_all_aside()
            return
        self.kept = {file: file.stat().st_mtime_ns for file in files}

    def watch(self, holder: int | None) -> None:
        """Call this once the sandbox is open."""
        self._holder = holder
        self._watch = ReadWatch({str(file): self._as_the_program_sees(file) for file in self.kept})

    def stop_watching(self) -> None:
        self._watch.close()

    def set_all_aside(self) -> None:
        """Between attempts, move the trial's files away, and give it back what it has deleted of the project's."""
        trial_folder, self.kept = self._folder.trial(self._record.id), {}
        for name in ("files", WORK, ABOVE, MIRROR):
            move_into(trial_folder / name, trial_folder / f"earlier-{self._record.attempts}" / name)
        if any(trial_folder.glob(".files-*")):
            self._folder.files(self._record.id).mkdir(exist_ok=True)  # A link that was lent still leads there.
        (trial_folder / NOTES).unlink(missing_ok=True)

    def started_over(self, tree: Iterable[psutil.Process]) -> None:
        """While the program runs, as these processes, set aside the kept files that it has not used."""
        self._watch.new_reads()
        used = self._watch.read | self._watch.unwatched
        held = {file.path for process in tree for file in _open_files(process)}
        for file, modified in self.kept.items():
            with suppress(FileNotFoundError):
                if str(file) not in used and file.stat().st_mtime_ns == modified and str(file.resolve()) not in held:
                    self._set_aside(file, modified)
        self.kept = {}

    def _set_aside(self, file: Path, modified: int) -> None:
        """An overlay must be changed through its mount, so the file is copied out and removed rather than renamed."""
        trial_folder = self._folder.trial(self._record.id)
        copy_entry(file, trial_folder / f"earlier-{self._record.attempts - 1}" / file.relative_to(trial_folder))
        if file.stat().st_mtime_ns == modified:  # Scripts save right after they report.
            os.unlink(self._as_the_program_sees(file))

    def _as_the_program_sees(self, file: Path) -> str:
        return seen_from_outside(self._holder, file.resolve())


def _open_files(process: psutil.Process) -> list[Any]:
    try:
        return process.open_files()
    except psutil.Error:
        return []  # It has just ended.
