"""Take JAX's arrays and trees apart, and put them together again. JAX is never imported here.

A *node* is an object of a class that is registered as a pytree, such as flax's `TrainState`. It has children, and
static fields, which may be functions and so cannot be saved. A checkpoint holds the children, and a restore puts them
into the *mold* of a node that the code has built. So a fork also keeps the static fields of its own config.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from tunekit.basics.errors import TunekitError
from tunekit.training.state.snapshots import is_plain

TreePath = tuple[Any, ...]
"""The keys that lead from the top of a state to one of its parts."""


def is_jax_array(value: Any) -> bool:
    """Tell whether it is one of JAX's arrays, which include its typed random keys."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_node(value: Any) -> bool:
    """Tell whether JAX looks into it as a tree, though it is no dict, list or tuple."""
    trees = sys.modules.get("jax.tree_util")
    if trees is None or value is None or isinstance(value, dict | list | tuple):
        return False
    return not trees.all_leaves([value])


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


def class_name(value: Any) -> str:
    """Return the name by which a checkpoint knows the class of a node or a named tuple."""
    return f"{type(value).__module__}:{type(value).__name__}"


def children_of(value: Any) -> dict[Any, Any]:
    """Return the children of a dict, a list, a tuple or a node by their keys. Anything else has none."""
    if isinstance(value, dict):
        return value
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return _taken_apart(value)[0] if is_node(value) else {}


def with_children(mold: Any, children: list[Any]) -> Any:
    """Return a node or a named tuple like this one, which has these children instead of its own."""
    if is_named_tuple(mold):
        return type(mold)._make(children)
    return _taken_apart(mold)[1].unflatten(children)


def as_numpy(array: Any) -> Any:
    """Return the values of an array, or the bits of a typed key, as a NumPy array."""
    jax = sys.modules["jax"]
    return jax.device_get(jax.random.key_data(array) if _is_a_key(array) else array)


def traits_of(array: Any) -> dict[str, Any]:
    """Return what an array is besides its values: a key's algorithm, or whether its type is weak.

    A weak type, as that of `jnp.asarray(0.1)`, gives way to the other operand's, and so decides a result's precision.
    """
    if _is_a_key(array):
        return {"key": str(sys.modules["jax"].random.key_impl(array))}
    return {"is_weak": bool(array.weak_type)}


def as_jax_array(values: Any, traits: dict[str, Any], built: Any) -> Any:
    """Undo `as_numpy` and `traits_of`. If the code has chosen devices for the `built` array, this one goes there."""
    jax = sys.modules.get("jax")
    if jax is None:
        raise TunekitError("the checkpoint holds JAX arrays; import jax before the restore or the loop")
    array = jax.numpy.array(values)
    if array.dtype != values.dtype:
        raise TunekitError(f"the checkpoint holds a JAX array of {values.dtype}; set jax_enable_x64 as the trial did")
    if "key" in traits:
        array = jax.random.wrap_key_data(array, impl=traits["key"])
    elif traits["is_weak"]:
        # Only a Python number makes a weak array, and setting its elements keeps it weak.
        array = jax.numpy.full(array.shape, values.dtype.type(0).item()).at[...].set(array)
    if is_jax_array(built) and built.committed and built.shape == array.shape:
        return jax.device_put(array, built.sharding)
    return array


class Mold(NamedTuple):
    """What a node is without its children."""

    kind: str
    keys: list[str]
    definition: Any
    """JAX's own description, which holds the static fields and can make a node of children."""


class BuiltState:
    """An object's state as the code has built it, from which a restore takes what a checkpoint cannot hold."""

    def __init__(self, read_state: Callable[[], Any]) -> None:
        """The state is read only if it is needed, as asking for it may be slow or have effects."""
        self._read_state = read_state

    @cached_property
    def parts(self) -> dict[TreePath, Any]:
        """Everything in the state but its plain values, by path."""
        return dict(_parts_of(self._read_state(), ()))

    def molds(self) -> dict[TreePath, Mold]:
        """Return the mold of each node by its path. Unlike the nodes, these keep no arrays alive."""
        return {path: _mold_of(part) for path, part in self.parts.items() if is_node(part)}

    def node(self, path: TreePath, kind: str, children: dict[str, Any]) -> Any:
        """Return the node that was saved at this path, made of its restored children and a built node's mold."""
        mold = _mold_for(path, kind, list(children), self._molds)
        if mold is None:
            raise TunekitError(
                f"the checkpoint holds a {kind.partition(':')[2]} at `{_shown(path)}`, whose static fields cannot be "
                "saved; put one there that is built as the trial's was, and the restore fills it"
            )
        return mold.definition.unflatten(list(children.values()))

    def named_tuple_class(self, kind: str, fields: tuple[str, ...]) -> Any:
        """Return the class of a built named tuple with this name and these fields, or `None`."""
        for part in filter(is_named_tuple, self.parts.values()):
            if (class_name(part), part._fields) == (kind, fields):
                return type(part)
        return None

    @cached_property
    def _molds(self) -> dict[TreePath, Mold]:
        return self.molds()


def node_without_a_mold(now: dict[TreePath, Mold], as_built: dict[TreePath, Mold]) -> str | None:
    """Return the path of a node that a restore would not make as it is now, or `None` if it would make them all."""
    for path, mold in now.items():
        if _mold_for(path, mold.kind, mold.keys, as_built) != mold:
            return _shown(path)
    return None


def _mold_for(path: TreePath, kind: str, keys: list[str], molds: dict[TreePath, Mold]) -> Mold | None:
    """Return the fitting mold at this path, or else the first that fits, as for a copy of the best state so far."""
    candidates = [molds[path]] if path in molds else []
    return next((mold for mold in (*candidates, *molds.values()) if (mold.kind, mold.keys) == (kind, keys)), None)


def _mold_of(node: Any) -> Mold:
    children, definition = _taken_apart(node)
    return Mold(class_name(node), list(children), definition)


def _taken_apart(node: Any) -> tuple[dict[str, Any], Any]:
    """Return a node's own children by their keys, and JAX's description of the node around them."""
    trees = sys.modules["jax.tree_util"]
    children, definition = trees.tree_flatten_with_path(node, is_leaf=lambda part: part is not node)
    return {trees.keystr(path).lstrip("."): child for path, child in children}, definition


def _parts_of(state: Any, path: TreePath) -> Iterator[tuple[TreePath, Any]]:
    """Yield the state and all that is in it, apart from plain values, each after its path."""
    if not is_plain(state):
        yield path, state
        for key, child in children_of(state).items():
            yield from _parts_of(child, (*path, key))


def _is_a_key(array: Any) -> bool:
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def _shown(path: TreePath) -> str:
    return "/".join(map(str, path))
