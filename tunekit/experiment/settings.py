"""The sections of an experiment, and the kinds of value that they take."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from tunekit.basics.errors import refusal
from tunekit.basics.units import parse_duration, parse_size
from tunekit.model.axis import as_position

WORDS = {"no": False, "off": False, "false": False, "yes": True, "on": True, "true": True}
_DURATION = {"title": "duration", "type": ["number", "string"], "pattern": r"^\s*[\d.][\d.a-zA-Z ]*$"}
_SIZE = {"title": "size", "type": ["number", "string"], "pattern": r"^\s*[\d.]+\s*([kKmMgGtT][iI]?)?[bB]?\s*$"}
_AMOUNT = {"type": "number", "exclusiveMinimum": 0}
_GPUS = {"anyOf": [{"type": "number", "minimum": 0}, {"enum": ["auto", "pack"]}]}


def _unless(word: str, parse: Callable[[object], object]) -> BeforeValidator:
    """`word` stands for the default, which is held as `None`."""

    def validate(value: object) -> object:
        return None if value is None or str(value).lower() == word else parse(value)

    return BeforeValidator(validate)


def _typed_as(word: str, *forms: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [*forms, {"const": word}, {"type": "null"}]})


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise refusal(f"{str(value).lower()} is not a number", "write a number")
    return value


def _gpus(value: Any) -> object:
    with suppress(TypeError, ValueError):
        if value in ("auto", "pack") or (not isinstance(value, bool) and 0 <= float(value) < math.inf):
            return value
    raise refusal(f"{value!r} is no amount of GPUs", "write auto, pack, or a number such as 0, 0.5 or 2")


def _interval(value: object) -> object:
    if isinstance(value, int) and not isinstance(value, bool) and value > 0:
        return value
    try:
        if isinstance(value, str):
            return f"{parse_duration(value):f}s"
    except ValueError:
        pass  # The message below names both forms.
    raise refusal(f"{value!r} is not an interval", "write auto, a number of epochs or steps, or a duration like 10m")


def switchable(value: object) -> object:
    """A section that `false` turns off (held as `None`), and that `true` leaves at its defaults."""
    if isinstance(value, str):
        value = WORDS.get(value.lower(), value)
    return None if value is False else {} if value is True or value is None else value


def typed(value: object) -> object:
    """`asha` is short for `{type: asha}`."""
    if value is False:
        raise refusal("false names none of its kinds", "write `none` to turn it off")
    if value is None:
        value = "none"
    return {"type": value.lower()} if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_not_boolean)]
Whole = Annotated[int, Field(ge=0, le=2**63), BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_DURATION)]
AutoDuration = Annotated[float | None, _unless("auto", parse_duration), _typed_as("auto", _DURATION)]
OptionalDuration = Annotated[float | None, _unless("none", parse_duration), _typed_as("none", _DURATION)]
AutoSize = Annotated[int | None, _unless("auto", parse_size), _typed_as("auto", _SIZE)]
Interval = Annotated[int | str | None, _unless("auto", _interval), _typed_as("auto", {"type": "integer"}, _DURATION)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class Bundle(Section):
    cpu: Annotated[Number, Field(ge=0)] = 1
    """CPUs."""
    gpu: Annotated[Number, Field(ge=0)] = 0
    """GPUs, whole or a fraction of one."""
    memory: AutoSize = None
    """Memory to reserve. It is also the default for `watchdog.memory`."""


class Resources(Bundle):
    cpu: Annotated[Annotated[Number, Field(gt=0)] | None, _unless("auto", _not_boolean), _typed_as("auto", _AMOUNT)] = (
        None  # type: ignore[assignment]
    )
    """CPUs, to which thread pools are sized. `auto` reserves one, and shares the cores among trials that GPUs limit."""
    gpu: Annotated[float | Literal["auto", "pack"], BeforeValidator(_gpus), WithJsonSchema(_GPUS)] = "auto"  # type: ignore[assignment]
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


class Sampler(Section):
    type: Literal["auto", "tpe", "gp", "cmaes", "qmc", "random", "grid"] = "auto"
    """How configs are chosen."""
    startup_trials: Count = 10
    """Random trials before `auto`, `tpe` or `gp` uses its model."""
    population: Annotated[Count, Field(ge=4)] | None = None
    """Trials in a generation of `cmaes`. Default: 6 to about 15, by the number of hyperparameters."""


class Scheduler(Section):
    type: Literal["auto", "asha", "median", "pbt", "none"] = "auto"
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
    def _refuse_what_auto_would_ignore(self) -> "Scheduler":
        given = self.model_fields_set
        is_untyped = "type" not in given and given & {"reduction", "look_back"}
        if is_untyped or (self.type == "auto" and (self.reduction != 3 or not self.look_back)):
            raise refusal("`reduction` and `look_back` are options of ASHA", "add `type: asha`, or remove them")
        if self.type != "pbt" and (self.population or self.interval or self.mutate or self.replay):
            raise refusal("`population`, `interval` and `mutate` are options of PBT", "add `type: pbt`, or remove them")
        return self


class Mlflow(Section):
    uri: str | None = None
    """Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` beside the search folder."""
    experiment: Annotated[str, Field(min_length=1, max_length=250)] | None = None
    """Default: the search's name."""


class Ray(Section):
    address: str | None = None
    """Default: `RAY_ADDRESS`, else a private local Ray."""
    wait: AutoDuration = None
    """How long to wait for resources while no trial can run. Set it on a cluster that can grow."""
    workers: bool = False
    """Let other machines join with `tunekit worker`. The search's own Ray then listens beyond loopback."""

    @model_validator(mode="after")
    def _has_one_ray(self) -> "Ray":
        if self.workers and self.address not in (None, "local"):
            raise refusal("workers join a search's own Ray, but `address` names another", "remove one of the two")
        return self


class Bounds(Section):
    min: Number | None = None
    """The lowest value that is allowed."""
    max: Number | None = None
    """The highest."""

    @model_validator(mode="after")
    def _can_be_met(self) -> "Bounds":
        if (self.min, self.max) == (None, None) or (None not in (self.min, self.max) and self.min > self.max):  # type: ignore[operator]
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
    def _names_a_receiver(self) -> "Notify":
        if not (self.command or self.url):
            raise refusal("names no receiver", "write {command: [./tell-me.sh]} or {url: ...}")
        if self.url and not os.path.expandvars(self.url).startswith("http"):
            raise refusal("its URL's environment variable is not set", "set it, or write the URL out")
        return self


def sections() -> dict[str, type[Section]]:
    """Each section by its key in the experiment."""
    kinds: list[Any] = [Resources, Watchdog, Checkpoints, Sampler, Scheduler, Mlflow, Ray, Confirm, Notify]
    return {kind.__name__.lower(): kind for kind in kinds}
