"""Copy the project's source when a search starts, so that all trials of that start run the same code.

Each trial's working folder is built from the copy.
"""

import hashlib
import importlib.util
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

from tunekit.spec.document import decode, parse_document
from tunekit.spec.errors import InputError, TunekitError
from tunekit.spec.experiment import Experiment
from tunekit.spec.trainable import Reference
from tunekit.spec.units import count
from tunekit.spec.values import label, printable
from tunekit.supervision.mirroring import SIGNS_OF_NO_CODE, SMALL_FOLDER
from tunekit.system.files import is_library
from tunekit.training.protocol import Code, words_in

MOST_FILES, MOST_BYTES, MOST_ENTRIES = 2_000, 20_000_000, 20_000
_MOST_OTHER_FILES, _MOST_OTHER_ENTRIES = 200, 2_000
_PARENTS_SEARCHED = 3
_MOST_NAMED = 5
_FOLDERS_OF_OUTPUT = re.compile(
    r"\..*|__pycache__|node_modules|(site|dist)-packages|wandb|mlruns|ml(flow-)?artifacts|lightning_logs"
)
_SOURCE = re.compile(r"\.(py|sh|ya?ml|toml|ini|cfg|gin)$|(conf|setting)[^/]*(/[^/]*)?\.json$")
_KEYS_OF_AN_EXPERIMENT = {"metric", "mode", "space", "trials"}
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_PATH_ABOVE = re.compile(rb"(?:\.\./)+[\w./-]+")
_STRING_OR_REMARK = re.compile(rb"""("{3}|'{3}|"|')(?:[^\\"']++|\\.|(?!\1).)*+\1|\s*+#[^\n]*|\s+(?=\n)""", re.DOTALL)

Sources = dict[Path, bytes]


def read_sources(experiment: Experiment) -> Sources:
    """The named files, the user's modules that they import, and the nearest other code and settings."""
    root = experiment.root.resolve()
    collector = _Collector({Path(os.path.normpath(root / path)) for path in experiment.shared})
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
    collector.follow_imports(places)
    if experiment.workdir == "private":
        # Within a small budget, as each trial gets a copy, and the folder may be a whole home.
        texts = b" ".join([*collector.sources.values(), _settings_text(experiment).encode()])
        named_above = [os.fsdecode(path) for path in _PATH_ABOVE.findall(texts)]
        above = {Path(os.path.normpath(folder / path)) for path in named_above for folder in folders}
        collector.add_others([root, *sorted(above)], set(words_in(texts.decode(errors="replace"))))
        collector.follow_imports(places)
    return collector.sources


def with_project(code: Code, experiment: Experiment, sources: Sources) -> Code:
    """With what a trial's mirror needs to know."""
    root = experiment.root.resolve()
    pickled = code.pickled[:1_000_000] if isinstance(code.pickled, bytes) else b""
    texts = [*sources.values(), _settings_text(experiment).encode(), pickled]
    above = {word for parent in root.parents for word in words_in(" ".join(_names_in(parent)))}
    packages = [path.parent for path in sources if path.name == "__init__.py"]
    tops = {package for package in packages if package.parent / "__init__.py" not in sources}
    return replace(
        code,
        has_own_folders=experiment.workdir == "private",
        shared=tuple(experiment.shared),
        import_roots=tuple(sorted({str(top.parent) for top in tops if top in map(Path.resolve, _installed(top.name))})),
        mentioned=frozenset(above.intersection(words_in(b" ".join(texts).decode(errors="replace")))),
    )


def _settings_text(experiment: Experiment) -> str:
    return label([experiment.space, experiment.command and experiment.command.model_dump(), experiment.shared])


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.name for entry in islice(entries, MOST_ENTRIES)]
    return []


def named_files(experiment: Experiment) -> list[Path]:
    """The trainable's file, or the files among the command's words."""
    if experiment.command:
        words = [word.rpartition("=")[2] for word in [*experiment.command.texts, experiment.command.config or ""]]
    elif isinstance(experiment.trainable, str):
        words = [Reference.parse(experiment.trainable).home]
    else:
        words = [getattr(sys.modules.get(getattr(experiment.trainable, "__module__", "")), "__file__", None) or ""]
    paths = [path.parent.resolve() / path.name for word in words if os.path.isfile(path := experiment.root / word)]
    return [path for path in paths if not (is_library(str(path)) or _is_an_installed_program(path))]


def _is_an_installed_program(path: Path) -> bool:
    """It finds its environment by its own place, so a copy would run with other packages."""
    return path.parent.name == "bin" and not _SOURCE.search(path.name) and any(path.parents[1].glob("lib*/python3*"))


class _Collector:
    def __init__(self, shared: set[Path]) -> None:
        self._shared = shared
        self.sources: Sources = {}
        self.wanted: list[str] = []
        """The top-level names that the sources import."""
        self._known = {"tunekit", *sys.stdlib_module_names}
        self._bytes_left = MOST_BYTES

    def add_file(self, path: Path, is_named: bool = False) -> None:
        # A trial that needs a file that cannot be read says so.
        with suppress(OSError):
            if path in self.sources or len(self.sources) >= MOST_FILES or path.stat().st_size > self._bytes_left // 4:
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

    def add_others(self, tops: list[Path], words: set[str]) -> None:
        """Those that the code names come first, and then the nearest."""
        files = [path for path in tops if _SOURCE.search(str(path)) and path.is_file() and not is_library(str(path))]
        files += self._walk([top for top in tops if top not in self._shared], _MOST_OTHER_ENTRIES)
        files = [path for path in files if path not in self.sources and self._shared.isdisjoint(path.parents)]
        for path in sorted(files, key=lambda path: not words.issuperset(words_in(path.stem)))[:_MOST_OTHER_FILES]:
            self.add_file(path)

    def _walk(self, tops: list[Path], entries_left: int) -> Iterator[Path]:
        """Nearest files first, so that data below cannot crowd out the code."""
        waiting = deque(tops)
        while waiting and entries_left > 0:
            folder = waiting.popleft()
            with suppress(OSError), os.scandir(folder) as listing:
                most = MOST_ENTRIES if folder in tops else MOST_FILES
                entries = sorted(islice(listing, most), key=lambda entry: entry.name)
                if folder != tops[0] and any(entry.name in SIGNS_OF_NO_CODE for entry in entries):
                    continue
                found = [
                    Path(each) for each in entries if _SOURCE.search(f"{folder.name}/{each.name}") and each.is_file()
                ]
                inner = [Path(each) for each in entries if each.is_dir(follow_symlinks=False)]
                if folder != tops[0] and len(entries) - len(found) > 4 * SMALL_FOLDER:
                    continue  # It is data. A script there would cost each trial a link to all of it.
                entries_left -= len(entries) if folder not in tops else 0
                waiting += [
                    each for each in inner if not _FOLDERS_OF_OUTPUT.fullmatch(each.name) and each not in self._shared
                ]
                yield from found

    def follow_imports(self, places: list[Path]) -> None:
        """`places` are where scripts commonly point `sys.path`."""
        while self.wanted:
            if (name := self.wanted.pop().partition(".")[0]) in self._known or not name.isidentifier():
                continue
            self._known.add(name)
            installed = _installed(name)
            if any(is_library(str(path)) for path in installed):
                continue
            nearby = (place / file for place in places for file in (f"{name}.py", name))
            for path in [*installed, *islice(filter(os.path.exists, nearby), 1)]:
                if path.is_dir():
                    self.add_package(path.resolve())
                elif path.suffix == ".py":
                    self.add_file(path.parent.resolve() / path.name)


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
    stamp = int(time.time()) - 5  # Whole and in the past, so that a trial's copy has the very same.
    try:
        snapshot.mkdir(mode=0o700)
        for path, data in sources.items():
            (copy := snapshot / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            copy.chmod(0o755 if data.startswith(b"#!") or os.access(path, os.X_OK) else 0o644)
            os.utime(copy, (stamp, stamp))
    except OSError as error:
        raise TunekitError(f"cannot copy the code to {snapshot}: {error.strerror}; make room, or set TMPDIR") from None


def edited_in_place(code: Code) -> str:
    """The files that trials without folders of their own would now run in another version."""
    stored = {} if code.has_own_folders else code.stored_files()
    edited = (path for path, copy in stored.items() if digest(path) != digest(path, copy.read_bytes()))
    return listed(os.path.relpath(path, code.root.resolve()) for path in edited)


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
