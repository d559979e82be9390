"""What a trial has made and deleted in its working folder, and how that is taken out of a sandbox.

Between attempts, the trial's folder has:

- `work/`, with what it has made in the experiment's folder, and `above/`, with what it has made outside that;
- `workdir.json`, with the names of the project's files that it has deleted or replaced, and of those that it has read.

During an attempt its files are in the sandbox, `work` is a link to them, and a manifest lists what tunekit has placed
there. The manifest's name says how far the attempt's supervisor has come, so `take_files_out` can finish after
any kill. Nothing here follows a link in a sandbox or among the trial's files.
"""

import filecmp
import json
import os
import stat
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from tunekit.system.files import copy_entry, entries_below, is_real_folder, move_into, remove_tree, replace_file
from tunekit.workspace import format3
from tunekit.workspace.listing import CACHES
from tunekit.workspace.namespace import OPAQUE, ORIGIN
from tunekit.workspace.paths import original
from tunekit.workspace.project import UP, name_of, outermost, parents

WORK, ABOVE, NOTES = "work", "above", "workdir.json"
OVERLAY_WORK = ".overlay-work"
"""A folder at the top of a sandbox, for the kernel's own use."""
_BUILDING, _OPEN, _CLOSING = ".sandbox-building", ".sandbox-open", ".sandbox-closing"


class Placed(NamedTuple):
    """How to recognise an entry that tunekit has placed, for as long as the trial has not changed it."""

    kind: Literal["file", "shared file", "link", "folder", "opaque folder", "whiteout"]
    identity: str | int = 0
    """A file's `st_ctime`, a shared file's inode, or a link's text."""
    size: int = 0
    modified: int = 0

    @classmethod
    def file(cls, status: os.stat_result) -> "Placed":
        """Any change of a file sets its `st_ctime`, which no program can set back."""
        return cls("file", status.st_ctime_ns, status.st_size, status.st_mtime_ns)

    @classmethod
    def shared_file(cls, status: os.stat_result) -> "Placed":
        """A hard link stays the project's file, whatever is written to it."""
        return cls("shared file", status.st_ino, status.st_size, status.st_mtime_ns)

    @property
    def is_a_folder(self) -> bool:
        return self.kind in ("folder", "opaque folder")


@dataclass
class Notes:
    deleted: list[str] = field(default_factory=list)
    """The project's entries that the trial no longer sees, as it has deleted them or has its own in their place."""
    read: list[str] | None = None
    """The project's files that it has read. `None` if they were not watched."""
    read_before_a_score: list[str] = field(default_factory=list)
    absolute_links: list[str] = field(default_factory=list)
    """Its links to absolute paths in the sandbox. Between attempts they are relative, as the sandbox is gone."""
    sandbox: str | None = None
    """The sandbox in the search folder that it must have again, as its files may hold paths into that."""


@dataclass
class Manifest:
    sandbox: str
    """From the trial's folder."""
    directory: str
    project: str
    """The experiment's folder as seen from the trial's folder, which still holds after both have been copied."""
    inode: int = 0
    """The sandbox's, which changes if the search folder is copied."""
    placed: dict[str, Placed] = field(default_factory=dict)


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


@dataclass(frozen=True)
class Workdir:
    trial_folder: Path

    @property
    def path(self) -> Path:
        return self.trial_folder / WORK

    def place_of(self, name: str) -> Path:
        """Return where the trial's own entry of this name lies between attempts."""
        if name == ".." or name.startswith("../"):
            return self.trial_folder.joinpath(ABOVE, *(UP if part == ".." else part for part in name.split("/")))
        return self.path / name

    def entries(self) -> dict[str, Path]:
        """Map the name of each of the trial's files, links and folders to where it is now."""
        if manifest := self._manifest(_OPEN):
            sandbox, made = self._sandbox(manifest), _Comparison(self.trial_folder, manifest).changes.made
            return {name_of(path, manifest.directory): Path(sandbox + path) for path in made}
        entries = {}
        for top in filter(is_real_folder, [self.path, self.trial_folder / ABOVE]):
            for entry in entries_below(top):
                name = name_of(entry.path, str(top))
                entries[name if top == self.path else name.replace(UP, "..")] = Path(entry.path)
        return entries

    def made(self) -> list[Path]:
        """Return the files that the trial has made or changed in the experiment's folder."""
        return [self.path / name for name, path in self.entries().items() if _is_a_file(path) and name[:3] != "../"]

    def made_above(self) -> list[Path]:
        """Return its files outside that folder. During an attempt there are none."""
        return [path for entry in entries_below(self.trial_folder / ABOVE) if _is_a_file(path := Path(entry.path))]

    def copy_to(self, other: "Workdir") -> None:
        """Give another trial all that this one has made and deleted so far."""
        other.trial_folder.mkdir(parents=True, exist_ok=True)
        for name, path in self.entries().items():
            copy_entry(path, other.place_of(name))
        for entry in entries_below(self.trial_folder / format3.MIRROR):
            copy_entry(Path(entry.path), other.trial_folder / os.path.relpath(entry.path, self.trial_folder))
        notes = self.notes()
        if manifest := self._manifest(_OPEN):
            notes = _with_changes(notes, manifest, _Comparison(self.trial_folder, manifest).changes)
        other.keep_notes(replace(notes, sandbox=None))

    def notes(self) -> Notes:
        try:
            return Notes(**json.loads((self.trial_folder / NOTES).read_text()))
        except FileNotFoundError:
            return Notes()

    def keep_notes(self, notes: Notes) -> None:
        replace_file(self.trial_folder / NOTES, json.dumps(asdict(notes)).encode())

    def begin_building(self, manifest: Manifest) -> None:
        """Call this before the sandbox is made."""
        self.trial_folder.mkdir(parents=True, exist_ok=True)
        replace_file(self.trial_folder / _BUILDING, json.dumps(vars(manifest)).encode())

    def move_in(self, manifest: Manifest) -> None:
        """Add the trial's own files to a sandbox that has the project's."""
        sandbox = self._sandbox(manifest)
        manifest.inode = os.stat(sandbox).st_ino
        replace_file(self.trial_folder / _OPEN, json.dumps(vars(manifest)).encode())
        (self.trial_folder / _BUILDING).unlink()
        for folder, place in reversed(self._levels(manifest.directory)):
            move_into(place, Path(sandbox + folder))
        remove_tree(self.trial_folder / ABOVE)
        for name in self.notes().absolute_links:
            if os.path.islink(link := os.path.normpath(f"{sandbox}{manifest.directory}/{name}")):
                _relink(link, os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link))))
        self.path.symlink_to(manifest.sandbox + manifest.directory)

    def take_files_out(self) -> None:
        """Keep what the trial has made, and remove its sandbox. This is safe after any kill, also one in this call."""
        format3.clear_mirrors(self.trial_folder, self.path)
        changes = None
        if manifest := self._manifest(_OPEN):
            changes = _Comparison(self.trial_folder, manifest).changes
            self.keep_notes(_with_changes(self.notes(), manifest, changes))
            (self.trial_folder / _OPEN).rename(self.trial_folder / _CLOSING)
        if manifest := self._manifest(_CLOSING):
            self._move_out(manifest, changes or _Comparison(self.trial_folder, manifest).changes)
            # Like a half-built sandbox, it now holds nothing of the trial's.
            (self.trial_folder / _CLOSING).rename(self.trial_folder / _BUILDING)
        if manifest := self._manifest(_BUILDING):
            remove_tree(self._sandbox(manifest))
            (self.trial_folder / _BUILDING).unlink()

    def _move_out(self, manifest: Manifest, changes: Changes) -> None:
        sandbox = self._sandbox(manifest)
        for path in changes.not_its_own:
            remove_tree(sandbox + path)
        for path in changes.project_folders:
            with suppress(OSError):  # The trial has files in it.
                os.rmdir(sandbox + path)
        for path in changes.absolute_links:
            _relink(sandbox + path, os.path.relpath(original(os.readlink(sandbox + path)), os.path.dirname(path)))
        if self.path.is_symlink():
            self.path.unlink()
        # Entry by entry, so that a process on a node that was given up for lost has no folder left to write to.
        for folder, place in self._levels(manifest.directory):
            if os.path.realpath(sandbox + folder) == os.path.realpath(sandbox) + folder.rstrip("/"):
                move_into(Path(sandbox + folder), place)

    def _levels(self, directory: str) -> list[tuple[str, Path]]:
        """Pair the experiment's folder, and each folder above it, with the place of what the trial has made there."""
        return [(folder, self.place_of(name_of(folder, directory))) for folder in (directory, *parents(directory))]

    def _sandbox(self, manifest: Manifest) -> str:
        return os.path.normpath(self.trial_folder / manifest.sandbox)

    def _manifest(self, stage: str) -> Manifest | None:
        try:
            manifest = Manifest(**json.loads((self.trial_folder / stage).read_text()))
        except FileNotFoundError:
            return None
        manifest.placed = {path: Placed(*fields) for path, fields in manifest.placed.items()}
        return manifest


class _Comparison:
    """Compares a sandbox with its manifest. From outside an overlay, the sandbox shows its upper layer."""

    def __init__(self, trial_folder: Path, manifest: Manifest) -> None:
        self.changes = Changes()
        self._manifest, self._sandbox = manifest, os.path.normpath(trial_folder / manifest.sandbox)
        self._project = trial_folder / manifest.project
        if not os.path.isdir(self._sandbox):
            return
        self._was_copied = os.stat(self._sandbox).st_ino != manifest.inode
        self._unchanged = {"/"}
        self._compare_entries("")
        self.changes.deleted += filter(_stays_deleted, manifest.placed.keys() - self._unchanged)

    def _compare_entries(self, folder: str) -> None:
        for entry in _entries(self._sandbox + folder):
            path = f"{folder}/{entry.name}"
            with suppress(FileNotFoundError):  # A trial that still runs has just removed it.
                self._compare(path, entry)

    def _compare(self, path: str, entry: os.DirEntry[str]) -> None:
        placed = self._manifest.placed.get(path)
        if _is_never_kept(path, entry, placed) or (placed and self._is_unchanged(path, entry, placed)):
            self._unchanged.add(path)
            self.changes.not_its_own.append(path)
        elif entry.is_dir(follow_symlinks=False):
            self._compare_a_folder(path, _marks_of(entry.path), placed)
        elif is_a_whiteout(entry.stat(follow_symlinks=False)):
            self.changes.deleted.append(path)
            self.changes.not_its_own.append(path)
        else:
            self.changes.made.append(path)
            if entry.is_symlink() and original(text := os.readlink(entry.path)) != text:
                self.changes.absolute_links.append(path)

    def _compare_a_folder(self, path: str, marks: list[str], placed: Placed | None) -> None:
        is_made_anew = OPAQUE in marks and not (placed and placed.kind == "opaque folder")
        is_the_projects = not is_made_anew and (ORIGIN in marks or (placed and placed.is_a_folder))
        if is_made_anew:
            self.changes.deleted.append(path)
        if is_the_projects:
            self._compare_entries(path)
            self._unchanged.add(path)
            self.changes.project_folders.append(path)
        else:
            self.changes.made.append(path)
            self._compare_entries(path)

    def _is_unchanged(self, path: str, entry: os.DirEntry[str], placed: Placed) -> bool:
        status = entry.stat(follow_symlinks=False)
        if placed.kind == "link":
            return entry.is_symlink() and os.readlink(entry.path) == placed.identity
        if placed.kind == "whiteout":
            return is_a_whiteout(status)
        if placed.is_a_folder or not stat.S_ISREG(status.st_mode):
            return False
        if not self._was_copied:
            return placed == Placed.file(status) or (placed.kind, placed.identity) == ("shared file", status.st_ino)
        in_the_project = self._project / name_of(path, self._manifest.directory)
        has_its_time = (status.st_size, status.st_mtime_ns) == (placed.size, placed.modified)
        return has_its_time or (in_the_project.is_file() and filecmp.cmp(entry.path, in_the_project, shallow=False))


def is_a_whiteout(status: os.stat_result) -> bool:
    """An overlay marks a deleted entry with this device."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def _with_changes(notes: Notes, manifest: Manifest, changes: Changes) -> Notes:
    deleted = {name_of(path, manifest.directory) for path in changes.deleted} - {".", ".."}
    links = [name_of(path, manifest.directory) for path in changes.absolute_links]
    return replace(notes, deleted=outermost(deleted.union(notes.deleted)), absolute_links=links)


def _is_never_kept(path: str, entry: os.DirEntry[str], placed: Placed | None) -> bool:
    """Caches are not kept, and neither is what git has written to the trial's version of the project's repository."""
    if entry.name == ".git":
        return entry.is_dir(follow_symlinks=False) and (placed is not None or ORIGIN in _marks_of(entry.path))
    return entry.name in CACHES or path == f"/{OVERLAY_WORK}"


def _stays_deleted(path: str) -> bool:
    return set(CACHES).isdisjoint(path.split("/"))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):  # The trial has locked a folder of its own.
        os.chmod(folder, stat.S_IMODE(os.lstat(folder).st_mode) | stat.S_IRWXU)
    with os.scandir(folder) as entries:
        return list(entries)


def _marks_of(folder: str) -> list[str]:
    try:
        return os.listxattr(folder, follow_symlinks=False)
    except (OSError, AttributeError):
        return []  # This disk or system has no such attributes, and so no overlay.


def _is_a_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _relink(link: str, text: str) -> None:
    os.symlink(text, draft := f"{link}.{os.urandom(4).hex()}")
    os.replace(draft, link)
