"""Notice a download or a cache that each trial makes anew in its working folder."""

import filecmp
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tunekit.store.folder import SearchFolder

_LARGE_DOWNLOAD = 5_000_000
_TRIALS_COMPARED = 4


def find_repeated_download(folder: SearchFolder, trial: int) -> tuple[str, int] | None:
    """Return the name and size of a large entry that this trial and an earlier one have both made, if there is one.

    Such an entry is probably a download that should be shared. Only the first few trials are compared.
    """
    if not 0 < trial <= _TRIALS_COMPARED:
        return None
    own = _sizes(folder, trial)
    for other in range(trial):
        theirs = _sizes(folder, other)
        for name, sizes in own.items():
            total = sum(sizes.values())
            if total < _LARGE_DOWNLOAD or theirs.get(name) != sizes:
                continue
            # Two models have the same size too, so the contents of the largest file must also agree.
            largest = max(sizes, key=sizes.__getitem__)
            if filecmp.cmp(folder.workdir(trial).path / largest, folder.workdir(other).path / largest, shallow=False):
                return name, total
    return None


def _sizes(folder: SearchFolder, trial: int) -> dict[str, dict[Path, int]]:
    """Return the size of each file that the trial has made, grouped by the top entry of its working folder."""
    workdir = folder.workdir(trial)
    sizes: defaultdict[str, dict[Path, int]] = defaultdict(dict)
    with suppress(OSError):  # That trial is running, and has just removed one.
        for file in workdir.made():
            name = file.relative_to(workdir.path)
            sizes[name.parts[0]][name] = file.stat().st_size
    return sizes
