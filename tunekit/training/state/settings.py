"""Keep a trial's own settings in its optimizers and schedules, though it restores another config's checkpoint.

A fork in a population restores its parent's optimizer, which brings the parent's learning rate with it. So each
checkpoint notes the settings as they were built, and the fork puts back those that it has built differently.
The settings are in *holders*: an optimizer's parameter groups, a schedule's attributes, and Keras's learning rates.
"""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from tunekit.training.state.keras_objects import RateSetting, is_keras_variable, learning_rates_in

_MOST_ITEMS = 1000
"""A larger container is data, and is not searched for optimizers."""
_SHAPE = (
    *("gamma", "step_size", "milestones", "_milestones", "factor", "start_factor", "end_factor", "total_iters"),
    *("power", "T_max", "T_0", "T_mult", "eta_min"),
)
"""The settings of torch's schedules on which a rate depends by way of the earlier rates."""


class OptimizerSettings:
    def __init__(self, objects: Iterable[Any]) -> None:
        """Note the settings of the optimizers and schedules among the objects. Make this before a restore."""
        self._objects = _with_nested_optimizers(list(objects))
        self._own = [_settings_in(holder) for holder in _holders(self._objects)]
        self.as_built = [{name: _as_json(value) for name, value in own.items()} for own in self._own]
        """Each holder's settings, for the checkpoint."""
        self._schedules = [_ScheduleAsBuilt(each) for each in _replayable_schedules(self._objects)]
        self._reshaped: list[_ScheduleAsBuilt] = []

    def put_back(self, as_the_parent_built: list[dict[str, Any]]) -> None:
        """After the restore, give this trial the settings that it has built differently from its parent."""
        self._reshaped = [each for each in self._schedules if each.had_another_shape()]
        for holder, own, parents in zip(_holders(self._objects), self._own, as_the_parent_built, strict=False):
            if _as_json(_settings_in(holder)) == _as_json(own):
                continue  # The restore has not changed this holder.
            for name in own.keys() & parents.keys() & holder.keys():
                holder[name] = _own_value(holder[name], parents[name], own[name])

    def compute_rates_again(self) -> None:
        """Set the learning rates that this trial's own schedules give at the restored step.

        A schedule's shape may have changed with the config, and so may a `LambdaLR`'s function.
        """
        for reshaped in self._reshaped:
            reshaped.replay()
        for schedule in self._objects:
            if type(schedule).__name__ == "LambdaLR":
                groups = schedule.optimizer.param_groups
                for group, base, factor in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
                    group["lr"] = base * factor(schedule.last_epoch)


class _ScheduleAsBuilt:
    """Most of torch's schedules compute each rate from the last, so a new `gamma` must be applied from the start."""

    def __init__(self, schedule: Any) -> None:
        self._schedule = schedule
        self._state = copy.deepcopy(schedule.state_dict())
        self._rates = [copy.copy(group["lr"]) for group in schedule.optimizer.param_groups]

    def had_another_shape(self) -> bool:
        """Tell whether the restored schedule has another shape than this trial's. Ask this right after the restore."""
        return bool(_shape_in(self._schedule.state_dict()) != _shape_in(self._state))

    def replay(self) -> None:
        """Set the schedule and its rates back to how they were built, and step it up to where it was."""
        schedule = self._schedule
        steps = schedule.last_epoch - self._state["last_epoch"]
        schedule.load_state_dict(copy.deepcopy(self._state))
        for group, rate in zip(schedule.optimizer.param_groups, self._rates, strict=False):
            group["lr"] = copy.deepcopy(rate)
        with warnings.catch_warnings(action="ignore"):  # torch warns of a step that follows none of the optimizer's.
            for _ in range(steps):
                schedule.step()


def _shape_in(state: dict[str, Any]) -> list[Any]:
    """Return the settings that shape a schedule's curve, and those of the schedules that it is made of."""
    own = [state.get(name) for name in _SHAPE]
    return [own, *map(_shape_in, state.get("_schedulers", ()))]


def _replayable_schedules(objects: list[Any]) -> list[Any]:
    """Return the schedules that can be stepped again from the start. One that shares its optimizer cannot.

    Its rates depend on the other schedule's steps too.
    """
    schedules = [each for each in objects if hasattr(each, "last_epoch") and hasattr(each, "optimizer")]
    optimizers = [id(each.optimizer) for each in schedules]
    alone = [each for each in schedules if optimizers.count(id(each.optimizer)) == 1]
    return list(filter(_is_of_a_replayable_class, alone))


def _is_of_a_replayable_class(schedule: Any) -> bool:
    """Tell whether it is one of torch's. `ReduceLROnPlateau` would need its metrics, and `LambdaLR` needs no replay."""
    kind = type(schedule)
    return kind.__module__ == "torch.optim.lr_scheduler" and kind.__name__ not in ("ReduceLROnPlateau", "LambdaLR")


def _with_nested_optimizers(objects: list[Any]) -> list[Any]:
    """Return the objects, and the optimizers and schedules that they hold, as an RL agent does. Each comes once.

    A Keras optimizer is represented by the variable with its learning rate, the only setting that its state holds.
    """
    rates = [rate for owner in objects for rate in learning_rates_in(owner) if is_keras_variable(rate)]
    objects = [each for each in objects if not is_keras_variable(each)]
    attributes: list[Any] = []
    for owner in objects:
        if hasattr(owner, "state_dict") and not is_optimizer_or_schedule(owner):
            attributes += _attributes_of(owner).values()
    items = [item for value in attributes for item in _items_of_a_small_container(value)]
    nested = [each for each in (*attributes, *items) if {"param_groups", "last_epoch"} & _attributes_of(each).keys()]
    return list({id(each): each for each in (*objects, *nested, *rates)}.values())


def _attributes_of(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _items_of_a_small_container(value: Any) -> list[Any]:
    """Return the items of a list, tuple or dict. Return none of anything else, or of one so large that it is data."""
    if not isinstance(value, list | tuple | dict) or len(value) > _MOST_ITEMS:
        return []
    return list(value.values() if isinstance(value, dict) else value)


def is_optimizer_or_schedule(value: Any) -> bool:
    return any(hasattr(value, name) for name in ("param_groups", "last_epoch", "_schedulers"))


def _holders(objects: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Yield the dicts that hold the objects' settings. They cannot be kept, as a restore replaces the groups."""
    for value in objects:
        if hasattr(value, "param_groups"):
            yield from value.param_groups
        elif is_keras_variable(value):
            yield RateSetting(value)
        elif hasattr(value, "optimizer") and hasattr(value, "step"):
            yield vars(value)
            yield from _holders(vars(value).get("_schedulers", ()))


def _settings_in(holder: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the holder's entries that are settings, such as `lr` and `betas`."""
    settings = {name: value for name, value in holder.items() if name != "params" and _as_json(value) is not None}
    if "initial_lr" in settings:  # The config's rate is there, as a warm-up may have set `lr` to 0.
        settings["lr"] = settings["initial_lr"]
    return copy.deepcopy(settings)


def _as_json(value: Any) -> Any:
    """Return a setting as numbers, strings and lists of these. Return `None` for a value that is no setting.

    In this form settings are noted in a checkpoint, and compared with those of the parent.
    """
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        items = [_as_json(item) for item in value]
        if None in items:
            return None
        return items
    if getattr(value, "shape", None) in ((), (1,)):
        return value.item()
    if isinstance(value, int | float | str):
        return value
    return None


def _own_value(restored: Any, parents: Any, own: Any) -> Any:
    """Return the value that a setting is to have after the restore.

    `parents` and `own` are its values as the parent and this trial built it. If a schedule has moved the parent's
    value since, this trial's is moved by the same factor.
    """
    if _as_json(own) == parents:
        return restored
    are_sequences = isinstance(own, list | tuple) and isinstance(parents, list)
    if are_sequences and len(restored) == len(parents) == len(own):
        return type(own)(map(_own_value, restored, parents, own))
    is_scalable = isinstance(parents, int | float) and parents != 0
    if is_scalable and _as_json(restored) != parents:
        return restored * own / parents
    return own
