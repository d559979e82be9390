"""What `tunekit clean` can free, and whether a running search is about to need that."""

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
    """By trial. Logs, config files and what MLflow has yet to get stay, and so does `storage`."""
    kept = trials_whose_files_stay(record, keep)
    needed = {below_home(saved.path) for number in kept for saved in record.trials[number].checkpoints}
    spare = {}
    for number in sorted(record.trials.keys() - kept):
        checkpoints = (
            each for each in folder.trial(number).glob("checkpoints/*") if below_home(str(each)) not in needed
        )
        spare[number] = [*_own_folders(folder, number), *checkpoints]
    return {number: [path for path in paths if size_of([path])] for number, paths in spare.items() if size_of(paths)}


def _own_folders(folder: SearchFolder, trial: int) -> list[Path]:
    return [path for pattern in _OWN_FILES for path in folder.trial(trial).glob(pattern) if not path.is_symlink()]


def size_of(folders: Iterable[Path]) -> int:
    """Links are not followed."""
    walks = (os.walk(folder) for folder in folders)
    return sum(os.lstat(os.path.join(top, name)).st_size for walk in walks for top, _, names in walk for name in names)


def free(folder: SearchFolder, trial: int, paths: Iterable[Path]) -> None:
    folder.cleaned(trial).touch()
    for path in paths:
        shutil.rmtree(path)


class DiskForecast:
    """Measures the 1st, 2nd, 4th, 8th... trial that ends, as a trial may have very many files."""

    def __init__(self, folder: SearchFolder) -> None:
        self._folder, self._ended, self._has_warned = folder, 0, False
        self._sizes: list[int] = []

    def warning_after(self, trial: TrialRecord, trials_left: float) -> str | None:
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
