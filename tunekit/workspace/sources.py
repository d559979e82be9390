"""Choose the files that count as a search's code, and keep them as they were at its start.

Each trial gets these in place of the project's, so an edit or a change of branch reaches no trial of a running search.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from tunekit.basics.errors import InputError, TunekitError
from tunekit.basics.units import count
from tunekit.basics.values import label, printable
from tunekit.experiment.document import decode, parse_document
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.trainable import Reference
from tunekit.system.files import is_library
from tunekit.workspace.listing import is_a_search, is_an_environment
from tunekit.workspace.named_paths import named_above
from tunekit.workspace.project import Patterns, Project

MOST_FILES, MOST_BYTES = 2_000, 20_000_000
"""The bound on all stored code."""
_MOST_OTHER_FILES = 200
"""Of those, the files that nothing names or imports."""
MOST_ENTRIES, _MOST_OTHER_ENTRIES = 20_000, 2_000
"""How many entries are looked at in an imported package, and in the search for the other files."""
_MOST_OTHER_ENTRIES_BESIDE_CODE = 256
"""A folder with more entries that are not code is taken for data."""
_LARGEST_SETTINGS = 1_000_000
_PARENTS_SEARCHED = 3
_MOST_NAMED = 5
_FOLDERS_OF_OUTPUT = re.compile(
    r"\..*|__pycache__|node_modules|(site|dist)-packages|wandb|mlruns|ml(flow-)?artifacts|lightning_logs"
)
_SOURCE = re.compile(r"\.(py|sh|ya?ml|toml|ini|cfg|gin)$|(conf|setting)[^/]*(/[^/]*)?\.json$")
_KEYS_OF_AN_EXPERIMENT = {"metric", "mode", "space", "trials"}
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_FILE_NAME = re.compile(r"[\w.+@-]+")
_STRING_OR_REMARK = re.compile(rb"""("{3}|'{3}|"|')(?:[^\\"']++|\\.|(?!\1).)*+\1|\s*+#[^\n]*|\s+(?=\n)""", re.DOTALL)
"""Matches a comment or the blanks at a line's end. It also matches each string, in which a `#` begins no comment."""

Sources = dict[Path, bytes]


def read_sources(experiment: Experiment, constants: Iterable[str] = ()) -> Sources:
    """Read the named files, the user's modules that they import, and the nearest other code and settings.

    `constants` are the texts in a function from a notebook, which has no file in which to look for names.
    """
    root = experiment.directory.resolve()
    shared = {Path(os.path.normpath(root / path)) for path in experiment.shared}
    collector = _Collector(shared, Patterns(str(root), experiment.ignore, exceptions=experiment.inputs))
    named = named_files(experiment)
    for path in named:
        collector.add_file(path, is_named=True)
    if experiment.command:
        collector.wanted += [module for flag, module in pairwise(experiment.command.run) if flag == "-m"]
    elif isinstance(experiment.trainable, str):
        collector.wanted.append(Reference.parse(experiment.trainable).home)
    folders = [*(path.resolve().parent for path in named if path.suffix == ".py"), root]
    parents = [parent for folder in folders for parent in folder.parents[:_PARENTS_SEARCHED] if parent.name]
    places = [*folders, *parents, *(folder / "src" for folder in (root, *parents))]
    collector.follow_imports(folders, places)
    if experiment.workdir != "project":
        # Within a small budget, as each trial gets a copy, and the folder may be a whole home.
        text = text_of(experiment, collector.sources, constants)
        above = named_above(text, str(root), list(map(str, folders)))
        collector.add_others([root, *map(Path, above)], set(_FILE_NAME.findall(text)))
        collector.follow_imports(folders, places)
    return collector.sources


def text_of(experiment: Experiment, sources: Sources, constants: Iterable[str]) -> str:
    """Return all the text in which a search may name a file."""
    settings = label([experiment.space, experiment.command and experiment.command.model_dump()])
    files = (data.decode(errors="replace") for path, data in sources.items() if _SOURCE.search(str(path)))
    return "\n".join([*files, settings, "".join(f', "{constant}"' for constant in constants)])


def import_roots(sources: Sources) -> list[str]:
    """Return the folders from which this process would import the user's packages, as after an editable install."""
    return sorted({str(top.parent) for top in top_packages(sources) if top in map(Path.resolve, _installed(top.name))})


def top_packages(sources: Sources) -> set[Path]:
    packages = (path.parent for path in sources if path.name == "__init__.py")
    return {package for package in packages if package.parent / "__init__.py" not in sources}


def named_files(experiment: Experiment) -> list[Path]:
    """The trainable's file, or the files among the command's words."""
    if experiment.command:
        words = [word.rpartition("=")[2] for word in [*experiment.command.texts, experiment.command.config or ""]]
    elif isinstance(experiment.trainable, str):
        words = [Reference.parse(experiment.trainable).home]
    else:
        words = [getattr(sys.modules.get(getattr(experiment.trainable, "__module__", "")), "__file__", None) or ""]
    paths = [path.parent.resolve() / path.name for word in words if os.path.isfile(path := experiment.directory / word)]
    return [path for path in paths if not (is_library(str(path)) or _is_an_installed_program(path))]


def _is_an_installed_program(path: Path) -> bool:
    """It finds its environment by its own place, so a copy would run with other packages."""
    return path.parent.name == "bin" and not _SOURCE.search(path.name) and any(path.parents[1].glob("lib*/python3*"))


class _Collector:
    def __init__(self, shared: set[Path], ignored: Patterns) -> None:
        self._shared, self._ignored = shared, ignored
        self._mentioned: set[str] = set()
        self.sources: Sources = {}
        self.wanted: list[str] = []
        """The top-level names that the sources import."""
        self._known = {"tunekit", *sys.stdlib_module_names}
        self._bytes_left = MOST_BYTES

    def add_file(self, path: Path, is_named: bool = False) -> None:
        path = path.parent.resolve() / path.name  # A linked folder must stay a link in the sandbox.
        # A trial that needs a file that cannot be read says so.
        with suppress(OSError):
            if path in self.sources or len(self.sources) >= MOST_FILES or path.stat().st_size > self._bytes_left // 4:
                return
            if self._ignored.match(str(path)):
                return
            data = path.read_bytes()
            if path.suffix in (".yaml", ".yml") and not is_named and _is_an_experiment(data):
                return
            self.sources[path] = self.sources[path.resolve()] = data
            self._bytes_left -= len(data)
            for module, modules in _IMPORT.findall(data) if path.suffix == ".py" else ():
                self.wanted += re.findall(r"(?:^|,)\s*(\w+)", (module or modules).decode())

    def add_package(self, top: Path) -> None:
        """Its code, and its settings unless trials may write there."""
        is_shared = not self._shared.isdisjoint([top, *top.parents])
        for path in self._walk([top], MOST_ENTRIES):
            if path.suffix == ".py" or not is_shared:
                self.add_file(path)

    def add_others(self, tops: list[Path], mentioned: set[str]) -> None:
        """Those whose name is `mentioned` come first, and then the nearest."""
        self._mentioned = mentioned
        files = [path for path in tops if self._is_a_source(path) and not is_library(str(path))]
        files += self._walk([top for top in tops if top not in self._shared], _MOST_OTHER_ENTRIES)
        files = [path for path in files if path not in self.sources and self._shared.isdisjoint([path, *path.parents])]
        for path in sorted(files, key=lambda path: mentioned.isdisjoint([path.name, path.stem]))[:_MOST_OTHER_FILES]:
            self.add_file(path)

    def _is_a_source(self, path: Path) -> bool:
        """Any small file that the code names may hold its settings, as a `params.json` or a `rates.txt` does."""
        if _SOURCE.search(f"{path.parent.name}/{path.name}"):
            return path.is_file()
        is_named = "." in path.name and path.name in self._mentioned
        may_be_chosen = path.suffix == ".json" and path.stem in self._mentioned and not path.stem.isdecimal()
        return (is_named or may_be_chosen) and path.is_file() and path.stat().st_size <= _LARGEST_SETTINGS

    def _walk(self, tops: list[Path], entries_left: int) -> Iterator[Path]:
        """Nearest files first, so that data below cannot crowd out the code."""
        waiting = deque(tops)
        while waiting and entries_left > 0:
            folder = waiting.popleft()
            with suppress(OSError), os.scandir(folder) as listing:
                most = MOST_ENTRIES if folder in tops else MOST_FILES
                entries = sorted(islice(listing, most), key=lambda entry: entry.name)
                names = {entry.name for entry in entries}
                if folder != tops[0] and (is_a_search(names) or is_an_environment(names)):
                    continue
                found = list(filter(self._is_a_source, map(Path, entries)))
                inner = [Path(each) for each in entries if each.is_dir(follow_symlinks=False)]
                if folder != tops[0] and len(entries) - len(found) > _MOST_OTHER_ENTRIES_BESIDE_CODE:
                    continue  # It is data.
                entries_left -= len(entries) if folder not in tops else 0
                waiting += [
                    each for each in inner if not _FOLDERS_OF_OUTPUT.fullmatch(each.name) and each not in self._shared
                ]
                yield from found

    def follow_imports(self, first: list[Path], places: list[Path]) -> None:
        """A module in one of the `first` folders hides an installed one. Scripts often add `places` to `sys.path`."""
        while self.wanted:
            if (name := self.wanted.pop().partition(".")[0]) in self._known or not name.isidentifier():
                continue
            self._known.add(name)
            is_own = any((folder / file).exists() for folder in first for file in (f"{name}.py", f"{name}/__init__.py"))
            installed = [] if is_own else _installed(name)
            if any(map(_is_installed, installed)):
                continue
            nearby = (place / file for place in places for file in (f"{name}.py", name))
            for path in [*installed, *islice(filter(os.path.exists, nearby), 1)]:
                if path.is_dir():
                    self.add_package(path.resolve())
                elif path.suffix == ".py":
                    self.add_file(path)


def _is_installed(module: Path) -> bool:
    """`pip install --target` puts libraries in any folder, with their metadata beside them."""
    return is_library(str(module)) or any(module.parent.glob("*.dist-info"))


def _is_an_experiment(data: bytes) -> bool:
    """Such a file is edited to extend a search, and is no part of the training."""
    with suppress(InputError):
        if re.search(b"trainable|command", data) and isinstance(
            keys := parse_document(decode(data, ""), "").value, dict
        ):
            return (
                not keys.keys().isdisjoint(["trainable", "command"]) and len(keys.keys() & _KEYS_OF_AN_EXPERIMENT) > 1
            )
    return False


def _installed(name: str) -> list[Path]:
    """Where this process would import it from, which covers PYTHONPATH and editable installs."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []  # It is loaded already, but not from a file.
    return [Path(path) for path in (spec.submodule_search_locations or [spec.origin or ""] if spec else []) if path]


def write_snapshot(sources: Sources, snapshot: Path) -> None:
    """Write each file below its absolute path. It keeps its mode and its times, unless it has been edited since."""
    try:
        snapshot.mkdir(mode=0o700)
        for path, data in sources.items():
            (copy := snapshot / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            copy.chmod(0o755 if data.startswith(b"#!") or os.access(path, os.X_OK) else 0o644)
            if path.is_file() and path.read_bytes() == data:
                shutil.copystat(path, copy)
    except OSError as error:
        raise TunekitError(f"cannot copy the code to {snapshot}: {error.strerror}; make room, or set TMPDIR") from None


def edited_in_place(project: Project) -> str:
    """Name the files that trials without folders of their own would now run in another version."""
    stored = project.stored_files() if project.workdir == "project" else {}
    edited = (
        path for path, copy in stored.items() if digest(Path(path)) != digest(Path(path), Path(copy).read_bytes())
    )
    return listed(map(project.name_of, edited))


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
