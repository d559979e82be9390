"""These are the sections of an experiment, such as `watchdog` and `scheduler`.

The docstring of each field is user documentation, which `make docs` copies into the manual and the JSON Schema. A
section's own docstring would be copied too, so the sections have comments instead.
"""

import os
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from tunekit.basics.errors import refusal
from tunekit.experiment.quantities import (
    AutoDuration,
    AutoSize,
    Count,
    Cpus,
    Duration,
    Gpus,
    Interval,
    Number,
    OptionalDuration,
    Whole,
)
from tunekit.model.axis import as_position

SchedulerName = Literal["auto", "asha", "median", "pbt", "none"]
"""The names that `scheduler` takes. `new_scheduler` in scheduling/schedulers.py builds the scheduler for each."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


# A bundle is Ray's word for resources that are reserved together on one machine.
class Bundle(Section):
    cpu: Annotated[Number, Field(ge=0)] = 1
    """CPUs."""
    gpu: Annotated[Number, Field(ge=0)] = 0
    """GPUs, whole or a fraction of one."""
    memory: AutoSize = None
    """Memory to reserve. It is also the default for `watchdog.memory`."""


class Resources(Bundle):
    cpu: Cpus = None  # type: ignore[assignment]
    """CPUs, to which thread pools are sized. `auto` reserves one, and shares the cores among trials that GPUs limit."""
    gpu: Gpus = "auto"  # type: ignore[assignment]
    """GPUs, whole or a fraction of one. `auto`: one, unless trials prove not to use it. `pack`: as measured."""
    extra: list[Bundle] = Field(default_factory=list)
    """Further reservations, for Ray actors that the training code starts."""


class Watchdog(Section):
    startup: AutoDuration = None
    """Limit from launch to the first sign of progress."""
    hang: AutoDuration = None
    """Limit for no progress at all."""
    stale: AutoDuration = None
    """Limit for signs of progress but no new epoch or step."""
    shutdown: Duration = 30.0
    """How long a healthy trial may take to end once it is told to."""
    sigterm: Duration = 90.0
    """How long trials may take to save after SIGTERM. Keep it under the notice that Slurm or a spot machine gives."""
    nan_grace: Whole = 0
    """First epochs or steps in which a non-finite objective counts as missing."""
    timeout: OptionalDuration = None
    """Limit for one trial's whole running time, over all its attempts."""
    memory: AutoSize = None
    """Limit for the trial's whole process tree."""
    retries: Whole = 1
    """Restarts per trial, for causes that a restart can cure."""


class Checkpoints(Section):
    every: Interval = None
    """`auto`, a number of epochs or steps, or a duration."""
    keep: Whole = 3
    """How many ended trials keep their best checkpoint."""


class SamplerSettings(Section):
    type: Literal["auto", "tpe", "gp", "cmaes", "qmc", "random", "grid"] = "auto"
    """How configs are chosen."""
    startup_trials: Count | None = None
    """Trials before `auto`, `tpe` or `gp` uses its model. Default: 6 under `auto`, and otherwise 10."""
    population: Annotated[Count, Field(ge=4)] | None = None
    """Trials in a generation of `cmaes`. Default: 6 to about 15, by the number of hyperparameters."""


class SchedulerSettings(Section):
    type: SchedulerName = "auto"
    """How poor trials are pruned, or under `pbt` replaced."""
    grace: Annotated[Number, Field(gt=0, le=10**9), AfterValidator(as_position)] | None = None
    """Epochs or steps before a trial can be pruned. Default: 1 epoch, or 1/27 of `steps`."""
    reduction: Annotated[Number, Field(ge=1.1)] = 3
    """ASHA keeps one trial in this many at each rung."""
    look_back: bool = True
    """ASHA also holds a trial to the rungs below. Without that, it is Ray's exact rule."""
    population: Count | None = None
    """How many trials `pbt` trains side by side. Default: `trials`, or else 8."""
    interval: Count | None = None
    """Epochs or steps between two of its selections. Default: a tenth of the length."""
    mutate: list[str] | None = None
    """The hyperparameters that it changes. Default: the ranges of floats."""
    replay: list[dict[str, Any]] | None = None
    """A winner's `schedule`, to follow instead. `tunekit retrain` sets it."""

    @model_validator(mode="after")
    def _refuse_options_of_asha(self) -> "SchedulerSettings":
        """Refuse ASHA's options under `auto`, which would ignore them in silence.

        Their default values pass beside an explicit `type: auto`, since a recorded experiment spells out every key.
        """
        given = self.model_fields_set
        are_given_without_a_type = "type" not in given and given & {"reduction", "look_back"}
        are_changed = self.reduction != 3 or not self.look_back
        if are_given_without_a_type or (self.type == "auto" and are_changed):
            raise refusal("`reduction` and `look_back` are options of ASHA", "add `type: asha`, or remove them")
        return self

    @model_validator(mode="after")
    def _refuse_options_of_pbt(self) -> "SchedulerSettings":
        """Refuse PBT's options under any other scheduler, which would ignore them in silence."""
        if self.type != "pbt" and any([self.population, self.interval, self.mutate, self.replay]):
            raise refusal("`population`, `interval` and `mutate` are options of PBT", "add `type: pbt`, or remove them")
        return self


class Mlflow(Section):
    uri: str | None = None
    """Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` beside the search folder."""
    experiment: Annotated[str, Field(min_length=1, max_length=250)] | None = None
    """Default: the search's name."""


def _validate_launch(value: object) -> object:
    """Refuse a `launch` that is neither a command nor a list of commands."""
    if value is None:
        return None
    commands = value if isinstance(value, list) else [value]
    if not commands or not all(isinstance(command, str) and command.strip() for command in commands):
        raise refusal("is not a command, nor a list of commands", "write one like `srun --gpus=1` or `ssh HOST`")
    for command in commands:
        try:
            shlex.split(str(command))
        except ValueError as error:
            raise refusal(f"cannot be split into words ({error})", "close the quote") from None
    return value


class Workers(Section):
    launch: Annotated[str | list[str] | None, BeforeValidator(_validate_launch)] = None
    """A command that runs a worker and lasts as long as it does, such as `srun`. A list starts one worker each."""
    count: Annotated[Count, Field(le=1000)] | None = None
    """How many workers one `launch` command starts. Default: 1."""
    local: bool = True
    """Whether trials also run on the search's own machine."""

    @model_validator(mode="after")
    def _refuse_a_count_without_one_command(self) -> "Workers":
        if self.count and self.launch is None:
            raise refusal("`count` needs a `launch` command", "add one, like `launch: srun --gpus=1`")
        if self.count and isinstance(self.launch, list) and self.count != len(self.launch):
            raise refusal("a list of `launch` commands starts one worker each", "remove `count`")
        return self

    @property
    def commands(self) -> list[str]:
        """The launch command of each worker."""
        if isinstance(self.launch, str):
            return [self.launch] * (self.count or 1)
        return self.launch or []


def _as_workers(value: object) -> object:
    """Choose between the two forms of `workers`, so that a mistake is not reported once for each of them."""
    if isinstance(value, dict | Workers):
        return Workers.model_validate(value)
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise refusal(f"{value!r} does not fit here", "write `true`, or like `{launch: srun, count: 4}`") from None


class Ray(Section):
    address: str | None = None
    """Default: `RAY_ADDRESS`, else a private local Ray."""
    wait: AutoDuration = None
    """How long to wait for resources while no trial can run. Set it on a cluster that can grow."""
    workers: Annotated[bool | Workers, BeforeValidator(_as_workers)] = False
    """Let other machines join, or start them with `launch`, `count` and `local`. Ray then listens beyond loopback."""

    @property
    def launch_commands(self) -> list[str]:
        return self.workers.commands if isinstance(self.workers, Workers) else []

    @property
    def runs_trials_locally(self) -> bool:
        return self.workers.local if isinstance(self.workers, Workers) else True

    @model_validator(mode="after")
    def _refuse_workers_for_another_ray(self) -> "Ray":
        if self.workers and self.address not in (None, "local"):
            raise refusal("workers join a search's own Ray, but `address` names another", "remove one of the two")
        return self


class Bounds(Section):
    min: Number | None = None
    """The lowest value that is allowed."""
    max: Number | None = None
    """The highest."""

    @model_validator(mode="after")
    def _refuse_useless_bounds(self) -> "Bounds":
        are_both_missing = self.min is None and self.max is None
        are_reversed = self.min is not None and self.max is not None and self.min > self.max
        if are_both_missing or are_reversed:
            raise refusal("allows every value or none", "write it like {max: 20}")
        return self


class Confirm(Section):
    top: Annotated[Count, Field(le=100)] = 3
    """How many of the best trials are run again."""
    seeds: Annotated[Count, Field(ge=2, le=1000)] = 5
    """On how many fresh seeds, which are the same for each."""


class Notify(Section):
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """A program and its arguments. It gets the JSON object on its standard input."""
    url: Annotated[str, Field(pattern=r"^(https?://|\$)")] | None = None
    """Gets the JSON object as a POST. `$NAME` is taken from the environment."""

    @model_validator(mode="after")
    def _refuse_a_missing_receiver(self) -> "Notify":
        if not (self.command or self.url):
            raise refusal("names no receiver", "write {command: [./tell-me.sh]} or {url: ...}")
        if self.url and not os.path.expandvars(self.url).startswith("http"):
            raise refusal("its URL's environment variable is not set", "set it, or write the URL out")
        return self


def sections() -> dict[str, type[Section]]:
    """Return the class of each section, by its key in the experiment."""
    return {
        "resources": Resources,
        "watchdog": Watchdog,
        "checkpoints": Checkpoints,
        "sampler": SamplerSettings,
        "scheduler": SchedulerSettings,
        "mlflow": Mlflow,
        "ray": Ray,
        "confirm": Confirm,
        "notify": Notify,
    }
