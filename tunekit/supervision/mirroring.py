"""Build a trial's working folder as a mirror of the project, in which relative reads work and writes stay its own.

The mirror has the project at its absolute path, below a folder that stands for `/`. It holds real folders, the code
as it was at the search's start, copies of small files, and links to the rest. Its size is bounded, so a folder that
is too large is one link.
"""

import glob
import json
import os
import re
import secrets
import shutil
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from tunekit.spec.errors import refusal
from tunekit.store.workdir import MIRROR, PLACED, PLACING, Workdir, move_into
from tunekit.training import standalone
from tunekit.training.protocol import Code
from tunekit.training.standalone import mirror

SIGNS_OF_NO_CODE = ("pyvenv.cfg", "conda-meta", "journal.jsonl", "search.lock")
SMALL_FOLDER = 64
_MOST_ENTRIES, _MOST_COPIED_BYTES = 300, 16_000_000
_LEVELS_ABOVE = 2
_OF_TOOLS = re.compile(r"\.git|mlflow\.db.*|mlflow-artifacts")
"""Written through, as environments and other searches are."""
_GROW_BY_THEMSELVES = (".log", ".out", ".txt", ".ipynb")
_BYTECODE = f"__pycache__/{{}}.{sys.implementation.cache_tag}.pyc"


class Mirror:
    """For one attempt. Paths in its tables are the originals'."""

    def __init__(self, code: Code, trial_folder: Path, is_fenced: bool = False) -> None:
        """With `is_fenced`, it has a path that no earlier attempt knows."""
        self._code, self._workdir, self._root = code, Workdir(trial_folder), str(code.root.resolve())
        self._top = f"{trial_folder.resolve()}/{MIRROR}" + (f"-{secrets.token_hex(3)}" if is_fenced else "")
        self._search_folder = str(trial_folder.resolve().parents[1])
        self._shared = [os.path.normpath(os.path.join(self._root, path)) for path in code.shared]
        self._stored = {str(path): str(copy) for path, copy in code.stored_files().items()}
        if code.command and code.command.config and code.config_file:
            self._stored[str(code.original(code.command.config))] = str(code.config_file)
        self._folders: dict[str, None] = {}
        self._copies: dict[str, tuple[str, os.stat_result]] = {}
        self._links: dict[str, str] = {}
        self._watched: dict[str, int] = {}
        """When each protected link's target was last changed."""

    def open(self, has_files: bool = False) -> Code:
        """Returns the code as the attempt is to find it."""
        code, startup = self._code, os.path.join(standalone.__path__[0], "startup")
        env = {"PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))}
        if not code.has_own_folders:
            return replace(code, root=code.origin or code.root, env=env)
        self._workdir.clear()
        os.makedirs(self._top + self._root, exist_ok=True)
        move_into(self._workdir.path, Path(self._top + self._root))
        self._survey()
        self._place()
        env |= {mirror.TOP: self._top, mirror.SHARED: os.pathsep.join(self._shared)}
        env |= {mirror.IMPORTS: os.pathsep.join(code.import_roots), mirror.IS_NEW: "" if has_files else "1"}
        command = code.command and code.command.model_copy(update={"run": [*map(self._inside, code.command.run)]})
        reference = code.reference and ":".join(map(self._inside, code.reference.rsplit(":", 1)))
        if command and command.config:  # In its own place, as it may include the files beside it.
            code = replace(code, config_file=Path(f"{self._top}{code.original(command.config)}"))
        return replace(code, root=Path(self._top + self._root), env=env, command=command, reference=reference)

    def taken_over(self) -> list[str]:
        """The project's files that the trial has read and then written, as it would a checkpoint. Only once."""
        listed = self._workdir.trial_folder / mirror.TAKEN_OVER
        paths = listed.read_text(errors="replace").splitlines() if listed.exists() else []
        listed.unlink(missing_ok=True)
        return [os.path.relpath(path, self._root) for path in dict.fromkeys(paths) if not self._is_shared(path)]

    def close(self, is_sound: bool) -> list[str]:
        """Returns the user's files that have changed behind a link which the attempt has followed.

        Unless `is_sound`, what it has made under a shared path may be half a download, and stays its own.
        """
        if not os.path.exists(os.path.join(self._top, PLACED)):
            return []
        changed = [os.path.relpath(path, self._root) for path in self._watched if self._was_written_through(path)]
        self._keep_bytecode()
        self._workdir.clear()
        for path in self._shared if is_sound else []:
            is_inside = path.startswith(self._root + os.sep)
            made = self._workdir.path / os.path.relpath(path, self._root) if is_inside else Path(self._top + path)
            if made.is_file() and not os.path.lexists(self._source(path)):
                shutil.move(made, self._source(path))
            move_into(made, Path(self._source(path)))
        return changed

    def _inside(self, word: str) -> str:
        """A word that names stored code by its absolute path gets the copy."""
        lead, path = word[: word.find("/")], word[word.find("/") :]
        is_stored = lead[-1:] in ("", "=") and "/" in word and os.path.realpath(path) in self._stored
        return lead + self._top + os.path.realpath(path) if is_stored else word

    def _source(self, path: str) -> str:
        """On another node, the project is read from its copy there."""
        is_shipped = self._code.origin and f"{path}/".startswith(f"{self._root}/")
        return f"{self._code.origin}{path[len(self._root) :]}" if is_shipped else path

    def _survey(self) -> None:
        """Nearest folders first, so that the budget goes to those in which a trial is likeliest to write."""
        needed = {parent for path in (*self._stored, *self._shared, f"{self._root}/.") for parent in _parents(path)}
        self._folders = dict.fromkeys(sorted(needed))
        for path, copy in self._stored.items():
            if copy == str(self._code.config_file) and not Path(copy).is_relative_to(self._workdir.trial_folder):
                self._links[path] = copy  # It holds a secret.
            else:
                self._copies[path] = copy, os.stat(copy)
        files: list[tuple[str, os.DirEntry[str]]] = []
        waiting, entries_left = deque(sorted(needed, key=lambda path: path != self._root)), _MOST_ENTRIES
        while waiting:
            folder = waiting.popleft()
            is_needed = folder in needed or os.path.isdir(self._top + folder)  # The trial has files there.
            entries = _listing(self._source(folder), mirror.MOST_LINKS if is_needed else SMALL_FOLDER)
            if not is_needed and not self._fits(folder, entries, entries_left):
                continue
            self._folders[folder], entries_left = None, entries_left - (0 if is_needed else len(entries))
            for entry in self._wanted(folder, entries):
                path = os.path.join(folder, entry.name)
                if path in needed or path in self._stored or entry.name == "__pycache__" or path == self._search_folder:
                    continue
                if self._is_shared(path) or _OF_TOOLS.fullmatch(entry.name):
                    self._links[path] = entry.path
                elif not self._is_near(folder, entry.name):
                    self._links[path] = mirror.PROTECTED + entry.path
                elif entry.is_dir():
                    waiting.append(path)
                elif entry.is_file():
                    files += [] if self._is_the_log(path) else [(path, entry)]
                else:
                    self._links[path] = entry.path  # A pipe, a socket or a broken link.
        bytes_left = _MOST_COPIED_BYTES
        for count, (path, entry) in enumerate(sorted(files, key=lambda file: _size(file[1]))):
            if (bytes_left := bytes_left - _size(entry)) >= 0 and count < _MOST_ENTRIES and os.access(entry, os.R_OK):
                self._copies[path] = entry.path, entry.stat()
            else:
                self._link(path, is_watched=not path.endswith(_GROW_BY_THEMSELVES))
        for path, copy in self._stored.items():
            if path.endswith(".py") and os.path.exists(_bytecode_of(copy)):
                self._folders[os.path.dirname(_bytecode_of(path))] = None
                self._links[_bytecode_of(path)] = _bytecode_of(copy)

    def _fits(self, folder: str, entries: list[os.DirEntry[str]], entries_left: int) -> bool:
        """If not, it becomes a link."""
        if any(os.path.exists(os.path.join(self._source(folder), sign)) for sign in SIGNS_OF_NO_CODE):
            self._links[folder] = self._source(folder)
        elif os.path.basename(folder).startswith("."):
            self._link(folder, is_watched=False)
        elif len(entries) > min(SMALL_FOLDER, entries_left) or entries_left <= 0:
            self._link(folder, is_watched=not self._search_folder.startswith(folder + os.sep))
        return folder not in self._links

    def _wanted(self, folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
        """Of a large folder above the project, only what the code or the experiment names."""
        if self._root.startswith(folder.rstrip("/") + "/") and len(entries) > SMALL_FOLDER:
            return [entry for entry in entries if self._code.mentions(entry.name)]
        if len(entries) > mirror.MOST_LINKS:
            fix = "move its data into a subfolder, or set `workdir: project`"
            raise refusal(f"{folder} has over {mirror.MOST_LINKS:,} entries, too many to mirror for each trial", fix)
        return entries

    def _is_near(self, folder: str, name: str) -> bool:
        """In the project, or named by it and just above."""
        if not self._root.startswith(folder.rstrip("/") + "/"):
            return True
        return folder in _parents(self._root)[:_LEVELS_ABOVE] and folder != "/" and self._code.mentions(name)

    def _is_the_log(self, path: str) -> bool:
        """One that an earlier run has left would be taken for the trial's own, if that repeats its rows."""
        if not ((command := self._code.command) and command.metrics):
            return False
        kind, pattern = command.metrics.place
        name = "*tfevents*" if kind == "tensorboard" else os.path.basename(pattern)
        is_exact = kind == "tensorboard" or "*" not in name
        place = os.path.join(pattern if kind == "tensorboard" else os.path.dirname(pattern), name)
        return (
            is_exact
            and "{dir}" not in place
            and fnmatch(path, re.sub("{.*?}", "*", os.path.normpath(os.path.join(glob.escape(self._root), place))))
        )

    def _is_shared(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{shared}/") for shared in self._shared)

    def _link(self, path: str, is_watched: bool) -> None:
        self._links[path] = mirror.PROTECTED + self._source(path)
        with suppress(OSError):  # It has just been removed.
            if is_watched:
                self._watched[path] = os.stat(self._source(path)).st_mtime_ns

    def _place(self) -> None:
        """What the trial has made in earlier attempts stays in place of the project's."""
        top, latest = self._top, int(time.time()) - 3  # Any write then changes the time, however coarse the disk's.
        made = {os.path.join(folder, name)[len(top) :] for folder, dirs, files in os.walk(top) for name in dirs + files}
        contents = {}  # Read first, as one that grows meanwhile would differ from the manifest, and seem the trial's.
        for path in self._copies.keys() - made:
            with suppress(FileNotFoundError), open(self._copies[path][0], "rb", 0) as file:  # It may be gone by now.
                contents[path] = file.read()
        copies = {path: [len(contents[path]), min(int(self._copies[path][1].st_mtime), latest)] for path in contents}
        links = {path: target for path, target in self._links.items() if path not in made}
        folders = [folder for folder in self._folders if folder not in made or folder in _parents(self._root)]
        manifest = {"root": self._root, "copies": copies, "links": list(links), "folders": folders}
        Path(top, ".draft").write_text(json.dumps(manifest))
        os.rename(os.path.join(top, ".draft"), os.path.join(top, PLACING))
        for folder in folders:
            os.makedirs(top + folder, exist_ok=True)
        for path, (_, stamp) in copies.items():
            mode = self._copies[path][1].st_mode & 0o777 | 0o200
            with open(os.open(top + path, os.O_WRONLY | os.O_CREAT, mode), "wb") as copy:
                copy.write(contents[path])
            os.utime(top + path, (stamp, stamp))
        for path, target in links.items():
            os.symlink(target, top + path)
        self._workdir.path.symlink_to(os.path.basename(top) + self._root)
        os.rename(os.path.join(top, PLACING), os.path.join(top, PLACED))

    def _was_written_through(self, path: str) -> bool:
        """Python's writes replace the link. Following one sets its access time, which tells whose write it may be."""
        with suppress(OSError):
            link = os.lstat(self._top + path)
            if os.path.islink(self._top + path) and os.stat(self._source(path)).st_mtime_ns != self._watched[path]:
                keeps_no_times = os.statvfs(self._top).f_flag & getattr(os, "ST_NOATIME", 0)
                return os.path.isfile(self._source(path)) if keeps_no_times else link.st_atime_ns > link.st_mtime_ns
        return False

    def _keep_bytecode(self) -> None:
        """Beside the stored code, so that later trials need not compile it again."""
        for path, copy in self._stored.items():
            if path.endswith(".py") and _bytecode_of(path) not in self._links:
                with suppress(OSError):  # It was not imported, or the store is another user's.
                    made = Path(self._top + _bytecode_of(path)).read_bytes()
                    if os.stat(self._top + path).st_mtime == os.stat(copy).st_mtime:
                        os.makedirs(os.path.dirname(_bytecode_of(copy)), exist_ok=True)
                        Path(draft := f"{_bytecode_of(copy)}.{os.getpid()}").write_bytes(made)
                        os.rename(draft, _bytecode_of(copy))


def _parents(path: str) -> list[str]:
    """Nearest first."""
    parent = os.path.dirname(path)
    return [] if parent == path else [parent, *_parents(parent)]


def _listing(folder: str, most: int) -> list[os.DirEntry[str]]:
    """One more than `most`, if it has more."""
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most + 1))
    except OSError:
        return []  # This node lacks it, or it may not be listed.


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except OSError:
        return sys.maxsize  # It has just been removed.


def _bytecode_of(source: str) -> str:
    folder, name = os.path.split(source)
    return os.path.join(folder, _BYTECODE.format(name.removesuffix(".py")))
