"""Record what tunekit has placed in a sandbox, and find out from that what the trial has made and deleted there.

An entry counts as the trial's own unless the manifest lists it and it is unchanged. No link in a sandbox is followed.
"""

import filecmp
import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from tunekit.workspace.listing import CACHES
from tunekit.workspace.namespace import OPAQUE, ORIGIN
from tunekit.workspace.paths import original
from tunekit.workspace.project import name_of

OVERLAY_WORK = ".overlay-work"
"""A folder at the top of a sandbox, for the kernel's own use."""


class PlacedEntry(NamedTuple):
    """How to recognise an entry that tunekit has placed, for as long as the trial has not changed it."""

    kind: Literal["file", "shared file", "link", "folder", "opaque folder", "whiteout"]
    identity: str | int = 0
    """A file's `st_ctime`, a shared file's inode, or a link's text."""
    size: int = 0
    modified: int = 0

    @classmethod
    def file(cls, status: os.stat_result) -> "PlacedEntry":
        """Describe a copy by its `st_ctime`, which any change sets and no program can set back."""
        return cls("file", status.st_ctime_ns, status.st_size, status.st_mtime_ns)

    @classmethod
    def shared_file(cls, status: os.stat_result) -> "PlacedEntry":
        """Describe a hard link by its inode, as it stays the project's file whatever is written to it."""
        return cls("shared file", status.st_ino, status.st_size, status.st_mtime_ns)

    @property
    def is_a_folder(self) -> bool:
        return self.kind in ("folder", "opaque folder")


@dataclass
class Manifest:
    """Where a sandbox lies, and what tunekit has placed in it."""

    sandbox: str
    """The sandbox's path, relative to the trial's folder."""
    directory: str
    """The absolute path of the experiment's folder."""
    project: str
    """The experiment's folder as seen from the trial's folder, which still holds after both have been copied."""
    inode: int = 0
    """The sandbox's inode, which shows whether the search folder has been copied since."""
    placed: dict[str, PlacedEntry] = field(default_factory=dict)


@dataclass
class Changes:
    """What a sandbox holds, by the user's paths."""

    made: list[str] = field(default_factory=list)
    """The trial's files, links and new folders. Each folder comes before its entries."""
    absolute_links: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    not_its_own: list[str] = field(default_factory=list)
    """What goes away with the sandbox."""
    project_folders: list[str] = field(default_factory=list)
    """These go away too, unless the trial has files in them. Each comes after the folders in it."""


def changes_in(trial_folder: Path, manifest: Manifest) -> Changes:
    """Return what the trial has made and deleted in the manifest's sandbox."""
    return _Comparison(trial_folder, manifest).changes


class _Comparison:
    """Compares a sandbox with its manifest. From outside an overlay, the sandbox shows its upper layer."""

    def __init__(self, trial_folder: Path, manifest: Manifest) -> None:
        self.changes = Changes()
        self._manifest = manifest
        self._sandbox = os.path.normpath(trial_folder / manifest.sandbox)
        self._project = trial_folder / manifest.project
        if not os.path.isdir(self._sandbox):
            return
        self._was_copied = os.stat(self._sandbox).st_ino != manifest.inode
        self._unchanged = {"/"}
        self._compare_entries("")
        gone_or_changed = manifest.placed.keys() - self._unchanged
        self.changes.deleted += filter(_stays_deleted, gone_or_changed)

    def _compare_entries(self, folder: str) -> None:
        for entry in _entries(self._sandbox + folder):
            path = f"{folder}/{entry.name}"
            with suppress(FileNotFoundError):  # A trial that still runs has just removed it.
                self._compare(path, entry)

    def _compare(self, path: str, entry: os.DirEntry[str]) -> None:
        """Sort one entry of the sandbox into `changes`: as tunekit's, as a mark of deletion, or as the trial's."""
        placed = self._manifest.placed.get(path)
        if _is_never_kept(path, entry, placed) or (placed and self._is_unchanged(path, entry, placed)):
            self._unchanged.add(path)
            self.changes.not_its_own.append(path)
        elif entry.is_dir(follow_symlinks=False):
            self._compare_a_folder(path, _marks_of(entry.path), placed)
        elif _is_a_whiteout(entry.stat(follow_symlinks=False)):
            self.changes.deleted.append(path)
            self.changes.not_its_own.append(path)
        else:
            self.changes.made.append(path)
            if _is_an_absolute_link_into_a_sandbox(entry):
                self.changes.absolute_links.append(path)

    def _compare_a_folder(self, path: str, marks: list[str], placed: PlacedEntry | None) -> None:
        """Sort a folder into `changes` as the project's or as the trial's own, and compare its entries.

        An overlay marks a folder that the trial has made anew as opaque, and one that it has copied up with its origin.
        """
        was_placed_opaque = placed is not None and placed.kind == "opaque folder"
        was_placed = placed is not None and placed.is_a_folder
        is_made_anew = OPAQUE in marks and not was_placed_opaque
        if is_made_anew:
            self.changes.deleted.append(path)
        is_the_projects = not is_made_anew and (was_placed or ORIGIN in marks)
        if is_the_projects:
            self._compare_entries(path)
            self._unchanged.add(path)
            self.changes.project_folders.append(path)
        else:
            self.changes.made.append(path)
            self._compare_entries(path)

    def _is_unchanged(self, path: str, entry: os.DirEntry[str], placed: PlacedEntry) -> bool:
        """Tell whether the entry is still as tunekit placed it. A folder never is, as its entries must be compared."""
        status = entry.stat(follow_symlinks=False)
        if placed.kind == "link":
            return entry.is_symlink() and os.readlink(entry.path) == placed.identity
        if placed.kind == "whiteout":
            return _is_a_whiteout(status)
        if placed.is_a_folder or not stat.S_ISREG(status.st_mode):
            return False
        if self._was_copied:
            return self._is_unchanged_in_a_copy(path, status, placed)
        if placed.kind == "shared file":
            return placed.identity == status.st_ino
        return placed == PlacedEntry.file(status)

    def _is_unchanged_in_a_copy(self, path: str, status: os.stat_result, placed: PlacedEntry) -> bool:
        """Judge a file by its size and time, or else by the project's contents, in a search that has been copied.

        Copying has given every file a new inode and a new `st_ctime`.
        """
        if (status.st_size, status.st_mtime_ns) == (placed.size, placed.modified):
            return True
        in_the_project = self._project / name_of(path, self._manifest.directory)
        return in_the_project.is_file() and filecmp.cmp(self._sandbox + path, in_the_project, shallow=False)


def _is_a_whiteout(status: os.stat_result) -> bool:
    """Tell whether the entry is the device with which an overlay marks a deleted file."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def _is_an_absolute_link_into_a_sandbox(entry: os.DirEntry[str]) -> bool:
    """Tell whether the entry is a link that names a sandbox by its path, and so would dangle once that is gone."""
    if not entry.is_symlink():
        return False
    text = os.readlink(entry.path)
    return original(text) != text


def _is_never_kept(path: str, entry: os.DirEntry[str], placed: PlacedEntry | None) -> bool:
    """Tell whether the entry goes away with the sandbox, whatever the trial has written to it.

    This holds for caches, for the overlays' work folder, and for the trial's version of the project's repository.
    """
    if entry.name == ".git":
        return entry.is_dir(follow_symlinks=False) and (placed is not None or ORIGIN in _marks_of(entry.path))
    return entry.name in CACHES or path == f"/{OVERLAY_WORK}"


def _stays_deleted(path: str) -> bool:
    """Tell whether later attempts must lack this deleted path too. A deleted cache is not remembered."""
    return set(CACHES).isdisjoint(path.split("/"))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """List a folder of the sandbox, after giving its owner back any rights that the trial has taken away.

    The trial's files could otherwise be neither found nor moved out.
    """
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):  # The trial has locked a folder of its own.
        os.chmod(folder, stat.S_IMODE(os.lstat(folder).st_mode) | stat.S_IRWXU)
    with os.scandir(folder) as entries:
        return list(entries)


def _marks_of(folder: str) -> list[str]:
    """Return the names of the folder's extended attributes, among which are an overlay's marks."""
    try:
        return os.listxattr(folder, follow_symlinks=False)
    except (OSError, AttributeError):
        return []  # This disk or system has no such attributes, and so no overlay.
