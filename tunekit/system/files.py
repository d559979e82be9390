"""Small file operations that must survive a crash or a race."""

import errno
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from tunekit.system.clock import wait_until

# Socket paths end at 107 bytes, and Ray's lie about 69 below the scratch folder.
_LONGEST_TEMP_ROOT = 24
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LONGEST_DISK_WAIT = 1800.0


class _Disk:
    """Knows whether a thread of this process waits for the disk, which is then no sign of a fault."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self._since.pop(threading.get_ident(), None)

    @property
    def is_slow(self) -> bool:
        return any(1 < time.monotonic() - since < _LONGEST_DISK_WAIT for since in list(self._since.values()))


DISK = _Disk()


def make_scratch() -> Path:
    """A folder of mode 0700 whose path is short enough for sockets."""
    root = tempfile.gettempdir()
    if len(os.fsencode(root)) > _LONGEST_TEMP_ROOT:
        root = "/tmp"
    return Path(tempfile.mkdtemp(prefix="tk-", dir=root))


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a mix."""
    draft = path.with_name(f".{path.name}.new")
    with DISK.in_use():
        draft.write_bytes(data)
        draft.replace(path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def has_locks(folder: Path) -> bool:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_LOCKS
    return True


class FileLock:
    """An advisory lock that the kernel releases when its holder dies.

    The filelock package has no shared mode that works on a read-only folder, which readers need. On a disk
    without locks it is always granted; see `has_locks`.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor

    @classmethod
    def acquire(cls, path: Path, *, shared: bool = False, seconds: float = 0.0) -> Self | None:
        """`None` if it is still held after `seconds`. Only an exclusive lock creates the file."""
        descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)

        def locked() -> bool:
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            return True

        if wait_until(locked, seconds):
            return cls(descriptor)
        os.close(descriptor)
        return None

    @classmethod
    def is_held(cls, path: Path) -> bool:
        try:
            probe = cls.acquire(path, shared=True)
        except FileNotFoundError:
            return False
        if probe:
            probe.release()
        return probe is None

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave it locked while a forked child has a copy of the descriptor.
            with suppress(OSError):  # The disk has no locks.
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None


def entries_below(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Without links and bytecode. `os.walk` follows each link, which in a working folder counts as the trial's use."""
    with suppress(OSError):  # It has just been renamed or removed.
        for entry in list(os.scandir(folder)):
            if not entry.is_symlink() and entry.name != "__pycache__":
                yield entry
                yield from entries_below(entry.path) if entry.is_dir() else ()


def is_library(path: str) -> bool:
    return (
        "/site-packages" in path or "/dist-packages" in path or path.startswith(os.path.dirname(os.__file__) + os.sep)
    )
