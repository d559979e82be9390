"""Tell workers how to join the Ray of a running search, through a file that only the search's owner can read."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tunekit.basics.errors import refusal
from tunekit.store.folder import SearchFolder
from tunekit.store.live import HintFile
from tunekit.system.files import FileLock


@dataclass
class Invitation:
    """What a worker needs in order to join a search."""

    address: str = ""
    token: str = field(default="", repr=False)
    build: str = ""
    seconds_to_save: float = 0.0


_FILE = HintFile(Invitation)


@contextmanager
def inviting(folder: SearchFolder, invitation: Invitation, snapshot: Path | None) -> Iterator[Path | None]:
    """Offer the invitation to workers until the block ends, and give their copy of the code's snapshot, if any."""
    shutil.rmtree(folder.workers, ignore_errors=True)
    folder.workers.mkdir(mode=0o700)
    # The invitation has its own lock. A killed search leaves it behind, and a resume may hold the folder's by then.
    (folder.workers / "lock").touch(0o600)
    lock = FileLock.acquire(folder.workers / "lock", seconds=10)
    try:
        _require_privacy(folder)
        copy = None
        if snapshot and snapshot.exists():
            copy = folder.workers / "code"
            shutil.copytree(snapshot, copy)
        (folder.workers / "ray.json").touch(0o600)
        (folder.workers / "ray.json").write_bytes(_FILE.dump(invitation))
        yield copy
    finally:
        if lock:
            lock.release()
        shutil.rmtree(folder.workers, ignore_errors=True)


def read_invitation(folder: SearchFolder) -> Invitation | None:
    """Return the invitation that lies in the folder, whether or not its search still runs."""
    try:
        _require_privacy(folder)
    except FileNotFoundError:
        return None
    invitation = _FILE.read(folder.workers / "ray.json")
    return invitation if invitation.token else None


def is_invitation_locked(folder: SearchFolder) -> bool:
    """Tell whether this host sees the invitation's lock, which proves that its search is alive."""
    return FileLock.is_held(folder.workers / "lock")


def _require_privacy(folder: SearchFolder) -> None:
    """Refuse an invitation's folder that any other user can open.

    Whoever reads the token, or writes the address, can run code as this user.
    """
    status = folder.workers.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        fix = "run the search and its workers as one user, on a disk that keeps owners and permissions"
        raise refusal(f"{folder.workers} is not this user's alone", fix)
