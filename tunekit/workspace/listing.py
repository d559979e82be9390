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
    """Tell whether a folder whose entries have these names is a virtual or conda environment."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def is_a_search(names: Collection[str]) -> bool:
    """Tell whether a folder whose entries have these names holds a search, or the results of a Ray Tuner."""
    return "search.lock" in names or "tuner.pkl" in names or ("journal.jsonl" in names and "trials" in names)


def signs_in(folder: str) -> list[str]:
    """Return those of the folder's names that `is_an_environment` and `is_a_search` look for, without listing it."""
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
        self._project = project
        self._most = most
        self._entries = 0
        self._output_folders = {os.path.dirname(path) for path in project.outputs}
        self._waiting: list[tuple[float, str]] = []
        """A heap of the folders that are still to be listed, each after its weight."""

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
        """List a `shared` path, which may be a link to the real one.

        Unlike `add`, this follows that link, since trials use what it leads to.
        """
        with suppress(FileNotFoundError, NotADirectoryError):
            self._classify(top, os.stat(self._project.source(top)), _ASKED_FOR)
        self._add_waiting_folders()

    def _add_waiting_folders(self) -> None:
        """List the waiting folders, lightest first, until none is left or the limit on entries is reached."""
        while self._waiting and self._entries < self._most:
            self._add_folder(*heapq.heappop(self._waiting))
        self.is_whole &= not self._waiting

    def _add_folder(self, weight: float, folder: str) -> None:
        """List one folder, unless it is a search, which is hidden, or an environment, which is only noted."""
        source = self._project.source(folder)
        # One folder may take only a quarter of what is left, so that the others get their turn.
        share = max((self._most - self._entries) / 4, _FEWEST_ENTRIES_OF_A_FOLDER)
        entries = scan(source, share + 1)
        is_cut_short = len(entries) > share
        names: Collection[str] = {entry.name for entry in entries}
        if is_cut_short:  # The names that mark a search or an environment may be among those that were not listed.
            names = signs_in(source)
        holds_the_experiment = is_within(self._project.directory, folder)
        is_asked_for = weight == _ASKED_FOR or holds_the_experiment
        if not is_asked_for and (is_a_search(names) or self._holds_only_searches(folder, names)):
            self.hidden.append(folder)
        elif not holds_the_experiment and is_an_environment(names):
            self.environments.append(folder)
        else:
            self.is_whole &= not is_cut_short
            self._add_contents(folder, entries, max(weight, 1))

    def _add_contents(self, folder: str, entries: list[os.DirEntry[str]], weight: float) -> None:
        """Add the folder and its entries, except for caches and for the MLflow store that lies beside the search."""
        self.folders.append(folder)
        self.weights[folder] = weight
        self._entries += len(entries)
        subfolders = sum(entry.is_dir(follow_symlinks=False) for entry in entries)
        inner_weight = weight * max(subfolders, 1)
        for entry in entries:
            path = f"{folder.rstrip('/')}/{entry.name}"
            if folder in self._output_folders and _MLFLOW_STORE.fullmatch(entry.name):
                self.hidden.append(path)
            elif entry.name not in CACHES:
                self._add_entry(path, inner_weight)

    def _holds_only_searches(self, folder: str, names: Collection[str]) -> bool:
        """Tell whether the folder holds this search's output, and nothing but searches and their MLflow store.

        Such a folder, which is usually `runs`, was made by tunekit and is no part of the project.
        """
        if folder not in self._output_folders:
            return False
        others = (f"{folder}/{name}" for name in names if not _MLFLOW_STORE.fullmatch(name))
        return all(path in self._project.outputs or is_a_search(signs_in(path)) for path in others)

    def _add_entry(self, path: str, weight: float) -> None:
        """Add the entry without following a link. A `shared` path is left to `add_shared`."""
        if path not in self._project.shared_paths:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # A trial would not get it either.
                self._classify(path, os.lstat(self._project.source(path)), weight)

    def _classify(self, path: str, status: os.stat_result, weight: float) -> None:
        """File the entry under its kind, or queue it if it is a folder.

        Sockets, pipes and devices are left out, as they cannot be copied.
        """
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
        while links := self.links.keys() - followed:  # The target of a link may hold further links.
            followed |= links
            self._add_targets_of(links)

    def _add_targets_of(self, links: set[str]) -> None:
        """List what the links lead to as further trees, unless the sandbox has it already or must not have it."""
        known = set(self.trees)
        targets = outermost(filter(None, map(self._follow, links)))
        new = [path for path in targets if not (self._project.is_an_output(path) or self._is_given(path, known))]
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

    def _follow(self, link: str) -> str | None:
        """Return what the sandbox must have for the link to work, if anything.

        A link whose own text would lead to the wrong place from inside a sandbox is noted in `redirected_links`.
        """
        text = self.links[link]
        joined = os.path.join(os.path.dirname(link), text)
        written = os.path.normpath(joined)
        target = written if self._project.is_shared(written) else without_linked_folders(joined)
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
        return _largest_tree_beside(link, target)

    def _belongs_to_the_system(self, path: str) -> bool:
        """Tell whether the path is a device or is installed software, which work only from their own place."""
        if _INSTALLED.match(path) and not is_within(path, self._project.root):
            return True
        if _DEVICE.match(path) or is_library(path):
            return True
        near = (folder for folder in (path, *parents(path)[:2]) if not is_within(self._project.directory, folder))
        return any(is_an_environment(signs_in(folder)) for folder in near)


def _largest_tree_beside(link: str, target: str) -> str:
    """Return the topmost folder that holds the target and not the link, or else the target itself."""
    for path in reversed((target, *parents(target))):
        if not is_within(link, path):
            return path
    return target


def ignored_below(project: Project, folder: str) -> Iterator[str]:
    """Find all that `ignore` matches below the folder, however many files that takes.

    An overlay shows whatever is not hidden, so a listing that was cut short would let ignored files through.
    """
    for entry in scan(project.source(folder)):
        path = f"{folder}/{entry.name}"
        is_folder = entry.is_dir(follow_symlinks=False)
        if path in project.shared_paths or path in project.outputs or entry.name == ".git":
            continue
        if project.ignored.match(path, is_folder):
            yield path
        elif is_folder and not os.path.exists(f"{entry.path}/pyvenv.cfg"):
            yield from ignored_below(project, path)


def scan(folder: str, most: float = math.inf) -> list[os.DirEntry[str]]:
    """Return up to `most` entries of the folder. One that is gone, or that may not be listed, counts as empty.

    The bound keeps a folder of millions of data files from holding up the search.
    """
    limit = None if most == math.inf else int(most)
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, limit))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
