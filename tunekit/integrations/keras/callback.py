"""Follow a Keras model's `fit`, and give each of its steps and epochs to the trial's loop.

A callback can neither set the number of epochs nor see the other callbacks. So `Model.fit` is wrapped as soon as a
trial imports Keras. A call with a `KerasCallback` gets the trial's length, and hooks that run after all other
callbacks. Any other call is left as it is.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.integrations.framework_loop import FrameworkLoop
from tunekit.integrations.keras.data_order import DataOrder
from tunekit.integrations.keras.other_callbacks import OtherCallbacks
from tunekit.training.current import current_session
from tunekit.training.session import Session
from tunekit.training.state.keras_objects import KerasLayout
from tunekit.training.state.objects import load_objects, states_of


class KerasCallback:
    """Reports each epoch's logs, checkpoints, resumes, and ends `fit` when the trial is over.

    `model.fit(x, y, callbacks=[tunekit.KerasCallback()])` is all that it takes.
    """

    def __init__(self) -> None:
        """Join the trial. In a program that has not yet used tunekit, this is also what wraps `fit`."""
        current_session()

    def on_train_begin(self, logs: object = None) -> None:
        """Refuse a `fit` that tunekit does not follow. In one that it follows, hooks have taken this object's place."""
        raise TunekitError(
            "KerasCallback cannot follow this `fit`; it needs Keras 3. "
            "Make the callback on a line before `fit`, and pass it in a plain list as `callbacks`"
        )

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Ignore the other events of Keras's, so that `evaluate` and `predict` can take the same list of callbacks."""
        if not name.startswith(("on_", "set_")):
            raise AttributeError(f"'KerasCallback' object has no attribute {name!r}")
        return lambda *arguments, **named: None


def install(session: Session) -> None:
    """Wrap `Model.fit` of Keras 3, so that the trial follows a call that has a `KerasCallback`."""
    keras = sys.modules["keras"]
    if not hasattr(keras, "Layer"):  # This is Keras 2.
        return
    keras_fit = keras.Model.fit
    signature = inspect.signature(keras_fit)

    @functools.wraps(keras_fit)
    def fit(model: Any, *positional: Any, **named: Any) -> Any:
        arguments = dict(signature.bind(model, *positional, **named).arguments)
        del arguments["self"]
        callbacks = keras.tree.flatten(arguments.get("callbacks"))
        others = [each for each in callbacks if not isinstance(each, KerasCallback)]
        if len(others) == len(callbacks):
            return keras_fit(model, *positional, **named)
        return _FollowedFit(session, model, arguments, others).run(keras_fit)

    keras.Model.fit = fit


class _FollowedFit:
    """One call of `fit` as the trial's loop. A restart goes on from the end of an epoch, as `fit` itself can."""

    def __init__(self, session: Session, model: Any, arguments: dict[str, Any], callbacks: list[Any]) -> None:
        """Give `fit` the trial's length, unless the user has given it `epochs`."""
        self._session, self._model = session, model
        self._loop = FrameworkLoop(self._save, self._notes)
        self._next_epoch: int = arguments.get("initial_epoch", 0)
        """Keras's number of the epoch with which a restart would go on."""
        # Under `steps` this is more than enough, as an epoch has at least one step.
        self._arguments = {"epochs": self._next_epoch + self._loop.axis.end} | arguments
        self._callbacks = _with_a_history(callbacks)
        self._hooks = self._make_hooks()
        self._earlier_steps = 0
        """The steps of this attempt's finished epochs."""
        self._steps_in_the_epoch = 0

    def run(self, keras_fit: Callable[..., Any]) -> Any:
        """Call Keras's own `fit`, and return its history. What is reported afterwards is a summary."""
        try:
            history = keras_fit(self._model, **self._arguments | {"callbacks": [*self._callbacks, self._hooks]})
        finally:
            self._model._initial_epoch = None  # Otherwise a later `fit` would also begin at the restored epoch.
        self._loop.end()
        return history

    def _make_hooks(self) -> Any:
        """Return the callback that stands in for the user's `KerasCallback`.

        With a hook at the end of a step, Keras waits for the device after each one. Only `steps` need that hook.
        """
        return sys.modules["keras"].callbacks.LambdaCallback(
            on_train_begin=self._begin,
            on_train_batch_begin=self._begin_step,
            on_train_batch_end=self._end_step if self._loop.axis.unit == "step" else None,
            on_test_batch_begin=lambda batch, logs: self._session.link.heartbeats.heartbeat(),
            on_epoch_end=self._end_epoch,
        )

    # Starting and resuming

    def _begin(self, logs: object) -> None:
        """Restore the trial's checkpoint. By now the model is built, and the other callbacks have reset themselves.

        What this config has built is recorded first, so that a fork keeps its own hyperparameters.
        """
        loop, model = self._loop, self._model
        self._layout = KerasLayout({"model": model})
        self._others = OtherCallbacks(self._callbacks, model)
        self._data = DataOrder(self._arguments.get("validation_data"))
        loop.note_settings([model])
        loop.restart_state.note_constants(lambda: [model])
        self._warn_if_shorter()
        loop.begin(self._load)
        loop.count_from(0)
        model._initial_epoch = self._next_epoch if loop.goes_on else self._arguments["epochs"]

    def _warn_if_shorter(self) -> None:
        """Warn if the user's `epochs` end the trial early. Under `steps`, that takes data of a known length."""
        length = self._arguments["epochs"] - self._next_epoch
        if self._loop.axis.unit == "step":
            length *= self._hooks.params["steps"] or 0
        self._loop.warn_if_shorter("epochs", length)

    def _load(self, folder: Path) -> None:
        """Load the model, its optimizer and the other callbacks, and go to the checkpoint's place in the data."""
        restart_state = self._loop.restart_state
        callbacks: dict[str, Any] = {}
        load_objects(folder, {"model": self._model, "callbacks": callbacks})
        restart_state.finish_restoring()
        self._others.restore(callbacks)
        self._data.restore(restart_state.restored_notes["data"])
        self._next_epoch = restart_state.restored_notes["next_epoch"]

    # Following the training

    def _begin_step(self, batch: int, logs: object) -> None:
        """Show the watchdog a step. Under `steps` the one before ends only now, as it was not its epoch's last."""
        if self._loop.axis.unit == "epoch":
            self._session.link.heartbeats.heartbeat()
            self._steps_in_the_epoch = batch + self._model.steps_per_execution
        elif batch:
            self._advance(0, {}, can_restart=False)

    def _end_step(self, batch: int, logs: object) -> None:
        """Count the steps, and stop at the trial's last. Keras then validates and ends the epoch."""
        self._steps_in_the_epoch = min(batch + 1, self._hooks.params["steps"] or batch + 1)
        if self._loop.is_last(self._earlier_steps + self._steps_in_the_epoch):
            self._model.stop_training = True

    def _end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        """Report the epoch's logs, and save if that is due. An epoch that was cut short counts only in part."""
        steps = self._hooks.params["steps"] or 0
        is_cut_short = self._model.stop_training and self._steps_in_the_epoch < steps
        part_of_epoch = self._steps_in_the_epoch / steps if is_cut_short else 1
        obstacle = self._layout.obstacle or self._data.obstacle or self._others.obstacle
        if obstacle:
            self._loop.warn_of_starting_over(*obstacle)
        self._next_epoch = epoch + 1
        self._advance(part_of_epoch, logs, can_restart=not (obstacle or is_cut_short))
        self._earlier_steps += self._steps_in_the_epoch
        self._steps_in_the_epoch = 0

    def _advance(self, part_of_epoch: float, metrics: dict[str, Any], can_restart: bool) -> None:
        """Give the progress to the trial's loop, and stop `fit` if the trial is over."""
        step = self._earlier_steps + self._steps_in_the_epoch
        self._loop.advance(step, part_of_epoch, metrics, can_restart, stops=self._model.stop_training)
        if not self._loop.goes_on:
            self._model.stop_training = True

    # Saving

    def _save(self, folder: Path) -> None:
        """Write the model with its optimizer, as a plain loop would, and the state of the other callbacks."""
        objects = {"model": self._model, "callbacks": self._others.state()}
        self._session.checkpointer.write_now_or_later(folder, states_of(objects), objects)

    def _notes(self) -> dict[str, Any]:
        """Return what a restart needs besides the objects: the epoch with which to go on, and the data's order."""
        return {"next_epoch": self._next_epoch, "data": self._data.notes()}


def _with_a_history(callbacks: list[Any]) -> list[Any]:
    """Add the `History` that `fit` returns, so that a restart restores it. Keras would add its own after the hooks."""
    history = sys.modules["keras"].callbacks.History
    if any(isinstance(each, history) for each in callbacks):
        return callbacks
    return [*callbacks, history()]
