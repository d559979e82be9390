"""Refuse a project that is too large to copy for each trial, with settings that make it fit."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from tunekit.basics.errors import InputError, refusal
from tunekit.basics.units import count, format_size
from tunekit.basics.values import printable
from tunekit.workspace.listing import ProjectListing, scan
from tunekit.workspace.project import Project, is_within, parents, pattern_for

MOST_FILES, MOST_BYTES = 5_000, 500_000_000
"""The bound on a copy. Folders and links count as files."""
_MOST_PATHS, _FEWEST_SHOWN = 12, 3
_ROOM = 0.9
_MOST_ENTRIES_OF_A_PART = 5 * MOST_FILES


class Part(NamedTuple):
    """A file or folder of the project, with all that is below it and all that its links lead to."""

    path: str
    files: int
    size: int
    is_whole: bool

    @property
    def load(self) -> float:
        """The share of the bound on a copy that this part takes. One that was too large to list takes at least 2."""
        load = max(self.files / MOST_FILES, self.size / MOST_BYTES)
        if not self.is_whole:
            return max(load, 2)
        return load


def too_large(project: Project, obstacle: str) -> InputError:
    """Return the refusal, with the largest paths and settings to paste. `obstacle` is why no overlay is possible."""
    bound = f"{MOST_FILES:,} files or {format_size(MOST_BYTES)}"
    message = f"{project.root} is too large to copy for each trial, with over {bound}, and {obstacle}"
    # A folder with code is split into its entries, since a trial needs that code. If the parts are then too many, the
    # folder is data that merely has a script among it.
    parts = _parts(project, split=_folders_with_code(project))
    if not _too_much_of(parts):
        parts = _parts(project, split=set())
    largest = _too_much_of(parts)
    if not largest:
        in_place = f"{project.setting('workdir', 'project')} lets all trials write in the project itself"
        return refusal(message, f"move its data into one subfolder, and list that under `shared`; or {in_place}")
    shown = parts[: max(len(largest), _FEWEST_SHOWN)]
    rows = [f"    {printable(project.name_of(part.path))}: {_extent(part)}" for part in shown if part.files]
    return refusal("\n".join([f"{message}. The largest paths are:", *rows]), _fixes(project, largest))


def _folders_with_code(project: Project) -> set[str]:
    """Return the folders that hold stored Python code.

    Trials need that, so none should be offered for `ignore` as a whole.
    """
    folders: set[str] = set()
    for path in project.stored_files():
        if path.endswith(".py"):
            folders.update(parents(path))
    return folders


def _fixes(project: Project, largest: list[Part]) -> str:
    """Offer the settings that would each keep these parts out of a trial's copy."""
    names = [project.name_of(part.path) for part in largest]
    fixes = [
        "add one of these, or divide the paths between them",
        f"{project.setting('shared', [*project.shared, *names])} for data, which trials then use in place",
        f"{project.setting('ignore', [*project.ignore, *map(pattern_for, names)])} for what no trial needs",
    ]
    all_lie_outside = not any(is_within(part.path, project.directory) for part in largest)
    if all_lie_outside and project.root != project.directory:
        fixes.append(f"{project.setting('root', '.')} if trials need only the experiment's folder")
    return "\n    ".join(fixes)


def _parts(project: Project, split: set[str]) -> list[Part]:
    """Return the project's parts, largest first, or none if there are too many to measure.

    The folders in `split`, and those that hold the experiment, are no parts themselves: their entries are.
    """
    split = split | {project.directory, *parents(project.directory)}
    parts: list[Part] = []
    files = 0
    for tree in (project.root, *project.named):
        for path in _divided(project, tree, split):
            listing = ProjectListing(project, [path], _MOST_ENTRIES_OF_A_PART)
            parts.append(Part(path, listing.count, listing.size, listing.is_whole))
            files += listing.count
            if len(parts) > MOST_FILES or files > 2 * _MOST_PATHS * _MOST_ENTRIES_OF_A_PART:
                return []
    return sorted(parts, key=lambda part: -part.load)


def _too_much_of(parts: list[Part]) -> list[Part]:
    """Return the fewest parts without which the project fits with some room, or none if they would be too many."""
    for number in range(1, _MOST_PATHS + 1):
        rest = parts[number:]
        total = Part("", sum(part.files for part in rest), sum(part.size for part in rest), True)
        if total.load <= _ROOM and all(part.is_whole for part in rest):
            return parts[:number]
    return []


def _divided(project: Project, path: str, split: set[str]) -> Iterator[str]:
    """Yield the path, or its entries if it is in `split`, which are divided in turn. Git's own folder is left out."""
    if path not in split:
        yield path
        return
    for entry in scan(project.source(path), MOST_FILES + 1):
        if entry.name != ".git":
            yield from _divided(project, os.path.join(path, entry.name), split)


def _extent(part: Part) -> str:
    extent = f"{count(part.files, 'file')} and {format_size(part.size)}"
    return extent if part.is_whole else f"over {extent}"
