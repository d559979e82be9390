"""A trial's working folder on disk: what the trial has made there, and how the rest is taken away.

While an attempt runs, `trials/<id>/mirror` stands for `/`, and `trials/<id>/work` is a link to the project's place in
it. Afterwards `work` is a folder with only what the trial has made.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunekit.system.files import entries_below

WORK, MIRROR = "work", "mirror"
PLACING, PLACED = ".placing", ".placed"
"""The manifest in a mirror, while that is being built and once it is whole."""
ALIAS = ".import-"
"""Begins the name of a second path to a mirror, in the search folder (see `supervision/process/code_server.py`)."""
_IN_A_MIRROR = re.compile(rf"""/[^"\n]*?/(trials/\d+/{MIRROR}[^/]*|\{ALIAS}[0-9a-f]{{8}})(?=/)""")


def original(path: str) -> str:
    """The user's own file, for one in a mirror."""
    return _IN_A_MIRROR.sub("", path, count=1)


def in_this_trial(text: str) -> str:
    """For a path in a restored state, which may lead into the folders of another attempt, or of a parent."""
    if not text.startswith("/") or not (top := os.environ.get("TUNEKIT_MIRROR")):
        return text
    if found := _IN_A_MIRROR.match(text):
        return top + text[found.end() :]
    trials, own = os.path.split(os.path.dirname(top))
    return re.sub(rf"^{re.escape(trials)}/\d+/(files|\.files-\w+)(?=/|$)", lambda _: f"{trials}/{own}/files", text)


def with_original_paths(traceback: str) -> str:
    return re.sub(f'(?<=File "){_IN_A_MIRROR.pattern}', "", traceback)


@dataclass(frozen=True)
class Workdir:
    trial_folder: Path

    @property
    def path(self) -> Path:
        return self.trial_folder / WORK

    def made(self) -> Iterator[Path]:
        """The files that the trial has made or changed."""
        placed = {path for top, manifest in self._manifests() for path in _still_as_placed(top.resolve(), manifest)}
        for entry in entries_below(real := self.path.resolve()):
            if not entry.is_dir() and entry.path not in placed:
                yield self.path / os.path.relpath(entry.path, real)

    def made_above(self) -> Iterator[Path]:
        """Those outside the project's folder, which stay in the mirror. None while an attempt runs."""
        for folder, _, names in () if self._manifests() else os.walk(self.trial_folder / MIRROR):
            yield from (path for name in names if not (path := Path(folder, name)).is_symlink())

    def clear(self) -> None:
        """Leave only what the trial has made. Safe after a kill at any moment, also in this call."""
        for top in [
            top for top in self.trial_folder.glob(f"{MIRROR}*") if top.is_symlink()
        ]:  # It was killed at import.
            alias = top.readlink()
            top.unlink()
            with suppress(FileNotFoundError):  # The search folder has been moved since.
                alias.rename(top)
        for top, manifest in self._manifests():
            contents = json.loads(manifest.read_text())
            for path in _still_as_placed(top, manifest):
                os.unlink(path)
            _remove_links(str(top), {*contents["links"]}, {*contents["folders"]}, len(str(top)))
            if self.path.is_symlink():
                self.path.unlink()
            # Entry by entry, so that a process on a node that was given up for lost loses its way here.
            move_into(Path(f"{top}{contents['root']}"), self.path)
            manifest.unlink()
            for folder in [Path(f"{top}{contents['root']}"), *Path(f"{top}{contents['root']}").parents]:
                if folder.is_relative_to(top):
                    with suppress(OSError):  # The trial has made something above the project's folder.
                        folder.rmdir()
        if self.path.is_symlink():
            self.path.unlink()

    def _manifests(self) -> list[tuple[Path, Path]]:
        tops = self.trial_folder.glob(f"{MIRROR}*")
        return [(top, top / name) for top in tops for name in (PLACING, PLACED) if (top / name).exists()]


def _still_as_placed(top: Path, manifest: Path) -> Iterator[str]:
    for name, stamp in json.loads(manifest.read_text())["copies"].items():
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path := f"{top}{name}")
            if manifest.name == PLACING or [status.st_size, int(status.st_mtime)] == stamp:
                yield path


def _remove_links(folder: str, links: set[str], folders: set[str], start: int) -> bool:
    """Those that tunekit has placed, and the folders that held nothing else. Returns whether it found any."""
    has_found = False
    for entry in list(os.scandir(folder)):
        if entry.is_symlink():
            if entry.path[start:] in links or os.readlink(entry.path).startswith("/./"):
                os.unlink(entry.path)
                has_found = True
            elif (target := os.readlink(entry.path)).startswith(folder[:start] + os.sep):  # The mirror is about to go.
                os.unlink(entry.path)
                os.symlink(os.path.relpath(target, folder), entry.path)
        elif entry.name == "__pycache__":
            shutil.rmtree(entry.path, ignore_errors=True)
        elif entry.is_dir() and (_remove_links(entry.path, links, folders, start) or entry.path[start:] in folders):
            has_found = True
            with suppress(OSError):
                os.rmdir(entry.path)
    return has_found


def move_into(source: Path, target: Path) -> None:
    """What the target has already stays, in both places."""
    if source.is_dir() and not source.is_symlink():
        for entry in list(source.iterdir()):
            if not os.path.lexists(target / entry.name):
                target.mkdir(parents=True, exist_ok=True)
                shutil.move(entry, target / entry.name)
            elif (target / entry.name).is_dir():
                move_into(entry, target / entry.name)
        with suppress(OSError):
            source.rmdir()
