"""Find the moment at which a program can be interrupted without harm to its files.

Scripts evaluate, print, and then save, so the line that gets one pruned is usually followed by a checkpoint.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

_AGE_OF_A_LOG = 5.0
_REPORTS_OF_A_LOG = 2
_SECONDS_STALLED = 20.0  # This is less than the watchdog's shortest limit.
_CALM_SECONDS, _CALM_SECONDS_AFTER_MORE_TRAINING = 1.0, 0.03
LONGEST_WAIT = 600.0


class FileState(NamedTuple):
    offset: int
    modified: int


@dataclass
class _OpenFile:
    opened: float
    grown: float
    state: FileState
    reports: int = 0
    """How many the program has made while this stayed open."""


def files_being_written(tree: Iterable[psutil.Process]) -> dict[str, FileState]:
    """Return the files that these processes have open for writing, by path, less the logs in append mode.

    An interrupt in the middle of such a write could leave a torn checkpoint.
    """
    found = {}
    for process in tree:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError):
            for file in process.open_files():
                if getattr(file, "mode", "r") in ("w", "r+") and not file.path.startswith("/dev/"):
                    found[file.path] = FileState(file.position, os.stat(file.path).st_mtime_ns)
    return found


class WriteWatch:
    """Follows the files that a program writes, and tells a save in progress from a log that is always open."""

    def __init__(self) -> None:
        self.stop_wanted_at: float | None = None
        self._files: dict[str, _OpenFile] = {}
        self._last_activity = 0.0
        """When the program last reported or saved."""
        self._has_trained_on = False
        """Whether it has reported again since the stop was wanted."""

    def reported(self, now: float) -> None:
        """Restart the wait for a save, as one may follow this report, and count the report against each open file.

        A file that stays open over several reports is a log, and is not waited for.
        """
        self._last_activity = now
        self._has_trained_on = self.stop_wanted_at is not None
        for file in self._files.values():
            file.reports += 1

    def sample(self, states: dict[str, FileState], now: float) -> None:
        """Remember when each file that is open now was opened and last grew, by which a save is told from a log."""
        known, self._files = self._files, {}
        for path, state in states.items():
            file = known.get(path)
            if file is None or _is_written_anew(file.state, state):
                file = _OpenFile(opened=now, grown=now, state=state)
            elif state != file.state:
                file.state, file.grown = state, now
            self._files[path] = file

    def is_saving(self, now: float) -> bool:
        """Tell whether the program is writing what looks like a checkpoint, which a signal now could leave torn."""
        since = now if self.stop_wanted_at is None else self.stop_wanted_at
        return any(_is_a_save(file, since, now) for file in self._files.values())

    def may_stop(self, now: float) -> bool:
        """Tell whether a wanted stop can come now: no save is going on or about to begin. Call it after `sample`."""
        if self.stop_wanted_at is None:
            return False
        waited = now - self.stop_wanted_at
        if self.is_saving(now):
            self._last_activity = now
            return waited > LONGEST_WAIT
        calm_for = now - self._last_activity
        if self._has_trained_on:  # It may report too often ever to be calm for long.
            return calm_for >= _CALM_SECONDS_AFTER_MORE_TRAINING or waited > 3 * _CALM_SECONDS
        return calm_for >= _CALM_SECONDS


def _is_written_anew(before: FileState, after: FileState) -> bool:
    return after != before and after.offset <= before.offset


def _is_a_save(file: _OpenFile, stop_wanted_at: float, now: float) -> bool:
    """Tell whether a file is worth waiting for: it was opened lately, as no log is, and it still grows."""
    is_a_log = file.opened < stop_wanted_at - _AGE_OF_A_LOG or file.reports >= _REPORTS_OF_A_LOG
    return not is_a_log and now - file.grown < _SECONDS_STALLED
