"""Keep a Python process inside its trial's mirror of the project (see `supervision/mirroring.py`).

Imports from a mirrored folder get the mirror's copy. A write that would go through a link to the user's files first
turns that link into the trial's own copy.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib import import_module, machinery

from .imports import when_imported

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python program.
if TYPE_CHECKING:
    from typing import Any

TOP, SHARED, IMPORTS, START_IN = "TUNEKIT_MIRROR", "TUNEKIT_SHARED", "TUNEKIT_IMPORTS", "TUNEKIT_START_IN"
"""Variables: the folder that stands for `/`, the shared paths, further import folders, and where a Ray worker goes."""
ALIAS = "TUNEKIT_ALIAS"
"""The variable with a second path to that folder, which the code may have worked out at its import."""
PROTECTED = "/."
"""Begins the target of each link that nothing may be written through."""
IS_NEW = "TUNEKIT_MIRROR_IS_NEW"
"""The variable that says that the mirror began with no file of the trial's own."""
TAKEN_OVER = ".taken-over"
"""In the trial's folder, it lists the project's files that were read, and then written."""
MOST_LINKS = 20_000
_MOST_READS = 1000  # A checkpoint is among the first, and a data set may have millions.
_CHANGED_ARGUMENTS = {"os.mkdir": (0,), "os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.symlink": (1,)}
_NATIVE_WRITERS = {"torch": ("save", "f"), "safetensors": ("serialize_file", "filename")}
"""These open their second argument outside Python."""


def install() -> None:
    top = os.environ.get(TOP)
    if not top or any(getattr(hook, "top", None) == top for hook in sys.path_hooks):
        return
    mirror = _Mirror(top, [path for path in os.environ.get(SHARED, "").split(os.pathsep) if path])
    sys.path += [path for path in os.environ.get(IMPORTS, "").split(os.pathsep) if path and path not in sys.path]
    sys.path_hooks.insert(0, mirror)
    for folder in [folder for folder in sys.path_importer_cache if mirror.folder_for(folder)]:
        del sys.path_importer_cache[folder]
    sys.addaudithook(mirror.on_audit)
    for module, names in _NATIVE_WRITERS.items():
        when_imported(module, functools.partial(mirror.guard, module, *names))
    if START_IN in os.environ:
        os.chdir(os.environ.pop(START_IN))


def follow_to_another_trial() -> None:
    for hook in sys.path_hooks:
        if hasattr(hook, "top"):
            hook.top = os.environ[TOP]


class _Mirror:
    def __init__(self, top: str, shared: list[str]) -> None:
        self.top, self._shared = top, shared
        self._read: set[str] = set()
        self._written: set[str] = set()

    def folder_for(self, folder: str) -> str | None:
        if "-packages" in folder or os.path.realpath(folder).startswith(os.path.realpath(self.top) + os.sep):
            return None
        mirrored = os.path.realpath(self.top) + os.path.realpath(folder)
        return mirrored if os.path.isdir(mirrored) and os.path.realpath(mirrored) == mirrored else None

    def __call__(self, folder: str) -> Any:
        """As one of `sys.path_hooks`."""
        if not (mirrored := self.folder_for(folder)):
            raise ImportError("not mirrored")  # Python then asks its other hooks.
        loaders = (
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        return machinery.FileFinder(mirrored, *loaders)

    def on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self.own(arguments[0], whole=True, keeps_content=not arguments[2] & os.O_TRUNC)
            elif len(self._read) < _MOST_READS and (path := self._inside(arguments[0])) not in self._written:
                self._read.add(path)
        elif event in ("shutil.rmtree", "os.truncate"):
            self.own(arguments[0], whole=True)
        elif event in _CHANGED_ARGUMENTS:
            for path in (arguments[index] for index in _CHANGED_ARGUMENTS[event]):
                if event != "os.mkdir" or not os.path.exists(path):
                    self.own(path, whole=False)

    def guard(self, module: str, name: str, keyword: str) -> None:
        write = getattr(import_module(module), name)

        @functools.wraps(write)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            self.own(arguments[1] if arguments[1:] else keywords.get(keyword), whole=True, keeps_content=False)
            return write(*arguments, **keywords)

        setattr(import_module(module), name, guarded)

    def _inside(self, path: object) -> str:
        """Its absolute path if it is in the mirror, or else nothing."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return ""
        alias, top = os.environ.get(ALIAS, self.top) + os.sep, self.top + os.sep
        path = os.path.abspath(os.fsdecode(path)).replace(alias, top, 1)
        return path if path.startswith(top) else ""

    def own(self, path: object, whole: bool, keeps_content: bool = True) -> None:
        """Make the folders on the way to `path` the trial's own, and if `whole` the path itself too."""
        if not (path := self._inside(path)):
            return
        if path in self._read and path not in self._written and os.environ.get(IS_NEW) and os.path.exists(path):
            with open(os.path.join(os.path.dirname(self.top), TAKEN_OVER), "a", errors="replace") as file:
                print(path[len(self.top) :], file=file)
        if len(self._written) < _MOST_READS:
            self._written.add(path)
        place, parts = self.top, path[len(self.top) + 1 :].split(os.sep)
        for depth, part in enumerate(parts if whole else parts[:-1], 1):
            place += os.sep + part
            if place[len(self.top) :] in self._shared:
                _share(place, place[len(self.top) :], is_a_folder=depth < len(parts))
                return
            if os.path.islink(place):
                if not (target := os.readlink(place)).startswith(PROTECTED + os.sep):
                    return
                _replace_link(place, target, keeps_content or depth < len(parts))


def _share(place: str, original: str, is_a_folder: bool) -> None:
    """A shared path that was missing is made in the project at the first write, so that none is made in vain."""
    if os.path.islink(place) or os.path.isfile(place) or (os.path.isdir(place) and os.listdir(place)):
        return
    if is_a_folder and os.path.isdir(place):
        os.makedirs(original, exist_ok=True)
        os.rmdir(place)
    if not os.path.lexists(place) and os.path.isdir(original if is_a_folder else os.path.dirname(original)):
        os.symlink(original, place)


def _replace_link(link: str, target: str, keeps_content: bool) -> None:
    import shutil

    draft = f"{link}.{os.urandom(4).hex()}"
    if os.path.isdir(target):
        if len(names := os.listdir(target)) > MOST_LINKS:
            fix = "list it under `shared`, or write elsewhere"
            raise PermissionError(f"{target[len(PROTECTED) :]} is too large for a copy in each trial; {fix}")
        os.mkdir(draft)
        for name in names:
            os.symlink(os.path.join(target, name), os.path.join(draft, name))
    elif keeps_content and os.path.isfile(target):
        if os.stat(target).st_mtime_ns > os.lstat(link).st_mtime_ns:  # As when a C library has just written through.
            fix = "move it away if an earlier run has left it, or list it under `shared`"
            raise PermissionError(f"{target[len(PROTECTED) :]} changed in the project while this trial used it; {fix}")
        shutil.copy(target, draft)
    try:
        os.unlink(link)
        if os.path.exists(draft):
            os.rename(draft, link)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)  # Another rank was quicker.
