"""Notice a download or a cache that each trial makes anew in its working folder."""

import filecmp
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tunekit.store.folder import SearchFolder

_LARGE_DOWNLOAD = 5_000_000
_TRIALS_COMPARED = 4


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
