"""Keep what a fork has built from its own config, such as a loss's weights, though it restores its parent's state.

A fork has its parent's seed, so whatever it builds differently comes from the config. Such a value is a constant if the
parent's training has left it as it was built. The states are compared leaf by leaf, at any depth and size.
"""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tunekit.training.state.objects import set_state, state_if_readable, state_of
from tunekit.training.state.settings import is_optimizing
from tunekit.training.state.sharded import is_collective
from tunekit.training.state.snapshots import is_dense, like
from tunekit.training.torch_private import is_stateful_loader

_MOST_ITEMS = 1000  # A longer list is one leaf.


class Constants:
    def __init__(self, objects: Callable[[], Iterable[Any]] = list, with_tensors: bool = False) -> None:
        """Without the parent's seed, an array of several values may differ by chance, and must be left out."""
        self._objects, self._with_tensors = objects, with_tensors
        self.as_built = {path: _fingerprint(leaf) for path, leaf in self._leaves()}
        self._own: dict[str, Any] = {}
        self._as_built_before: dict[str, Any] = {}

    def keep_own(self, as_built_before: dict[str, Any]) -> None:
        """Before the restore, copy the leaves that the checkpoint's config has built differently."""
        self._as_built_before = as_built_before
        different = {path for path, own in self.as_built.items() if as_built_before.get(path, own) != own}
        self._own = {path: _copy(leaf) for path, leaf in self._leaves() if path in different}

    def put_back(self) -> None:
        """After the restore."""
        untrained = {
            path
            for path, leaf in self._leaves()
            if path in self._own and _fingerprint(leaf) == self._as_built_before[path]
        }
        for index, value in self._comparable_objects():
            if any(path.startswith(f"{index}/") or path == str(index) for path in untrained):
                set_state(value, self._with_own(state_of(value), str(index), untrained))

    def _comparable_objects(self) -> Iterator[tuple[int, Any]]:
        """An optimizer's settings are seen to by `Settings`."""
        for index, value in enumerate(self._objects()):
            if not (hasattr(value, "param_groups") or is_stateful_loader(value) or is_collective(value)):
                yield index, value

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        for index, value in self._comparable_objects():
            for path, leaf in _leaves(state_if_readable(value), str(index)):
                is_a_setting = is_optimizing(value) and "/lr_lambdas/" not in path
                if not is_a_setting and (self._with_tensors or _size(leaf) == 1):
                    yield path, leaf

    def _with_own(self, state: Any, path: str, untrained: set[str]) -> Any:
        if path in untrained:
            return self._own[path]
        if isinstance(state, dict):
            return like(state, {key: self._with_own(item, f"{path}/{key}", untrained) for key, item in state.items()})
        if type(state) in (list, tuple):
            return type(state)(self._with_own(item, f"{path}/{at}", untrained) for at, item in enumerate(state))
        return state


def _leaves(state: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, dict):
        for key, item in state.items():
            yield from _leaves(item, f"{path}/{key}")
    elif type(state) in (list, tuple) and len(state) <= _MOST_ITEMS:
        for index, item in enumerate(state):
            yield from _leaves(item, f"{path}/{index}")
    elif is_dense(state) or isinstance(state, int | float | str | list) or type(state).__module__ == "numpy":
        yield path, state


def _size(leaf: Any) -> int:
    return int(leaf.numel() if is_dense(leaf) else len(leaf) if isinstance(leaf, list) else getattr(leaf, "size", 1))


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_dense(leaf) else copy.deepcopy(leaf)


def _fingerprint(leaf: Any) -> int:
    """A NumPy scalar comes back from a checkpoint as Python's, so the two must agree."""
    if is_dense(leaf):
        import torch

        return zlib.crc32(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    if type(leaf).__name__ == "ndarray":
        return zlib.crc32(leaf.tobytes())
    return zlib.crc32(repr(leaf.item() if hasattr(leaf, "item") else leaf).encode(errors="replace"))
