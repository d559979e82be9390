"""What a trial has made and deleted in its working folder, and how that is taken out of a sandbox.

Between attempts, the trial's folder has:

- `work/`, with what it has made in the experiment's folder, and `above/`, with what it has made outside that;
- `workdir.json`, with the names of the project's files that it has deleted or replaced, and of those that it has read.

During an attempt its files are in the sandbox, `work` is a link to them, and a manifest lists what tunekit has placed
there. The manifest's name says how far the attempt's supervisor has come, so `take_files_out` can finish after
any kill. Nothing here follows a link in a sandbox or among the trial's files.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from tunekit.system.files import copy_entry, entries_below, move_into, remove_tree, replace_file
from tunekit.workspace import format3
from tunekit.workspace.manifest import Changes, Manifest, PlacedEntry, changes_in
from tunekit.workspace.paths import original
from tunekit.workspace.project import UP, name_of, outermost, parents

WORK, ABOVE, NOTES = "work", "above", "workdir.json"


class _SandboxStage(StrEnum):
    """How far a trial's sandbox has come. Each value is the name that its manifest has in that stage."""

    BUILDING = ".sandbox-building"
    """It holds nothing of the trial's, and so may simply be removed."""
    OPEN = ".sandbox-open"
    """It holds the trial's files, and the notes do not yet say what the trial has deleted."""
    CLOSING = ".sandbox-closing"
    """The notes are up to date, and the trial's files are being moved out."""


@dataclass
class Notes:
    """What must be remembered of a trial's working folder beside its files. This is kept in `workdir.json`."""

    deleted: list[str] = field(default_factory=list)
    """The project's entries that the trial no longer sees, as it has deleted them or has its own in their place."""
    read: list[str] | None = None
    """The project's files that it has read. `None` if they were not watched."""
    read_before_a_score: list[str] = field(default_factory=list)
    absolute_links: list[str] = field(default_factory=list)
    """Its links to absolute paths in the sandbox. Between attempts they are relative, as the sandbox is gone."""
    sandbox: str | None = None
    """The sandbox in the search folder that it must have again, as its files may hold paths into that."""


@dataclass(frozen=True)
class Workdir:
    """A trial's own part of its working folder, during and between its attempts."""

    trial_folder: Path

    @property
    def path(self) -> Path:
        return self.trial_folder / WORK

    def place_of(self, name: str) -> Path:
        """Return where the trial's own entry of this name lies between attempts.

        One from above the experiment's folder lies in `above`, with `UP` for each `..`, so that it stays inside the
        trial's folder.
        """
        if name == ".." or name.startswith("../"):
            parts = [UP if part == ".." else part for part in name.split("/")]
            return self.trial_folder.joinpath(ABOVE, *parts)
        return self.path / name

    def entries(self) -> dict[str, Path]:
        """Map the name of each of the trial's files, links and folders to where it is now."""
        if manifest := self._manifest(_SandboxStage.OPEN):
            sandbox = self._sandbox(manifest)
            made = changes_in(self.trial_folder, manifest).made
            return {name_of(path, manifest.directory): Path(sandbox + path) for path in made}
        entries = _entries_by_name(self.path)
        for name, place in _entries_by_name(self.trial_folder / ABOVE).items():
            entries[name.replace(UP, "..")] = place
        return entries

    def made(self) -> list[Path]:
        """Return the files that the trial has made or changed in the experiment's folder."""
        names = (name for name, place in self.entries().items() if _is_a_file(place))
        return [self.path / name for name in names if not name.startswith("../")]

    def made_above(self) -> list[Path]:
        """Return the files that the trial has made outside the experiment's folder. Call this between attempts."""
        places = (Path(entry.path) for entry in entries_below(self.trial_folder / ABOVE))
        return list(filter(_is_a_file, places))

    def copy_to(self, other: "Workdir") -> None:
        """Give another trial all that this one has made and deleted so far.

        A fork needs that to go on from its parent's checkpoint, and so does a trial that is forked from a shared
        import.
        """
        other.trial_folder.mkdir(parents=True, exist_ok=True)
        for name, path in self.entries().items():
            copy_entry(path, other.place_of(name))
        for entry in entries_below(self.trial_folder / format3.MIRROR):
            copy_entry(Path(entry.path), other.trial_folder / os.path.relpath(entry.path, self.trial_folder))
        notes = self.notes()
        if manifest := self._manifest(_SandboxStage.OPEN):
            notes = _with_changes(notes, manifest, changes_in(self.trial_folder, manifest))
        other.keep_notes(replace(notes, sandbox=None))

    def notes(self) -> Notes:
        """Return the trial's notes, which are empty before its first attempt."""
        try:
            return Notes(**json.loads((self.trial_folder / NOTES).read_text()))
        except FileNotFoundError:
            return Notes()

    def keep_notes(self, notes: Notes) -> None:
        replace_file(self.trial_folder / NOTES, json.dumps(asdict(notes)).encode())

    def begin_building(self, manifest: Manifest) -> None:
        """Note where the sandbox will lie before it is made, so that it is found and removed after a kill."""
        self.trial_folder.mkdir(parents=True, exist_ok=True)
        self._write_manifest(_SandboxStage.BUILDING, manifest)

    def move_in(self, manifest: Manifest) -> None:
        """Add the trial's own files to a sandbox that has the project's, and make `work` a link to them."""
        sandbox = self._sandbox(manifest)
        manifest.inode = os.stat(sandbox).st_ino
        self._write_manifest(_SandboxStage.OPEN, manifest)
        (self.trial_folder / _SandboxStage.BUILDING).unlink()
        for folder, place in reversed(self._levels(manifest.directory)):
            move_into(place, Path(sandbox + folder))
        remove_tree(self.trial_folder / ABOVE)
        for name in self.notes().absolute_links:
            _make_link_absolute(os.path.normpath(f"{sandbox}{manifest.directory}/{name}"))
        self.path.symlink_to(manifest.sandbox + manifest.directory)

    def take_files_out(self) -> None:
        """Keep what the trial has made, and remove its sandbox. This is safe after any kill, also one in this call.

        The sandbox goes from stage to stage, starting at whichever it is in.
        """
        format3.clear_mirrors(self.trial_folder, self.path)
        changes = None
        if manifest := self._manifest(_SandboxStage.OPEN):
            changes = changes_in(self.trial_folder, manifest)
            self.keep_notes(_with_changes(self.notes(), manifest, changes))
            self._change_stage(_SandboxStage.OPEN, _SandboxStage.CLOSING)
        if manifest := self._manifest(_SandboxStage.CLOSING):
            self._move_out(manifest, changes or changes_in(self.trial_folder, manifest))
            # Like a half-built sandbox, it now holds nothing of the trial's.
            self._change_stage(_SandboxStage.CLOSING, _SandboxStage.BUILDING)
        if manifest := self._manifest(_SandboxStage.BUILDING):
            remove_tree(self._sandbox(manifest))
            (self.trial_folder / _SandboxStage.BUILDING).unlink()

    def _move_out(self, manifest: Manifest, changes: Changes) -> None:
        """Remove from the sandbox all that is not the trial's own, and move the rest to `work` and `above`."""
        sandbox = self._sandbox(manifest)
        for path in changes.not_its_own:
            remove_tree(sandbox + path)
        for path in changes.project_folders:
            with suppress(OSError):  # The trial has files in it.
                os.rmdir(sandbox + path)
        for path in changes.absolute_links:  # They become relative, as the sandbox is about to go.
            target = original(os.readlink(sandbox + path))
            _relink(sandbox + path, os.path.relpath(target, os.path.dirname(path)))
        if self.path.is_symlink():
            self.path.unlink()
        # The entries move one by one, so that a process on a node that was given up for lost has no folder to write to.
        for folder, place in self._levels(manifest.directory):
            is_behind_a_link = os.path.realpath(sandbox + folder) != os.path.realpath(sandbox) + folder.rstrip("/")
            if not is_behind_a_link:
                move_into(Path(sandbox + folder), place)

    def _levels(self, directory: str) -> list[tuple[str, Path]]:
        """Pair the experiment's folder, and each folder above it, with the place of what the trial has made there."""
        return [(folder, self.place_of(name_of(folder, directory))) for folder in (directory, *parents(directory))]

    def _sandbox(self, manifest: Manifest) -> str:
        return os.path.normpath(self.trial_folder / manifest.sandbox)

    def _manifest(self, stage: _SandboxStage) -> Manifest | None:
        """Return the manifest of the trial's sandbox, if it has a sandbox in this stage."""
        try:
            manifest = Manifest(**json.loads((self.trial_folder / stage).read_text()))
        except FileNotFoundError:
            return None
        manifest.placed = {path: PlacedEntry(*fields) for path, fields in manifest.placed.items()}
        return manifest

    def _write_manifest(self, stage: _SandboxStage, manifest: Manifest) -> None:
        replace_file(self.trial_folder / stage, json.dumps(vars(manifest)).encode())

    def _change_stage(self, old: _SandboxStage, new: _SandboxStage) -> None:
        """Rename the manifest, so that a kill leaves the sandbox in one stage or the other."""
        (self.trial_folder / old).rename(self.trial_folder / new)


def _entries_by_name(top: Path) -> dict[str, Path]:
    """Map the relative name of each entry below the folder to its path. A link in the folder's place has none."""
    if os.path.islink(top):
        return {}
    return {name_of(entry.path, str(top)): Path(entry.path) for entry in entries_below(top)}


def _with_changes(notes: Notes, manifest: Manifest, changes: Changes) -> Notes:
    """Return the notes with what the trial has deleted in this sandbox, and with its absolute links there."""
    deleted = {name_of(path, manifest.directory) for path in changes.deleted} - {".", ".."}
    links = [name_of(path, manifest.directory) for path in changes.absolute_links]
    return replace(notes, deleted=outermost(deleted.union(notes.deleted)), absolute_links=links)


def _is_a_file(path: Path) -> bool:
    """Tell whether the path is a regular file, and not a link to one."""
    return path.is_file() and not path.is_symlink()


def _make_link_absolute(link: str) -> None:
    """Give a link back the absolute form that the trial gave it, now leading into the present sandbox."""
    if os.path.islink(link):
        _relink(link, os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link))))


def _relink(link: str, text: str) -> None:
    """Change where a link leads, in one step, so that a kill cannot lose the link."""
    draft = f"{link}.{os.urandom(4).hex()}"
    os.symlink(text, draft)
    os.replace(draft, link)
