"""A mount namespace for one attempt, and whether this machine allows one.

A small process, the *holder*, makes the mounts and keeps them alive. The attempt's processes join it, so all its ranks
see one folder. Nobody else sees the mounts, and they vanish with these processes, so a kill leaves none behind.
"""

import marshal
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ClassVar, NamedTuple

import psutil

from tunekit.basics.errors import TunekitError
from tunekit.system.files import remove_tree
from tunekit.system.processes import sigterm_blocked
from tunekit.system.wire import wait_readable
from tunekit.workspace import mounts
from tunekit.workspace.project import Project, is_within

OPAQUE, ORIGIN = "user.overlay.opaque", "user.overlay.origin"
"""The kernel's marks on a folder of the upper layer: it hides the lower one, or it was copied up from that."""
_SCRIPT = [sys.executable, "-I", "-S", mounts.__file__]
_SECONDS_TO_MOUNT = 120.0  # A source may be on a slow network disk.


class Mount(NamedTuple):
    source: str
    target: str
    work_folder: str | None = None
    """An overlay needs an empty folder on the disk of its target. A bind mount has none."""


class MountError(TunekitError):
    """The kernel has refused a namespace or a mount."""


class Namespace:
    """A mount namespace with the wanted mounts, which a holder process keeps alive until it is closed."""

    _user_namespace: ClassVar[int | None] = None
    """All holders of this process share one, as a process cannot go from one user namespace to its sibling."""

    def __init__(self, wanted: Sequence[Mount]) -> None:
        """Start the holder and wait for its mounts. Raise a `MountError` if the kernel refuses them."""
        shared = [] if Namespace._user_namespace is None else [Namespace._user_namespace]
        with sigterm_blocked():
            self._holder = subprocess.Popen(
                [*_SCRIPT, "hold", *map(str, shared)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=shared,
                process_group=0,  # Ctrl-C must not end it before the trial.
            )
        self.holder = self._holder.pid
        answer = self._ask_for(wanted)
        if answer != "ready":
            self.close()
            raise MountError(answer)
        if not shared:
            self._keep_the_user_namespace()

    def _keep_the_user_namespace(self) -> None:
        """Keep the holder's user namespace open for later holders, if it has had to make one."""
        path = f"/proc/{self.holder}/ns/user"
        if not os.path.samefile("/proc/self/ns/user", path):
            Namespace._user_namespace = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        """Kill the holder, and collect it on a thread, so that the next trial need not wait for the unmounting."""
        self._holder.kill()
        threading.Thread(target=self._holder.communicate, name="tunekit-unmount", daemon=True).start()

    def _ask_for(self, wanted: Sequence[Mount]) -> str:
        """Send the mounts to the holder, and return its answer: "ready", or why it has failed."""
        assert self._holder.stdin
        assert self._holder.stdout
        with suppress(BrokenPipeError):  # It has failed already, and its output says why.
            self._holder.stdin.write(marshal.dumps([tuple(mount) for mount in wanted]))
        if not wait_readable([self._holder.stdout], _SECONDS_TO_MOUNT):
            return f"mounting took over {_SECONDS_TO_MOUNT:.0f} s"
        return self._holder.stdout.read(1000).decode(errors="replace").strip()


def seen_from_outside(holder: int | None, path: str | Path) -> str:
    """Return a path by which any process sees what the attempt sees at this path.

    The mounts exist only in the holder's namespace, which others can look into through `/proc`.
    """
    if not holder:
        return str(path)  # The attempt has no mounts.
    return f"/proc/{holder}/root{path}"


def command_inside(holder: int | None, directory: Path, command: Sequence[str]) -> list[str]:
    """Return a command that joins the namespace and then runs this one.

    A program knows nothing of the namespace, so it must be put there before it starts.
    """
    if not holder:
        return list(command)  # The attempt has no mounts.
    return [*_SCRIPT, "run", str(holder), str(directory), *command]


@cache
def why_no_mounts() -> str | None:
    """Return why this user cannot make a mount namespace here, or `None` if they can.

    This is found out by making one, as the reasons for a refusal are many.
    """
    if sys.platform != "linux":
        return "this is not Linux"
    try:
        Namespace([]).close()
    except MountError as error:
        return f"this user may not make a mount namespace here ({error})"
    return None


def why_no_overlay(project: Project, trees: Sequence[str], place: Path) -> str | None:
    """Return why these folders cannot have overlays in a sandbox on the disk of `place`, or `None` if they can."""
    if reason := why_no_mounts():
        return reason
    if path := _mount_point_inside(project, trees):
        return f"an overlay would not show the disk that is mounted at {path}"
    one_for_each_disk = {os.stat(source).st_dev: source for source in map(project.source, trees)}
    nearest_existing = next(filter(os.path.isdir, [place, *place.parents]))
    return _try_overlays(tuple(one_for_each_disk.values()), nearest_existing)


def _mount_point_inside(project: Project, trees: Sequence[str]) -> str | None:
    """Return a path inside one of the trees at which a disk is mounted that a trial would need from the overlay.

    An overlay shows only the disk of its own folder, so the trial would find that path empty.
    """
    for mount in psutil.disk_partitions(all=True):
        path = mount.mountpoint
        if project.is_shared(path) or project.ignored.match(path, is_folder=True) or path in project.outputs:
            continue
        if any(path != tree and is_within(path, tree) for tree in trees):
            return path
    return None


@cache
def _try_overlays(sources: tuple[str, ...], place: Path) -> str | None:
    """Mount an overlay of each source in a scratch folder in `place`, and return why that fails, if it does.

    Whether it works depends on the kernel and on both disks, so only a try can tell.
    """
    scratch = tempfile.mkdtemp(prefix=".tunekit-", dir=place)
    try:
        os.setxattr(scratch, OPAQUE, b"y")
        wanted = [Mount(source, tempfile.mkdtemp(dir=scratch), tempfile.mkdtemp(dir=scratch)) for source in sources]
        Namespace(wanted).close()
    except (MountError, OSError) as error:
        return f"the kernel refuses an overlay on the disk of {place} ({error})"
    finally:
        remove_tree(scratch)
    return None
