"""The files of a trial's earlier attempts: a restart goes on from them, or they are set aside."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from tunekit.store.folder import SearchFolder
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.counter import counts_in
from tunekit.training.protocol import Code

_LOG = re.compile(r"\.(log|csv|jsonl)$|tfevents")


class EarlierFiles:
    def __init__(self, folder: SearchFolder, record: TrialRecord) -> None:
        self.kept: dict[Path, int] = {}
        """What a program had made before this attempt, with the times."""
        self._folder, self._record = folder, record

    def take_stock(self, code: Code) -> None:
        """Set aside what no attempt can go on from, and note a program's other files, to see which it uses."""
        record, command, folder = self._record, code.command, self._folder
        # An attempt that began as the driver died can have left files, and no line in the journal.
        are_stale = record.has_stale_files or not (record.attempts or record.start)
        if not (folder.made_by(record.id) if are_stale else command and record.attempts):
            return
        folder.workdir(record.id).clear()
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
        for file, modified in self.kept.items():
            os.utime(file, ns=(0, modified))  # Any read or write then shows in the file's times.

    def set_all_aside(self) -> None:
        """Between attempts, with the folders that this empties."""
        trial_folder, self.kept = self._folder.trial(self._record.id), {}
        for file in self._folder.made_by(self._record.id):
            _move_aside(file, trial_folder, self._record.attempts)
        for name in ("files", "work"):
            for folder, _, _ in list(os.walk(trial_folder / name, topdown=False))[:-1]:
                with suppress(OSError):
                    os.rmdir(folder)

    def started_over(self, tree: Iterable[psutil.Process]) -> None:
        """While the program runs, as these processes."""
        set_aside_unused(self.kept, tree, self._folder.trial(self._record.id), self._record.attempts - 1)
        self.kept = {}


def set_aside_unused(files: dict[Path, int], tree: Iterable[psutil.Process], trial_folder: Path, attempt: int) -> None:
    held = set()
    for process in tree:
        with suppress(psutil.Error):
            held |= {file.path for file in process.open_files()}
    for file, modified in files.items():
        with suppress(FileNotFoundError):
            status = file.stat()
            if (status.st_atime_ns, status.st_mtime_ns) == (0, modified) and str(file.resolve()) not in held:
                moved = _move_aside(file, trial_folder, attempt)
                if moved.stat().st_mtime_ns != modified and not file.exists():  # Scripts save right after they report.
                    moved.rename(file)


def _move_aside(file: Path, trial_folder: Path, attempt: int) -> Path:
    target = trial_folder / f"earlier-{attempt}" / file.relative_to(trial_folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    return file.rename(target)
