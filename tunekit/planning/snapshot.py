"""Copy the project's source when a search starts, so that all trials of that start run the same code.

`training/snapshot_hook.py` makes trials read the copy.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from pathlib import Path

from tunekit.spec.errors import TunekitError
from tunekit.spec.events import Warned
from tunekit.spec.experiment import Experiment
from tunekit.spec.trainable import Reference
from tunekit.spec.units import count
from tunekit.spec.values import printable
from tunekit.store.folder import SearchFolder
from tunekit.store.recorder import Recorder
from tunekit.supervision.process.shell import shell_script
from tunekit.training import snapshot_hook, standalone
from tunekit.training.protocol import Code

SIGNS_OF_NO_CODE = ("pyvenv.cfg", "conda-meta", SearchFolder(Path()).journal.name, SearchFolder(Path()).lock.name)
MOST_FILES, MOST_BYTES, MOST_ENTRIES = 2_000, 20_000_000, 20_000

_MOST_ENTRIES_OF_A_FOLDER = 2_000
_PARENTS_SEARCHED = 3
_MOST_NAMED = 5
_WATCH_SECONDS = 2.0
_FOLDERS_OF_OUTPUT = re.compile(
    r"\..*|__pycache__|node_modules|(site|dist)-packages|wandb|mlruns|ml(flow-)?artifacts|lightning_logs"
)
_SOURCE = re.compile(r"\.(py|sh|ya?ml|toml|ini|cfg|gin)$|(conf|setting)[^/]*(/[^/]*)?\.json$")
_EXPERIMENT_FILE = re.compile(rb"""^[\s"']*(trainable|command)["']?\s*:""", re.MULTILINE)
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_STRING_OR_REMARK = re.compile(rb"""("{3}|'{3}|"|')(?:[^\\"']++|\\.|(?!\1).)*+\1|\s*+#[^\n]*|\s+(?=\n)""", re.DOTALL)

Sources = dict[Path, bytes]


def read_sources(experiment: Experiment) -> Sources:
    """The named files, the experiment's folder, and the user's modules elsewhere that those import."""
    root, collector = experiment.root.resolve(), _Collector()
    named = named_files(experiment)
    for path in named:
        collector.add_file(path)
    if experiment.command:
        collector.wanted += [module for flag, module in pairwise(experiment.command.run) if flag == "-m"]
    elif isinstance(experiment.trainable, str):
        collector.wanted.append(Reference.parse(experiment.trainable).home)
    folders = [*(path.resolve().parent for path in named if path.suffix == ".py"), root]
    parents = [parent for folder in folders for parent in folder.parents[:_PARENTS_SEARCHED] if parent.name]
    places = [*folders, *parents, *(folder / "src" for folder in (root, *parents))]
    collector.follow_imports(places)  # First, in case the folder is too large to be read whole.
    collector.add_folder(root)
    collector.follow_imports(places)
    return collector.sources


def named_files(experiment: Experiment) -> list[Path]:
    """The trainable's file, or the files among the command's words."""
    if experiment.command:
        words = [word.rpartition("=")[2] for word in experiment.command.run]
    elif isinstance(experiment.trainable, str):
        words = [Reference.parse(experiment.trainable).home]
    else:
        words = [getattr(sys.modules.get(getattr(experiment.trainable, "__module__", "")), "__file__", None) or ""]
    paths = [path.parent.resolve() / path.name for word in words if os.path.isfile(path := experiment.root / word)]
    return [path for path in paths if not snapshot_hook.is_library(str(path))]


class _Collector:
    def __init__(self) -> None:
        self.sources: Sources = {}
        self.wanted: list[str] = []
        """The top-level names that the sources import."""
        self._known = {"tunekit", *sys.stdlib_module_names}
        self._folders: set[Path] = set()
        self._bytes_left, self._entries_left = MOST_BYTES, MOST_ENTRIES

    def add_file(self, path: Path) -> None:
        # A trial that needs a file that cannot be read says so.
        with suppress(OSError):
            if path in self.sources or len(self.sources) >= MOST_FILES or path.stat().st_size > self._bytes_left // 4:
                return
            data = path.read_bytes()
            if path.suffix in (".yaml", ".yml") and _EXPERIMENT_FILE.search(data):
                return
            self.sources[path] = self.sources[path.resolve()] = data
            self._bytes_left -= len(data)
            for module, modules in _IMPORT.findall(data) if path.suffix == ".py" else ():
                self.wanted += re.findall(r"(?:^|,)\s*(\w+)", (module or modules).decode())

    def add_folder(self, top: Path) -> None:
        """Nearest files first, so that data or a whole home folder below cannot crowd out the code."""
        waiting = deque([top])
        while waiting and self._entries_left > 0:
            if (folder := waiting.popleft()) in self._folders:
                continue
            self._folders.add(folder)
            with suppress(OSError), os.scandir(folder) as listing:
                entries = list(islice(listing, _MOST_ENTRIES_OF_A_FOLDER))
                self._entries_left -= len(entries)
                if folder != top and any(entry.name in SIGNS_OF_NO_CODE for entry in entries):
                    continue
                for entry in sorted(entries, key=lambda entry: entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        waiting += [] if _FOLDERS_OF_OUTPUT.fullmatch(entry.name) else [Path(entry)]
                    elif _SOURCE.search(f"{folder.name}/{entry.name}") and entry.is_file():
                        self.add_file(Path(entry))

    def follow_imports(self, places: list[Path]) -> None:
        """`places` are where scripts commonly point `sys.path`."""
        while self.wanted:
            if (name := self.wanted.pop().partition(".")[0]) in self._known or not name.isidentifier():
                continue
            self._known.add(name)
            installed = _installed(name)
            if any(snapshot_hook.is_library(str(path)) for path in installed):
                continue
            nearby = (place / file for place in places for file in (f"{name}.py", name))
            for path in [*installed, *islice(filter(os.path.exists, nearby), 1)]:
                if path.is_dir():
                    self.add_folder(path.resolve())
                elif path.suffix == ".py":
                    self.add_file(path.parent.resolve() / path.name)


def _installed(name: str) -> list[Path]:
    """Where this process would import it from, which covers PYTHONPATH and editable installs."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []  # It is loaded already, but not from a file.
    return [Path(path) for path in (spec.submodule_search_locations or [spec.origin or ""] if spec else []) if path]


def write_snapshot(sources: Sources, snapshot: Path) -> None:
    try:
        snapshot.mkdir(mode=0o700)
        for path, data in sources.items():
            copy = Path(snapshot_hook.copy_of(str(snapshot), str(path)))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        without_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(standalone.__path__[0], snapshot / snapshot_hook.STANDALONE, ignore=without_caches)
        (snapshot / snapshot_hook.ENTRY).write_bytes(Path(snapshot_hook.__file__).read_bytes())
    except OSError as error:
        raise TunekitError(f"cannot copy the code to {snapshot}: {error.strerror}; make room, or set TMPDIR") from None


def copies_in(snapshot: Path) -> dict[Path, Path]:
    """By the path of the original. Trials add the modules that they import from unforeseen places."""
    top = snapshot / snapshot_hook.FILES
    copies = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    return {"/" / copy.relative_to(top): copy for copy in copies if copy.suffix not in (".pyc", ".new")}


def sources_in(snapshot: Path) -> Sources:
    return {path: copy.read_bytes() for path, copy in copies_in(snapshot).items()}


def digest(path: Path, data: bytes | None = None) -> str | None:
    """The same whatever the comments and blank lines of Python code. `None` if the file cannot be read."""
    try:
        data = path.read_bytes() if data is None else data
    except OSError:
        return None
    if path.suffix == ".py":
        data = _STRING_OR_REMARK.sub(lambda match: match[0] if match[1] else b"", data).strip()
    return hashlib.sha256(data).hexdigest()[:12]


def listed(files: Iterable[str]) -> str:
    names = sorted(files)
    others = f" and {count(len(names) - _MOST_NAMED, 'other file')}" if len(names) > _MOST_NAMED else ""
    return printable(", ".join(names[:_MOST_NAMED]) + others)


class EditWatch:
    """Notices edits of the files in a snapshot."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._stamps: dict[Path, int | None] = {}
        self._told: set[Path] = set()
        self._has_told_of_held = False

    def news(self) -> Iterator[Warned]:
        """Warns once of the files that trials read from the snapshot, and once of each other."""
        assert self._code.snapshot
        edited = [path for path, copy in copies_in(self._code.snapshot).items() if self._is_edited(path, copy)]
        self._told.update(edited)
        names = {os.path.relpath(path, self._code.root.resolve()): self._is_held(path) for path in edited}
        if (held := [name for name in names if names[name]]) and not self._has_told_of_held:
            self._has_told_of_held = True
            message = "trials go on with the code as it was at this start, and edits apply at the next"
            yield Warned(None, "edited", f"{listed(held)} changed while the search ran; {message}")
        if others := [name for name in names if not names[name]]:
            message = "trials that read it from now on get the edit, so their scores may not be comparable"
            yield Warned(None, f"edited {listed(others)}", f"{listed(others)} changed while the search ran; {message}")

    def _is_edited(self, path: Path, copy: Path) -> bool:
        try:
            stamp = path.stat().st_ctime_ns
        except OSError:
            stamp = None
        is_new, self._stamps[path] = self._stamps.get(path, 0) != stamp, stamp
        if not is_new or path in self._told:
            return False
        try:
            return digest(path) != digest(path, copy.read_bytes())
        except FileNotFoundError:
            return False  # A trial has just written it.

    def _is_held(self, path: Path) -> bool:
        code = self._code
        assert code.snapshot
        if code.command and path.suffix != ".py":
            script = shell_script(code.command.run, code)
            return bool(script and (code.root / code.command.run[script.position]).resolve() == path)
        # A program's Python does not find the snapshot if a script replaces PYTHONPATH, or under `python -I`.
        return path.suffix == ".py" and (code.snapshot / snapshot_hook.IN_USE).exists()


@contextmanager
def watching_edits(code: Code, recorder: Recorder) -> Iterator[None]:
    """On a thread, as the files may be on a slow disk."""
    watch, over, began = EditWatch(code), threading.Event(), time.time()

    def keep_watching() -> None:
        while code.snapshot and not over.wait(_WATCH_SECONDS):
            # Only once a program has reported is it known whether its Python reads the snapshot.
            if any((trial.last_report or 0) > began for trial in list(recorder.record.trials.values())):
                for warning in watch.news():
                    recorder.append(warning)

    threading.Thread(target=keep_watching, name="tunekit-edits", daemon=True).start()
    try:
        yield
    finally:
        over.set()
