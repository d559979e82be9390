"""List what a trial is to see of the project, and sort out what is hidden or needs special care.

A listing can be cut short, as a project may have millions of files. So folders are visited in an order that reaches
the outputs of earlier runs before the thousands of folders of a data set.
"""

import heapq
import math
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from tunekit.system.files import is_library
from tunekit.workspace.project import Project, Redirect, is_within, outermost, parents, without_linked_folders

CACHES = ("__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache")
"""Their tools make them again, so they are neither copied nor kept."""
_MLFLOW_STORE = re.compile(r"\.?mlflow(\.db.*|-artifacts)")
_SIGNS = ("pyvenv.cfg", "conda-meta", "search.lock", "tuner.pkl", "journal.jsonl", "trials")
_FEWEST_ENTRIES_OF_A_FOLDER = 200
_ASKED_FOR = 0
"""The weight of a path that the caller has named. It comes first, and is listed even if it is a search."""
_INSTALLED = re.compile(r"(/usr(/local)?)?/(s?bin|lib\w*|share|include|cuda[^/]*)(/|$)")
_DEVICE = re.compile(r"/(proc|sys|dev(?!/shm/))/")


def is_an_environment(names: Collection[str]) -> bool:
    """Tell by the names of a folder's entries."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def is_a_search(names: Collection[str]) -> bool:
    """Tell by the names of a folder's entries. The results of a Ray Tuner count too."""
    return "search.lock" in names or "tuner.pkl" in names or ("journal.jsonl" in names and "trials" in names)


def signs_in(folder: str) -> list[str]:
    """Return the names that the two tests above need, without listing the folder."""
    return [name for name in _SIGNS if os.path.lexists(os.path.join(folder, name))]


class Listing:
    """The entries below some paths. It stops after about `most` of them, and then `is_whole` is false."""

    def __init__(self, project: Project, most: float = math.inf) -> None:
        self.folders: list[str] = []
        self.files: dict[str, os.stat_result] = {}
        self.links: dict[str, str] = {}
        """The text of each link."""
        self.hidden: list[str] = []
        self.environments: list[str] = []
        self.repositories: list[str] = []
        """The entries that are named `.git`."""
        self.weights: dict[str, float] = {}
        """How late each folder gets its turn. One of 1,000 class folders weighs 1,000 times as much as its parent."""
        self.is_whole = True
        self._project, self._most, self._entries = project, most, 0
        self._output_folders = {os.path.dirname(path) for path in project.outputs}
        self._waiting: list[tuple[float, str]] = []

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self.files.values())

    @property
    def count(self) -> int:
        return len(self.files) + len(self.links) + len(self.folders)

    def add(self, tops: Iterable[str]) -> None:
        """List these paths, and all below them except for `shared` paths."""
        for top in tops:
            self._add_entry(top, _ASKED_FOR)
        self._add_waiting_folders()

    def add_shared(self, top: str) -> None:
        """List a `shared` path, which may be a link to the real one."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self._classify(top, os.stat(self._project.source(top)), _ASKED_FOR)
        self._add_waiting_folders()

    def _add_waiting_folders(self) -> None:
        while self._waiting and self._entries < self._most:
            self._add_folder(*heapq.heappop(self._waiting))
        self.is_whole &= not self._waiting

    def _add_folder(self, weight: float, folder: str) -> None:
        # One folder may take only a quarter of what is left, so that the others get their turn.
        share = max((self._most - self._entries) / 4, _FEWEST_ENTRIES_OF_A_FOLDER)
        entries = scan(self._project.source(folder), share + 1)
        is_cut_short = len(entries) > share
        names = signs_in(self._project.source(folder)) if is_cut_short else {entry.name for entry in entries}
        holds_the_experiment = is_within(self._project.directory, folder)
        is_asked_for = weight == _ASKED_FOR or holds_the_experiment
        if not is_asked_for and (is_a_search(names) or self._holds_only_searches(folder, names)):
            self.hidden.append(folder)
            return
        if not holds_the_experiment and is_an_environment(names):
            self.environments.append(folder)
            return
        self.folders.append(folder)
        self.is_whole &= not is_cut_short
        self._entries += len(entries)
        self.weights[folder] = max(weight, 1)
        inner_weight = max(weight, 1) * max(sum(entry.is_dir(follow_symlinks=False) for entry in entries), 1)
        for entry in entries:
            path = f"{folder.rstrip('/')}/{entry.name}"
            if folder in self._output_folders and _MLFLOW_STORE.fullmatch(entry.name):
                self.hidden.append(path)
            elif entry.name not in CACHES:
                self._add_entry(path, inner_weight)

    def _holds_only_searches(self, folder: str, names: Collection[str]) -> bool:
        """Such a folder, which is usually `runs`, was made by tunekit and is no part of the project."""
        if folder not in self._output_folders:
            return False
        others = (f"{folder}/{name}" for name in names if not _MLFLOW_STORE.fullmatch(name))
        return all(path in self._project.outputs or is_a_search(signs_in(path)) for path in others)

    def _add_entry(self, path: str, weight: float) -> None:
        if path not in self._project.shared_paths:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # A trial would not get it either.
                self._classify(path, os.lstat(self._project.source(path)), weight)

    def _classify(self, path: str, status: os.stat_result, weight: float) -> None:
        """Sockets, pipes and devices are left out, as they cannot be copied."""
        is_folder = stat.S_ISDIR(status.st_mode)
        if path.endswith("/.git"):
            self.repositories.append(path)
        elif path in self._project.outputs or self._project.ignored.match(path, is_folder):
            self.hidden.append(path)
        elif is_folder:
            heapq.heappush(self._waiting, (weight, path))
        elif stat.S_ISLNK(status.st_mode):
            self.links[path] = os.readlink(self._project.source(path))
        elif stat.S_ISREG(status.st_mode):
            self.files[path] = status


class ProjectListing(Listing):
    """A listing of `tops`, and of whatever their links lead to.

    A write through a link that leaves the sandbox would reach the user's files. So the target of such a link becomes
    one more tree of the sandbox, and the link is redirected to it.
    """

    def __init__(self, project: Project, tops: Iterable[str], most: float = math.inf) -> None:
        super().__init__(project, most)
        self.trees = list(tops)
        self.redirected_links: dict[str, Redirect] = {}
        self.add(self.trees)
        followed: set[str] = set()
        while links := self.links.keys() - followed:
            followed |= links
            known = set(self.trees)
            targets = outermost(filter(None, map(self._redirect, links)))
            new = [target for target in targets if not (project.is_an_output(target) or self._is_given(target, known))]
            self.trees += new
            self.add(new)

    def _is_given(self, path: str, trees: set[str]) -> bool:
        """Tell whether the path lies in one of the trees, and not in a search there, which is hidden."""
        below_a_tree: list[str] = []
        for folder in (path, *parents(path)):
            if folder in trees:
                return not any(is_a_search(signs_in(each)) for each in below_a_tree)
            below_a_tree.append(folder)
        return False

    def _redirect(self, link: str) -> str | None:
        """Return what the sandbox must have for the link to work, if anything."""
        folder, text = os.path.dirname(link), self.links[link]
        written = os.path.normpath(os.path.join(folder, text))
        target = written if self._project.is_shared(written) else without_linked_folders(os.path.join(folder, text))
        if self._belongs_to_the_system(target):
            self.redirected_links[link] = Redirect(target, is_in_the_sandbox=False)
            return None
        if os.path.isabs(text) or target != written:
            self.redirected_links[link] = Redirect(target, is_in_the_sandbox=True)
        if self._project.is_shared(target):
            return None
        if self.is_whole or link in self.redirected_links:
            return target
        # The links that were not listed would dangle, and they probably lead into the same folder as this one.
        return next((path for path in reversed((target, *parents(target))) if not is_within(link, path)), target)

    def _belongs_to_the_system(self, path: str) -> bool:
        """Devices and installed programs work only from their own place."""
        if _INSTALLED.match(path) and not is_within(path, self._project.root):
            return True
        near = (folder for folder in (path, *parents(path)[:2]) if not is_within(self._project.directory, folder))
        return bool(_DEVICE.match(path)) or is_library(path) or any(is_an_environment(signs_in(up)) for up in near)


def ignored_below(project: Project, folder: str) -> Iterator[str]:
    """Find all that `ignore` matches below the folder, however many files that takes."""
    for entry in scan(project.source(folder)):
        path, is_folder = f"{folder}/{entry.name}", entry.is_dir(follow_symlinks=False)
        if path in project.shared_paths or path in project.outputs or entry.name == ".git":
            continue
        if project.ignored.match(path, is_folder):
            yield path
        elif is_folder and not os.path.exists(f"{entry.path}/pyvenv.cfg"):
            yield from ignored_below(project, path)


def scan(folder: str, most: float = math.inf) -> list[os.DirEntry[str]]:
    """A folder that has just been removed, or that may not be listed, counts as empty."""
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, None if most == math.inf else int(most)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
