"""Keep a trial's own settings in its optimizers and schedules, though it restores another config's checkpoint."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

MOST_ITEMS = 1000
_SHAPE = (
    *("gamma", "step_size", "milestones", "_milestones", "factor", "start_factor", "end_factor", "total_iters"),
    *("power", "T_max", "T_0", "T_mult", "eta_min"),
)
"""The settings of torch's schedules on which a rate depends by way of the earlier rates."""


class Settings:
    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = _with_their_parts(list(objects))
        self._own = [_settings_in(holder) for holder in _holders(self._objects)]
        self.as_built = [{name: _plain(value) for name, value in own.items()} for own in self._own]
        self._schedules = [_ScheduleAsBuilt(each) for each in _lone_schedules(self._objects)]
        self._reshaped: list[_ScheduleAsBuilt] = []

    def replace(self, as_built_before: list[dict[str, Any]]) -> None:
        """Only what was built differently. What a schedule has moved since stays moved by the same factor."""
        self._reshaped = [each for each in self._schedules if each.had_another_shape()]
        for holder, own, before in zip(_holders(self._objects), self._own, as_built_before, strict=False):
            if _plain(_settings_in(holder)) == _plain(own):
                continue  # The checkpoint does not hold it.
            for name in own.keys() & before.keys() & holder.keys():
                holder[name] = _moved(holder[name], before[name], own[name])

    def compute_rates_again(self) -> None:
        """A schedule's shape may have changed with the config too, and so may a `LambdaLR`'s function."""
        for reshaped in self._reshaped:
            reshaped.step_anew()
        for schedule in self._objects:
            if type(schedule).__name__ == "LambdaLR":
                groups = schedule.optimizer.param_groups
                for group, base, factor in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
                    group["lr"] = base * factor(schedule.last_epoch)


class _ScheduleAsBuilt:
    """Most of torch's schedules compute each rate from the last, so a new `gamma` must be applied from the start."""

    def __init__(self, schedule: Any) -> None:
        self._schedule, self._state = schedule, copy.deepcopy(schedule.state_dict())
        self._groups = [{"lr": copy.copy(group["lr"])} for group in schedule.optimizer.param_groups]

    def had_another_shape(self) -> bool:
        """Ask this right after the restore."""
        return bool(_shape_in(self._schedule.state_dict()) != _shape_in(self._state))

    def step_anew(self) -> None:
        schedule = self._schedule
        steps = schedule.last_epoch - self._state["last_epoch"]
        schedule.load_state_dict(copy.deepcopy(self._state))
        for group, as_built in zip(schedule.optimizer.param_groups, self._groups, strict=False):
            group.update(copy.deepcopy(as_built))
        with warnings.catch_warnings(action="ignore"):  # torch warns of a step that follows none of the optimizer's.
            for _ in range(steps):
                schedule.step()


def _shape_in(state: dict[str, Any]) -> list[Any]:
    own = [state.get(name) for name in _SHAPE]
    return [own, *map(_shape_in, state.get("_schedulers", ()))]


def _lone_schedules(objects: list[Any]) -> list[Any]:
    """Return torch's schedules that need no metric, and that share their optimizer with no other."""
    schedules = [each for each in objects if hasattr(each, "last_epoch") and hasattr(each, "optimizer")]
    optimizers = [id(each.optimizer) for each in schedules]
    lone = (each for each in schedules if optimizers.count(id(each.optimizer)) == 1)
    return [each for each in lone if type(each).__name__ not in ("ReduceLROnPlateau", "LambdaLR") and _is_torchs(each)]


def _is_torchs(schedule: Any) -> bool:
    return type(schedule).__module__ == "torch.optim.lr_scheduler"


def _with_their_parts(objects: list[Any]) -> list[Any]:
    """An agent's `state_dict` may hold those of its optimizers and schedules."""
    owners = (each for each in objects if hasattr(each, "state_dict") and not is_optimizing(each))
    attributes = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    parts = (part for value in attributes for part in _items(value).values())
    nested = (
        each for each in (*attributes, *parts) if {"param_groups", "last_epoch"} & getattr(each, "__dict__", {}).keys()
    )
    return list({id(each): each for each in (*objects, *nested)}.values())


def is_optimizing(value: Any) -> bool:
    """Whether it is an optimizer or a schedule."""
    return any(hasattr(value, name) for name in ("param_groups", "last_epoch", "_schedulers"))


def _items(value: Any) -> dict[Any, Any]:
    """Nothing of what is so large that it is data."""
    if not isinstance(value, list | tuple | dict) or len(value) > MOST_ITEMS:
        return {}
    return value if isinstance(value, dict) else dict(enumerate(value))


def _holders(objects: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Found anew each time, as a restore replaces an optimizer's groups."""
    for value in objects:
        if hasattr(value, "param_groups"):
            yield from value.param_groups
        elif hasattr(value, "optimizer") and hasattr(value, "step"):
            yield vars(value)
            yield from _holders(vars(value).get("_schedulers", ()))


def _settings_in(holder: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in holder.items() if name != "params" and _plain(value) is not None}
    if "initial_lr" in settings:  # A warm-up has set `lr` to 0.
        settings["lr"] = settings["initial_lr"]
    return copy.deepcopy(settings)


def _plain(value: Any) -> Any:
    """`None` for what is no setting."""
    if isinstance(value, list | tuple | dict):
        items = [_plain(item) for item in (value.items() if isinstance(value, dict) else value)]
        return None if None in items else items
    if getattr(value, "shape", None) in ((), (1,)):
        return value.item()
    return value if isinstance(value, int | float | str) else None


def _moved(restored: Any, old: Any, new: Any) -> Any:
    if _plain(new) == old:
        return restored
    if isinstance(new, list | tuple) and isinstance(old, list) and len(restored) == len(old) == len(new):
        return type(new)(map(_moved, restored, old, new))
    if isinstance(old, int | float) and old and _plain(restored) != old:
        return restored * new / old
    return new
