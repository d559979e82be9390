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
_SECONDS_STALLED = 20.0  # Less than the watchdog's shortest limit.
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
    """By path. A file in append mode is a log."""
    found = {}
    for process in tree:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError):
            for file in process.open_files():
                if getattr(file, "mode", "r") in ("w", "r+") and not file.path.startswith("/dev/"):
                    found[file.path] = FileState(file.position, os.stat(file.path).st_mtime_ns)
    return found


class WriteWatch:
    def __init__(self) -> None:
        self.stop_wanted_at: float | None = None
        self._files: dict[str, _OpenFile] = {}
        self._last_activity = 0.0
        self._has_trained_on = False

    def reported(self, now: float) -> None:
        self._last_activity = now
        self._has_trained_on = self.stop_wanted_at is not None
        for file in self._files.values():
            file.reports += 1

    def sample(self, states: dict[str, FileState], now: float) -> None:
        known, self._files = self._files, {}
        for path, state in states.items():
            file = known.get(path)
            if file is None or (state != file.state and state.offset <= file.state.offset):  # It is written anew.
                file = _OpenFile(now, now, state)
            elif state != file.state:
                file.state, file.grown = state, now
            self._files[path] = file

    def is_saving(self, now: float) -> bool:
        since = now if self.stop_wanted_at is None else self.stop_wanted_at
        return any(self._is_a_save(file, since, now) for file in self._files.values())

    def may_stop(self, now: float) -> bool:
        """Call it right after `sample`."""
        if (wanted := self.stop_wanted_at) is None:
            return False
        if self.is_saving(now):
            self._last_activity = now
            return now - wanted > LONGEST_WAIT
        if self._has_trained_on:  # It may report too often ever to be calm.
            return now - self._last_activity >= _CALM_SECONDS_AFTER_MORE_TRAINING or now - wanted > 3 * _CALM_SECONDS
        return now - self._last_activity >= _CALM_SECONDS

    def _is_a_save(self, file: _OpenFile, wanted: float, now: float) -> bool:
        is_a_log = file.opened < wanted - _AGE_OF_A_LOG or file.reports >= _REPORTS_OF_A_LOG
        return not is_a_log and now - file.grown < _SECONDS_STALLED
