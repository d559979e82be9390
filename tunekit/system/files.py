"""Small file operations that must survive a crash or a race."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import Self

from tunekit.system.clock import wait_until

# Socket paths end at 107 bytes, and Ray's lie about 69 below the scratch folder.
_LONGEST_TEMP_ROOT = 24


def make_scratch() -> Path:
    """A folder of mode 0700 whose path is short enough for sockets."""
    root = tempfile.gettempdir()
    if len(os.fsencode(root)) > _LONGEST_TEMP_ROOT:
        root = "/tmp"
    return Path(tempfile.mkdtemp(prefix="tk-", dir=root))


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a mix."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(data)
    draft.replace(path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FileLock:
    """An advisory lock that the kernel releases when its holder dies.

    The filelock package has no shared mode that works on a read-only folder, which readers need.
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
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None
