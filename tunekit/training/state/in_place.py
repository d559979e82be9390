"""Restore the parts of a dict or list that the code changes in place, and so may also hold in its own variables.

These are arrays, and inner dicts and lists. One that the code has replaced since the loop began is replaced by a
restore too, as its first may be part of the model.
"""

import json
import operator
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_FILE = "changed-in-place.json"


class PartsInPlace:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        parts = {path: holder[key] for path, holder, key in _parts(objects) if holder is not objects}
        self._arrays = {path: weakref.ref(part) for path, part in parts.items() if not isinstance(part, dict | list)}
        self._containers = {path: (part, _items(part)) for path, part in parts.items() if path not in self._arrays}

    def write(self, folder: Path) -> None:
        if paths := self._changed_in_place():
            (folder / _FILE).write_text(json.dumps(paths))

    @contextmanager
    def refilled_from(self, folder: Path) -> Iterator[None]:
        paths = set(json.loads((folder / _FILE).read_text())) if (folder / _FILE).exists() else set()
        own = {path: part for path, part in self._unreplaced().items() if path in paths}
        yield
        for path, holder, key in list(_parts(self._objects)) if own else ():
            if path in own and _refill(own[path], holder[key]):
                holder[key] = own[path]

    def _changed_in_place(self) -> list[str]:
        """An unchanged container is left out, as it may be the config, which a fork must keep."""
        changed: list[str] = []
        for path, part in self._unreplaced().items():
            has_a_changed_part = bool(changed) and changed[-1].startswith(f"{path}/")
            if path in self._arrays or has_a_changed_part or not _are_the_same(_items(part), self._containers[path][1]):
                changed.append(path)
        return changed

    def _unreplaced(self) -> dict[str, Any]:
        first = {path: array() for path, array in self._arrays.items()}
        first |= {path: container for path, (container, _) in self._containers.items()}
        found = ((path, holder[key]) for path, holder, key in _parts(self._objects)) if first else ()
        return {path: part for path, part in found if first.get(path) is part}


def _parts(holder: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each container comes right after its own parts."""
    for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(item, dict | list):
            yield from _parts(item, f"{path}/{key}")
        if isinstance(item, dict | list) or hasattr(type(item), "copy_") or type(item).__name__ == "ndarray":
            yield f"{path}/{key}", holder, key


def _items(container: dict[Any, Any] | list[Any]) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _are_the_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _refill(own: Any, restored: Any) -> bool:
    """Return false if the restored part does not fit into the code's own."""
    if isinstance(own, list) and isinstance(restored, list):
        own[:] = restored
    elif isinstance(own, dict) and isinstance(restored, dict):
        own.clear()
        for key, item in restored.items():  # A Counter's `update` would add.
            own[key] = item
    elif not hasattr(own, "shape") or own.shape != getattr(restored, "shape", None):
        return False
    elif hasattr(own, "detach"):
        own.detach().copy_(restored.detach())
    elif own.flags.writeable:
        own[...] = restored
    return True
