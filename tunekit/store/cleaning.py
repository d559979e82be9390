"""Find and free what `tunekit clean` may delete, and foresee when a running search will need that."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tunekit.basics.units import format_size
from tunekit.model.retention import trials_whose_files_stay
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.storage import below_home
from tunekit.workspace.format3 import MIRROR
from tunekit.workspace.workdir import ABOVE, WORK

_OWN_FILES = ("files", WORK, ABOVE, f"{MIRROR}*", "earlier-*")


def spare_folders(folder: SearchFolder, record: SearchRecord, keep: int) -> dict[int, list[Path]]:
    """Return, by trial, the folders that can be freed: the files and checkpoints of the trials that are not kept.

    Logs, config files and what MLflow has yet to get stay, and so does `storage`.
    """
    kept = trials_whose_files_stay(record, keep)
    needed: set[str] = set()  # A kept fork may use a checkpoint in its parent's folder.
    for number in kept:
        needed.update(below_home(saved.path) for saved in record.trials[number].checkpoints)
    spare = {}
    for number in sorted(record.trials.keys() - kept):
        checkpoints = folder.trial(number).glob("checkpoints/*")
        unneeded = [path for path in checkpoints if below_home(str(path)) not in needed]
        paths = [path for path in [*_own_folders(folder, number), *unneeded] if size_of([path])]
        if paths:
            spare[number] = paths
    return spare


def _own_folders(folder: SearchFolder, trial: int) -> list[Path]:
    """Return the folders that hold what the trial itself has written, apart from its checkpoints.

    A link is left out, since `work` is one while the trial has a sandbox, and what it leads to is not to be freed.
    """
    found: list[Path] = []
    for pattern in _OWN_FILES:
        found += folder.trial(trial).glob(pattern)
    return [path for path in found if not path.is_symlink()]


def size_of(folders: Iterable[Path]) -> int:
    """Return the bytes in all files below the folders. Links are not followed."""
    size = 0
    for folder in folders:
        for parent, _, names in os.walk(folder):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size


def free(folder: SearchFolder, trial: int, paths: Iterable[Path]) -> None:
    """Delete these folders of the trial's. It is marked first, so that readers know why its checkpoints are gone."""
    folder.cleaned(trial).touch()
    for path in paths:
        shutil.rmtree(path)


class DiskForecast:
    """Foresees whether the files that trials leave will fill the disk.

    It measures only the 1st, 2nd, 4th, 8th... trial that ends, as a trial may have very many files.
    """

    def __init__(self, folder: SearchFolder) -> None:
        self._folder = folder
        self._ended = 0
        self._has_warned = False
        self._sizes: list[int] = []

    def warning_after(self, trial: TrialRecord, trials_left: float) -> str | None:
        """Count a trial that has ended, and return a warning, once, if the trials that are left will not fit."""
        self._ended += 1
        try:
            if self._ended.bit_count() == 1:
                self._sizes.append(size_of(_own_folders(self._folder, trial.id)))
            room = shutil.disk_usage(self._folder.path).free
        except OSError:
            return None  # A process of the trial's has just removed a file, or the journal is about to report the disk.
        each = sum(self._sizes) / max(len(self._sizes), 1)
        if self._has_warned or not each or each * trials_left <= room:
            return None
        self._has_warned = True
        return (
            f"each trial leaves about {format_size(each)} of its own files, so the disk will be full after about "
            f"{room // each:.0f} more; before that, stop the search, free them with `tunekit clean`, and resume"
        )
