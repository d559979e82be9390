"""Keep what a fork has built from its own config, such as a loss's weights, though it restores its parent's state.

A fork has its parent's seed, so whatever it builds differently comes from the config. Such a value is a constant if the
parent's training has left it as it was built. The states are compared leaf by leaf, at any depth and size. A leaf is
named by its path, such as `0/head.bias`, which begins with the index of its object.
"""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tunekit.training.state.jax_trees import as_numpy, children_of, is_jax_array, is_named_tuple, is_node, with_children
from tunekit.training.state.keras_objects import is_keras_object, is_keras_optimizer
from tunekit.training.state.objects import set_state, state_if_readable, state_of
from tunekit.training.state.settings import is_optimizer_or_schedule
from tunekit.training.state.sharded import is_collective
from tunekit.training.state.snapshots import dict_like, is_dense
from tunekit.training.torch_private import is_stateful_loader

_MOST_ITEMS = 1000
"""A longer list is one leaf."""


class Constants:
    def __init__(self, objects: Callable[[], Iterable[Any]] = list, with_tensors: bool = False) -> None:
        """Take a checksum of each leaf of the objects as they were built.

        Leaves of several values count only `with_tensors`. Without the parent's seed, they may differ by chance.
        """
        self._objects = objects
        self._with_tensors = with_tensors
        self.as_built = {path: _checksum(leaf) for path, leaf in self._leaves()}
        self._own: dict[str, Any] = {}
        """Copies of the leaves that this trial has built differently from its parent."""
        self._as_the_parent_built: dict[str, Any] = {}

    def keep_own(self, as_the_parent_built: dict[str, Any]) -> None:
        """Copy the leaves that the checkpoint's config has built differently, before the restore overwrites them."""
        self._as_the_parent_built = as_the_parent_built
        different = {path for path, own in self.as_built.items() if as_the_parent_built.get(path, own) != own}
        self._own = {path: _copy(leaf) for path, leaf in self._leaves() if path in different}

    def put_back(self) -> None:
        """After the restore, give this trial its own value of each kept leaf that the parent has not trained."""
        untrained = {path for path, leaf in self._leaves() if self._is_kept_and_untrained(path, leaf)}
        roots = {path.partition("/")[0] for path in untrained}
        for root, value in self._comparable_objects():
            if root in roots:
                set_state(value, self._with_own_leaves(state_of(value), root, untrained))

    def _is_kept_and_untrained(self, path: str, restored: Any) -> bool:
        """Tell whether this trial has its own value of the leaf, and the restored one is as the parent built it."""
        return path in self._own and _checksum(restored) == self._as_the_parent_built[path]

    def _comparable_objects(self) -> Iterator[tuple[str, Any]]:
        """Yield each object whose state is compared, after its path.

        Optimizers are left to `OptimizerSettings`. Reading a loader's state has effects, and a collective object's
        takes all ranks.
        """
        for index, value in enumerate(self._objects()):
            is_an_optimizer = hasattr(value, "param_groups") or is_keras_optimizer(value)
            if not (is_an_optimizer or is_stateful_loader(value) or is_collective(value)):
                yield str(index), value

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        """Yield the path and the present value of each leaf that may be a constant."""
        for root, value in self._comparable_objects():
            for path, leaf in _leaves_of(state_if_readable(value), root):
                # `OptimizerSettings` sees to a schedule too, apart from the attributes of its functions.
                is_a_setting = is_optimizer_or_schedule(value) and "/lr_lambdas/" not in path
                is_an_optimizers = is_keras_object(value) and path.startswith(f"{root}/optimizer/")
                if not (is_a_setting or is_an_optimizers) and (self._with_tensors or _number_of_values(leaf) == 1):
                    yield path, leaf

    def _with_own_leaves(self, state: Any, path: str, wanted: set[str]) -> Any:
        """Return the state at `path`, with this trial's own value in place of each leaf whose path is `wanted`."""
        if path in wanted:
            return self._own[path]
        if isinstance(state, dict):
            items = {key: self._with_own_leaves(item, f"{path}/{key}", wanted) for key, item in state.items()}
            return dict_like(state, items)
        if type(state) in (list, tuple):
            return type(state)(self._with_own_leaves(item, f"{path}/{at}", wanted) for at, item in enumerate(state))
        if is_named_tuple(state) or is_node(state):
            children = self._with_own_leaves(children_of(state), path, wanted)
            return with_children(state, list(children.values()))
        return state


def _leaves_of(state: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, array, number, string and long list in the state, after its path."""
    if isinstance(state, dict):
        for key, item in state.items():
            yield from _leaves_of(item, f"{path}/{key}")
    elif type(state) in (list, tuple) and len(state) <= _MOST_ITEMS:
        for index, item in enumerate(state):
            yield from _leaves_of(item, f"{path}/{index}")
    elif is_named_tuple(state) or is_node(state):
        yield from _leaves_of(children_of(state), path)
    elif _is_an_array(state) or isinstance(state, int | float | str | list):
        yield path, state


def _is_an_array(value: Any) -> bool:
    """Tell whether it is a dense tensor, an array of JAX's, or an array or a scalar of NumPy's."""
    return is_dense(value) or is_jax_array(value) or type(value).__module__ == "numpy"


def _number_of_values(leaf: Any) -> int:
    """Count the values in a leaf, since without `with_tensors` only a single value can be a constant."""
    if is_dense(leaf):
        return int(leaf.numel())
    if isinstance(leaf, list):
        return len(leaf)
    return int(getattr(leaf, "size", 1))


def _copy(leaf: Any) -> Any:
    """Return a copy that a restore does not reach. `deepcopy` would refuse a tensor that is part of a graph."""
    if is_dense(leaf):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return copy.deepcopy(leaf)


def _checksum(leaf: Any) -> int:
    """Return a checksum of the leaf's value, which is the same in every process."""
    if is_dense(leaf):
        import torch

        return zlib.crc32(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    if is_jax_array(leaf):
        leaf = as_numpy(leaf)
    if type(leaf).__name__ == "ndarray":
        return zlib.crc32(leaf.tobytes())
    if hasattr(leaf, "item"):
        leaf = leaf.item()  # A NumPy scalar comes back from a checkpoint as Python's, so the two must agree.
    return zlib.crc32(repr(leaf).encode(errors="replace"))
