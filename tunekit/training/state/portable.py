"""Convert a state to the types that `torch.load(weights_only=True)` accepts, and back.

NumPy's and JAX's arrays, named tuples and JAX's nodes are not among those types. Each is saved as a dict with a marker
among its keys.
"""

import sys
from collections import namedtuple
from functools import cache
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state import jax_trees
from tunekit.training.state.jax_trees import BuiltState, TreePath
from tunekit.training.state.snapshots import dict_like, is_plain
from tunekit.workspace.paths import in_this_trial

_ARRAY = "__numpy_array__"
_NAMED_TUPLE = "__named_tuple__"
_JAX_ARRAY = "__jax_array__"
_JAX_NODE = "__jax_node__"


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
    if type(state).__module__ in ("numpy", "ml_dtypes"):
        return _portable_numpy(state)
    if jax_trees.is_jax_array(state):
        return _portable_jax_array(state, name)
    if jax_trees.is_node(state):
        return {_JAX_NODE: jax_trees.class_name(state), "children": to_portable(jax_trees.children_of(state), name)}
    if _is_safe_for_torch(state):
        return state
    raise TunekitError(
        f"cannot checkpoint `{name}`: its state holds a {type(state).__qualname__}, which could not be loaded safely; "
        "keep to tensors, arrays and plain values, or call torch.serialization.add_safe_globals"
    )


def from_portable(state: Any, built: BuiltState, path: TreePath = ()) -> Any:
    """Undo `to_portable` for the part of a state at `path`. `built` has what the file cannot hold, such as classes.

    A path into another trial's folders becomes the same path in this trial's own.
    """
    if isinstance(state, str):
        return in_this_trial(state)
    if type(state) in (list, tuple):
        return type(state)(from_portable(item, built, (*path, index)) for index, item in enumerate(state))
    if not isinstance(state, dict):
        return state
    if _ARRAY in state:
        return _numpy_array(state)
    if _JAX_ARRAY in state:
        return jax_trees.as_jax_array(_numpy_array(state[_JAX_ARRAY]), state["traits"], built.parts.get(path))
    if _JAX_NODE in state:
        return built.node(path, state[_JAX_NODE], from_portable(state["children"], built, path))
    if _NAMED_TUPLE in state:
        name, fields = state[_NAMED_TUPLE], tuple(state["fields"])
        kind = _loaded_class(name, fields) or built.named_tuple_class(name, fields) or _similar_class(name, fields)
        return kind(*from_portable(state["fields"], built, path).values())
    items = {from_portable(key, built): item for key, item in state.items()}
    return dict_like(state, {key: from_portable(item, built, (*path, key)) for key, item in items.items()})


def _portable_tuple(state: tuple[Any, ...], name: str) -> Any:
    """Return a plain tuple as one, and a named tuple as a dict with the name of its class and its fields."""
    kind = type(state)
    items = tuple(to_portable(item, name) for item in state)
    if not hasattr(kind, "_fields"):
        return items
    return {_NAMED_TUPLE: jax_trees.class_name(state), "fields": dict(zip(kind._fields, items, strict=True))}


def _portable_numpy(state: Any) -> Any:
    """Return a NumPy scalar as Python's, and an array as a marked tensor.

    torch takes no array of a type that was added to NumPy, such as bfloat16. Its bits are saved as integers.
    """
    if type(state).__name__ != "ndarray":
        return state.item()
    import torch

    if state.dtype.type.__module__ == "ml_dtypes":
        return {_ARRAY: torch.from_numpy(state.copy().view(f"i{state.itemsize}")), "dtype": state.dtype.name}
    return {_ARRAY: torch.from_numpy(state.copy())}


def _numpy_array(portable: dict[str, Any]) -> Any:
    """Return the array that `_portable_numpy` was given."""
    array = portable[_ARRAY].numpy()
    if "dtype" not in portable:
        return array
    import ml_dtypes

    return array.view(getattr(ml_dtypes, portable["dtype"]))


def _portable_jax_array(array: Any, name: str) -> dict[str, Any]:
    """Return a JAX array as its marked values and its traits. Fail for one whose memory a function has taken."""
    if array.is_deleted():
        raise TunekitError(
            f"cannot checkpoint `{name}`: it holds a JAX array that was donated to a function; "
            f'put the result in its place, as in {name}["params"] = update({name}["params"])'
        )
    return {_JAX_ARRAY: _portable_numpy(jax_trees.as_numpy(array)), "traits": jax_trees.traits_of(array)}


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


def _loaded_class(name: str, fields: tuple[str, ...]) -> Any:
    """Return a named tuple's class if its module is loaded, or else `None`. A checkpoint makes nothing be imported."""
    module, _, own_name = name.partition(":")
    kind = getattr(sys.modules.get(module), own_name, None)
    if isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == fields:
        return kind
    return None


@cache
def _similar_class(name: str, fields: tuple[str, ...]) -> Any:
    """Return a class of named tuples that stands in for one which cannot be found."""
    return namedtuple(name.partition(":")[2], fields, rename=True)
