"""Replace, lock, move and remove files in ways that survive a crash or a race."""

import errno
import fcntl
import os
import shutil
import stat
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
_SMALLEST_ROOM = 1_000_000
_LONGEST_DISK_WAIT = 1800.0


class _Disk:
    """Knows whether a thread of this process waits for the disk, which is then no sign of a fault."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark this thread as perhaps waiting for the disk until the block ends.

        While such a wait is long, neither the driver nor a supervisor that waits for it is taken for frozen.
        """
        self._since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self._since.pop(threading.get_ident(), None)

    @property
    def is_slow(self) -> bool:
        """Whether a thread has waited for the disk for over a second, but not yet so long that it counts as stuck."""
        return any(1 < time.monotonic() - since < _LONGEST_DISK_WAIT for since in list(self._since.values()))


DISK = _Disk()


def make_scratch() -> Path:
    """Make a temporary folder that only this user can open, and whose path is short enough for sockets."""
    root = tempfile.gettempdir()
    if len(os.fsencode(root)) > _LONGEST_TEMP_ROOT:
        root = "/tmp"
    return Path(tempfile.mkdtemp(prefix="tk-", dir=root))


def replace_file(path: Path, data: bytes) -> None:
    """Write the file in one step, so that readers see the old content or the new, and never a mix."""
    draft = path.with_name(f".{path.name}.new")
    with DISK.in_use():
        draft.write_bytes(data)
        draft.replace(path)


def sync_folder(path: Path) -> None:
    """Flush the folder's list of entries to the disk, so that a new or renamed entry outlasts a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def has_no_room(folder: Path) -> bool:
    """Tell whether the folder's disk is as good as full."""
    return shutil.disk_usage(folder).free < _SMALLEST_ROOM


def has_locks(folder: Path) -> bool:
    """Tell whether the folder's disk supports `flock`, which some network disks do not.

    `FileLock` cannot tell, since on such a disk it grants every lock.
    """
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
        """Lock the file, or return `None` if another process still holds it after `seconds`.

        Only an exclusive lock creates the file.
        """
        if shared:
            flags, operation = os.O_RDONLY, fcntl.LOCK_SH
        else:
            flags, operation = os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX
        descriptor = os.open(path, flags, 0o666)
        if wait_until(lambda: _try_to_lock(descriptor, operation), seconds):
            return cls(descriptor)
        os.close(descriptor)
        return None

    @classmethod
    def is_held(cls, path: Path) -> bool:
        """Tell whether somebody has an exclusive lock on the file, by trying for a shared one."""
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


def _try_to_lock(descriptor: int, operation: int) -> bool:
    """Lock the file without waiting, and tell whether that was granted. On a disk without locks it always is."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True


def entries_below(folder: str | Path, skip_unreadable: bool = False) -> Iterator[os.DirEntry[str]]:
    """Yield all entries below the folder, each subfolder before its own entries. No link is followed.

    `rglob` and `os.walk` pass over a folder that they may not read, so a copy of a trial's files would lack some in
    silence. Here that raises, unless a caller that needs only an estimate sets `skip_unreadable`. A folder that is
    missing counts as empty, since a running trial may remove or replace one at any time.
    """
    harmless = (OSError,) if skip_unreadable else (FileNotFoundError, NotADirectoryError)
    with suppress(*harmless):
        for entry in list(os.scandir(folder)):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from entries_below(entry.path, skip_unreadable)


def is_real_folder(path: str | Path) -> bool:
    """Tell whether the path is a folder, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def move_into(source: Path, target: Path) -> None:
    """Move a folder's entries into another. Folders merge, other entries replace the target's, and links stay links.

    Unlike `shutil.move`, this only renames, and can be run again to finish a move that a kill has cut short.
    """
    if not is_real_folder(source):
        return
    for entry in list(source.iterdir()):
        if is_real_folder(entry) and is_real_folder(target / entry.name):
            move_into(entry, target / entry.name)
        else:
            target.mkdir(parents=True, exist_ok=True)
            remove_tree(target / entry.name)
            entry.rename(target / entry.name)
    with suppress(OSError):  # A process that was given up for lost has just written to it.
        source.rmdir()


def remove_tree(path: str | Path) -> None:
    """Remove a file, a link or a folder, if it is there. Unlike `shutil.rmtree`, this opens locked folders."""
    with suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if not stat.S_ISDIR(mode):
            os.unlink(path)
            return
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            remove_tree(os.path.join(path, name))
        os.rmdir(path)


def copy_entry(source: Path, target: Path) -> None:
    """Copy one file or link, or make a folder without its entries. Pipes and sockets are left out.

    A trial's files are copied with this, to a fork or to where they are set aside. What lies at the target is removed
    first, so that nothing is written through an old link.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_real_folder(source):
        target.mkdir(exist_ok=True)
    elif source.is_symlink() or source.is_file():
        remove_tree(target)
        shutil.copy2(source, target, follow_symlinks=False)


def is_library(path: str) -> bool:
    """Tell whether the path belongs to an installed package or to the standard library, and so is not the user's.

    tunekit treats only the user's own code as the training's: it stores that, and names its lines in messages.
    """
    standard_library = os.path.dirname(os.__file__) + os.sep
    return "/site-packages" in path or "/dist-packages" in path or path.startswith(standard_library)
