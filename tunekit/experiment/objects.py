"""Accept an Optuna sampler or a Ray scheduler that is given as an object.

The object is recognised by the names of its classes, so neither library is imported. The experiment holds it as a
pickle. The user's own object therefore stays as it was, and can be given to another search.
"""

import io
import pickle
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle

from tunekit.basics.errors import refusal
from tunekit.experiment.field_validators import as_typed_section
from tunekit.experiment.ray_private import has_several_brackets, pauses_instead_of_stopping
from tunekit.experiment.settings import SamplerSettings, SchedulerSettings, Section

_USE_WRAP = "run it in your own Tuner, with the training code in `tunekit.wrap`"
_PAUSING_SCHEDULERS = {
    "HyperBandScheduler",
    "PopulationBasedTraining",
    "PopulationBasedTrainingReplay",
    "ResourceChangingScheduler",
}
_REBUILT_BY_A_REPLAY = {"AsyncHyperBandScheduler", "FIFOScheduler", "MedianStoppingRule"}


class _PickledObject(Section):
    type: Any
    """The name of its class."""
    pickled: bytes

    def fresh_copy(self) -> Any:
        """Return a new copy of the object as the user gave it, which has seen no trial of this search."""
        return pickle.loads(self.pickled)


class SamplerObject(_PickledObject, SamplerSettings):
    pass


class SchedulerObject(_PickledObject, SchedulerSettings):
    pass


class Caveat(NamedTuple):
    kind: str
    """The kind of the warning in the journal."""
    message: str


def as_sampler(value: object) -> object:
    """Validate the key `sampler`, which takes an Optuna sampler, a name or a section, but none of Ray's searchers."""
    name = type(value).__name__
    if "BaseSampler" in _class_names(value, "optuna"):
        return SamplerObject(type=name, pickled=_pickled(value))
    if _class_names(value, "ray") & {"Searcher", "SearchAlgorithm"}:
        raise refusal(f"{name} is a Ray searcher, not an Optuna sampler", _USE_WRAP)
    return _as_section(value, "an Optuna sampler, such as `TPESampler()`")


def as_scheduler(value: object) -> object:
    """Validate the key `scheduler`, which takes a Ray scheduler that only stops trials, a name or a section."""
    name, classes = type(value).__name__, _class_names(value, "ray")
    is_a_pausing_median_rule = "MedianStoppingRule" in classes and pauses_instead_of_stopping(value)
    if classes & _PAUSING_SCHEDULERS or is_a_pausing_median_rule:
        raise refusal(f"{name} pauses trials, and a search only prunes them", _USE_WRAP)
    if "TrialScheduler" in classes:
        return SchedulerObject(type=name, pickled=_pickled(value))
    return _as_section(value, "a Ray scheduler, such as `ASHAScheduler()`")


def resume_caveats(sampler: SamplerSettings, scheduler: SchedulerSettings) -> Iterator[Caveat]:
    """Yield a warning for each given object whose state a resume cannot rebuild from the journal."""
    if isinstance(sampler, SamplerObject):
        yield Caveat(
            "sampler_state",
            f"{sampler.type} keeps state that a resume cannot restore: it will be told every result, but may then "
            "choose other configs than without the break; a sampler given by name resumes exactly",
        )
    if isinstance(scheduler, SchedulerObject) and not _is_rebuilt_by_a_replay(scheduler):
        yield Caveat(
            "scheduler_state",
            f"{scheduler.type} may keep state that a resume cannot restore: it will be shown every report again, "
            "but may then prune other trials than without the break; a scheduler given by name resumes exactly",
        )


def _is_rebuilt_by_a_replay(scheduler: SchedulerObject) -> bool:
    """Tell whether the scheduler's state is known to depend only on the reports, which a resume shows it again."""
    return scheduler.type in _REBUILT_BY_A_REPLAY and not has_several_brackets(scheduler.fresh_copy())


def _as_section(value: object, accepted_object: str) -> object:
    """Return the section for a name or a mapping. Any other object is refused, with the kind that would do."""
    if isinstance(value, str | dict | list | int | float | SamplerSettings | SchedulerSettings | None):
        return as_typed_section(value)
    name = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    raise refusal(f"{name} cannot be used here", f"give a name, or an instance of {accepted_object}")


def _class_names(value: object, package: str) -> set[str]:
    """Return the names of the value's class and its bases that this package defines, without importing it."""
    return {kind.__name__ for kind in type(value).__mro__ if kind.__module__.partition(".")[0] == package}


def _pickled(value: object) -> bytes:
    """Pickle the object for its way to the driver's process, or refuse it if that cannot be done."""
    file = io.BytesIO()
    try:
        _LockReplacingPickler(file).dump(value)
    except Exception as error:  # noqa: BLE001 - an object's own reducer can raise anything
        fix = "remove what cannot be pickled from it"
        raise refusal(f"{type(value).__name__} cannot be sent to the driver ({error})", fix) from None
    return file.getvalue()


class _LockReplacingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        """Pickle a lock as a new one. Optuna's genetic samplers hold a lock, which pickle would refuse."""
        if type(value) is type(_new_lock()):
            return _new_lock, ()
        return super().reducer_override(value)


def _new_lock() -> object:
    return threading.Lock()
