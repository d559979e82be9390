"""Tell whether a silent attempt is still moving data, as when it downloads or unpacks a data set.

Its network traffic and the size of its files cost too much to read all the time, so they are read only in a silence.
"""

from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tunekit.system import sockets
from tunekit.system.files import entries_below

_SECONDS_BETWEEN_READINGS = 3.0
_MOST_FILES = 10_000  # A working folder may have 5,000 copies beside the trial's own files.
# Loggers and process groups chatter beside a training step, so there it takes more traffic to count.
_BYTES_PER_SECOND, _BYTES_PER_SECOND_ABOVE_CHATTER = 200, 20_000


class _Reading(NamedTuple):
    time: float
    bytes_by_socket: dict[int, int]
    size_of_files: int


class ActivityMeter:
    def __init__(self, *folders: Path) -> None:
        self._folders = set(folders)
        self._last: _Reading | None = None

    def has_moved(self, pids: list[int], silent_since: float, now: float, expects_chatter: bool) -> bool:
        """Tell whether files have grown or enough traffic has flowed between two readings of this silence."""
        before = self._last
        if before and before.time < silent_since:
            before = None  # That reading is from an earlier silence.
        waited = now - (before.time if before else silent_since)
        if waited < _SECONDS_BETWEEN_READINGS:
            return False
        self._last = reading = _Reading(now, sockets.traffic(pids), self._size_of_files())
        if before is None:
            return False
        traffic = sum(count - before.bytes_by_socket.get(inode, 0) for inode, count in reading.bytes_by_socket.items())
        least_rate = _BYTES_PER_SECOND_ABOVE_CHATTER if expects_chatter else _BYTES_PER_SECOND
        return reading.size_of_files > before.size_of_files or traffic >= least_rate * waited

    def _size_of_files(self) -> int:
        """Add up the sizes of the files in the folders. Only so many are read, which bounds the time that it takes."""
        entries = chain.from_iterable(entries_below(folder, skip_unreadable=True) for folder in sorted(self._folders))
        files = (entry for entry in entries if not entry.is_dir())
        size = 0
        for file in islice(files, _MOST_FILES):
            with suppress(OSError):  # It has just been renamed or removed.
                size += file.stat(follow_symlinks=False).st_size
        return size
