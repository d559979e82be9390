"""Write, open and remove checkpoint folders, so that each is either whole or absent.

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
from tunekit.system.files import FileLock, entries_below, sync_folder

MANIFEST = ".tunekit-manifest.json"


class CheckpointError(TunekitError):
    """A checkpoint is missing or damaged."""


def write_checkpoint(
    parent: Path, position: Position, fill: Callable[[Path], object], unit: Unit = "epoch"
) -> tuple[Path, int]:
    """Let `fill` write a new checkpoint in `parent`, seal it, and return its folder and size."""
    folder, size = fill_checkpoint(parent, position, fill, unit)
    seal_checkpoint(folder, position)
    return folder, size


def fill_checkpoint(parent: Path, position: Position, fill: Callable[[Path], object], unit: Unit) -> tuple[Path, int]:
    """Let `fill` write the draft of a new checkpoint, and return the checkpoint's folder and size.

    That folder exists only once `seal_checkpoint` has been called for it.
    """
    # The suffix keeps an attempt that was given up for dead from writing over its successor.
    folder = parent / f"{unit}-{position:04}-{secrets.token_hex(3)}"
    with _draft_of(folder) as draft:
        draft.mkdir(parents=True)
        fill(draft)
        return folder, _size(draft)


def complete_checkpoint(folder: Path, position: Position, fill: Callable[[Path], object]) -> int:
    """Let `fill` add to a checkpoint that is not yet sealed, seal it, and return its size.

    A thread of the attempt does this for a large checkpoint, so that the training goes on meanwhile.
    """
    with _draft_of(folder) as draft:
        fill(draft)
        size = _size(draft)
    seal_checkpoint(folder, position)
    return size


def discard_checkpoint(folder: Path) -> None:
    """Delete what has been written of a checkpoint that will never be sealed."""
    with _draft_of(folder) as draft:
        shutil.rmtree(draft)


def seal_checkpoint(folder: Path, position: Position) -> None:
    """Sync a checkpoint's draft, add its manifest, and give it its name. Afterwards it outlasts a power cut.

    The process that seals it need not be the one that has written it.
    """
    with _draft_of(folder) as draft:
        files = _checksums(draft, sync=True)
        with (draft / MANIFEST).open("w") as manifest:
            manifest.write(json.dumps({"epoch": position, "files": files}))
            manifest.flush()
            os.fsync(manifest.fileno())
        sync_folder(draft)
        draft.rename(folder)
    sync_folder(folder.parent)


def open_checkpoint(folder: Path) -> FileLock:
    """Check that a checkpoint is whole, and protect it from removal until the returned lock is released."""
    lock = None
    try:
        lock = FileLock.acquire(folder / MANIFEST, shared=True, seconds=5.0)
        if damaged := _damaged_files(folder):
            reason = f"{damaged[0]} is not as it was written"
        elif lock is None:
            reason = "it is being removed"
        else:
            return lock
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = f"its manifest is unreadable ({error})" if folder.exists() else "it is gone"
    if lock:
        lock.release()
    raise CheckpointError(f"cannot use the checkpoint {folder}: {reason}")


def _damaged_files(folder: Path) -> list[str]:
    """Return the names of the checkpoint's files that are missing, or that differ from what its manifest says."""
    expected = json.loads((folder / MANIFEST).read_text())["files"]
    found = _checksums(folder, sync=False)
    return [name for name in expected if found.get(name) != expected[name]]


def position_of(folder: Path) -> Position | None:
    """Return the position at which the checkpoint was saved, or `None` if tunekit did not write it.

    A user's own Tuner hands over a checkpoint as a bare folder, so only its manifest can say how far it had come.
    """
    manifest = folder / MANIFEST
    if not manifest.exists():
        return None
    position: Position = json.loads(manifest.read_text())["epoch"]
    return position


def remove_checkpoint(folder: Path) -> bool:
    """Delete the checkpoint unless somebody is reading it, and tell whether it is gone.

    It is renamed first, so that a kill leaves no half of it under its own name.
    """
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
    """Give the hidden folder in which the checkpoint is written, and remove that if the block raises."""
    draft = folder.with_name(f".{folder.name}")
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _size(folder: Path) -> int:
    """Return the bytes in the checkpoint's files, without its manifest."""
    size = 0
    for parent, _, names in os.walk(folder):
        size += sum(os.path.getsize(f"{parent}/{name}") for name in names if name != MANIFEST)
    return size


def _checksums(folder: Path, sync: bool) -> dict[str, list[int]]:
    """Map each file's name to its size and CRC-32. With `sync`, also flush the files and subfolders to the disk."""
    files = {}
    for entry in entries_below(folder):
        path = Path(entry)
        if entry.is_dir():
            if sync:
                sync_folder(path)
        elif entry.name != MANIFEST:
            files[str(path.relative_to(folder))] = _size_and_checksum(path, sync)
    return files


def _size_and_checksum(path: Path, sync: bool) -> list[int]:
    """Return what the manifest notes of one file, by which later damage is found.

    With `sync`, also flush it to the disk.
    """
    with path.open("rb", buffering=0) as file:
        checksum = 0
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        if sync:
            os.fsync(file.fileno())
        return [file.tell(), checksum]
