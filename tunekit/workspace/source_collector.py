"""Gather the user's code and settings files, by following imports and by looking through nearby folders.

Every search for files here is bounded, since the code may lie among millions of data files, or in a whole home folder.
"""

import importlib.util
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tunekit.basics.errors import InputError
from tunekit.experiment.document import decode, parse_document
from tunekit.system.files import is_library
from tunekit.workspace.listing import is_a_search, is_an_environment
from tunekit.workspace.project import Patterns

MOST_FILES, MOST_BYTES = 2_000, 20_000_000
"""The bound on all stored code."""
SOURCE = re.compile(r"\.(py|sh|ya?ml|toml|ini|cfg|gin)$|(conf|setting)[^/]*(/[^/]*)?\.json$")
"""This matches the path of a file that is code or settings by its name alone."""
_MOST_OTHER_FILES = 200
"""The bound on the stored files that the experiment does not name and that nothing imports."""
MOST_ENTRIES, _MOST_OTHER_ENTRIES = 20_000, 2_000
"""How many entries are looked at in an imported package, and in the search for the other files."""
_MOST_OTHER_ENTRIES_BESIDE_CODE = 256
"""A folder with more entries that are not code is taken for data."""
_LARGEST_SETTINGS = 1_000_000
_FOLDERS_OF_OUTPUT = re.compile(
    r"\..*|__pycache__|node_modules|(site|dist)-packages|wandb|mlruns|ml(flow-)?artifacts|lightning_logs"
)
_KEYS_OF_AN_EXPERIMENT = {"metric", "mode", "space", "trials"}
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)


class SourceCollector:
    """Collects files into `sources`, until the bound on the stored code is reached."""

    def __init__(self, shared: set[Path], ignored: Patterns) -> None:
        self.sources: dict[Path, bytes] = {}
        self.wanted: list[str] = []
        """The modules that the sources import, and for which `follow_imports` has yet to look."""
        self._shared = shared
        self._ignored = ignored
        self._mentioned: set[str] = set()
        self._known_modules = {"tunekit", *sys.stdlib_module_names}
        self._bytes_left = MOST_BYTES

    def add_file(self, path: Path, is_named: bool = False) -> None:
        """Read a file into `sources` if it has room there, and note what it imports.

        An experiment file is left out, unless the experiment itself names it.
        """
        path = path.parent.resolve() / path.name  # A linked folder must stay a link in the sandbox.
        with suppress(OSError):  # A trial that needs a file that cannot be read says so.
            if path in self.sources or not self._has_room_for(path) or self._ignored.match(str(path)):
                return
            data = path.read_bytes()
            if not is_named and _is_an_experiment_file(path, data):
                return
            self.sources[path] = self.sources[path.resolve()] = data
            self._bytes_left -= len(data)
            if path.suffix == ".py":
                self.wanted += _imported_by(data)

    def add_others(self, tops: list[Path], mentioned: set[str]) -> None:
        """Add the code and settings at or below `tops` that nothing imports, since the code may still open them.

        Only so many are taken: first those whose name is `mentioned` in the code, and then the nearest.
        """
        self._mentioned = mentioned
        files = [path for path in tops if self._is_a_source(path) and not is_library(str(path))]
        files += self._walk([top for top in tops if top not in self._shared], _MOST_OTHER_ENTRIES)
        files = [path for path in files if path not in self.sources and not self._is_shared(path)]
        mentioned_first = sorted(files, key=lambda path: mentioned.isdisjoint([path.name, path.stem]))
        for path in mentioned_first[:_MOST_OTHER_FILES]:
            self.add_file(path)

    def follow_imports(self, first: list[Path], places: list[Path]) -> None:
        """Add each of the user's own modules that is `wanted`, and in turn those that it imports.

        Python looks in the `first` folders before all others. Scripts often add one of the `places` to `sys.path`.
        """
        while self.wanted:
            name = self.wanted.pop().partition(".")[0]
            if name in self._known_modules or not name.isidentifier():
                continue
            self._known_modules.add(name)
            for path in _users_module(name, first, places):
                if path.is_dir():
                    self._add_package(path.resolve())
                elif path.suffix == ".py":
                    self.add_file(path)

    def _add_package(self, top: Path) -> None:
        """Add the package's code. Its settings are added too, unless it lies in a shared path, where trials write."""
        is_shared = self._is_shared(top)
        for path in self._walk([top], MOST_ENTRIES):
            if path.suffix == ".py" or not is_shared:
                self.add_file(path)

    def _has_room_for(self, path: Path) -> bool:
        """Tell whether the file is within the bound. No one file may take over a quarter of the bytes that are left."""
        return len(self.sources) < MOST_FILES and path.stat().st_size <= self._bytes_left // 4

    def _is_shared(self, path: Path) -> bool:
        return not self._shared.isdisjoint([path, *path.parents])

    def _is_a_source(self, path: Path) -> bool:
        """Tell whether the file is code or settings.

        Any small file that the code names may hold its settings, as a `params.json` or a `rates.txt` does.
        """
        if SOURCE.search(f"{path.parent.name}/{path.name}"):
            return path.is_file()
        is_named = "." in path.name and path.name in self._mentioned
        is_named_without_suffix = path.suffix == ".json" and path.stem in self._mentioned and not path.stem.isdecimal()
        if not (is_named or is_named_without_suffix):
            return False
        return path.is_file() and path.stat().st_size <= _LARGEST_SETTINGS

    def _walk(self, tops: list[Path], entries_left: int) -> Iterator[Path]:
        """Yield the sources below `tops`, nearest first, so that data further down cannot crowd out the code.

        The walk ends once it has seen `entries_left` entries of subfolders.
        """
        waiting = deque(tops)
        while waiting and entries_left > 0:
            folder = waiting.popleft()
            is_a_top = folder in tops
            with suppress(OSError):  # A folder that cannot be read is passed over.
                entries = _sorted_entries(folder, MOST_ENTRIES if is_a_top else MOST_FILES)
                found = list(filter(self._is_a_source, map(Path, entries)))
                if folder != tops[0] and _holds_no_code_of_the_users(entries, len(found)):
                    continue
                waiting += self._subfolders_to_enter(entries)
                if not is_a_top:
                    entries_left -= len(entries)
                yield from found

    def _subfolders_to_enter(self, entries: list[os.DirEntry[str]]) -> list[Path]:
        """Return the folders among the entries, except for shared and hidden ones and those that tools write."""
        folders = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        return [path for path in folders if not _FOLDERS_OF_OUTPUT.fullmatch(path.name) and path not in self._shared]


def importable_from(name: str) -> list[Path]:
    """Return the paths from which this process would import the module, as by PYTHONPATH or an editable install.

    The module is only looked up, so that none of its code runs here.
    """
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []  # It is loaded already, but not from a file.
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(path) for path in places if path]


def _users_module(name: str, first: list[Path], places: list[Path]) -> list[Path]:
    """Return the files and folders that an import of this name may mean, or none if it means an installed library.

    Only the user's own modules are stored, since those are what may be edited during a search.
    """
    importable = []
    if not any(_has_module(folder, name) for folder in first):  # A module in one of these hides an installed one.
        importable = importable_from(name)
    if any(map(_is_installed, importable)):
        return []
    for place in places:
        for nearby in (place / f"{name}.py", place / name):
            if os.path.exists(nearby):
                return [*importable, nearby]
    return importable


def _has_module(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists()


def _is_installed(module: Path) -> bool:
    """Tell whether the module is a library. `pip install --target` puts those in any folder, beside their metadata."""
    return is_library(str(module)) or any(module.parent.glob("*.dist-info"))


def _imported_by(code: bytes) -> list[str]:
    """Return the top-level names that the code's `import` and `from` lines import."""
    names = []
    for after_from, after_import in _IMPORT.findall(code):
        names += re.findall(r"(?:^|,)\s*(\w+)", (after_from or after_import).decode())
    return names


def _sorted_entries(folder: Path, most: int) -> list[os.DirEntry[str]]:
    """Return up to `most` entries by name, so that the same files are chosen each time that the code is stored."""
    with os.scandir(folder) as entries:
        return sorted(islice(entries, most), key=lambda entry: entry.name)


def _holds_no_code_of_the_users(entries: list[os.DirEntry[str]], number_of_sources: int) -> bool:
    """Tell whether a folder with these entries is a search, an environment, or data with a few scripts among it.

    Such a folder is passed over, so that it does not use up the bound on the stored files.
    """
    names = {entry.name for entry in entries}
    is_data = len(entries) - number_of_sources > _MOST_OTHER_ENTRIES_BESIDE_CODE
    return is_data or is_a_search(names) or is_an_environment(names)


def _is_an_experiment_file(path: Path, data: bytes) -> bool:
    """Tell whether the file describes a search. Such a file is edited to extend it, and is no part of the training.

    If it were stored, such an edit would count as a change of the code.
    """
    if path.suffix not in (".yaml", ".yml") or not re.search(b"trainable|command", data):
        return False
    try:
        document = parse_document(decode(data, ""), "").value
    except InputError:
        return False
    if not isinstance(document, dict):
        return False
    says_what_to_run = "trainable" in document or "command" in document
    return says_what_to_run and len(document.keys() & _KEYS_OF_AN_EXPERIMENT) > 1
