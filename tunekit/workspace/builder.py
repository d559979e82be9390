"""Place the project's files in a sandbox, and note each, so that it can later be told from what the trial has made."""

import fcntl
import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress

from tunekit.workspace.namespace import OPAQUE
from tunekit.workspace.project import Project, parents
from tunekit.workspace.workdir import Placed

_FICLONE = 0x40049409
_SMALLEST_CLONED = 65_536


class Builder:
    """Each method takes the user's path of an entry. The first entry for a path stays, and none is placed at a path
    that the trial has deleted or replaced."""

    def __init__(self, project: Project, sandbox: str, deleted: Collection[str]) -> None:
        self.placed: dict[str, Placed] = {}
        self._project, self._sandbox, self._deleted = project, sandbox, frozenset(deleted)
        self._folder_times: dict[str, tuple[int, int]] = {}
        os.mkdir(sandbox, 0o700)  # The stored code may hold secrets.
        self.placed["/"] = Placed("folder")

    def is_deleted(self, path: str) -> bool:
        return bool(self._deleted) and not self._deleted.isdisjoint([path, *parents(path)])

    def folder(self, path: str) -> bool:
        """Return whether there is a folder at the path afterwards."""
        if self._has_room_for(path):
            try:
                status = os.stat(self._project.source(path))
                self._folder_times[path] = status.st_atime_ns, status.st_mtime_ns
                mode = stat.S_IMODE(status.st_mode) | stat.S_IRWXU
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                mode = 0o777  # Only the stored code still has it, or this node lacks it.
            os.mkdir(self._sandbox + path, mode)
            self.placed[path] = Placed("folder")
        return path in self.placed and self.placed[path].kind == "folder"

    def copy(self, path: str, source: str | None = None) -> None:
        """The copy has the mode and the times of its source, which is the project's file unless another is given."""
        if self._has_room_for(path):
            with suppress(FileNotFoundError):  # It has just been removed.
                _copy(source or self._project.source(path), self._sandbox + path)
                self.placed[path] = Placed.file(os.lstat(self._sandbox + path))

    def link(self, path: str, text: str) -> None:
        if self._has_room_for(path):
            os.symlink(text, self._sandbox + path)
            self.placed[path] = Placed("link", text)

    def hard_link(self, path: str, source: str) -> None:
        """Across disks, or to another user's file, only a symbolic link is possible."""
        if not self._has_room_for(path):
            return
        try:
            os.link(source, self._sandbox + path)
        except OSError:
            self.link(path, source)
        else:
            self.placed[path] = Placed.shared_file(os.lstat(self._sandbox + path))

    def hide(self, path: str) -> None:
        """Under an overlay, keep the project's entry from showing. What has been placed at the path still shows."""
        is_there = self._project.has(path)
        if is_there and path in self.placed and self.placed[path].kind == "folder":
            os.setxattr(self._sandbox + path, OPAQUE, b"y")
            self.placed[path] = Placed("opaque folder")
        elif is_there and path not in self.placed and self._shows_the_project(os.path.dirname(path)):
            os.mknod(self._sandbox + path, stat.S_IFCHR, 0)
            self.placed[path] = Placed("whiteout")

    def finish(self) -> None:
        """Scripts choose the newest of several folders, and placing their entries has changed their times."""
        for path, times in self._folder_times.items():
            os.utime(self._sandbox + path, ns=times)

    def _shows_the_project(self, folder: str) -> bool:
        kinds = (self.placed[path].kind for path in (folder, *parents(folder)) if path in self.placed)
        return all(kind == "folder" for kind in kinds) and self.folder(folder)

    def _has_room_for(self, path: str) -> bool:
        if path in self.placed or path in self._deleted:
            return False
        parent = os.path.dirname(path)
        return self.placed[parent].is_a_folder if parent in self.placed else self.folder(parent)


def _copy(source: str, target: str) -> None:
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
    with open(source, "rb", buffering=0) as reading, open(writing, "wb", closefd=False) as target:
        if size >= _SMALLEST_CLONED:
            with suppress(OSError):  # The disk has no reflinks.
                fcntl.ioctl(writing, _FICLONE, reading.fileno())
                return
        shutil.copyfileobj(reading, target, min(size + 1, 1 << 20))
