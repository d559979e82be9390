"""Decide what becomes of the files of a trial's earlier attempts: a restart goes on from them, or they are set aside.

Files that are set aside are not lost. They move to a folder `earlier-<n>` in the trial's folder.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from tunekit.experiment.command import Command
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
        """The files that a program had made before this attempt, each with the time of its last change."""
        self._folder = folder
        self._record = record
        self._watch = ReadWatch({})
        self._holder: int | None = None

    def keep_or_set_aside(self, code: Code) -> None:
        """Before an attempt, set aside the files from which it must not go on, or note those that a program keeps."""
        self.kept = {}
        if self._are_stale():
            self.set_all_aside()
            return
        if not (code.command and self._record.attempts):
            return
        files = self._folder.made_by(self._record.id)
        if self._can_go_on_from(files, code.command):
            self.kept = {file: file.stat().st_mtime_ns for file in files}
        else:
            self.set_all_aside()

    def _are_stale(self) -> bool:
        """Tell whether any files that the trial has are from a training that no attempt will continue."""
        record = self._record
        # An attempt that began as the driver died can have left files, and no line in the journal.
        is_new = not (record.attempts or record.start)
        must_start_over = record.has_unsaved_state and not record.restart_points
        return record.has_stale_files or is_new or must_start_over

    def _can_go_on_from(self, files: list[Path], command: Command) -> bool:
        """Tell whether a restarted program may keep the files that it has made.

        A program with `resume` arguments gets clean folders unless it has saved more than logs, as it would find
        nothing to load.
        """
        record = self._record
        if not record.position:
            return not command.resume  # It has nothing to resume from.
        if not (record.restart_points or counts_in(record.history[record.position].metrics)):
            return False  # Without a count in its reports, nothing would show from where it has gone on.
        has_saved = any(not _LOG.search(file.name) for file in files)
        return has_saved or not command.resume

    def watch(self, holder: int | None) -> None:
        """Start watching which of the kept files the program reads. The sandbox must be open.

        If it turns out to have started over, those that it has not read are set aside.
        """
        self._holder = holder
        self._watch = ReadWatch({str(file): self._as_the_program_sees(file) for file in self.kept})

    def stop_watching(self) -> None:
        self._watch.close()

    def set_all_aside(self) -> None:
        """Between attempts, move the trial's files away, and give it back what it has deleted of the project's.

        The next attempt starts over, and must not take an abandoned training's model or log for its own.
        """
        self.kept = {}
        trial_folder = self._folder.trial(self._record.id)
        for name in ("files", WORK, ABOVE, MIRROR):
            move_into(trial_folder / name, trial_folder / f"earlier-{self._record.attempts}" / name)
        if any(trial_folder.glob(".files-*")):
            self._folder.files(self._record.id).mkdir(exist_ok=True)  # A link that was lent still leads there.
        (trial_folder / NOTES).unlink(missing_ok=True)

    def set_unused_aside(self, tree: Iterable[psutil.Process]) -> None:
        """Set aside the kept files that a program which has started over has not read, changed or opened.

        They belong to the abandoned training, and could be taken for this one's result. The program still runs, as the
        processes in `tree`.
        """
        self._watch.new_reads()
        maybe_read = self._watch.read | self._watch.unwatched
        open_paths = _paths_opened_by(tree)
        for file, modified in self.kept.items():
            if str(file) in maybe_read:
                continue
            with suppress(FileNotFoundError):  # The program has removed it.
                if file.stat().st_mtime_ns == modified and str(file.resolve()) not in open_paths:
                    self._set_aside(file, modified)
        self.kept = {}

    def _set_aside(self, file: Path, modified: int) -> None:
        """Move one file to the previous attempt's folder. If the program writes it meanwhile, the new one stays.

        An overlay must be changed through its mount, so the file is copied out and removed rather than renamed.
        """
        trial_folder = self._folder.trial(self._record.id)
        copy_entry(file, trial_folder / f"earlier-{self._record.attempts - 1}" / file.relative_to(trial_folder))
        if file.stat().st_mtime_ns == modified:  # Scripts save right after they report.
            os.unlink(self._as_the_program_sees(file))

    def _as_the_program_sees(self, file: Path) -> str:
        """Return a path to the file that leads through the mounts of the program's sandbox."""
        return seen_from_outside(self._holder, file.resolve())


def _paths_opened_by(processes: Iterable[psutil.Process]) -> set[str]:
    """Return the files that these processes have open, which must not be taken away from under them."""
    paths: set[str] = set()
    for process in processes:
        with suppress(psutil.Error):  # It has just ended.
            paths.update(file.path for file in process.open_files())
    return paths
