"""Take a trial's own files out of the *mirror* in which it ran under format 3 of the search folder.

A mirror stood for `/`, like a sandbox, but held links into the user's project. They are removed, and never followed.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunekit.system.files import entries_below, move_into, remove_tree

MIRROR = "mirror"
_PLACING, _PLACED = ".placing", ".placed"
"""The manifest in a mirror, while that was being built and once it was whole."""
_LINK_TO_THE_PROJECT = "/./"


def clear_mirrors(trial_folder: Path, work: Path) -> None:
    """Finish what a kill has interrupted. What the trial has made above the project stays in the mirror."""
    for mirror in list(trial_folder.glob(f"{MIRROR}*")):
        if mirror.is_symlink():
            _take_back_from_its_alias(mirror)
        for manifest in filter(Path.exists, [mirror / _PLACING, mirror / _PLACED]):
            contents = json.loads(manifest.read_text())
            _remove_what_was_placed(str(mirror), contents, was_whole=manifest.name == _PLACED)
            if work.is_symlink():
                work.unlink()
            project = Path(f"{mirror}{contents['root']}")
            if project.resolve() == Path(f"{mirror.resolve()}{contents['root']}"):
                move_into(project, work)
            manifest.unlink()
            for folder in (project, *project.parents)[: len(project.parts) - len(trial_folder.parts)]:
                with suppress(OSError):  # It has files of the trial's.
                    folder.rmdir()
    if work.is_symlink() and os.readlink(work).startswith(MIRROR):
        work.unlink()


def remove_aliases(search_folder: Path) -> None:
    """These links led to the mirror of whichever trial shared an import."""
    for alias in filter(Path.is_symlink, search_folder.glob(".import-*")):
        alias.unlink(missing_ok=True)


def _take_back_from_its_alias(mirror: Path) -> None:
    """During an import, the mirror lay in the search folder. The link to it may name that folder before a copy."""
    alias = mirror.parents[2] / mirror.readlink().name
    mirror.unlink()
    if alias.is_dir() and not alias.is_symlink():
        alias.rename(mirror)


def _remove_what_was_placed(mirror: str, contents: dict[str, Any], was_whole: bool) -> None:
    links, folders, copies = set(contents["links"]), set(contents["folders"]), contents["copies"]
    for entry in reversed(list(entries_below(mirror))):  # Each folder comes after its entries.
        path = entry.path.removeprefix(mirror)
        if entry.is_symlink():
            if path in links or os.readlink(entry.path).startswith(_LINK_TO_THE_PROJECT):
                os.unlink(entry.path)
                folders.add(os.path.dirname(path))
        elif entry.name == "__pycache__":
            remove_tree(entry.path)
        elif entry.is_dir():
            with suppress(OSError):  # It has files of the trial's.
                if path in folders:
                    os.rmdir(entry.path)
        elif path in copies and (not was_whole or [entry.stat().st_size, int(entry.stat().st_mtime)] == copies[path]):
            os.unlink(entry.path)
