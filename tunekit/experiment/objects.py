"""Optuna samplers and Ray schedulers that are given as objects. They are known by name, so neither is imported."""

import io
import pickle
import threading
from collections.abc import Iterator
from typing import Any

import cloudpickle

from tunekit.basics.errors import refusal
from tunekit.experiment.ray_private import has_several_brackets, pauses_instead_of_stopping
from tunekit.experiment.settings import Sampler, Scheduler, Section, typed

_USE_WRAP = "run it in your own Tuner, with the training code in `tunekit.wrap`"
_PAUSING = {
    "HyperBandScheduler",
    "PopulationBasedTraining",
    "PopulationBasedTrainingReplay",
    "ResourceChangingScheduler",
}
_REBUILT_BY_A_REPLAY = {"AsyncHyperBandScheduler", "FIFOScheduler", "MedianStoppingRule"}


class _Object(Section):
    type: Any
    """The name of its class."""
    pickled: bytes

    def fresh_copy(self) -> Any:
        """So the user's own object stays as it was, and can be given to another search."""
        return pickle.loads(self.pickled)


class SamplerObject(_Object, Sampler):
    pass


class SchedulerObject(_Object, Scheduler):
    pass


def as_sampler(value: object) -> object:
    name = type(value).__name__
    if "BaseSampler" in _lineage(value, "optuna"):
        return SamplerObject(type=name, pickled=_pickled(value))
    if _lineage(value, "ray") & {"Searcher", "SearchAlgorithm"}:
        raise refusal(f"{name} is a Ray searcher, not an Optuna sampler", _USE_WRAP)
    return _written(value, "an Optuna sampler, such as `TPESampler()`")


def as_scheduler(value: object) -> object:
    name, lineage = type(value).__name__, _lineage(value, "ray")
    if lineage & _PAUSING or ("MedianStoppingRule" in lineage and pauses_instead_of_stopping(value)):
        raise refusal(f"{name} pauses trials, and a search only prunes them", _USE_WRAP)
    if "TrialScheduler" in lineage:
        return SchedulerObject(type=name, pickled=_pickled(value))
    return _written(value, "a Ray scheduler, such as `ASHAScheduler()`")


def resume_caveats(sampler: Sampler, scheduler: Scheduler) -> Iterator[tuple[str, str]]:
    """A kind of warning and its message, for each object whose state the journal cannot rebuild."""
    if isinstance(sampler, SamplerObject):
        yield (
            "sampler_state",
            f"{sampler.type} keeps state that a resume cannot restore: it will be told every result, but may then "
            "choose other configs than without the break; a sampler given by name resumes exactly",
        )
    if isinstance(scheduler, SchedulerObject) and (
        has_several_brackets(scheduler.fresh_copy()) or scheduler.type not in _REBUILT_BY_A_REPLAY
    ):
        yield (
            "scheduler_state",
            f"{scheduler.type} may keep state that a resume cannot restore: it will be shown every report again, "
            "but may then prune other trials than without the break; a scheduler given by name resumes exactly",
        )


def _written(value: object, kind: str) -> object:
    if not isinstance(value, str | dict | list | int | float | Sampler | Scheduler | None):
        name = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise refusal(f"{name} cannot be used here", f"give a name, or an instance of {kind}")
    return typed(value)


def _lineage(value: object, package: str) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__ if kind.__module__.partition(".")[0] == package}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        """Optuna's genetic samplers hold a lock. Their copy can have a new one."""
        return (_new_lock, ()) if type(value) is type(_new_lock()) else super().reducer_override(value)


def _pickled(value: object) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:  # noqa: BLE001 - an object's own reducer can raise anything
        fix = "remove what cannot be pickled from it"
        raise refusal(f"{type(value).__name__} cannot be sent to the driver ({error})", fix) from None
    return file.getvalue()


def _new_lock() -> object:
    return threading.Lock()
