"""The journal: append-only JSON Lines, and the only truth about a search.

A line counts once its newline is written. Each line goes to the kernel at once, so killing the writer loses
nothing; `sync` bounds what a power cut can take.
"""

import os
import time
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from tunekit.spec.errors import TunekitError, refusal
from tunekit.spec.events import Event, SearchCreated
from tunekit.system.files import FileLock, sync_folder

FORMAT = 2

_EVENT: TypeAdapter[Event] = TypeAdapter(
    Annotated[Event, Field(discriminator="event")], config=ConfigDict(ser_json_inf_nan="strings", defer_build=True)
)


class JournalReader:
    """Reads a journal, and later whatever has been added to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.lines = 0

    def read(self) -> list[Event]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read()
        except FileNotFoundError:
            return []
        *whole, torn = data.split(b"\n")
        events = [self._parse(line, self.lines + number) for number, line in enumerate(whole, 1)]
        self.offset += len(data) - len(torn)
        self.lines += len(whole)
        return events

    def _parse(self, line: bytes, number: int) -> Event:
        try:
            event = _EVENT.validate_json(line)
        except ValidationError as error:
            message = f"{self.path}:{number}: the journal is damaged here ({error.errors()[0]['msg']})"
            raise refusal(message, "restore the file, or cut it off before that line") from None
        if isinstance(event, SearchCreated) and event.format > FORMAT:
            message = f"{self.path} has format {event.format}, and this tunekit reads up to {FORMAT}"
            raise refusal(message, "upgrade tunekit")
        return event


class JournalWriter:
    def __init__(self, path: Path, seconds: float = 15.0) -> None:
        """Waits up to `seconds` for a writer that is still dying, then takes over after the last whole line."""
        lock = FileLock.acquire(path, seconds=seconds)
        if lock is None:
            raise TunekitError(f"another process is still writing {path}")
        self._lock = lock
        try:
            reader = JournalReader(path)
            self.earlier_events = reader.read()
        except TunekitError:
            lock.release()
            raise
        self._size = reader.offset
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._descriptor, self._size)
        sync_folder(path.parent)

    def append(self, event: Event) -> None:
        event.time = round(time.time(), 3)
        line = _EVENT.dump_json(event) + b"\n"
        written = 0
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError:
            os.ftruncate(self._descriptor, self._size)
            raise
        self._size += written

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            os.close(self._descriptor)
            self._lock.release()
