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
"""The names of a mirror's manifest, while the mirror was being built and once it was whole."""
_LINK_TO_THE_PROJECT = "/./"
"""The text of a link that tunekit made into the project began with this."""


def clear_mirrors(trial_folder: Path, work: Path) -> None:
    """Move the trial's files to `work` from any mirror that a kill has left.

    What the trial has made above the project stays in the mirror.
    """
    for mirror in list(trial_folder.glob(f"{MIRROR}*")):
        if mirror.is_symlink():
            _take_back_from_its_alias(mirror)
        for manifest in filter(Path.exists, [mirror / _PLACING, mirror / _PLACED]):
            _clear_mirror(mirror, manifest, work)
    if work.is_symlink() and os.readlink(work).startswith(MIRROR):
        work.unlink()


def _clear_mirror(mirror: Path, manifest: Path, work: Path) -> None:
    """Remove what the manifest lists, move the rest of the project's folder to `work`, and remove emptied folders.

    Nothing is moved from behind a link, which may lead to the user's own files.
    """
    contents = json.loads(manifest.read_text())
    _remove_what_was_placed(str(mirror), contents, was_whole=manifest.name == _PLACED)
    if work.is_symlink():
        work.unlink()
    project = Path(f"{mirror}{contents['root']}")
    is_behind_a_link = project.resolve() != Path(f"{mirror.resolve()}{contents['root']}")
    if not is_behind_a_link:
        move_into(project, work)
    manifest.unlink()
    depth_in_the_trial = len(project.parts) - len(mirror.parent.parts)
    for folder in (project, *project.parents)[:depth_in_the_trial]:
        _remove_if_empty(folder)


def remove_aliases(search_folder: Path) -> None:
    """Remove format 3's `.import-` links, each of which led to the mirror of a trial that shared an import."""
    for alias in filter(Path.is_symlink, search_folder.glob(".import-*")):
        alias.unlink(missing_ok=True)


def _take_back_from_its_alias(mirror: Path) -> None:
    """Replace the link that stands for a mirror with the mirror itself.

    During an import, the mirror lay in the search folder. Only the link's last name is used, since the search folder
    may have been copied, and the link then leads into the original.
    """
    alias = mirror.parents[2] / mirror.readlink().name
    mirror.unlink()
    if alias.is_dir() and not alias.is_symlink():
        alias.rename(mirror)


def _remove_what_was_placed(mirror: str, contents: dict[str, Any], was_whole: bool) -> None:
    """Remove the links, copies and folders that tunekit put in the mirror, so that only the trial's own files stay."""
    links = set(contents["links"])
    folders = set(contents["folders"])
    copies = contents["copies"]
    for entry in reversed(list(entries_below(mirror))):  # Each folder comes after its entries.
        path = entry.path.removeprefix(mirror)
        if entry.is_symlink():
            if path in links or os.readlink(entry.path).startswith(_LINK_TO_THE_PROJECT):
                os.unlink(entry.path)
                folders.add(os.path.dirname(path))
        elif entry.name == "__pycache__":
            remove_tree(entry.path)
        elif entry.is_dir():
            if path in folders:
                _remove_if_empty(entry.path)
        elif path in copies and _is_unchanged(entry, copies[path], was_whole):
            os.unlink(entry.path)


def _is_unchanged(copy: os.DirEntry[str], size_and_time: list[int], was_whole: bool) -> bool:
    """Tell whether the trial has left a copy as it was placed.

    Such a copy is only the project's file again, and is not kept as the trial's.
    """
    if not was_whole:
        return True  # No trial has run in a mirror that was still being built.
    return [copy.stat().st_size, int(copy.stat().st_mtime)] == size_and_time


def _remove_if_empty(folder: str | Path) -> None:
    with suppress(OSError):  # It has files of the trial's.
        os.rmdir(folder)
