"""Take and restore the state of Keras 3's models, layers, optimizers, seed generators and variables.

A state is the values of an object's variables in their order, as NumPy arrays, and so is the same on every backend.
Their names are of no use, since Keras numbers them across the whole process. A compiled model's state includes its
optimizer's. Keras is never imported here: whoever has one of its objects has done that.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training import keras_private
from tunekit.training.state.loaders import order_state, set_order_state
from tunekit.training.state.randomness import random_state, set_random_state

_VARIABLES = "keras_variables"


def is_keras_object(value: Any) -> bool:
    """Tell whether it is one of the objects of Keras's whose state a checkpoint can hold."""
    return _is_a(value, "Layer", "Optimizer", "Variable", "random.SeedGenerator")


def is_keras_optimizer(value: Any) -> bool:
    return _is_a(value, "Optimizer")


def is_keras_variable(value: Any) -> bool:
    return _is_a(value, "Variable")


def is_keras_state(state: Any) -> bool:
    """Tell whether `keras_state` has made it. A checkpoint may also hold the `state_dict` of a model on torch."""
    return isinstance(state, dict) and _VARIABLES in state


def all_variables_of(value: Any) -> list[Any]:
    """Return the variables of a Keras object, and those of the optimizer that it was compiled with."""
    optimizer = _optimizer_of(value)
    if optimizer is None or optimizer is value:
        return _own_variables_of(value)
    return [*_own_variables_of(value), *optimizer.variables]


def learning_rates_in(value: Any) -> list[Any]:
    """Return the variables or schedules that give a Keras model or optimizer its rates. Anything else has none."""
    optimizer = _optimizer_of(value)
    return [] if optimizer is None else keras_private.learning_rates_of(optimizer)


def values_of(variable: Any) -> Any:
    """Return a variable's values as a NumPy array."""
    return sys.modules["keras"].ops.convert_to_numpy(variable)


def keras_state(value: Any) -> dict[str, Any]:
    """Return the state of a Keras object. A layer's variables include those of its seed generators."""
    state: dict[str, Any] = {_VARIABLES: list(map(values_of, _own_variables_of(value)))}
    if buffers := _buffers_of(value):
        state["buffers"] = buffers
    optimizer = _optimizer_of(value)
    if optimizer is not None and optimizer is not value:
        state["optimizer"] = keras_state(optimizer) | {"kind": type(optimizer).__name__, "is_built": optimizer.built}
        if keras_private.has_built_its_loss(value):
            state["metrics"] = list(map(values_of, value.metrics_variables))
    return state


def set_keras_state(value: Any, state: dict[str, Any]) -> None:
    """Give a Keras object the state that `keras_state` has taken. A model that is not compiled gets its weights."""
    variables = _own_variables_of(value)
    if not _fit_into(variables, state[_VARIABLES]):
        raise TunekitError(
            f"the checkpoint's {len(state[_VARIABLES])} variables do not fit the {len(variables)} of this "
            f"{type(value).__name__} in number or shape; build it as the trial did, before you restore it"
        )
    _assign(variables, state[_VARIABLES])
    for buffer, saved in zip(_buffers_of(value), state.get("buffers", []), strict=False):
        buffer.copy_(saved)
    if "optimizer" in state and _optimizer_of(value) is not None:
        _restore_the_optimizer(value, state["optimizer"])
        if "metrics" in state:
            _restore_the_metrics(value, state["metrics"])


class KerasLayout:
    """Knows whether a new process would build the Keras objects as they are now, so that their states would fit."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Note how the objects were built. A model's optimizer is left out, as restoring the model builds that."""
        compiled = [_optimizer_of(value) for value in objects.values() if not is_keras_optimizer(value)]
        self._objects = {
            name: value
            for name, value in objects.items()
            if is_keras_object(value) and not any(value is optimizer for optimizer in compiled)
        }
        self._trainable = {name: _trainable_flags(value) for name, value in self._objects.items()}
        self._optimizers = {name: _optimizer_of(value) for name, value in self._objects.items()}

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """The problem that keeps a restart from going on from here and its fix, or `None` if there is none."""
        for name, value in self._objects.items():
            flags = _trainable_flags(value)
            if len(flags) != len(self._trainable[name]):
                return f"`{name}` makes its variables only in the loop", "call its `build` before the loop"
            if flags != self._trainable[name] or _optimizer_of(value) is not self._optimizers[name]:
                return f"the loop compiles `{name}`, or changes what is trainable in it", "do that before the loop"
        return None


class RateSetting(dict[str, float]):
    """Shows a variable with a learning rate as a dict of settings, like a parameter group of a torch optimizer."""

    def __init__(self, variable: Any) -> None:
        super().__init__(learning_rate=float(values_of(variable)))
        self._variable = variable

    def __setitem__(self, name: str, rate: float) -> None:
        """Set the rate in the variable too, from which the optimizer reads it."""
        super().__setitem__(name, rate)
        self._variable.assign(rate)


def _is_a(value: Any, *classes: str) -> bool:
    """Tell whether it is of one of these classes of Keras 3. Keras 2 has no `keras.Layer`."""
    keras = sys.modules.get("keras")
    return hasattr(keras, "Layer") and isinstance(value, attrgetter(*classes)(keras))


def _optimizer_of(value: Any) -> Any:
    """Return a Keras optimizer itself, or the one that a Keras model was compiled with. Otherwise return `None`."""
    optimizer = getattr(value, "optimizer", None) if _is_a(value, "Model") else value
    return optimizer if is_keras_optimizer(optimizer) else None


def _own_variables_of(value: Any) -> list[Any]:
    """Return the object's variables, without those of a model's optimizer.

    On JAX, `fit` takes the values out of the variables while an epoch runs, so they are put back first.
    """
    if is_keras_variable(value):
        return [value]
    if _is_a(value, "random.SeedGenerator"):
        return [value.state]
    if hasattr(value, "state_sync"):
        value.state_sync()
    return list(value.variables)


def _buffers_of(value: Any) -> list[Any]:
    """Return the buffers of the torch modules inside a layer, such as a batch norm's means, which are no variables."""
    if not hasattr(type(value), "named_buffers"):
        return []
    return [buffer for _, buffer in value.named_buffers()]


def _trainable_flags(value: Any) -> list[bool]:
    return [variable.trainable for variable in _own_variables_of(value)]


def _fit_into(variables: list[Any], arrays: list[Any]) -> bool:
    return [tuple(variable.shape) for variable in variables] == [array.shape for array in arrays]


def _assign(variables: list[Any], arrays: list[Any]) -> None:
    """Give the variables these values, as far as both lists go."""
    for variable, array in zip(variables, arrays, strict=False):
        variable.assign(array)


def _restore_the_optimizer(model: Any, state: dict[str, Any]) -> None:
    """Build the model's optimizer as `fit` would, and restore it.

    One of another kind is left as it is, since the user may have compiled the model only to evaluate it.
    """
    optimizer = model.optimizer
    is_of_the_same_kind = type(optimizer).__name__ == state["kind"]
    if is_of_the_same_kind and state["is_built"] and not optimizer.built:
        optimizer.build(model.trainable_variables)
    if is_of_the_same_kind and _fit_into(optimizer.variables, state[_VARIABLES]):
        _assign(optimizer.variables, state[_VARIABLES])
    else:
        warnings.warn(
            f"the model's optimizer is not restored, as it differs from the saved {state['kind']}", stacklevel=2
        )


def _restore_the_metrics(model: Any, saved: list[Any]) -> None:
    """Restore the running means that `train_on_batch` returns. Some of them exist only once the model has seen data."""
    variables = model.metrics_variables
    if not keras_private.has_built_its_loss(model):
        keras_private.surround_the_next_build(model, partial(_building_again, model, saved))
        saved = saved[: len(variables)]
    if _fit_into(variables, saved):
        _assign(variables, saved)


@contextmanager
def _building_again(model: Any, saved_metrics: list[Any], loader: Any) -> Iterator[None]:
    """Surround the building of a restored model's loss and metrics, so that it leaves no trace in the training.

    Keras reads a batch for it, which draws random numbers that an unbroken training does not draw here. The new metrics
    get their saved values, unless the code has reset the metrics since the restore.
    """
    pairs = zip(model.metrics_variables, saved_metrics, strict=False)
    were_reset = any(values_of(variable).tobytes() != saved.tobytes() for variable, saved in pairs)
    set_back = partial(set_random_state, random_state())
    if loader is not None:
        set_back = partial(set_order_state, loader, order_state(loader))
    yield
    set_back()
    if not were_reset and _fit_into(model.metrics_variables, saved_metrics):
        _assign(model.metrics_variables, saved_metrics)
