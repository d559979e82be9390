"""Choose the files that count as a search's code, and keep them as they were at its start.

Each trial gets these in place of the project's, so an edit or a change of branch reaches no trial of a running search.
"""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from tunekit.basics.errors import TunekitError
from tunekit.basics.units import count
from tunekit.basics.values import label, printable
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.trainable import Reference
from tunekit.system.files import is_library
from tunekit.workspace.named_paths import named_above
from tunekit.workspace.project import Patterns, Project
from tunekit.workspace.source_collector import SOURCE, SourceCollector, importable_from

_PARENTS_SEARCHED = 3
_MOST_NAMED = 5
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
    collector = SourceCollector(shared, Patterns(str(root), experiment.ignore, exceptions=experiment.inputs))
    named = named_files(experiment)
    for path in named:
        collector.add_file(path, is_named=True)
    collector.wanted += _named_modules(experiment)
    folders = [*(path.resolve().parent for path in named if path.suffix == ".py"), root]
    places = _places_to_import_from(folders, root)
    collector.follow_imports(folders, places)
    if experiment.workdir != "project":
        text = text_of(experiment, collector.sources, constants)
        above = named_above(text, str(root), list(map(str, folders)))
        collector.add_others([root, *map(Path, above)], set(_FILE_NAME.findall(text)))
        collector.follow_imports(folders, places)
    return collector.sources


def _named_modules(experiment: Experiment) -> list[str]:
    """Return the modules that the experiment runs by name: its trainable's, or those after a `-m` in its command.

    No import line names them, so following the imports would miss them.
    """
    if experiment.command:
        return [module for flag, module in pairwise(experiment.command.run) if flag == "-m"]
    if isinstance(experiment.trainable, str):
        return [Reference.parse(experiment.trainable).home]
    return []


def _places_to_import_from(folders: list[Path], root: Path) -> list[Path]:
    """Return the folders that scripts commonly put on `sys.path`: their own, a few above, and any `src` in those."""
    parents: list[Path] = []
    for folder in folders:
        parents += [parent for parent in folder.parents[:_PARENTS_SEARCHED] if parent.name]
    return [*folders, *parents, *(folder / "src" for folder in (root, *parents))]


def text_of(experiment: Experiment, sources: Sources, constants: Iterable[str]) -> str:
    """Return all the text in which a search may name a file.

    It is searched for the files above the project, and for the settings files, that trials will need.
    """
    command = experiment.command.model_dump() if experiment.command else None
    settings = label([experiment.space, command])
    files = (data.decode(errors="replace") for path, data in sources.items() if SOURCE.search(str(path)))
    quoted_constants = "".join(f', "{constant}"' for constant in constants)
    return "\n".join([*files, settings, quoted_constants])


def import_roots(sources: Sources) -> list[str]:
    """Return the folders from which this process would import the user's packages, as after an editable install.

    A trial puts its sandbox's version of each on `sys.path`, so that it gets the stored code and not later edits.
    """
    importable = (top for top in top_packages(sources) if top in map(Path.resolve, importable_from(top.name)))
    return sorted({str(top.parent) for top in importable})


def top_packages(sources: Sources) -> set[Path]:
    """Return the folders of the stored packages that lie in no other package.

    If one lies outside the project's root, the sandbox must be given it as well.
    """
    packages = (path.parent for path in sources if path.name == "__init__.py")
    return {package for package in packages if package.parent / "__init__.py" not in sources}


def named_files(experiment: Experiment) -> list[Path]:
    """Return the user's own files that the experiment names: the trainable's, or those among the command's words.

    These are where the search for the code to store begins.
    """
    files = []
    for word in _words_that_may_be_files(experiment):
        path = experiment.directory / word
        if not os.path.isfile(path):
            continue
        path = path.parent.resolve() / path.name
        if not (is_library(str(path)) or _is_an_installed_program(path)):
            files.append(path)
    return files


def _words_that_may_be_files(experiment: Experiment) -> list[str]:
    """Return the texts by which the experiment may name its code. For a function object, that is its module's file."""
    if experiment.command:
        words = [*experiment.command.texts, experiment.command.config or ""]
        return [word.rpartition("=")[2] for word in words]  # A file may be given as in `--config=base.yaml`.
    if isinstance(experiment.trainable, str):
        return [Reference.parse(experiment.trainable).home]
    module = sys.modules.get(getattr(experiment.trainable, "__module__", ""))
    return [getattr(module, "__file__", None) or ""]


def _is_an_installed_program(path: Path) -> bool:
    """Tell whether the file is a program in the `bin` folder of a Python environment.

    It finds its environment by its own place, so a copy would run with other packages.
    """
    return path.parent.name == "bin" and not SOURCE.search(path.name) and any(path.parents[1].glob("lib*/python3*"))


def write_snapshot(sources: Sources, snapshot: Path) -> None:
    """Make the snapshot folder, with each file below its absolute path."""
    try:
        snapshot.mkdir(mode=0o700)
        for path, data in sources.items():
            _write_copy(path, data, snapshot / path.relative_to("/"))
    except OSError as error:
        raise TunekitError(f"cannot copy the code to {snapshot}: {error.strerror}; make room, or set TMPDIR") from None


def _write_copy(original: Path, data: bytes, copy: Path) -> None:
    """Write the data to `copy`. That gets the original's mode and times, unless the original has been edited since."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(data)
    is_executable = data.startswith(b"#!") or os.access(original, os.X_OK)
    copy.chmod(0o755 if is_executable else 0o644)
    if original.is_file() and original.read_bytes() == data:
        shutil.copystat(original, copy)


def edited_in_place(project: Project) -> str:
    """Name the stored files that have been edited since the start, if trials run in the project and would see that.

    The text is empty if there are none.
    """
    if project.workdir != "project":
        return ""
    edited = []
    for path, copy in project.stored_files().items():
        if digest(Path(path)) != digest(Path(path), Path(copy).read_bytes()):
            edited.append(project.name_of(path))
    return listed(edited)


def digest(path: Path, data: bytes | None = None) -> str | None:
    """Return a short hash of the file, or of `data` in its place, or `None` if the file cannot be read.

    Comments and blank lines in Python code do not change the hash. It shows whether the code has been edited since the
    search began, and such edits cannot change a score.
    """
    if data is None:
        try:
            data = path.read_bytes()
        except OSError:
            return None
    if path.suffix == ".py":
        data = _STRING_OR_REMARK.sub(_keep_only_a_string, data).strip()
    return hashlib.sha256(data).hexdigest()[:12]


def _keep_only_a_string(match: re.Match[bytes]) -> bytes:
    """Return what replaces a match of `_STRING_OR_REMARK`: a string stays, and a comment or blanks go."""
    opening_quote = match[1]
    return match[0] if opening_quote else b""


def listed(files: Iterable[str]) -> str:
    """Name the first few files for a message, and count the others."""
    names = sorted(files)
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        text += f" and {count(len(names) - _MOST_NAMED, 'other file')}"
    return printable(text)
