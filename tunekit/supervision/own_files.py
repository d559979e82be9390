"""The files that a trial has made, in `trial.dir` and in its working folder."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from tunekit.store.folder import SearchFolder

_LARGE_DOWNLOAD = 5_000_000
_TRIALS_COMPARED = 4


def mark_unread(files: Iterable[Path]) -> None:
    """Any read or write then shows in the file's times."""
    for file in files:
        os.utime(file, ns=(0, file.stat().st_mtime_ns))


def set_aside_unused(files: dict[Path, int], tree: Iterable[psutil.Process], trial_folder: Path, attempt: int) -> None:
    """While the program runs. `files` were marked unread, and had these times."""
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


def set_aside(files: Iterable[Path], trial_folder: Path, attempt: int) -> None:
    """Between attempts, with the folders that this empties."""
    for file in files:
        _move_aside(file, trial_folder, attempt)
    for name in ("files", "work"):
        for folder, _, _ in list(os.walk(trial_folder / name, topdown=False))[:-1]:
            with suppress(OSError):
                os.rmdir(folder)


def built_again(folder: SearchFolder, trial: int) -> tuple[str, int] | None:
    """The name and size of something large in its working folder that an earlier trial has made just so."""
    if not 0 < trial <= _TRIALS_COMPARED:
        return None
    own, path = _sizes(folder, trial), folder.workdir(trial).path
    for other in range(trial):
        theirs = _sizes(folder, other)
        for name, sizes in own.items():
            if sum(sizes.values()) >= _LARGE_DOWNLOAD and theirs.get(name) == sizes:
                largest = max(sizes, key=sizes.__getitem__)
                if filecmp.cmp(path / largest, folder.workdir(other).path / largest, shallow=False):
                    return name, sum(sizes.values())
    return None


def _sizes(folder: SearchFolder, trial: int) -> dict[str, dict[Path, int]]:
    """By their first part, the working folder's files."""
    workdir, sizes = folder.workdir(trial), defaultdict[str, dict[Path, int]](dict)
    with suppress(OSError):  # That trial is running, and has just removed one.
        for file in workdir.made():
            name = file.relative_to(workdir.path)
            sizes[name.parts[0]][name] = file.stat().st_size
    return sizes
