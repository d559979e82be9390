"""Take fingerprints of Python values, so that a later one shows whether a value has changed.

A value is first broken down into its *leaves*: tensors, arrays, numbers, and objects that are not looked into. That is
bounded in depth and in the number of items, so it stays cheap even for a data set. Only JAX's arrays are found at any
depth, since a model's parameters are a deep tree of them.
"""

import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tunekit.system.files import is_library
from tunekit.training.state.jax_trees import as_numpy, children_of, is_jax_array, is_node
from tunekit.training.state.keras_objects import all_variables_of, is_keras_object, is_keras_variable, values_of
from tunekit.training.state.objects import WAYS_TO_SAVE, state_if_readable
from tunekit.training.state.sharded import is_collective
from tunekit.training.state.snapshots import is_dense, is_plain
from tunekit.training.torch_private import is_stateful_loader, version_of

_MOST_ITEMS = 2_000
_MOST_ELEMENTS = 1_024
_DEEPEST = 6
_CONTAINERS = (dict, list, tuple, set, deque)


class Identity:
    """A fingerprint that equals another only if both are of the very same object.

    It keeps the object alive. An `id` would not do, as Python soon gives a freed object's to one that replaces it.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._value is other._value


def leaves_of(value: Any, leave_out: Callable[[Any], bool] = lambda value: False, depth: int = 0) -> Iterator[Any]:
    """Yield the leaves of a value, less the parts for which `leave_out` holds.

    A container gives its length and its items, and an object that can be saved gives its state. A StatefulDataLoader
    gives nothing, since asking for its state has effects. An object of Keras's gives its variables.
    """
    if leave_out(value) or is_stateful_loader(value):
        return
    if depth > _DEEPEST:
        yield from _jax_arrays_in(value, leave_out)
    elif is_keras_object(value):
        yield from all_variables_of(value)
    elif isinstance(value, _CONTAINERS):
        yield len(value)
        for item in items_of(value):
            yield from leaves_of(item, leave_out, depth + 1)
    elif isinstance(value, random.Random):
        yield repr(value.getstate())
    elif has_a_state(value) and not is_collective(value):
        yield from leaves_of(state_if_readable(value), leave_out, depth + 1)
    else:
        yield value
        if keeps_state_in_attributes(value):
            yield from leaves_of(vars(value), leave_out, depth + 1)
        if is_node(value):
            yield from leaves_of(children_of(value), leave_out, depth + 1)


def _jax_arrays_in(tree: Any, leave_out: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield the JAX arrays in a tree of any depth. Each part is visited once, as containers may form a circle."""
    waiting = [tree] if "jax" in sys.modules else []
    seen: dict[int, Any] = {}
    while waiting:
        part = waiting.pop()
        if is_plain(part) or id(part) in seen or leave_out(part):
            continue
        seen[id(part)] = part
        if is_jax_array(part):
            yield part
        waiting += items_of(children_of(part) if is_node(part) else part)


def items_of(value: Any) -> list[Any]:
    """Return the first items of a container, or none if the value is no container."""
    if not isinstance(value, _CONTAINERS):
        return []
    items = value.values() if isinstance(value, dict) else value
    return list(islice(items, _MOST_ITEMS))


def has_a_state(value: Any) -> bool:
    """Tell whether its class has a way to give its state, such as `state_dict`."""
    return any(hasattr(type(value), way) for way in WAYS_TO_SAVE)


def keeps_state_in_attributes(value: Any) -> bool:
    """Tell whether the training may change its attributes, as those of the user's own early stopping.

    That holds for the user's classes, for namespaces, and for scikit-learn's models that learn bit by bit.
    What can be indexed or iterated is taken to be data.
    """
    kind = type(value)
    is_data = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    if not hasattr(value, "__dict__") or is_data:
        return False
    return kind.__name__ in ("Namespace", "SimpleNamespace") or hasattr(kind, "partial_fit") or _is_the_users(kind)


def _is_the_users(kind: type) -> bool:
    """Tell whether this class is defined in the user's own code, rather than in a library or in tunekit."""
    if kind.__module__ == "__main__":
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file:
        return False
    return not is_library(file) and not kind.__module__.startswith("tunekit.")


def quick_fingerprint(leaf: Any) -> object:
    """Return something that changes when the leaf does. This takes next to no time, and does not wait for a GPU."""
    if is_plain(leaf):
        if leaf != leaf:  # A NaN is not equal to itself, and would seem to have changed every time.
            return "nan"
        return leaf
    if is_dense(leaf):
        return storage_of(leaf), version_of(leaf)
    if _is_a_numpy_array(leaf):
        stride = max(leaf.size // _MOST_ELEMENTS, 1)
        return zlib.crc32(leaf.flat[::stride].tobytes())
    if is_jax_array(leaf):
        return Identity(leaf)  # It cannot change, but only be replaced.
    if is_keras_variable(leaf):
        shows_changes = is_dense(leaf.value) or is_jax_array(leaf.value)
        return quick_fingerprint(leaf.value) if shows_changes else thorough_fingerprint(leaf)
    if hasattr(leaf, "__next__"):
        return None  # An iterator hides its place, so the caller needs another rule for it.
    return id(leaf)  # Of any other object, only a replacement shows.


def thorough_fingerprint(leaf: Any) -> object:
    """Return a fingerprint that also covers every value of a tensor or an array.

    It is slower, but also shows a write through `.data`, which leaves a tensor's version as it was.
    """
    if is_dense(leaf):
        return quick_fingerprint(leaf), repr(leaf.detach().sum().item())
    if _is_a_numpy_array(leaf):
        return zlib.crc32(leaf.tobytes())
    if is_jax_array(leaf):
        return "donated" if leaf.is_deleted() else zlib.crc32(as_numpy(leaf).tobytes())
    if is_keras_variable(leaf):
        return zlib.crc32(values_of(leaf).tobytes())
    return quick_fingerprint(leaf)


def sample_of(tensor: Any) -> str:
    """Return the sum of a dense tensor's first values as text, or nothing if reading them would need a copy.

    It shows a write through `.data`, which the quick fingerprint misses. As text, a NaN equals itself.
    """
    if not tensor.is_contiguous():
        return ""
    return repr(tensor.detach().view(-1)[:_MOST_ELEMENTS].sum().item())


def storage_of(leaf: Any) -> object:
    """Return what identifies a tensor's memory, which its views share, or a Keras variable. Otherwise return `None`.

    By it, a view of a saved tensor, or a layer of a saved Keras model, is not taken for unsaved state.
    """
    if is_keras_variable(leaf):
        return "keras", id(leaf)
    if not is_dense(leaf):
        return None
    return leaf.device, leaf.untyped_storage().data_ptr()


def _is_a_numpy_array(leaf: Any) -> bool:
    """Tell whether it is one of NumPy's arrays or scalars, without importing NumPy."""
    return type(leaf).__module__ == "numpy" and hasattr(leaf, "flat")
