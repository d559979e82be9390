"""Learn from the kernel which files a trial reads before it writes them, whatever language it does that in.

Each file has an inotify watch that fires once, at the first read or write. So a data set that is read in every epoch
costs nothing after the first.
"""

import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

# A file that is only mapped into memory shows no access, but is closed without having been written.
_READ = flags.ACCESS | flags.CLOSE_NOWRITE
_FIRST_USE = _READ | flags.MODIFY | flags.DELETE_SELF | flags.ONESHOT


class ReadWatch:
    """Watches some files, each for whether its first use is a read."""

    def __init__(self, files: Mapping[str, str]) -> None:
        """Start watching. `files` maps a key of the caller's to the path that is watched."""
        self.unwatched = set(files)
        """The keys about which nothing is known, as when the user has used up the kernel's watches."""
        self.read: set[str] = set()
        """The keys of the files whose first use was a read, as of the last call of `new_reads`."""
        self._keys: dict[int, str] = {}
        self._output: int | None = None
        self._unconfirmed: list[str] = []
        self._inotify: INotify | None = None
        if not files or sys.platform != "linux":
            return
        try:
            self._inotify = INotify()
        except OSError:
            return  # All files then count as unwatched.
        for key, path in files.items():
            self._watch(key, path)

    def wait_for_output(self, pipe: Path) -> None:
        """Make `new_reads` hold back each read until the trial has written to this pipe after it.

        The kernel keeps the events in order, so this tells a read that came before a printed score from one that came
        after.
        """
        if self._inotify:
            with suppress(OSError):  # Then every read is given at once.
                self._output = self._inotify.add_watch(pipe, flags.MODIFY)

    def new_reads(self) -> list[str]:
        """Return the keys of the files whose first use has turned out to be a read since the last call.

        Such a file may be an earlier run's or attempt's, from which the trial has gone on.
        """
        if not self._inotify:
            return []
        reads = []
        for event in self._inotify.read(timeout=0):
            if event.mask & _READ and event.wd in self._keys:
                key = self._keys[event.wd]
                self.read.add(key)
                self._unconfirmed.append(key)
            is_output = event.wd == self._output and event.mask & flags.MODIFY
            if is_output or self._output is None:
                reads += self._unconfirmed
                self._unconfirmed = []
        return reads

    def close(self) -> None:
        """Drop the watches on a thread, since that takes some milliseconds for which the next trial need not wait."""
        if self._inotify:
            threading.Thread(target=self._inotify.close, name="tunekit-unwatch", daemon=True).start()
        self._inotify = None

    def _watch(self, key: str, path: str) -> None:
        """Watch one file. If the kernel refuses the watch, its key stays in `unwatched`."""
        assert self._inotify
        try:
            self._keys[self._inotify.add_watch(path, _FIRST_USE)] = key
        except (FileNotFoundError, PermissionError):
            pass  # The trial cannot read it either.
        except OSError:
            return
        self.unwatched.discard(key)
