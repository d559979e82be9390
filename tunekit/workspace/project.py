"""Which of the user's files a trial sees, which it shares, and where they are read from.

Two kinds of string stand for a file in this package. A *path* is absolute, and is where the user has the file. A
*name* is relative to the experiment's folder, such as `out/model.pt` or `../corpus`, and so stays true after a move.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pathspec import GitIgnoreSpec

UP = "_parent_"
"""Stands for `..` where a name cannot have that: in a pattern, and in a copy of a file."""
_WILDCARD = re.compile(r"(?<!\\)[*?\[]")


class Redirect(NamedTuple):
    """Where a link must lead whose own text would not do in a sandbox."""

    target: str
    is_in_the_sandbox: bool


@dataclass(frozen=True)
class Survey:
    """What a look at the project has found. An overlay is built from this alone."""

    trees: tuple[str, ...]
    """The root, and the files and folders outside it that a trial gets too."""
    small_trees: tuple[str, ...]
    """These are copied even beside an overlay, as a trial could not remove or rename the folder of a mount."""
    files: int
    size: int
    is_whole: bool
    """If this is false, the project is too large to list, and the other fields cover only a part of it."""
    has_other_owners: bool
    """Whether the user may write to something that belongs to another user or group."""
    hidden: tuple[str, ...]
    redirected_links: dict[str, Redirect]
    git_files: tuple[str, ...]
    likely_leftovers: tuple[str, ...]
    """The files that an earlier run is likeliest to have left."""
    folder_times: dict[str, int]
    """When the topmost folders last gained or lost an entry. If that has changed, the survey is out of date."""


@dataclass(frozen=True)
class Project:
    """The user's files as the trials of one search see them."""

    directory: str
    """The experiment's folder, in which a trial starts."""
    root: str
    workdir: Literal["private", "copy", "project"] = "private"
    shared: tuple[str, ...] = ()
    names_shared: bool = True
    """Whether the experiment itself lists the `shared` paths, rather than taking the default."""
    ignore: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    named: tuple[str, ...] = ()
    """Further paths that the code or the experiment names, and that `root` would not give."""
    outputs: tuple[str, ...] = ()
    """The search folder and the folder of its checkpoints, which no trial sees."""
    import_roots: tuple[str, ...] = ()
    """The folders from which an editable install takes the user's packages."""
    has_a_file: bool = True
    """Whether the settings were given in an experiment file, rather than as keywords in Python."""
    snapshot: Path | None = None
    """A folder with the code as it was at the search's start, below its absolute paths."""
    shipped: tuple[str, str] | None = None
    """On a node that does not see the project: the folder that was sent there, and the path of its copy."""
    survey: Survey | None = field(default=None, compare=False)

    def source(self, path: str) -> str:
        """Return where this machine reads the path.

        That is the path itself, except on a node that cannot see the project and has been sent a copy.
        """
        if self.shipped and is_within(path, self.shipped[0]):
            return self.shipped[1] + path.removeprefix(self.shipped[0])
        return path

    def has(self, path: str) -> bool:
        """Tell whether the project has an entry at the path, be it only a link that leads nowhere."""
        return os.path.lexists(self.source(path))

    def has_stored(self, path: str) -> bool:
        """Tell whether the snapshot has the file or folder."""
        return self.snapshot is not None and os.path.lexists(f"{self.snapshot}{path}")

    def name_of(self, path: str) -> str:
        """Return the path relative to the experiment's folder."""
        return name_of(path, self.directory)

    def path_of(self, name: str) -> str:
        """Return the absolute path for a name that is relative to the experiment's folder."""
        return os.path.normpath(os.path.join(self.directory, name))

    def locate(self, name: str) -> str:
        """Return the name's path with no link among its folders. The file itself may be a link."""
        return without_linked_folders(self.path_of(name))

    @cached_property
    def shared_paths(self) -> list[str]:
        """The absolute paths of `shared`, less any that lies within another."""
        return outermost(map(self.locate, self.shared))

    def is_shared(self, path: str) -> bool:
        return any(is_within(path, shared) for shared in self.shared_paths)

    def is_an_output(self, path: str) -> bool:
        """Tell whether the path lies in a folder that the search itself writes."""
        return any(is_within(path, output) for output in self.outputs)

    @cached_property
    def ignored(self) -> "Patterns":
        """The patterns of `ignore`. They never match a file that is listed under `inputs`."""
        return Patterns(self.directory, self.ignore, exceptions=self.inputs)

    @cached_property
    def given_inputs(self) -> "Patterns":
        """The patterns of `inputs`, which name the files from which each trial is meant to start."""
        return Patterns(self.directory, self.inputs)

    def stored_files(self) -> dict[str, str]:
        """Map the path of each file in the snapshot to its copy there.

        Trials get these copies, so that an edit during the search does not reach them.
        """
        if not self.snapshot:
            return {}
        stored = {}
        for folder, _, names in os.walk(self.snapshot):
            for name in names:
                copy = f"{folder}/{name}"
                stored[copy.removeprefix(str(self.snapshot))] = copy
        return stored

    def stored_code_in_shared_paths(self) -> list[str]:
        """Return the stored scripts that lie in a `shared` path, of which each trial still gets its own copy.

        A package may be named `data`, and its modules are code all the same.
        """
        return [path for path in self.stored_files() if path.endswith((".py", ".sh")) and self.is_shared(path)]

    def as_at_the_start(self, name: str) -> Path:
        """Return where to read the file as it was at the search's start: in the snapshot, or else in the project."""
        path = self.locate(name)
        return Path(self.stored_files().get(path) or self.source(path))

    def setting(self, key: str, value: str | Sequence[str]) -> str:
        """Write a setting so that it can be pasted where this search got its settings."""
        text = json.dumps(value, ensure_ascii=False)
        if self.has_a_file:
            return f"`{key}: {text}`"
        return f"`{key}={text}`"


class Patterns:
    """Lines as in a .gitignore file that lies beside the experiment file. A line may also begin with `../`."""

    def __init__(self, directory: str, lines: Sequence[str], exceptions: Sequence[str] = ()) -> None:
        """Match what `lines` match, except for the `exceptions` and the folders that lead to them or to `directory`."""
        self._directory = directory
        self._lines = list(lines)
        if lines:
            self._lines += [f"!{line}" for line in exceptions]
        self._spec = GitIgnoreSpec.from_lines(map(_without_dots, self._lines))
        self._open_folders: set[str] = set()
        """These never match, as hiding one would hide something in it that must be seen."""
        for folder in (directory, *map(self._folder_named_by, exceptions)):
            self._open_folders.update([folder, *parents(folder)])

    def match(self, path: str, is_folder: bool = False) -> bool:
        return bool(self._lines) and path not in self._open_folders and self._matches_a_line(path, is_folder)

    @property
    def literal_paths(self) -> list[str]:
        """The paths that the lines without a wildcard name."""
        lines = (line for line in self._lines if not line.startswith("!") and not _WILDCARD.search(line))
        return list(map(self._path_of, lines))

    @property
    def are_all_literal(self) -> bool:
        """Whether the lines can match nothing but `literal_paths`. A line without a slash matches at any depth.

        Then all matches are known without a walk through a large project.
        """
        lines = (line for line in self._lines if not line.startswith("!"))
        is_anchored = all("/" in line.rstrip("/") and not _WILDCARD.search(line) for line in lines)
        return is_anchored and self._open_folders.isdisjoint(self.literal_paths)

    def _matches_a_line(self, path: str, is_folder: bool) -> bool:
        """Match the path by its name relative to the experiment's folder, with `UP` for `..` as in the lines."""
        name = name_of(path, self._directory).replace("../", f"{UP}/")
        if is_folder:
            name += "/"  # A line that ends in a slash matches only folders.
        return self._spec.match_file(name)

    def _folder_named_by(self, line: str) -> str:
        """Return the deepest folder that the line spells out before its last name or its first wildcard.

        That folder must stay visible, or the exception that the line makes would be hidden with it.
        """
        before_any_wildcard = _WILDCARD.split(line.rstrip("/"))[0]
        return self._path_of(os.path.dirname(before_any_wildcard))

    def _path_of(self, line: str) -> str:
        """Return the absolute path that a line without wildcards names, with its backslash escapes undone."""
        name = re.sub(r"\\(.)", r"\1", line).lstrip("/")
        return os.path.normpath(os.path.join(self._directory, name))


def pattern_for(name: str) -> str:
    """Return the line that matches this name and no other.

    Messages offer it for pasting. Without `./`, a bare name would match at any depth, and some first characters have a
    meaning of their own.
    """
    escaped = re.sub(r"([*?\[\\])", r"\\\1", name)
    needs_an_anchor = "/" not in name or name[0] in "!#~$"
    return f"./{escaped}" if needs_an_anchor else escaped


def _without_dots(line: str) -> str:
    """Rewrite a line's `./` as a leading slash and its `../` as `UP`, since .gitignore patterns know neither."""
    return re.sub(r"^(!?)\./", r"\1/", line).replace("../", f"{UP}/")


def name_of(path: str, directory: str) -> str:
    """Return the path relative to the directory. A path inside it is only cut, as `relpath` is slow."""
    if path.startswith(directory + "/"):
        return path[len(directory) + 1 :]
    return os.path.relpath(path, directory)


def is_within(path: str, folder: str) -> bool:
    """Tell whether the path is the folder or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def outermost(paths: Iterable[str]) -> list[str]:
    """Leave out each path that lies within another of them."""
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not is_within(path, kept[-1]):
            kept.append(path)
    return kept


def parents(path: str) -> list[str]:
    """Return the folders above an absolute path, nearest first."""
    parent = os.path.dirname(path)
    if parent == path:
        return []
    return [parent, *parents(parent)]


def without_linked_folders(path: str) -> str:
    """Resolve the links among the path's folders, but not a link at the path itself.

    This is where the entry really lies, and so where a sandbox must have it.
    """
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def default_root(directory: str) -> str:
    """Return the git repository that holds the folder, or else the folder itself.

    Code commonly reads files from anywhere in its repository, so a trial gets all of that.
    """
    folders = (directory, *parents(directory))
    return next((folder for folder in folders if os.path.exists(os.path.join(folder, ".git"))), directory)
