"""Tell whether the objects that a loop was given hold all that the training carries from turn to turn.

A restart builds everything else anew. So a checkpoint is a place to go on from only if everything else is still as it
was when the loop began. Where it is not, the trial starts over, which is always right.
"""

import inspect
import io
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

from tunekit.model.events import Unit
from tunekit.training.bytecode.look_ahead import may_call
from tunekit.training.bytecode.loop_variables import loop_variables
from tunekit.training.state.fingerprints import (
    Identity,
    has_a_state,
    items_of,
    keeps_state_in_attributes,
    leaves_of,
    quick_fingerprint,
    sample_of,
    storage_of,
    thorough_fingerprint,
)
from tunekit.training.state.jax_trees import BuiltState, Mold, TreePath, is_jax_array, is_node, node_without_a_mold
from tunekit.training.state.keras_objects import is_keras_object
from tunekit.training.state.objects import state_if_readable
from tunekit.training.state.open_passes import reads_a_loader, with_their_sources
from tunekit.training.state.sharded import is_collective
from tunekit.training.state.snapshots import is_dense, is_plain
from tunekit.training.torch_private import is_stateful_loader

_MOST_TENSORS_SAMPLED = 4
_LEVELS_OF_PARTS = 4


class GivenState:
    """Knows whether the given objects have changed at all. If not, they cannot be the state behind a score."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Take a fingerprint of the objects as they were built. Make this before a restore."""
        # A loader's place says nothing of the model, and asking for it has effects.
        self._objects = [value for value in objects.values() if not is_stateful_loader(value)]
        # Looking at a collective object would take all ranks, so it is taken to have changed.
        self._has_moved = any(map(is_collective, self._objects))
        self._as_built = None if self._has_moved else self._fingerprint(thorough_fingerprint)

    @property
    def has_moved(self) -> bool:
        """Whether the objects have ever differed from how they were built. Once they have, they are not read again."""
        if not self._has_moved:
            self._has_moved = self._fingerprint(thorough_fingerprint) != self._as_built
        return self._has_moved

    def quick_fingerprint(self) -> list[object] | None:
        """Return something that a change of the objects changes, or `None` if looking would take all ranks.

        After a `break`, the loop tells by it whether the objects are still the state that gave the last score.
        """
        if any(map(is_collective, self._objects)):
            return None
        return self._fingerprint(quick_fingerprint)

    def _fingerprint(self, of_a_leaf: Callable[[Any], object]) -> list[object]:
        return [of_a_leaf(leaf) for value in self._objects for leaf in leaves_of(value)]


class GivenNodes:
    """Knows whether a restore could make the JAX nodes in the given objects, which takes their static fields."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Note the molds of the nodes as they were built. Make this before a restore."""
        self._objects = {
            name: value
            for name, value in objects.items()
            if not (is_stateful_loader(value) or is_collective(value) or is_keras_object(value))
        }
        self._as_built = {name: _molds_in(value) for name, value in self._objects.items()}

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """The problem that keeps a restart from making a node and its fix, or `None` if there is none."""
        for name, value in self._objects.items():
            path = node_without_a_mold(_molds_in(value), self._as_built[name])
            if path is not None:
                problem = f"the static fields of `{name}/{path}` were not there when the loop began"
                return problem, "build it before the loop, and keep what changes in its children"
        return None


def _molds_in(value: Any) -> dict[TreePath, Mold]:
    """Return the molds of the nodes in an object's state. Without JAX there are none, and the state is not read."""
    if "jax" not in sys.modules:
        return {}
    return BuiltState(partial(state_if_readable, value)).molds()


class OtherState:
    """Watches the variables that the loop's function carries from turn to turn, besides the given objects."""

    def __init__(self, frame: FrameType, objects: Mapping[str, Any], also_saved: Collection[Any], unit: Unit) -> None:
        """Take a fingerprint of each such variable. Make this when the loop in `frame` begins.

        `also_saved` are objects that checkpoints hold although the loop was not given them.
        """
        loop = loop_variables(frame.f_code, frame.f_lasti)
        variables = _variables_of(frame)
        carried = {name: variables[name] for name in loop.carried & variables.keys()}
        self.needed_afterwards = loop.needed_afterwards
        self._objects = objects
        self._set_in_each_turn = loop.attributes_set_first
        self._resets_each_turn = unit == "epoch" and may_call("reset", frame.f_code, variables)
        """Whether the code resets anything. Under `steps` that does not count, as a meter then spans several turns."""
        self._also_saved = list(also_saved)
        self._storages = _storages_of(objects)
        self._saved_parts = self._current_parts()
        self._given = {name: value for name, value in carried.items() if _is_among(value, objects)}
        """The variables that hold a given object."""
        # A dict that each turn makes anew is not carried, and yet the checkpoints would hold the first one.
        for name, value in objects.items():
            if isinstance(value, dict | list) and variables.get(name) is value:
                self._given[name] = value
        others = {name: value for name, value in carried.items() if name not in self._given}
        self._at_the_start = {name: self._fingerprint(name, value) for name, value in others.items()}
        self._with_iterators = [name for name, value in others.items() if self._holds_an_unsaved_iterator(value)]

    def replaced(self, frame: FrameType) -> list[str]:
        """Return the variables that held a given object, and now hold another, as after `params = update(params)`."""
        if not self._given:
            return []
        variables = _variables_of(frame)
        return sorted(name for name in self._given if name in variables and self._is_replaced(name, variables[name]))

    def unsaved(self, frame: FrameType) -> list[str]:
        """Return the variables that have changed since the loop began, and that no checkpoint holds."""
        variables = _variables_of(frame)
        self._saved_parts = self._current_parts()
        unsaved = set()
        for name, at_the_start in self._at_the_start.items():
            if name in variables and self._fingerprint(name, variables[name]) != at_the_start:
                unsaved.add(name)
        # Most iterators hide their place, so one that the loop can use is taken to have moved.
        for name in self._with_iterators:
            if self._holds_an_unsaved_iterator(variables.get(name)):
                unsaved.add(name)
        return sorted(unsaved)

    def _current_parts(self) -> set[object]:
        """Return the ids of all that is saved. They must not be kept for later, as Python reuses a freed part's id.

        The tensors' storages are those from the start, since finding them calls `state_dict`, which may be slow.
        """
        return _ids_of_parts(self._objects) | self._storages | set(map(id, self._also_saved))

    def _is_replaced(self, variable: str, value: Any) -> bool:
        """Tell whether this value has taken the place of the given object that the variable held.

        A dict or list is replaced even if the new one is saved too, as by `kept["best"] = params`. A restore would
        refill the old one, with which the variable begins again.
        """
        given = self._given[variable]
        if isinstance(given, dict | list):
            return value is not given
        return not self._is_saved(value)

    def _is_saved(self, value: Any) -> bool:
        """Tell whether it is one of the given objects, or by now a part of one."""
        return _is_among(value, self._objects) or id(value) in _parts_of(self._objects)

    def _holds_an_unsaved_iterator(self, value: Any) -> bool:
        """Tell whether it holds an iterator whose place a restart would lose.

        tunekit restores only the place of a pass over a DataLoader, and that of its own loop.
        """
        iterators = filter(_is_an_iterator, leaves_of(value, self._is_left_out))
        return not all(reads_a_loader(each) or _reads_from_tunekit(each) for each in iterators)

    def _fingerprint(self, variable: str, value: Any) -> list[object]:
        """Return a fingerprint of what a restart would lose of this value.

        It leaves out what the value shares with a given object, as DDP's wrapper or the model's head does, and the
        attributes that each turn sets anew. It does cover which saved parts the value holds: after
        `params = state["params"] = update(params)`, a restore would reach the dict and not the variable.
        """
        set_anew = {attribute for owner, attribute in self._set_in_each_turn if owner == variable}
        if set_anew and keeps_state_in_attributes(value) and not has_a_state(value):
            value = {name: part for name, part in vars(value).items() if name not in set_anew}
        saved_parts = []

        def note_and_leave_out(part: Any) -> bool:
            if id(part) in self._saved_parts:
                saved_parts.append(Identity(part))
            return self._is_left_out(part)

        leaves = [leaf for leaf in leaves_of(value, note_and_leave_out) if storage_of(leaf) not in self._saved_parts]
        # A write through `.data`, as to an average of the weights, shows only in a tensor's values.
        sampled = islice(filter(is_dense, leaves), _MOST_TENSORS_SAMPLED)
        return [*map(quick_fingerprint, leaves), *map(sample_of, sampled), *saved_parts]

    def _is_left_out(self, value: Any) -> bool:
        """Tell whether a change of this value loses nothing, because it is saved or begins each turn anew.

        If the code resets anything, then whatever can be reset, such as a meter, is taken to begin anew.
        """
        begins_anew = self._resets_each_turn and hasattr(type(value), "reset") and not has_a_state(value)
        return begins_anew or id(value) in self._saved_parts


def _is_an_iterator(value: Any) -> bool:
    """Tell whether it is an iterator other than an open file. A file is taken to be the loop's log."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _reads_from_tunekit(iterator: Any) -> bool:
    """Tell whether it is a generator of tunekit's, as in `next(epochs)`, or a wrapper of one.

    A restart restores the place of that loop, so it is no unsaved state.
    """
    generators = filter(inspect.isgenerator, with_their_sources([iterator]))
    return any(each.gi_frame and each.gi_frame.f_globals["__name__"].startswith("tunekit.") for each in generators)


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Return the frame's global and local variables by name."""
    local = frame.f_locals
    variables = frame.f_globals | dict(local)
    # Before Python 3.13 a function's `f_locals` is a snapshot, which would keep the turn's tensors alive.
    is_a_snapshot = type(local) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_snapshot:
        local.clear()
    return variables


def _is_among(value: Any, objects: Mapping[str, Any]) -> bool:
    """Compare by identity, as `==` would compare the values of tensors."""
    return any(value is given for given in objects.values())


def _parts_of(objects: Mapping[str, Any]) -> set[object]:
    """Return the ids of the objects and of what they hold, and the storages of their tensors."""
    return _ids_of_parts(objects) | _storages_of(objects)


def _ids_of_parts(objects: Mapping[str, Any]) -> set[object]:
    """Return the ids of the objects, and of their items and attributes down to a few levels.

    A variable that holds one of these, such as a layer of the model, is saved along with it. That is not so for JAX's
    arrays and nodes, since a restore makes new ones.
    """
    ids: set[object] = set()
    level = list(objects.values())
    for _ in range(_LEVELS_OF_PARTS):
        new = [value for value in level if not is_plain(value) and id(value) not in ids]
        new = [value for value in new if _is_among(value, objects) or not (is_jax_array(value) or is_node(value))]
        ids.update(map(id, new))
        level = [part for value in new for part in _items_or_attributes(value)]
    return ids


def _items_or_attributes(value: Any) -> list[Any]:
    return items_of(value) or items_of(getattr(value, "__dict__", None))


def _storages_of(objects: Mapping[str, Any]) -> set[object]:
    """Return the storages of the tensors in the objects' states, as far as this rank can read those alone.

    A tensor that shares one of them is a view of saved values, and so is no unsaved state.
    """
    storages: set[object] = set()
    for value in objects.values():
        if not is_collective(value):
            storages.update(map(storage_of, leaves_of(value)))
    return storages - {None}
