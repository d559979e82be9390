"""Save and restore the state of the other callbacks of a `fit`, such as the count of an `EarlyStopping`.

Keras's callbacks do not declare their state. So it is taken to be the attributes that have changed since the training
began. The others are settings, and a fork keeps its own. If a change cannot be saved, a restart starts over.
"""

from collections import Counter
from contextlib import suppress
from types import FunctionType
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state.fingerprints import leaves_of, quick_fingerprint
from tunekit.training.state.keras_objects import all_variables_of
from tunekit.training.state.objects import set_state, states_of

_ONLY_LOG = {"CSVLogger", "ProgbarLogger", "RemoteMonitor", "TensorBoard"}
"""The training does not depend on the state of these callbacks of Keras's, which includes open files."""
_SET_BY_KERAS = {"_model", "params"}
_SET_AT_THE_FIRST_SCORE = {"monitor_op", "min_delta"}
"""A callback that monitors a metric works these out from its settings, which it does again after a restart."""


class OtherCallbacks:
    def __init__(self, callbacks: list[Any], model: Any) -> None:
        """Take a fingerprint of the callbacks. Make this after their `on_train_begin`, and before a restore."""
        self._callbacks = _by_name([each for each in callbacks if not _only_logs(each)])
        self._saved_variables = {id(variable) for variable in all_variables_of(model)}
        self._attributes = {name: self._fingerprints_of(each) for name, each in self._callbacks.items()}
        self._closures = {name: self._fingerprint_of_closures(each) for name, each in self._callbacks.items()}

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """The problem that keeps a restart from restoring the callbacks and its fix, or `None` if there is none."""
        fix = "keep its state in attributes that hold arrays and plain values"
        for name, callback in self._callbacks.items():
            if not _can_be_saved(self._changes_of(name)):
                return f"the callback `{name}` has changed an attribute that cannot be saved", fix
            if self._fingerprint_of_closures(callback) != self._closures[name]:
                return f"the callback `{name}` uses a variable of an outer function that has changed", fix
        return None

    def state(self) -> dict[str, dict[str, Any]]:
        """Return the changed attributes of each callback whose changes can be saved."""
        changes = {name: self._changes_of(name) for name in self._callbacks}
        return {name: changed for name, changed in changes.items() if _can_be_saved(changed)}

    def restore(self, state: dict[str, dict[str, Any]]) -> None:
        """Set the saved attributes. A dict or a list is refilled, as the code that made it may hold it too."""
        for name, callback in self._callbacks.items():
            for attribute, saved in state.get(name, {}).items():
                own = vars(callback).get(attribute)
                if any(isinstance(own, kind) and isinstance(saved, kind) for kind in (dict, list)):
                    set_state(own, saved)
                else:
                    setattr(callback, attribute, saved)

    def _changes_of(self, name: str) -> dict[str, Any]:
        """Return the attributes that this callback has gained or changed since the training began."""
        callback, at_the_start = self._callbacks[name], self._attributes[name]
        now = self._fingerprints_of(callback)
        return {key: vars(callback)[key] for key in now if now[key] != at_the_start.get(key)}

    def _fingerprints_of(self, callback: Any) -> dict[str, list[object]]:
        """Return a fingerprint of each attribute that may be state."""
        left_out = _SET_BY_KERAS | _SET_AT_THE_FIRST_SCORE if hasattr(callback, "_set_monitor_op") else _SET_BY_KERAS
        return {key: self._fingerprint(value) for key, value in vars(callback).items() if key not in left_out}

    def _fingerprint_of_closures(self, callback: Any) -> list[object]:
        """Return a fingerprint of the outer variables of its functions, where a `LambdaCallback` keeps its state."""
        attributes = [*vars(callback).values(), *vars(type(callback)).values()]
        cells = [cell for each in attributes if isinstance(each, FunctionType) for cell in each.__closure__ or ()]
        fingerprint: list[object] = []
        for cell in cells:
            with suppress(ValueError):  # The variable has no value yet.
                fingerprint += self._fingerprint(cell.cell_contents)
        return fingerprint

    def _fingerprint(self, value: Any) -> list[object]:
        """Return a fingerprint of a value, less the variables of the model, which the checkpoint holds anyway."""
        return [quick_fingerprint(leaf) for leaf in leaves_of(value) if id(leaf) not in self._saved_variables]


def _only_logs(callback: Any) -> bool:
    kind = type(callback)
    return kind.__module__.startswith("keras.") and kind.__name__ in _ONLY_LOG


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    """Name each callback by its class, and number any further one of that class."""
    named, counts = {}, Counter[str]()
    for callback in callbacks:
        kind = type(callback).__name__
        counts[kind] += 1
        named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = callback
    return named


def _can_be_saved(attributes: dict[str, Any]) -> bool:
    """Tell whether a checkpoint can hold these attributes, by converting them."""
    try:
        states_of({"callback": attributes})
    except (TunekitError, TypeError):  # torch raises the second for an array of strings or of objects.
        return False
    return True
