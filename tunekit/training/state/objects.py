"""Write named objects into a checkpoint folder, and load them back in place.

Each object is one file: `<name>.pt`, which `torch.load(weights_only=True)` reads, or `<name>.json` if it is
plain data. Loading never runs code from the file.
"""

import codecs
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state import keras_objects
from tunekit.training.state.differences import UNCHANGED, differences, with_differences
from tunekit.training.state.jax_trees import BuiltState, is_jax_array, is_node
from tunekit.training.state.portable import from_portable, to_portable
from tunekit.training.state.snapshots import dict_like
from tunekit.training.torch_private import is_stateful_loader, unwrapped

Base = Callable[[str], Any]
"""A function that gives an object's earlier state by its name."""

WAYS_TO_SAVE = ("state_dict", "get_state", "bit_generator")
"""The attributes by which an object gives its state: a module or the like, and the generators of torch and NumPy."""


def check_objects(objects: Mapping[str, Any]) -> None:
    """Fail before the training begins if an object cannot be saved, or if its name cannot name a file."""
    for name, value in objects.items():
        if not name.isidentifier():
            raise TunekitError(f"{name!r} cannot name a checkpointed object; use letters, digits and _")
        if not _can_be_restored_in_place(value):
            raise _refusal_of(name, value)


def _can_be_restored_in_place(value: Any) -> bool:
    has_a_way = any(hasattr(value, way) for way in WAYS_TO_SAVE)
    return has_a_way or isinstance(value, dict | list) or keras_objects.is_keras_object(value)


def _is_an_immutable_tree(value: Any) -> bool:
    """Tell whether it is an array, a tuple or a node of JAX code, which that code replaces instead of changing it."""
    is_a_tree = is_jax_array(value) or is_node(value) or ("jax" in sys.modules and isinstance(value, tuple))
    return is_a_tree and not _can_be_restored_in_place(value)


def _refusal_of(name: str, value: Any) -> TunekitError:
    """Return the error for an object that a restore could not change, with the fix that suits its kind."""
    fix = (
        "pass an object with state_dict() and load_state_dict(), a random generator, "
        "or a dict or list that holds your values"
    )
    if _is_an_immutable_tree(value):
        fix = (
            f'a restore cannot change it in place; pass a dict that holds it, as in state = {{"{name}": {name}}}, '
            f'and write state["{name}"] = ... in the loop'
        )
    return TunekitError(f"cannot checkpoint `{name}`, a {type(value).__name__}: {fix}")


def has_a_schedule(objects: Mapping[str, Any]) -> bool:
    """Tell whether the training seems to have a learning-rate schedule, which may be spread over its length.

    Torch's schedules, and those built on them, leave `initial_lr` in their optimizer. Others go by their names. A
    longer training cannot then go on from this checkpoint, as its rates would have been others from the start.
    """
    for name, value in objects.items():
        names = [name, *(kind.__name__ for kind in type(value).__mro__)]
        if any("sched" in each.lower() for each in names):
            return True
        if any("initial_lr" in group for group in getattr(value, "param_groups", ())):
            return True
        if not all(map(keras_objects.is_keras_variable, keras_objects.learning_rates_in(value))):
            return True
    return False


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return each object's state by its name, in the types that a checkpoint can hold."""
    return {name: to_portable(state_of(value), name) for name, value in objects.items()}


def saved_in(*folders: Path) -> Base:
    """Return a reader of the states in the first folder, with the differences from the other folders applied."""
    return partial(_read_state, folders=folders, mmap=True)


def save_states(folder: Path, states: Mapping[str, Any], objects: Mapping[str, Any], base: Base | None = None) -> None:
    """Write a file for each state. With `base`, write only what differs from it, and no file if nothing does."""
    for name, state in states.items():
        if base:
            state = differences(state, base(name))
            if state is UNCHANGED:
                continue
        folder.mkdir(exist_ok=True)
        prefers_json = isinstance(objects[name], dict | list) or "torch" not in sys.modules
        if prefers_json and _survives_json(state):
            (folder / f"{name}.json").write_text(json.dumps(state))
        else:
            with (folder / f"{name}.pt").open("wb") as file:
                _save_with_torch(state, file)


def load_objects(folder: Path, objects: Mapping[str, Any], changes: Sequence[Path] = ()) -> None:
    """Load each object in place from the folder. `changes` are folders of differences to apply on top, in order.

    Keras's optimizers come last, since loading a model builds the one that it was compiled with.
    """
    for name, value in sorted(objects.items(), key=lambda entry: keras_objects.is_keras_optimizer(entry[1])):
        if _is_an_immutable_tree(value):
            raise _refusal_of(name, value)
        built = BuiltState(partial(state_if_readable, value))
        set_state(value, from_portable(_read_state(name, [folder, *changes]), built))


def _read_state(name: str, folders: Sequence[Path], mmap: bool = False) -> Any:
    """Return an object's state from the first folder, with the differences that the later folders have for it."""
    first, *later = folders
    file = _file_of(name, first)
    if file is None:
        held = ", ".join(sorted(each.name for each in first.glob("[!.]*"))) or "nothing"
        raise TunekitError(f"the checkpoint {first} has no `{name}`; it holds {held}")
    state = _read_file(file, mmap)
    for folder in later:
        if file := _file_of(name, folder):
            state = with_differences(state, _read_file(file, mmap))
    return state


def _file_of(name: str, folder: Path) -> Path | None:
    """Return the file in which this folder holds the object, in either format, or `None`."""
    for file in (folder / f"{name}.json", folder / f"{name}.pt"):
        if file.exists():
            return file
    return None


def _read_file(file: Path, mmap: bool) -> Any:
    """Return the file's content without running code from it. torch is imported only for a file that needs it."""
    if file.suffix == ".json":
        return json.loads(file.read_text())
    import torch

    torch.serialization.add_safe_globals([set, complex, codecs.encode])  # Later releases allow these anyway.
    return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


def _save_with_torch(state: Any, file: IO[bytes]) -> None:
    """Call `torch.save`, but let an error of the disk through. torch buries a full disk under "unexpected pos"."""
    import torch

    try:
        torch.save(state, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _survives_json(state: Any) -> bool:
    """Tell whether JSON gives the state back unchanged. It would not a tuple, or a dict with numbers as keys.

    Such a state is saved by torch instead.
    """
    try:
        return bool(json.loads(json.dumps(state)) == state)
    except (TypeError, ValueError):
        return False


def state_of(value: Any) -> Any:
    """Return an object's state, by whichever way it has to give it. A dict or a list is its own state."""
    if keras_objects.is_keras_object(value):  # On torch it also has a `state_dict`, which lacks the optimizer.
        return keras_objects.keras_state(value)
    if hasattr(value, "state_dict"):
        return unwrapped(value).state_dict()
    if hasattr(value, "get_state"):
        return value.get_state()
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    return value


def state_if_readable(value: Any) -> Any:
    """Return the object's state, or `None` if asking for it fails.

    A user's `state_dict` may fail before the first turn. If it still does at a save, the error is raised there.
    """
    try:
        return state_of(value)
    except Exception:  # noqa: BLE001 - the user's own code can raise anything
        return None


def set_state(value: Any, state: Any) -> None:
    """Give an object the state that `state_of` has taken. A dict or a list is refilled, as the code holds it."""
    if keras_objects.is_keras_object(value) and keras_objects.is_keras_state(state):
        keras_objects.set_keras_state(value, state)
    elif hasattr(value, "load_state_dict"):
        unwrapped(value).load_state_dict(state)
        if is_stateful_loader(value):
            # This builds its iterator now. That draws from the random state, which is restored next.
            value.state_dict()
    elif hasattr(value, "set_state"):
        value.set_state(state)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = state
    elif isinstance(value, list):
        value[:] = state
    else:
        state = _with_dict_types_of(value, state)
        value.clear()
        for key, item in state.items():  # A Counter's `update` would add, and `dict`'s would break an OrderedDict.
            value[key] = item


def _with_dict_types_of(built: Any, restored: Any) -> Any:
    """Return the restored state with a `defaultdict` or a `Counter` wherever the code has built one.

    A file does not keep these types.
    """
    if not (isinstance(built, dict) and isinstance(restored, dict)):
        return restored
    items = {key: _with_dict_types_of(built.get(key), item) for key, item in restored.items()}
    if isinstance(built, defaultdict):
        return defaultdict(built.default_factory, items)
    if isinstance(built, Counter):
        return dict_like(built, items)
    return dict_like(restored, items)
