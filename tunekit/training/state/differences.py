"""Express a state as its differences from an earlier one, so that a checkpoint stores equal tensors only once.

The differences have the shape of the state, with the mark `UNCHANGED` in place of each part that the base has too.
"""

from typing import Any

from tunekit.training.state.snapshots import are_equal, dict_like, is_dense, is_plain

UNCHANGED = "__tunekit_unchanged__"


def differences(state: Any, base: Any) -> Any:
    """Return `state`, with `UNCHANGED` in place of each part that `base` has in the same place."""
    if isinstance(state, dict) and isinstance(base, dict):
        return _differences_of_dicts(state, base)
    if _are_matching_sequences(state, base):
        parts = type(state)(map(differences, state, base))
        if all(part is UNCHANGED for part in parts):
            return UNCHANGED
        return parts
    if _are_equal_leaves(state, base):
        return UNCHANGED
    return state


def with_differences(base: Any, changes: Any) -> Any:
    """Return the state that `differences` was given, from its result and the same base."""
    if isinstance(changes, dict) and isinstance(base, dict):
        return dict_like(changes, {key: with_differences(base.get(key), item) for key, item in changes.items()})
    if _are_matching_sequences(changes, base):
        return type(changes)(map(with_differences, base, changes))
    if isinstance(changes, str) and changes == UNCHANGED:  # A mark from a file is equal, but not identical.
        return base
    return changes


def _differences_of_dicts(state: dict[Any, Any], base: dict[Any, Any]) -> Any:
    """Compare key by key. The dict as a whole is unchanged only if its keys also have the same order."""
    items = dict(state)
    for key, item in state.items():
        if key in base:
            items[key] = differences(item, base[key])
    if list(state) == list(base) and all(item is UNCHANGED for item in items.values()):
        return UNCHANGED
    return dict_like(state, items)


def _are_matching_sequences(state: Any, base: Any) -> bool:
    """Tell whether both are lists, or both tuples, of one length. Only those are compared item by item."""
    return isinstance(state, list | tuple) and type(state) is type(base) and len(state) == len(base)


def _are_equal_leaves(state: Any, base: Any) -> bool:
    """Tell whether both are equal tensors or equal plain values. Anything else is taken to have changed."""
    if type(state) is not type(base):
        return False
    if is_dense(state):
        return is_dense(base) and are_equal(state, base)
    return is_plain(state) and bool(state == base)
