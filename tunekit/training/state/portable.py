"""Convert a state to the types that `torch.load(weights_only=True)` accepts, and back.

NumPy's arrays and named tuples are not among those types. Each is saved as a dict with a marker among its keys.
"""

import sys
from collections import namedtuple
from functools import cache
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state.snapshots import dict_like, is_plain
from tunekit.workspace.paths import in_this_trial

_ARRAY = "__numpy_array__"
_NAMED_TUPLE = "__named_tuple__"


def to_portable(state: Any, name: str) -> Any:
    """Return the state of the object `name` in loadable types. Fail now on what would fail at the restore."""
    if is_plain(state):
        return state
    if isinstance(state, dict):
        return dict_like(state, {to_portable(key, name): to_portable(item, name) for key, item in state.items()})
    if isinstance(state, list):
        return [to_portable(item, name) for item in state]
    if isinstance(state, tuple):
        return _portable_tuple(state, name)
    if type(state).__module__ == "numpy":
        return _portable_numpy(state)
    if _is_safe_for_torch(state):
        return state
    raise TunekitError(
        f"cannot checkpoint `{name}`: its state holds a {type(state).__qualname__}, which could not be loaded safely; "
        "keep to tensors, arrays and plain values, or call torch.serialization.add_safe_globals"
    )


def from_portable(state: Any) -> Any:
    """Undo `to_portable`. A path into another trial's folders becomes the same path in this trial's own."""
    if isinstance(state, str):
        return in_this_trial(state)
    if type(state) in (list, tuple):
        return type(state)(map(from_portable, state))
    if not isinstance(state, dict):
        return state
    if _ARRAY in state:
        return state[_ARRAY].numpy()
    if _NAMED_TUPLE in state:
        fields = state["fields"]
        kind = _named_tuple_class(state[_NAMED_TUPLE], tuple(fields))
        return kind(*map(from_portable, fields.values()))
    return dict_like(state, {from_portable(key): from_portable(item) for key, item in state.items()})


def _portable_tuple(state: tuple[Any, ...], name: str) -> Any:
    """Return a plain tuple as one, and a named tuple as a dict with the name of its class and its fields."""
    kind = type(state)
    items = tuple(to_portable(item, name) for item in state)
    if not hasattr(kind, "_fields"):
        return items
    return {_NAMED_TUPLE: f"{kind.__module__}:{kind.__name__}", "fields": dict(zip(kind._fields, items, strict=True))}


def _portable_numpy(state: Any) -> Any:
    """Return a NumPy scalar as Python's, and an array as a marked tensor."""
    if type(state).__name__ != "ndarray":
        return state.item()
    import torch

    return {_ARRAY: torch.from_numpy(state.copy())}


def _is_safe_for_torch(state: Any) -> bool:
    """Tell whether it is a tensor, another of torch's own values such as a dtype, or of a class declared as safe.

    These are what `weights_only=True` loads besides plain values.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    kind = type(state)
    is_torchs = isinstance(state, torch.Tensor) or kind.__module__ == "torch"
    return is_torchs or kind in torch.serialization.get_safe_globals()


@cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Return the user's class if its module is loaded, and else one like it. A checkpoint makes nothing be imported."""
    module, _, own_name = name.partition(":")
    kind = getattr(sys.modules.get(module), own_name, None)
    if isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == fields:
        return kind
    return namedtuple(own_name, fields, rename=True)
