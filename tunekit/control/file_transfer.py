"""Carry a trial's log, MLflow calls and files between the search folder and a node that cannot see it."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tunekit.store.folder import SearchFolder
from tunekit.supervision.process.log import TrialLog

_BLOCK = 1 << 20
_MOST_LOG_BYTES = 256_000
_FILE_SECONDS = 30.0


@dataclass(frozen=True)
class Chunk:
    kind: Literal["log", "calls", "file"]
    data: bytes
    name: str = ""
    """A file's path in the trial's folder."""
    offset: int = 0
    is_last: bool = True


@dataclass(frozen=True)
class RequestFiles:
    """Asks the driver for the files of earlier attempts."""


class TrialFiles:
    """One trial's folder, at either end."""

    def __init__(self, folder: SearchFolder, trial: int) -> None:
        self._folder = folder
        self._trial = trial

    def deliver(self, chunk: Chunk) -> None:
        if chunk.kind == "log":
            log = TrialLog(self._folder.log(self._trial))
            log.write(chunk.data)
            if log.failure:
                raise log.failure
        elif chunk.kind == "calls":
            self._folder.spool(self._trial).append_lines(chunk.data)
        else:
            path = self._folder.trial(self._trial) / chunk.name
            draft = self._folder.trial(self._trial) / ".arriving"
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("ab" if chunk.offset else "wb") as file:
                if file.tell() != chunk.offset:
                    raise OSError(f"a part of {chunk.name} was lost")
                file.write(chunk.data)
            if chunk.is_last:
                draft.replace(path)

    def own_files(self) -> Iterator[Chunk]:
        for path in self._folder.made_by(self._trial):
            yield from self.chunks(path)

    def chunks(self, path: Path) -> Iterator[Chunk]:
        name = str(path.relative_to(self._folder.trial(self._trial)))
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, max(size, 1), _BLOCK):
                yield Chunk("file", file.read(_BLOCK), name, offset, is_last=offset + _BLOCK >= size)


class FileSender(TrialFiles):
    """The node's end. Its supervisor writes to a temporary folder, and this sends what changes there to the driver."""

    def __init__(self, folder: SearchFolder, trial: int, send: Callable[[Chunk], None]) -> None:
        super().__init__(folder, trial)
        self._send = send
        self._log_at = (0, 0)
        self._calls_at = 0
        self._sent: dict[Path, tuple[int, int]] = {}
        self._next_files = time.monotonic() + _FILE_SECONDS

    def deliver(self, chunk: Chunk) -> None:
        super().deliver(chunk)
        if chunk.is_last:
            path = self._folder.trial(self._trial) / chunk.name
            self._sent[path] = _version(path)

    def send_changes(self, with_files: bool = False) -> None:
        self._send_log()
        lines = self._folder.spool(self._trial).lines(self._calls_at)
        if lines.strip():
            self._calls_at += len(lines)
            self._send(Chunk("calls", lines))
        if (began := time.monotonic()) >= self._next_files or with_files:
            artifacts = filter(Path.is_file, self._folder.spool(self._trial).artifacts.rglob("*"))
            for path in (*self._folder.made_by(self._trial), *artifacts):
                self._send_file(path)
            self._next_files = began + max(_FILE_SECONDS, 10 * (time.monotonic() - began))

    def _send_log(self) -> None:
        if not (path := self._folder.log(self._trial)).exists():
            return
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            inode, offset = self._log_at
            start = offset if inode == status.st_ino and offset <= status.st_size else 0
            file.seek(max(start, status.st_size - _MOST_LOG_BYTES))
            gap = b"\n[tunekit: output was left out here]\n" * (file.tell() > start)
            data = gap + file.read()
            self._log_at = (status.st_ino, file.tell())
        if data:
            self._send(Chunk("log", data))

    def _send_file(self, path: Path) -> None:
        try:
            version = _version(path)
            if self._sent.get(path) != version:
                for chunk in self.chunks(path):
                    if chunk.is_last and _version(path) != version:
                        return  # It is being written, so the earlier copy stays for now.
                    self._send(chunk)
                self._sent[path] = version
        except FileNotFoundError:
            return  # The trial has just deleted it.


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
