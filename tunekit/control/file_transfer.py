"""Carry a trial's log, MLflow calls and files between the search folder and a node that cannot see it."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tunekit.attempts.log import TrialLog
from tunekit.store.folder import SearchFolder
from tunekit.system.files import remove_tree

_BLOCK = 1 << 20
_MOST_LOG_BYTES = 256_000
_FILE_SECONDS = 30.0


@dataclass(frozen=True)
class Chunk:
    kind: Literal["log", "calls", "file", "link", "folder", "removed"]
    data: bytes
    name: str = ""
    """A file's path in the trial's folder."""
    offset: int = 0
    is_last: bool = True
    mode: int = 0o644


@dataclass(frozen=True)
class RequestFiles:
    """This asks the driver for the files of earlier attempts."""


class TrialFiles:
    """One trial's folder, on the driver's machine or on the node."""

    def __init__(self, folder: SearchFolder, trial: int) -> None:
        self._folder = folder
        self._trial = trial

    def deliver(self, chunk: Chunk) -> None:
        """Write a chunk that has come from the other machine to its place in the trial's folder."""
        if chunk.kind == "log":
            log = TrialLog(self._folder.log(self._trial))
            log.write(chunk.data)
            if log.failure:
                raise log.failure
        elif chunk.kind == "calls":
            self._folder.spool(self._trial).append_lines(chunk.data)
        elif chunk.kind == "file":
            self._receive_a_file(chunk)
        else:
            self._receive_another_entry(chunk)

    def own_files(self) -> Iterator[Chunk]:
        for name, path in self._folder.entries_of(self._trial).items():
            yield from chunks_of(name, path)

    def _receive_a_file(self, chunk: Chunk) -> None:
        """A file takes its place only once it is whole, so a lost node leaves the earlier version."""
        path = self._folder.trial(self._trial) / chunk.name
        draft = self._folder.trial(self._trial) / ".arriving"
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("ab" if chunk.offset else "wb") as file:
            if file.tell() != chunk.offset:
                raise OSError(f"a part of {chunk.name} was lost")
            file.write(chunk.data)
        if chunk.is_last:
            draft.chmod(chunk.mode)
            draft.replace(path)

    def _receive_another_entry(self, chunk: Chunk) -> None:
        """Make a folder or a link, or remove an entry, as the trial has done on the other machine."""
        path = self._folder.trial(self._trial) / chunk.name
        if chunk.kind == "folder":
            path.mkdir(parents=True, exist_ok=True)
            return
        remove_tree(path)
        if chunk.kind == "link":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(os.fsdecode(chunk.data))


def chunks_of(name: str, path: Path) -> Iterator[Chunk]:
    """Return the messages that carry this entry of a folder. Pipes and sockets have none."""
    if path.is_symlink():
        yield Chunk("link", os.fsencode(os.readlink(path)), name)
    elif path.is_dir():
        yield Chunk("folder", b"", name)
    elif path.is_file():
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            for offset in range(0, max(status.st_size, 1), _BLOCK):
                is_last = offset + _BLOCK >= status.st_size
                yield Chunk("file", file.read(_BLOCK), name, offset, is_last, stat.S_IMODE(status.st_mode))


class FileSender(TrialFiles):
    """The node's end. Its supervisor writes to a temporary folder, and this sends what changes there to the driver."""

    def __init__(self, folder: SearchFolder, trial: int, send: Callable[[Chunk], None]) -> None:
        super().__init__(folder, trial)
        self._send = send
        self._log_at = (0, 0)
        """The inode of the log, and how much of it has been sent."""
        self._calls_at = 0
        self._sent: dict[str, _Version] = {}
        self._next_files = time.monotonic() + _FILE_SECONDS

    def deliver(self, chunk: Chunk) -> None:
        """Write a chunk of an earlier attempt's file, which has come from the driver, into this node's folder.

        A whole file counts as sent, so that it is not sent straight back.
        """
        super().deliver(chunk)
        if chunk.is_last:
            self._sent[chunk.name] = _version(self._folder.trial(self._trial) / chunk.name)

    def send_changes(self, with_files: bool = False) -> None:
        """Send the new output and MLflow calls. Files follow less often, and take a tenth of the time at most."""
        self._send_log()
        lines = self._folder.spool(self._trial).lines(self._calls_at)
        if lines.strip():
            self._calls_at += len(lines)
            self._send(Chunk("calls", lines))
        if (began := time.monotonic()) >= self._next_files or with_files:
            self._send_files()
            self._next_files = began + max(_FILE_SECONDS, 10 * (time.monotonic() - began))

    def _send_log(self) -> None:
        """Send what is new in the log. If that has been replaced or cut since, all of it is new.

        Only the end of a flood of output is sent, so that it does not hold up the trial's events on the same socket.
        """
        if not (path := self._folder.log(self._trial)).exists():
            return
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            inode, offset = self._log_at
            start = offset if inode == status.st_ino and offset <= status.st_size else 0
            file.seek(max(start, status.st_size - _MOST_LOG_BYTES))
            gap = b"\n[tunekit: output was left out here]\n" if file.tell() > start else b""
            data = gap + file.read()
            self._log_at = (status.st_ino, file.tell())
        if data:
            self._send(Chunk("log", data))

    def _send_files(self) -> None:
        """Update the driver's copy of the trial's files and MLflow artifacts, so that they outlast this node."""
        artifacts = filter(Path.is_file, self._folder.spool(self._trial).artifacts.rglob("*"))
        entries = self._folder.entries_of(self._trial)
        entries |= {str(path.relative_to(self._folder.trial(self._trial))): path for path in artifacts}
        folders = {str(folder) for name in entries for folder in Path(name).parents}
        # What is gone or has changed its kind is removed first, so that nothing is written through an old link.
        for name in sorted(self._sent, reverse=True):
            if not _is_still(self._sent[name].kind, entries.get(name), name in folders):
                self._send(Chunk("removed", b"", name))
                del self._sent[name]
        for name, path in entries.items():
            self._send_file(name, path)

    def _send_file(self, name: str, path: Path) -> None:
        """Send the entry if it has changed since it was last sent.

        One that changes on the way is left for the next time.
        """
        try:
            version = _version(path)
            if self._sent.get(name) != version:
                for chunk in chunks_of(name, path):
                    if chunk.is_last and _version(path) != version:
                        return  # It is being written, so the earlier copy stays for now.
                    self._send(chunk)
                self._sent[name] = version
        except FileNotFoundError:
            return  # The trial has just deleted it.


class _Version(NamedTuple):
    kind: int
    size: int
    modified: int


def _version(path: Path) -> _Version:
    status = path.lstat()
    return _Version(stat.S_IFMT(status.st_mode), status.st_size, status.st_mtime_ns)


def _is_still(kind: int, path: Path | None, has_entries: bool) -> bool:
    """Tell whether an entry is still of this kind. A folder that has entries is not listed itself, so has no path.

    An entry that is not must be removed from the driver's copy.
    """
    if path is None:
        return has_entries and kind == stat.S_IFDIR
    try:
        return _version(path).kind == kind
    except FileNotFoundError:
        return False
