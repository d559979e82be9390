"""Checkpoint folders that are whole or absent.

A checkpoint is written into a hidden draft folder, synced, and renamed. Its manifest lists each file's size
and checksum, so later damage is noticed too. Readers hold a shared lock on the manifest, and removal needs
an exclusive one, so a checkpoint in use is never deleted.
"""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tunekit.basics.errors import TunekitError
from tunekit.model.events import Position, Unit
from tunekit.system.files import FileLock, sync_folder

MANIFEST = ".tunekit-manifest.json"


class CheckpointError(TunekitError):
    """A checkpoint is missing or damaged."""


def write_checkpoint(
    parent: Path, position: Position, fill: Callable[[Path], object], unit: Unit = "epoch"
) -> tuple[Path, int]:
    """Let `fill` write into a new checkpoint. Returns its folder and size."""
    folder, size = fill_checkpoint(parent, position, fill, unit)
    seal_checkpoint(folder, position)
    return folder, size


def fill_checkpoint(parent: Path, position: Position, fill: Callable[[Path], object], unit: Unit) -> tuple[Path, int]:
    """The first half of `write_checkpoint`. The folder that it returns exists only once it is sealed."""
    # The suffix keeps an attempt that was given up for dead from writing over its successor.
    folder = parent / f"{unit}-{position:04}-{secrets.token_hex(3)}"
    with _draft_of(folder) as draft:
        draft.mkdir(parents=True)
        fill(draft)
        return folder, _size(draft)


def complete_checkpoint(folder: Path, position: Position, fill: Callable[[Path], object]) -> int:
    """Add to a checkpoint that is not yet sealed, and seal it. Returns its size."""
    with _draft_of(folder) as draft:
        fill(draft)
        size = _size(draft)
    seal_checkpoint(folder, position)
    return size


def seal_checkpoint(folder: Path, position: Position) -> None:
    """The second half, which another process may do. When it returns, the checkpoint outlasts a power cut."""
    with _draft_of(folder) as draft:
        files = _survey(draft, sync=True)
        with (draft / MANIFEST).open("w") as manifest:
            manifest.write(json.dumps({"epoch": position, "files": files}))
            manifest.flush()
            os.fsync(manifest.fileno())
        sync_folder(draft)
        draft.rename(folder)
    sync_folder(folder.parent)


def open_checkpoint(folder: Path) -> FileLock:
    """Check that a checkpoint is whole, and protect it from removal until the lock is released."""
    lock = None
    try:
        lock = FileLock.acquire(folder / MANIFEST, shared=True, seconds=5.0)
        expected = json.loads((folder / MANIFEST).read_text())["files"]
        found = _survey(folder, sync=False)
        damaged = [name for name in expected if found.get(name) != expected[name]]
        if lock and not damaged:
            return lock
        reason = f"{damaged[0]} is not as it was written" if damaged else "it is being removed"
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = f"its manifest is unreadable ({error})" if folder.exists() else "it is gone"
    if lock:
        lock.release()
    raise CheckpointError(f"cannot use the checkpoint {folder}: {reason}")


def position_of(folder: Path) -> Position | None:
    """`None` for a checkpoint that tunekit did not write."""
    manifest = folder / MANIFEST
    return json.loads(manifest.read_text())["epoch"] if manifest.exists() else None


def remove_checkpoint(folder: Path) -> bool:
    """False if somebody is reading it."""
    try:
        lock = FileLock.acquire(folder / MANIFEST)
    except FileNotFoundError:
        return True
    if lock is None:
        return False
    try:
        doomed = folder.rename(folder.with_name(f".removed-{folder.name.lstrip('.')}"))
    finally:
        lock.release()
    shutil.rmtree(doomed)
    return True


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """It is removed after an error."""
    draft = folder.with_name(f".{folder.name}")
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _size(folder: Path) -> int:
    walk = os.walk(folder)
    return sum(os.path.getsize(f"{top}/{name}") for top, _, names in walk for name in names if name != MANIFEST)


def _survey(folder: Path, sync: bool) -> dict[str, list[int]]:
    """The size and CRC-32 of every file."""
    files = {}
    for parent, subfolders, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            if name == MANIFEST:
                continue
            with path.open("rb", buffering=0) as file:
                checksum = 0
                while block := file.read(1 << 20):
                    checksum = zlib.crc32(block, checksum)
                files[str(path.relative_to(folder))] = [file.tell(), checksum]
                if sync:
                    os.fsync(file.fileno())
        for name in subfolders if sync else []:
            sync_folder(Path(parent, name))
    return files
