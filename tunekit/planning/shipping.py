"""Pack the project for Ray's `runtime_env`.

Ray's own packing knows no .gitignore above the folder, and no search folder or environment by its contents.
"""

import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from tunekit.basics.units import format_size
from tunekit.store.remote import Place
from tunekit.workspace.listing import is_a_search, is_an_environment, signs_in
from tunekit.workspace.project import Project

LARGEST, MOST_FILES = 100_000_000, 20_000
SNAPSHOT = ".tunekit-snapshot"

_IGNORE_FILES = (".gitignore", ".rayignore")
_NEVER = GitIgnoreSpec.from_lines([".git", "__pycache__", ".ipynb_checkpoints", "mlflow.db*", "mlflow-artifacts"])

_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass
class Shipment:
    archive: Path | None = None
    folder: str = ""
    """The folder whose files the archive has."""
    obstacle: str = ""
    """Why there is no archive."""
    executables: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    """The targets of links to folders. Those are often data that all nodes have mounted."""

    def finish_unpacking(self, copy: Path) -> None:
        """Restore what Ray's unpacking leaves out: the modes of files, and links."""
        if (copy / SNAPSHOT).exists():
            (copy / SNAPSHOT).chmod(0o700)
        for name in self.executables:
            (copy / name).chmod(0o755)
        for name, target in self.links.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Two nodes on one machine may share the copy.
                (copy / name).symlink_to(target)


def pack(project: Project, archive: Path, storage: Place | None = None) -> Shipment:
    """Pack the project's root, or if that is too large the experiment's folder. The snapshot is sent in any case."""
    snapshot = project.snapshot
    for folder in dict.fromkeys([project.root, project.directory]):
        try:
            shipment, files = _folder(Path(folder), project, storage)
        except (OSError, ValueError) as error:
            shipment, files = Shipment(obstacle=str(error)), {}
        if not shipment.obstacle:
            break
    if snapshot:
        copies = (file for file in snapshot.rglob("*") if file.is_file() and file.suffix != ".pyc")
        files |= {f"{SNAPSHOT}/{file.relative_to(snapshot)}": file for file in copies}
    elif shipment.obstacle:
        return shipment
    shipment.executables = [name for name, file in files.items() if os.access(file, os.X_OK)]
    try:
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
            # Ray names the copy by the archive's hash, and two searches must not work in one folder.
            packed.writestr(".tunekit-copy", secrets.token_hex(8))
            for name, file in files.items():
                packed.write(file, name)
    except (OSError, ValueError) as error:
        return Shipment(obstacle=str(error))
    return replace(shipment, archive=archive)


def _folder(root: Path, project: Project, storage: Place | None) -> tuple[Shipment, dict[str, Path]]:
    """Return a shipment of this folder, and its files by their names. If it is too large, the shipment says so.

    Ray does not unpack links, so those to folders are listed for `finish_unpacking` to make again.
    """
    shipment, size = Shipment(folder=str(root)), 0
    files: dict[str, Path] = {}
    for path in _wanted(root, _rules_above(root), project, storage):
        name = str(path.relative_to(root))
        if path.is_dir():
            shipment.links[name] = _target_in_a_copy(path, root)
            continue
        files[name] = path
        size += files[name].stat().st_size
        if size > LARGEST or len(files) > MOST_FILES:
            limit = format_size(LARGEST) if size > LARGEST else f"{MOST_FILES:,} files"
            return Shipment(obstacle=f"it holds over {limit}, as of {name}"), {}
    return shipment, files


def _target_in_a_copy(link: Path, root: Path) -> str:
    """Return where a link must lead on another node: into the copy if it leads into the project, and else as here."""
    target = link.resolve()
    return os.path.relpath(target, link.parent) if target.is_relative_to(root) else str(target)


def _wanted(folder: Path, rules: _Rules, project: Project, storage: Place | None) -> Iterator[Path]:
    """Return the files and the links to folders that trials may need, leaving out what is ignored."""
    rules = [*rules, *_rules_in(folder)]
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, rules) or path == storage or project.ignored.match(str(path), path.is_dir()):
            continue
        if path.is_file() or (path.is_dir() and path.is_symlink()):
            yield path
        elif path.is_dir() and not (is_a_search(signs := signs_in(str(path))) or is_an_environment(signs)):
            yield from _wanted(path, rules, project, storage)


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """Tell whether the ignore files keep this path from being sent to other nodes.

    As in git, the rules of the nearest folder that says anything about the path decide.
    """
    slash = "/" if path.is_dir() and not path.is_symlink() else ""
    verdicts = (spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in reversed(rules))
    return _NEVER.match_file(path.name) or next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_in(folder: Path) -> _Rules:
    files = [file for name in _IGNORE_FILES if (file := folder / name).is_file()]
    return [(folder, GitIgnoreSpec.from_lines(file.read_text(errors="replace").splitlines())) for file in files]


def _rules_above(root: Path) -> _Rules:
    """Return the ignore rules of the repository around the root, which apply inside the root too.

    If they ignore the whole experiment they are dropped, or nothing at all would be sent.
    """
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_in(folder)]
    return [] if _is_ignored(root, rules) else rules
