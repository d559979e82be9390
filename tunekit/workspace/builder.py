"""Place the project's files in a sandbox, and note each, so that it can later be told from what the trial has made."""

import fcntl
import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress

from tunekit.workspace.manifest import PlacedEntry
from tunekit.workspace.namespace import OPAQUE
from tunekit.workspace.project import Project, parents

_FICLONE = 0x40049409
_SMALLEST_CLONED = 65_536


class Builder:
    """Builds one sandbox, entry by entry. Each method takes the user's path of an entry.

    The first entry for a path stays, and none is placed at a path that the trial has deleted or replaced.
    """

    def __init__(self, project: Project, sandbox: str, deleted: Collection[str]) -> None:
        self.placed: dict[str, PlacedEntry] = {}
        self._project = project
        self._sandbox = sandbox
        self._deleted = frozenset(deleted)
        self._folder_times: dict[str, tuple[int, int]] = {}
        os.mkdir(sandbox, 0o700)  # The stored code may hold secrets.
        self.placed["/"] = PlacedEntry("folder")

    def is_deleted(self, path: str) -> bool:
        """Tell whether the path, or a folder above it, is to be left out of the sandbox."""
        return bool(self._deleted) and not self._deleted.isdisjoint([path, *parents(path)])

    def folder(self, path: str) -> bool:
        """Place a folder without its entries if there is room, and tell whether a plain folder is at the path now."""
        if self._has_room_for(path):
            self._make_folder(path)
        return path in self.placed and self.placed[path].kind == "folder"

    def _make_folder(self, path: str) -> None:
        """Make it with the mode of the project's folder, but writable, and note that folder's times for `finish`."""
        try:
            status = os.stat(self._project.source(path))
            self._folder_times[path] = status.st_atime_ns, status.st_mtime_ns
            mode = stat.S_IMODE(status.st_mode) | stat.S_IRWXU
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            mode = 0o777  # Only the stored code still has it, or this node lacks it.
        os.mkdir(self._sandbox + path, mode)
        self.placed[path] = PlacedEntry("folder")

    def copy(self, path: str, source: str | None = None) -> None:
        """Place a copy of `source`, or by default of the project's file, with the same mode and times."""
        if self._has_room_for(path):
            with suppress(FileNotFoundError):  # It has just been removed.
                _copy(source or self._project.source(path), self._sandbox + path)
                self.placed[path] = PlacedEntry.file(os.lstat(self._sandbox + path))

    def link(self, path: str, text: str) -> None:
        """Place a symbolic link that leads to `text`."""
        if self._has_room_for(path):
            os.symlink(text, self._sandbox + path)
            self.placed[path] = PlacedEntry("link", text)

    def hard_link(self, path: str, source: str) -> None:
        """Place a hard link to `source`, so that the trial reads and writes the project's own file.

        Across disks, or to another user's file, no hard link is possible, and a symbolic one takes its place.
        """
        if not self._has_room_for(path):
            return
        try:
            os.link(source, self._sandbox + path)
        except OSError:
            self.link(path, source)
        else:
            self.placed[path] = PlacedEntry.shared_file(os.lstat(self._sandbox + path))

    def hide(self, path: str) -> None:
        """Keep an overlay from showing the project's entry at the path. What has been placed there still shows.

        Overlayfs has two marks for that: an attribute that makes a folder opaque, and a *whiteout*, a device that
        stands for a deleted entry.
        """
        if not self._project.has(path):
            return
        if path in self.placed:
            if self.placed[path].kind == "folder":  # A file or a link covers the project's entry by itself.
                os.setxattr(self._sandbox + path, OPAQUE, b"y")
                self.placed[path] = PlacedEntry("opaque folder")
        elif self._make_room_for_a_whiteout(os.path.dirname(path)):
            os.mknod(self._sandbox + path, stat.S_IFCHR, 0)
            self.placed[path] = PlacedEntry("whiteout")

    def finish(self) -> None:
        """Give each folder the times that it has in the project, since placing its entries has changed them.

        The times matter because scripts choose the newest of several folders.
        """
        for path, times in self._folder_times.items():
            os.utime(self._sandbox + path, ns=times)

    def _make_room_for_a_whiteout(self, folder: str) -> bool:
        """Place the folder, and tell whether an overlay shows the project's entries in it.

        It shows none if the folder, or one above it, is already hidden or replaced. Then no whiteout is needed.
        """
        kinds = (self.placed[path].kind for path in (folder, *parents(folder)) if path in self.placed)
        return all(kind == "folder" for kind in kinds) and self.folder(folder)

    def _has_room_for(self, path: str) -> bool:
        """Tell whether an entry may be placed at the path, and place any missing folders above it."""
        if path in self.placed or path in self._deleted:
            return False
        parent = os.path.dirname(path)
        if parent in self.placed:
            return self.placed[parent].is_a_folder
        return self.folder(parent)


def _copy(source: str, target: str) -> None:
    """Copy a file to a new one with the same mode and times. One that may not be read becomes an empty file."""
    status = os.stat(source)
    writing = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchmod(writing, stat.S_IMODE(status.st_mode))
        _copy_contents(source, writing, status.st_size)
    except PermissionError:
        os.fchmod(writing, 0)  # The trial can list it and not read it, as in the project.
    except FileNotFoundError:
        os.unlink(target)
        raise
    finally:
        os.close(writing)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_contents(source: str, writing: int, size: int) -> None:
    """Write the source's bytes to the descriptor. A large file is cloned where the disk can, which takes no room."""
    with open(source, "rb", buffering=0) as reading, open(writing, "wb", closefd=False) as target:
        if size >= _SMALLEST_CLONED:
            with suppress(OSError):  # The disk has no reflinks.
                fcntl.ioctl(writing, _FICLONE, reading.fileno())
                return
        shutil.copyfileobj(reading, target, min(size + 1, 1 << 20))
