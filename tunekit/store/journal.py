"""The journal: append-only JSON Lines, and the only truth about a search.

A line counts once its newline is written. Each line goes to the kernel at once, so killing the writer loses
nothing; `sync` bounds what a power cut can take.
"""

import json
import os
import shutil
import time
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from tunekit.basics.errors import TunekitError, refusal
from tunekit.model.events import Event, SearchCreated, SearchStarted
from tunekit.store.damage import Repair
from tunekit.store.upgrade import Upgrade
from tunekit.system.files import FileLock, replace_file, sync_folder

FORMAT = 4

_EVENT: TypeAdapter[Event] = TypeAdapter(
    Annotated[Event, Field(discriminator="event")], config=ConfigDict(ser_json_inf_nan="strings", defer_build=True)
)


class JournalReader:
    """Reads a journal, and later whatever has been added to it. Damage becomes a warning among the events."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.lines = 0
        self.has_damaged_end = False
        self.repair = Repair(path, self._spare_head)
        self._upgrade: Upgrade | None = None

    def read(self, is_at_rest: bool = False) -> list[Event]:
        """`is_at_rest`: nobody is writing, so zeros at the end are damage and not a line on its way."""
        # Listed first: a running search makes a trial's folder only after it has written the trial's line.
        folders = [] if self.offset else [path.name for path in self.path.parent.glob("trials/*")]
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read()
        except FileNotFoundError:
            return []
        *whole, torn = data.split(b"\n")
        if whole and not self.lines and getattr(self._parse(whole[:1])[0], "format", 0) != FORMAT:
            self._upgrade = Upgrade()
        events, first_line = self._parse(self._upgrade(whole) if self._upgrade else whole), self.lines + 1
        self.offset += len(data) - len(torn)
        self.lines += len(whole)
        # A writer that is killed leaves the start of a line, and nothing else.
        self.has_damaged_end = any(byte in torn for byte in b"\0\r\xff") or not b'{"time":'.startswith(torn[:8])
        if is_at_rest and self.has_damaged_end:
            events.append(torn)
        return self.repair.mend(events, first_line, map(int, filter(str.isdecimal, folders)))

    def _parse(self, lines: list[bytes]) -> list[Event | bytes]:
        """A line that is no event stays as it is."""
        _EVENT.rebuild()
        parse = _EVENT.validator.validate_json  # The adapter around it would take a fifth of the time of reading.
        events: list[Event | bytes] = []
        for line in lines:
            try:
                event = parse(line)
            except ValidationError:
                event = line
            if type(event) in (SearchCreated, SearchStarted, bytes):
                self._check_format(line)
                if type(event) is SearchStarted and not {"metric", "mode"} <= event.experiment.keys():
                    event = line
            events.append(event)
        return events

    def _check_format(self, line: bytes) -> None:
        """A later format may have changed even the lines that name it."""
        try:
            version = int(json.loads(line)["format"])
        except (ValueError, LookupError, TypeError, OverflowError):
            return
        if version > FORMAT:
            raise refusal(f"{self.path} has format {version}, and this tunekit reads up to {FORMAT}", "upgrade tunekit")

    def _spare_head(self) -> list[Event | bytes]:
        try:
            return self._parse(Upgrade()(_spare(self.path).read_bytes().splitlines()))
        except FileNotFoundError:
            return []


def keep_spare_head(journal: Path, head: list[Event]) -> None:
    """A copy of the search's creation and latest start, without which no other line can be understood."""
    replace_file(_spare(journal), b"".join(_EVENT.dump_json(event) + b"\n" for event in head))


def _spare(journal: Path) -> Path:
    return journal.with_suffix(".head")


class JournalWriter:
    def __init__(self, path: Path, seconds: float = 15.0) -> None:
        """Waits up to `seconds` for a writer that is still dying, then takes over after the last whole line."""
        lock = FileLock.acquire(path, seconds=seconds)
        if lock is None:
            raise TunekitError(f"another process is still writing {path}")
        self._lock, self._path = lock, path
        try:
            reader = self._take_over()
        except BaseException:
            lock.release()
            raise
        self.next_trial = max(reader.repair.trials | reader.repair.lost_trials, default=-1) + 1
        """Above every trial that has left a line or a folder."""
        self._head, self._serial, self._size = reader.repair.head, reader.repair.serial + 1, reader.offset
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._descriptor, self._size)
        sync_folder(path.parent)

    def _take_over(self) -> JournalReader:
        """Damaged lines stay where they are, so that every later reader says what is lost."""
        path, reader = self._path, JournalReader(self._path)
        self.earlier_events = reader.read(is_at_rest=True)
        if line := reader.repair.last_damaged_line:
            if not (copy := path.with_name(f"{path.stem}.damaged-{line}{path.suffix}")).exists():
                shutil.copy(path, draft := copy.with_name(f".{copy.name}.new"))
                draft.replace(copy)
            if line > reader.lines:
                with path.open("ab") as file:
                    file.write(b"\n")
                return self._take_over()
        return reader

    def append(self, event: Event) -> None:
        event.time, event.serial = round(time.time(), 3), self._serial
        if isinstance(event, SearchCreated):
            self._head = [event]
        elif isinstance(event, SearchStarted):
            keep_spare_head(self._path, [*self._head[:1], event])
        line = _EVENT.dump_json(event) + b"\n"
        written = 0
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError:
            os.ftruncate(self._descriptor, self._size)
            raise
        self._size += written
        self._serial += 1

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            os.close(self._descriptor)
            self._lock.release()
