"""Restore the parts of a dict or list that the code changes in place, and so may also hold in its own variables.

These are arrays, and inner dicts and lists. A restore would put new ones in their place, and the code's variables would
keep the old. So the old ones are refilled instead. A part that the code has replaced since the loop began is replaced
by a restore too, as the original may be part of the model.
"""

import json
import operator
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

_FILE = "changed-in-place.json"


class _Slot(NamedTuple):
    """A place in a dict or list that holds a part."""

    path: str
    holder: Any
    key: Any

    @property
    def part(self) -> Any:
        return self.holder[self.key]


class PartsInPlace:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Remember which parts the objects hold when the loop begins, and the items of each container among them."""
        self._objects = objects
        self._arrays: dict[str, weakref.ref[Any]] = {}
        self._containers: dict[str, Any] = {}
        self._first_items: dict[str, list[Any]] = {}
        for slot in _slots_in(objects):
            if slot.holder is objects:
                continue  # A restore refills a given object in any case.
            if isinstance(slot.part, dict | list):
                self._containers[slot.path] = slot.part
                self._first_items[slot.path] = _items(slot.part)
            else:
                self._arrays[slot.path] = weakref.ref(slot.part)

    def write(self, folder: Path) -> None:
        """Save the paths of the parts that a restore is to refill."""
        if paths := self._changed_in_place():
            (folder / _FILE).write_text(json.dumps(paths))

    @contextmanager
    def refilled_from(self, folder: Path) -> Iterator[None]:
        """Surround a restore. Afterwards the code's own parts are back in their slots, with the restored contents."""
        paths = _read_paths(folder)
        own = {path: part for path, part in self._original_parts().items() if path in paths}
        yield
        if not own:
            return
        for slot in list(_slots_in(self._objects)):
            if slot.path in own and _refill(own[slot.path], slot.part):
                slot.holder[slot.key] = own[slot.path]

    def _changed_in_place(self) -> list[str]:
        """Return the paths of the original arrays, and of the original containers whose contents have changed.

        An unchanged container is left out, as it may be the config, which a fork must keep.
        """
        changed: list[str] = []
        for path, part in self._original_parts().items():
            # A container comes right after its own parts, so a changed one among them is the last that was found.
            has_a_changed_part = bool(changed) and changed[-1].startswith(f"{path}/")
            if path in self._arrays or has_a_changed_part or not _are_the_same(_items(part), self._first_items[path]):
                changed.append(path)
        return changed

    def _original_parts(self) -> dict[str, Any]:
        """Return, by path, the parts that are still the very objects that they were when the loop began."""
        originals = {path: reference() for path, reference in self._arrays.items()} | self._containers
        if not originals:
            return {}
        return {slot.path: slot.part for slot in _slots_in(self._objects) if originals.get(slot.path) is slot.part}


def _read_paths(folder: Path) -> set[str]:
    """Return the paths of the parts that this checkpoint wants refilled."""
    if not (folder / _FILE).exists():
        return set()
    return set(json.loads((folder / _FILE).read_text()))


def _slots_in(holder: Any, path: str = "") -> Iterator[_Slot]:
    """Yield the slot of each array and container in a dict or list. A container comes right after its own parts."""
    entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
    for key, item in entries:
        if isinstance(item, dict | list):
            yield from _slots_in(item, f"{path}/{key}")
        if isinstance(item, dict | list) or _is_an_array(item):
            yield _Slot(f"{path}/{key}", holder, key)


def _is_an_array(item: Any) -> bool:
    """Tell whether it is a tensor or a NumPy array, without importing either library."""
    return hasattr(type(item), "copy_") or type(item).__name__ == "ndarray"


def _items(container: dict[Any, Any] | list[Any]) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _are_the_same(items: list[Any], others: list[Any]) -> bool:
    """Tell whether both lists hold the very same objects, in the same order."""
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _refill(own: Any, restored: Any) -> bool:
    """Copy the restored contents into the code's own part, and return whether they fit into it."""
    if isinstance(own, list) and isinstance(restored, list):
        own[:] = restored
        return True
    if isinstance(own, dict) and isinstance(restored, dict):
        own.clear()
        for key, item in restored.items():  # A Counter's `update` would add.
            own[key] = item
        return True
    return _refill_array(own, restored)


def _refill_array(own: Any, restored: Any) -> bool:
    """Copy the restored values into a tensor or an array, and return whether the shapes agree."""
    if not hasattr(own, "shape") or own.shape != getattr(restored, "shape", None):
        return False
    if hasattr(own, "detach"):
        own.detach().copy_(restored.detach())
    elif own.flags.writeable:  # The code cannot have changed an array that is read-only.
        own[...] = restored
    return True
