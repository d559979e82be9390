"""Tell whether the objects that a loop was given hold all that the training carries from turn to turn.

A restart builds everything else anew. So a checkpoint is a place to go on from only if everything else is still as it
was when the loop began. Where it is not, the trial starts over, which is always right.
"""

import inspect
import io
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from types import FrameType
from typing import Any

from tunekit.model.events import Unit
from tunekit.system.files import is_library
from tunekit.training.bytecode.look_ahead import may_call
from tunekit.training.bytecode.loop_variables import loop_variables
from tunekit.training.state.loaders import held_by, reads_a_loader
from tunekit.training.state.objects import WAYS_TO_SAVE, state_if_readable
from tunekit.training.state.sharded import is_collective
from tunekit.training.state.snapshots import PLAIN, is_dense
from tunekit.training.torch_private import is_stateful_loader, version_of

_MOST_ITEMS, _MOST_ELEMENTS = 2_000, 1_024
_MOST_TENSORS_SAMPLED = 4
_DEEPEST = 6
_LEVELS_OF_PARTS = 4


class GivenState:
    """Knows whether the given objects have changed at all. If not, they cannot be the state behind a score."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Make this before a restore. A loader's place says nothing of the model, and asking for it has effects."""
        self._objects = [value for value in objects.values() if not is_stateful_loader(value)]
        self._has_moved = any(map(is_collective, self._objects))  # Looking would take all ranks.
        self._as_built = None if self._has_moved else self._fingerprint()

    @property
    def has_moved(self) -> bool:
        self._has_moved = self._has_moved or self._fingerprint() != self._as_built
        return self._has_moved

    def quick_fingerprint(self) -> list[object] | None:
        """Return something that a change of the objects changes, or `None` if looking would take all ranks."""
        if any(map(is_collective, self._objects)):
            return None
        return [_fingerprint(leaf) for value in self._objects for leaf in _leaves(value)]

    def _fingerprint(self) -> list[object]:
        return [_fingerprint(leaf, is_thorough=True) for value in self._objects for leaf in _leaves(value)]


class OtherState:
    """Watches the variables of the function that runs the loop. Make it when the loop begins."""

    def __init__(self, frame: FrameType, objects: Mapping[str, Any], also_saved: Collection[Any], unit: Unit) -> None:
        self._objects = objects
        found = loop_variables(frame.f_code, frame.f_lasti)
        variables = _variables_of(frame)
        # Code that calls `next` itself has no `for` statement to read.
        names = (found.carried if found else set(frame.f_code.co_varnames)) & variables.keys()
        self.needed_afterwards = found.needed_afterwards if found else frozenset()
        self._set_in_each_turn = found.attributes_set_first if found else frozenset()
        self._resets = unit == "epoch" and may_call("reset", frame.f_code, variables)
        self._given_as = {name: variables[name] for name in names if _is_among(variables[name], objects)}
        self._given = _parts_of(objects) | set(map(id, also_saved))
        self._at_the_start = {name: self._fingerprint(variables[name]) for name in names - self._given_as.keys()}
        self._with_iterators = [name for name in self._at_the_start if self._holds_a_lost_place(variables[name])]

    def replaced(self, frame: FrameType) -> list[str]:
        """Return the variables that held a given object, and now hold another, as after `params = update(params)`."""
        variables = _variables_of(frame) if self._given_as else {}
        now = {name: variables.get(name, value) for name, value in self._given_as.items()}
        return sorted(
            name
            for name, value in now.items()
            if not (_is_among(value, self._objects) or id(value) in _parts_of(self._objects))
        )

    def unsaved(self, frame: FrameType) -> list[str]:
        """Return the variables that have changed since the loop began, and that no checkpoint holds."""
        variables = _variables_of(frame)
        now = {name: self._fingerprint(variables[name]) for name in self._at_the_start if name in variables}
        changed = (name for name, fingerprint in now.items() if fingerprint != self._at_the_start[name])
        moved = (name for name in self._with_iterators if self._holds_a_lost_place(variables.get(name)))
        return sorted({*changed, *moved})

    def _holds_a_lost_place(self, value: Any) -> bool:
        """Most iterators hide their place, so one that the loop can use is taken to have moved."""
        iterators = filter(_is_an_iterator, _leaves(value, self._is_left_out))
        return not all(reads_a_loader(each) or _holds_the_loop(each) for each in iterators)

    def _fingerprint(self, value: Any) -> list[object]:
        """A wrapper or a part of a given object, such as DDP's or the model's head, is saved with that."""
        if self._set_in_each_turn and _may_learn(value) and not _has_a_state(value):
            value = {name: part for name, part in vars(value).items() if name not in self._set_in_each_turn}
        leaves = [leaf for leaf in _leaves(value, self._is_left_out) if _storage(leaf) not in self._given]
        # A write through `.data`, as to an average of the weights, shows only in a tensor's values.
        samples = map(_sample_of, islice(filter(is_dense, leaves), _MOST_TENSORS_SAMPLED))
        return [*map(_fingerprint, leaves), *samples]

    def _is_left_out(self, value: Any) -> bool:
        """If the code resets anything, what can be reset, such as a meter, is taken to begin each epoch anew.

        Under `steps` it is not, as a meter then usually spans several turns.
        """
        begins_anew = self._resets and hasattr(type(value), "reset") and not _has_a_state(value)
        return begins_anew or id(value) in self._given


def _is_an_iterator(value: Any) -> bool:
    """An open file is one too, but the loop writes its log to it."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _holds_the_loop(iterator: Any) -> bool:
    """Tell whether it is tunekit's own, as in `next(epochs)`, or a wrapper of that."""
    generators = (each for each in held_by([iterator]) if inspect.isgenerator(each))
    return any(each.gi_frame and each.gi_frame.f_globals["__name__"].startswith("tunekit.") for each in generators)


def _has_a_state(value: Any) -> bool:
    return any(hasattr(type(value), way) for way in WAYS_TO_SAVE)


def _variables_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_globals | dict(own := frame.f_locals)
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()  # Before Python 3.13 this is a snapshot, which would keep the turn's tensors alive.
    return variables


def _is_among(value: Any, objects: Mapping[str, Any]) -> bool:
    return any(value is given for given in objects.values())


def _parts_of(objects: Mapping[str, Any]) -> set[object]:
    """Return the ids of the objects and of what they hold, and the storages of their tensors."""
    parts: set[object] = set()
    level = list(objects.values())
    for _ in range(_LEVELS_OF_PARTS):
        level = [value for value in level if value is not None and type(value) not in PLAIN and id(value) not in parts]
        parts.update(map(id, level))
        level = [part for value in level for part in _items(value) or _items(getattr(value, "__dict__", None))]
    whole = (value for value in objects.values() if not (is_stateful_loader(value) or is_collective(value)))
    return parts | {_storage(leaf) for value in whole for leaf in _leaves(value) if is_dense(leaf)}


def _leaves(value: Any, leave_out: Callable[[Any], bool] = lambda value: False, depth: int = 0) -> Iterator[Any]:
    if leave_out(value) or depth > _DEEPEST or is_stateful_loader(value):
        return
    if isinstance(value, dict | list | tuple | set | deque):
        yield len(value)
        for item in _items(value):
            yield from _leaves(item, leave_out, depth + 1)
    elif isinstance(value, random.Random):
        yield repr(value.getstate())
    elif _has_a_state(value) and not is_collective(value):
        yield from _leaves(state_if_readable(value), leave_out, depth + 1)
    else:
        yield value
        if _may_learn(value):
            yield from _leaves(vars(value), leave_out, depth + 1)


def _may_learn(value: Any) -> bool:
    """Tell whether its attributes count, as those of the user's own early stopping or of a scikit-learn model do.

    What can be indexed or iterated is data.
    """
    kind = type(value)
    if not hasattr(value, "__dict__") or any(hasattr(kind, name) for name in ("__getitem__", "__iter__")):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_the_users = kind.__module__ == "__main__" or bool(file and not is_library(file))
    holds_values = kind.__name__ in ("Namespace", "SimpleNamespace")
    return holds_values or hasattr(kind, "partial_fit") or (is_the_users and not kind.__module__.startswith("tunekit."))


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    return []


def _sample_of(tensor: Any) -> str:
    if tensor.is_meta or not tensor.is_contiguous():
        return ""
    return repr(tensor.detach().view(-1)[:_MOST_ELEMENTS].sum().item())


def _storage(leaf: Any) -> object:
    return (leaf.device, leaf.untyped_storage().data_ptr()) if is_dense(leaf) else None


def _fingerprint(leaf: Any, is_thorough: bool = False) -> object:
    """Unless `is_thorough`, this takes next to no time and does not wait for a GPU."""
    if leaf is None or type(leaf) in PLAIN:
        return leaf if leaf == leaf else "nan"
    if is_dense(leaf):
        return _storage(leaf), version_of(leaf), is_thorough and repr(leaf.detach().sum().item())
    if type(leaf).__module__ == "numpy" and hasattr(leaf, "flat"):
        sample = leaf if is_thorough else leaf.flat[:: max(leaf.size // _MOST_ELEMENTS, 1)]
        return zlib.crc32(sample.tobytes())
    # `unsaved` has its own rule for iterators. Of any other object, only a replacement shows.
    return None if hasattr(leaf, "__next__") else id(leaf)
