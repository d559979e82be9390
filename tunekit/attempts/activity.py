"""Signs of life that cost too much to read all the time: an attempt's traffic, and the files in its folders."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from tunekit.system import sockets
from tunekit.system.files import entries_below

_SECONDS_BETWEEN_READINGS = 3.0
_MOST_FILES = 10_000  # A working folder may have 5,000 copies beside the trial's own files.
# Loggers and process groups chatter beside a training step, so there it takes more traffic to count.
_BYTES_PER_SECOND, _BYTES_PER_SECOND_ABOVE_CHATTER = 200, 20_000


class ActivityMeter:
    def __init__(self, *folders: Path) -> None:
        self._folders = set(folders)
        self._last: tuple[float, dict[int, int], int] | None = None

    def has_moved(self, pids: list[int], silent_since: float, now: float, expects_chatter: bool) -> bool:
        """Compares two readings of one silence."""
        last = self._last if self._last and self._last[0] >= silent_since else None
        if now - (last[0] if last else silent_since) < _SECONDS_BETWEEN_READINGS:
            return False
        self._last = _, traffic, size = now, sockets.traffic(pids), self._size()
        if not last:
            return False
        moved = sum(count - last[1].get(inode, 0) for inode, count in traffic.items())
        least = _BYTES_PER_SECOND_ABOVE_CHATTER if expects_chatter else _BYTES_PER_SECOND
        return size > last[2] or moved >= least * (now - last[0])

    def _size(self) -> int:
        files = (entry for folder in sorted(self._folders) for entry in entries_below(folder) if not entry.is_dir())
        size = 0
        for file in islice(files, _MOST_FILES):
            with suppress(OSError):  # It has just been renamed or removed.
                size += file.stat(follow_symlinks=False).st_size
        return size
