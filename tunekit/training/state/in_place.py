"""Restore the arrays in a dict or list that the code changes in place, and so may also hold in its own variables.

One that the code has replaced since the loop began is replaced by a restore too: its first may be part of the model.
"""

import json
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_FILE = "changed-in-place.json"


class ArraysInPlace:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._first = {path: weakref.ref(holder[key]) for path, holder, key in _arrays(objects)}

    def write(self, folder: Path) -> None:
        if self._first and (paths := list(self._unreplaced())):
            (folder / _FILE).write_text(json.dumps(paths))

    @contextmanager
    def refilled_from(self, folder: Path) -> Iterator[None]:
        paths = json.loads((folder / _FILE).read_text()) if (folder / _FILE).exists() else []
        arrays = {path: array for path, array in self._unreplaced().items() if path in paths}
        yield
        for path, holder, key in list(_arrays(self._objects)) if arrays else ():
            if (array := arrays.get(path)) is not None and array.shape == holder[key].shape:
                if hasattr(array, "detach"):
                    array.detach().copy_(holder[key].detach())
                elif array.flags.writeable:
                    array[...] = holder[key]
                holder[key] = array

    def _unreplaced(self) -> dict[str, Any]:
        found = ((path, holder[key]) for path, holder, key in _arrays(self._objects))
        return {path: array for path, array in found if path in self._first and self._first[path]() is array}


def _arrays(holder: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(item, dict | list):
            yield from _arrays(item, f"{path}/{key}")
        elif hasattr(type(item), "copy_") or type(item).__name__ == "ndarray":
            yield f"{path}/{key}", holder, key
