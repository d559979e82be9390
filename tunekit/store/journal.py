"""Read and write the journal, a file of JSON Lines that is only appended to, and the only truth about a search.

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
        """Return the events of the whole lines that have been added since the last call.

        `is_at_rest` says that nobody is writing, so that zeros at the end are damage and not a line on its way.
        """
        # The folders are listed first, as a running search makes one only after it has written the trial's line.
        folders = [] if self.offset else self._trials_with_a_folder()
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read()
        except FileNotFoundError:
            return []
        *whole, torn = data.split(b"\n")
        first_line = self.lines + 1
        events = self._parse(self._in_todays_format(whole))
        self.offset += len(data) - len(torn)
        self.lines += len(whole)
        self.has_damaged_end = not _may_be_the_start_of_a_line(torn)
        if is_at_rest and self.has_damaged_end:
            events.append(torn)
        return self.repair.mend(events, first_line, folders)

    def _trials_with_a_folder(self) -> list[int]:
        return [int(path.name) for path in self.path.parent.glob("trials/*") if path.name.isdecimal()]

    def _in_todays_format(self, lines: list[bytes]) -> list[bytes]:
        """Return the next lines, upgraded unless the journal's very first line shows that it has today's format."""
        if lines and not self.lines:
            [first_event] = self._parse(lines[:1])
            if getattr(first_event, "format", 0) != FORMAT:
                self._upgrade = Upgrade()
        if self._upgrade:
            return self._upgrade(lines)
        return lines

    def _parse(self, lines: list[bytes]) -> list[Event | bytes]:
        """Return the event of each line. A line that is no valid event is returned as its bytes.

        So is a start whose experiment lacks its objective, since no score could be ranked by it. `Repair` deals with
        both.
        """
        _EVENT.rebuild()
        parse = _EVENT.validator.validate_json  # The adapter around it would take a fifth of the time of reading.
        events: list[Event | bytes] = []
        for line in lines:
            try:
                event = parse(line)
            except ValidationError:
                event = line
            if type(event) in (SearchCreated, SearchStarted, bytes):
                self._refuse_a_later_format(line)
                if type(event) is SearchStarted and not {"metric", "mode"} <= event.experiment.keys():
                    event = line
            events.append(event)
        return events

    def _refuse_a_later_format(self, line: bytes) -> None:
        """Raise if the line names a format that is newer than this tunekit.

        The line is read as plain JSON, since a later format may have changed even the lines that name it.
        """
        try:
            version = int(json.loads(line)["format"])
        except (ValueError, LookupError, TypeError, OverflowError):
            return
        if version > FORMAT:
            raise refusal(f"{self.path} has format {version}, and this tunekit reads up to {FORMAT}", "upgrade tunekit")

    def _spare_head(self) -> list[Event | bytes]:
        """Read the copy that `keep_spare_head` has written, for a journal that has lost its first lines."""
        try:
            return self._parse(Upgrade()(_spare(self.path).read_bytes().splitlines()))
        except FileNotFoundError:
            return []


def _may_be_the_start_of_a_line(torn: bytes) -> bool:
    """Tell whether the bytes after the last newline are what a killed writer leaves, rather than damage."""
    has_foreign_bytes = any(byte in torn for byte in b"\0\r\xff")
    return not has_foreign_bytes and b'{"time":'.startswith(torn[:8])


def keep_spare_head(journal: Path, head: list[Event]) -> None:
    """Write a copy of the search's creation and latest start, without which no other line can be understood."""
    replace_file(_spare(journal), b"".join(_EVENT.dump_json(event) + b"\n" for event in head))


def _spare(journal: Path) -> Path:
    return journal.with_suffix(".head")


class JournalWriter:
    """Appends events to a journal, which it locks against any other writer."""

    def __init__(self, path: Path, seconds: float = 15.0) -> None:
        """Wait up to `seconds` for a writer that is still dying, and then take over after the last whole line."""
        lock = FileLock.acquire(path, seconds=seconds)
        if lock is None:
            raise TunekitError(f"another process is still writing {path}")
        self._lock = lock
        self._path = path
        try:
            reader = self._take_over()
        except BaseException:
            lock.release()
            raise
        self.next_trial = max(reader.repair.trials | reader.repair.lost_trials, default=-1) + 1
        """The first id above those of all trials that have left a line or a folder."""
        self._head = reader.repair.head
        self._serial = reader.repair.serial + 1
        self._size = reader.offset
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._descriptor, self._size)
        sync_folder(path.parent)

    def _take_over(self) -> JournalReader:
        """Read the journal into `earlier_events`, and return the reader. A damaged journal is first backed up.

        Damaged lines stay where they are, so that every later reader says what is lost.
        """
        reader = JournalReader(self._path)
        self.earlier_events = reader.read(is_at_rest=True)
        damaged_line = reader.repair.last_damaged_line
        if not damaged_line:
            return reader
        self._back_up(damaged_line)
        if damaged_line > reader.lines:  # The damage is at the end, and would be cut off unless it is a whole line.
            with self._path.open("ab") as file:
                file.write(b"\n")
            return self._take_over()
        return reader

    def _back_up(self, damaged_line: int) -> None:
        """Keep a copy of the journal as it was found, once for each new damage."""
        path = self._path
        copy = path.with_name(f"{path.stem}.damaged-{damaged_line}{path.suffix}")
        if not copy.exists():
            draft = copy.with_name(f".{copy.name}.new")
            shutil.copy(path, draft)
            draft.replace(copy)

    def append(self, event: Event) -> None:
        """Give the event its time and serial number, and write it as one line. A failed write leaves no part of it."""
        event.time = round(time.time(), 3)
        event.serial = self._serial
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
        """Sync the journal, and give up the lock even if that fails, so that a resume can take over."""
        try:
            self.sync()
        finally:
            os.close(self._descriptor)
            self._lock.release()
