"""Write named objects into a checkpoint folder, and load them back in place.

Each object is one file: `<name>.pt`, which `torch.load(weights_only=True)` reads, or `<name>.json` if it is
plain data. Loading never runs code from the file.
"""

import codecs
import json
import sys
from collections import Counter, defaultdict, namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state.snapshots import PLAIN, are_equal, is_dense, like
from tunekit.training.torch_private import is_stateful_loader, unwrapped
from tunekit.workspace.paths import in_this_trial

Base = Callable[[str], Any]
"""Gives an earlier state by its name."""

_ARRAY = "__numpy_array__"
_NAMED_TUPLE = "__named_tuple__"
_UNCHANGED = "__tunekit_unchanged__"


def check_objects(objects: Mapping[str, Any]) -> None:
    for name, value in objects.items():
        if not name.isidentifier():
            raise TunekitError(f"{name!r} cannot name a checkpointed object; use letters, digits and _")
        if not (isinstance(value, dict | list) or any(hasattr(value, way) for way in WAYS_TO_SAVE)):
            raise TunekitError(
                f"cannot checkpoint `{name}`, a {type(value).__name__}: pass an object with state_dict() and "
                "load_state_dict(), a random generator, or a dict or list that holds your values"
            )


WAYS_TO_SAVE = ("state_dict", "get_state", "bit_generator")


def has_a_schedule(objects: Mapping[str, Any]) -> bool:
    """Torch's schedules, and those built on them, leave `initial_lr` in their optimizer. Others go by their names."""
    names = [*objects, *(kind.__name__ for value in objects.values() for kind in type(value).__mro__)]
    groups = (group for value in objects.values() for group in getattr(value, "param_groups", ()))
    return any("sched" in name.lower() for name in names) or any("initial_lr" in group for group in groups)


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _portable(state_of(value), name) for name, value in objects.items()}


def saved_in(*folders: Path) -> Base:
    """The states that these folders add up to."""
    return partial(_read, folders=folders, mmap=True)


def save_states(folder: Path, states: Mapping[str, Any], objects: Mapping[str, Any], base: Base | None = None) -> None:
    """With `base`, write only what differs from it."""
    for name, state in states.items():
        if base and (state := _changes(state, base(name))) is _UNCHANGED:
            continue
        folder.mkdir(exist_ok=True)
        if (isinstance(objects[name], dict | list) or "torch" not in sys.modules) and _survives_json(state):
            (folder / f"{name}.json").write_text(json.dumps(state))
        else:
            with (folder / f"{name}.pt").open("wb") as file:
                _save_tensors(state, file)


def load_objects(folder: Path, objects: Mapping[str, Any], changes: Sequence[Path] = ()) -> None:
    """`changes` are the folders of differences to apply, in order."""
    for name, value in objects.items():
        set_state(value, _as_restored(_read(name, [folder, *changes])))


def _read(name: str, folders: Sequence[Path], mmap: bool = False) -> Any:
    state = None
    for folder in folders:
        if (path := folder / f"{name}.json").exists():
            found = json.loads(path.read_text())
        elif (path := folder / f"{name}.pt").exists():
            import torch

            torch.serialization.add_safe_globals([set, complex, codecs.encode])  # Later releases allow these anyway.
            found = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        elif folder == folders[0]:
            held = ", ".join(sorted(file.name for file in folder.glob("[!.]*"))) or "nothing"
            raise TunekitError(f"the checkpoint {folder} has no `{name}`; it holds {held}")
        else:
            continue
        state = _applied(found, state)
    return state


def _changes(state: Any, base: Any) -> Any:
    """`state`, with a mark in place of each part that `base` has in the same place."""
    if isinstance(state, dict) and isinstance(base, dict):
        items = {key: _changes(item, base[key]) if key in base else item for key, item in state.items()}
        is_same = list(state) == list(base) and all(item is _UNCHANGED for item in items.values())
        return _UNCHANGED if is_same else like(state, items)
    if type(state) is not type(base):
        return state
    if isinstance(state, list | tuple) and len(state) == len(base):
        parts = type(state)(map(_changes, state, base))
        return _UNCHANGED if all(part is _UNCHANGED for part in parts) else parts
    if is_dense(state):
        return _UNCHANGED if is_dense(base) and are_equal(state, base) else state
    return _UNCHANGED if (state is None or type(state) in PLAIN) and state == base else state


def _applied(changes: Any, base: Any) -> Any:
    if isinstance(changes, dict) and isinstance(base, dict):
        return like(changes, {key: _applied(item, base.get(key)) for key, item in changes.items()})
    if isinstance(changes, list | tuple) and type(changes) is type(base) and len(changes) == len(base):
        return type(changes)(map(_applied, changes, base))
    return base if isinstance(changes, str) and changes == _UNCHANGED else changes


def _save_tensors(state: Any, file: IO[bytes]) -> None:
    import torch

    try:
        torch.save(state, file)
    except RuntimeError as error:
        # torch buries a full disk under "unexpected pos".
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def state_of(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return unwrapped(value).state_dict()
    if hasattr(value, "get_state"):
        return value.get_state()
    return value.bit_generator.state if hasattr(value, "bit_generator") else value


def state_if_readable(value: Any) -> Any:
    """Return `None` if it fails, as a user's `state_dict` may before the first turn. A save would raise that error."""
    try:
        return state_of(value)
    except Exception:  # noqa: BLE001 - the user's own code can raise anything
        return None


def set_state(value: Any, state: Any) -> None:
    if hasattr(value, "load_state_dict"):
        unwrapped(value).load_state_dict(state)
        if is_stateful_loader(value):
            value.state_dict()  # Builds its iterator now, as that draws from the random state, which is restored next.
    elif hasattr(value, "set_state"):
        value.set_state(state)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = state
    elif isinstance(value, list):
        value[:] = state
    else:
        state = _with_factories(value, state)
        value.clear()
        for key, item in state.items():  # A Counter's `update` would add, and `dict`'s would break an OrderedDict.
            value[key] = item


def _with_factories(old: Any, new: Any) -> Any:
    """A file holds no `defaultdict` or `Counter`, so those that the code has made are filled."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    items = {key: _with_factories(old.get(key), item) for key, item in new.items()}
    return (
        defaultdict(old.default_factory, items)
        if isinstance(old, defaultdict)
        else like(old if isinstance(old, Counter) else new, items)
    )


def _portable(state: Any, name: str) -> Any:
    """`state` in the types that `weights_only` loads. Fails now on what would fail at the restore."""
    kind = type(state)
    if state is None or kind in PLAIN:
        return state
    if isinstance(state, dict):
        return like(state, {_portable(key, name): _portable(item, name) for key, item in state.items()})
    if isinstance(state, tuple) and hasattr(kind, "_fields"):
        fields = {field: _portable(item, name) for field, item in zip(kind._fields, state, strict=True)}
        return {_NAMED_TUPLE: f"{kind.__module__}:{kind.__name__}", "fields": fields}
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(_portable(item, name) for item in state)
    if kind.__module__ == "numpy":
        if kind.__name__ != "ndarray":
            return state.item()
        import torch

        return {_ARRAY: torch.from_numpy(state.copy())}
    torch_module = sys.modules.get("torch")
    if torch_module and (
        isinstance(state, torch_module.Tensor)
        or kind.__module__ == "torch"
        or kind in torch_module.serialization.get_safe_globals()
    ):
        return state
    raise TunekitError(
        f"cannot checkpoint `{name}`: its state holds a {kind.__qualname__}, which could not be loaded safely; "
        "keep to tensors, arrays and plain values, or call torch.serialization.add_safe_globals"
    )


def _as_restored(state: Any) -> Any:
    if isinstance(state, dict):
        if _ARRAY in state:
            return state[_ARRAY].numpy()
        if _NAMED_TUPLE in state:
            return _named_tuple(state[_NAMED_TUPLE], tuple(state["fields"]))(
                *map(_as_restored, state["fields"].values())
            )
        return like(state, {_as_restored(key): _as_restored(item) for key, item in state.items()})
    if isinstance(state, str):
        return in_this_trial(state)
    return type(state)(map(_as_restored, state)) if type(state) in (list, tuple) else state


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """Return the user's class if its module is loaded, and else one like it. A checkpoint makes nothing be imported."""
    module, _, own_name = name.partition(":")
    kind = getattr(sys.modules.get(module), own_name, None)
    is_the_users = isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == fields
    return kind if is_the_users else namedtuple(own_name, fields, rename=True)


def _survives_json(state: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(state)) == state)
    except (TypeError, ValueError):
        return False
