"""The experiment: one model for the file, `--set` and the Python API."""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from pathspec import GitIgnoreSpec
from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, WrapValidator

from tunekit.basics.errors import Problem, refusal
from tunekit.basics.secrets import MASK, masked_uri
from tunekit.basics.values import config_seed, derive_seed, flatten, plain
from tunekit.experiment import settings
from tunekit.experiment.command import Command, as_command
from tunekit.experiment.objects import SamplerObject, SchedulerObject, as_sampler, as_scheduler
from tunekit.experiment.settings import Count, Number, OptionalDuration, Section, Whole, switchable
from tunekit.experiment.space.domains import Space, draw_label
from tunekit.experiment.space.forms import parse_space, parse_start
from tunekit.experiment.space.quantiles import draw_at
from tunekit.importers.optuna_history import GivenStudy
from tunekit.model.axis import Axis, as_position
from tunekit.model.events import Draws, Mode, ScoreRule
from tunekit.model.limits import TrialLimits
from tunekit.model.objective import Objective
from tunekit.model.require import meets

MODES = {"minimize": "min", "minimise": "min", "maximize": "max", "maximise": "max"}
MOST_TRIALS_COUNTED = 1_000_000
_STEPS_PER_DEFAULT_GRACE = 27
_STORAGE_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs")


def _mode(value: object) -> object:
    return MODES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _name(value: object) -> object:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and (re.search(r"[/\\\x00-\x1f]", value) or not value.strip(". ")):
        raise refusal(f"{value!r} cannot name a folder", "leave out slashes, and use `output` for a path")
    return value


def _path(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.path.expanduser(os.path.expandvars(value))
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", path):
        raise refusal(f"the environment variable {unset[1]} is not set", "set it, or write the path out")
    if not path or "\0" in path:
        raise refusal(f"{path!r} is not a path", "write one like runs/first")
    return path


def _pattern(value: object) -> object:
    line = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(line, str):
        return line
    try:
        is_empty = GitIgnoreSpec.from_lines([line]).patterns[0].include is None
    except (ValueError, IndexError, re.error):
        is_empty = True
    if is_empty or re.search(r"[\0\n]", line):
        raise refusal(f"{line!r} matches no file", 'write a line as in .gitignore, like out or "*.ckpt"')
    return line


def _storage(value: object) -> object:
    path = _path(value)
    if not isinstance(path, str) or "://" not in path:
        return path
    parts = urlsplit(path)
    if parts.scheme == "file":
        return unquote(parts.path)
    if parts.scheme not in _STORAGE_SCHEMES:
        raise refusal(f"`{parts.scheme}://` is not known", f"use a shared folder, or {', '.join(_STORAGE_SCHEMES)}")
    if masked_uri(path) != path:
        raise refusal("its credentials would be recorded with every checkpoint", "give them in the environment")
    return path


def _trainable(value: object) -> object:
    if value is None or callable(value):
        return value
    if not isinstance(value, str):
        raise refusal(f"{value!r} names no training code", "write it like train.py:train")
    return _path(value)


def _or_empty(value: object) -> object:
    return {} if value is None else value


def _listed(value: object) -> object:
    return (
        []
        if value is None
        else [value]
        if isinstance(value, str | os.PathLike) or hasattr(value, "study_name")
        else value
    )


def _history(value: object, as_text: Callable[[object], str]) -> str:
    if hasattr(value, "study_name"):
        return GivenStudy.of(value)
    return value if isinstance(value, GivenStudy) else as_text(_path(value))


def _on_or_off(value: object) -> object:
    return None if value is None else switchable(value)


def _or_off(value: object) -> object:
    return None if str(value).lower() in ("off", "none", "false") else value


class SourceFile(NamedTuple):
    name: str
    text: str


class Experiment(Section):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: Annotated[str, BeforeValidator(_name), Field(max_length=200)]
    """Default: the file's stem, or the function's name."""
    trainable: Annotated[Any, BeforeValidator(_trainable)] = None
    """The training code: `file.py:name` or `package.module:name`, or an RLlib algorithm such as `PPO`."""
    command: Annotated[Command | None, BeforeValidator(as_command)] = None
    """Any program, instead of `trainable`."""
    metric: Annotated[str, Field(min_length=1)]
    """The reported metric to optimize."""
    mode: Annotated[Mode, BeforeValidator(_mode)]
    """Whether lower (`min`) or higher (`max`) is better."""
    score: Annotated[ScoreRule, BeforeValidator(_mode)] = "best"
    """Which value of the metric is a trial's score: its `best`, its `last`, the `mean` of its reports, or that of the
    `recent` tenth of its training."""
    repeats: Annotated[Count, Field(le=1000)] = 1
    """A config that stays among the leaders is trained on up to so many seeds, and its score is their mean."""
    epochs: Count | None = None
    """No trial runs longer. This or `steps` is required."""
    steps: Count | None = None
    """Instead of `epochs`, for training that is counted in steps."""
    trials: Count | None = None
    """How many trials to run. This, `time_budget` or a finite grid is required."""
    time_budget: OptionalDuration = None
    """End the search after this much running time, over all resumes."""
    target: Number | None = None
    """End the search once a trial reaches this score."""
    max_failed_trials: Count | None = None
    """Abort the search after so many failed trials, `diverged` and `oom` aside."""
    patience: Annotated[Count | None, BeforeValidator(_or_off)] = None
    """Complete a trial after so many epochs without improvement, or under `steps` so many scores."""
    seed: Whole = 0
    """Seeds the sampler and every trial."""
    concurrency: Count | None = None
    """Trials at a time. Default: what the resources allow."""
    resources: Annotated[settings.Resources, BeforeValidator(_or_empty)] = settings.Resources()
    """What each rank of a trial reserves."""
    ranks: Annotated[Count, Field(le=256)] = 1
    """Processes per trial, on one machine, for DDP and FSDP."""
    isolation: Literal["auto", "fork", "spawn", "ray"] = "auto"
    """How an attempt's process starts."""
    import_once: bool = False
    """Run the top of the training file once for many trials, as under Optuna. By default each trial imports it."""
    workdir: Literal["private", "copy", "project"] = "private"
    """Where a trial runs: in a working folder of its own, which under `copy` is never an overlay, or in the project."""
    root: Annotated[str | None, BeforeValidator(_path)] = None
    """The folder of which each trial gets its own version. Default: the git repository, or the experiment's folder."""
    shared: Annotated[list[Annotated[str, BeforeValidator(_path)]], BeforeValidator(_listed)] = Field(default=["data"])
    """Paths that all trials share for writing, such as downloads and caches."""
    ignore: Annotated[list[Annotated[str, BeforeValidator(_pattern)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    """Files that trials do not see, as lines of a .gitignore file."""
    inputs: Annotated[list[Annotated[str, BeforeValidator(_pattern)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    """Files that every trial starts from, even if it then writes over its own copy."""
    space: Annotated[dict[Any, Any], BeforeValidator(_or_empty)] = Field(default_factory=dict)
    """The config: constants and ranges."""
    start_with: list[dict[Any, Any]] = Field(default_factory=list)
    """Configs to try first. Hyperparameters that one leaves out are sampled."""
    warm_start: Annotated[list[Annotated[str, WrapValidator(_history)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    """Earlier searches, whose best configs guide this one: folders, or Optuna studies like `sqlite:///study.db#NAME`."""
    require: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    """Expressions over the config, like `dim % heads == 0`. Other configs are never run."""
    constraints: dict[str, settings.Bounds] = Field(default_factory=dict)
    """Bounds on reported metrics, like `{latency_ms: {max: 20}}`. A trial that breaks one is never best."""
    tradeoff: dict[str, Annotated[Mode, BeforeValidator(_mode)]] = Field(default_factory=dict)
    """Further objectives, like `{latency_ms: min}`, for a Pareto front."""
    confirm: Annotated[settings.Confirm | None, BeforeValidator(_on_or_off)] = None
    """At the end, run the finalists again on fresh seeds."""
    notify: settings.Notify | None = None
    """Whom to tell of the end, and of the first incident of each kind."""
    sampler: Annotated[settings.Sampler, BeforeValidator(as_sampler)] = settings.Sampler()
    """How configs are chosen."""
    scheduler: Annotated[settings.Scheduler, BeforeValidator(as_scheduler)] = settings.Scheduler()
    """How poor trials are pruned."""
    watchdog: Annotated[settings.Watchdog, BeforeValidator(_or_empty)] = settings.Watchdog()
    """Limits on each trial."""
    checkpoints: Annotated[settings.Checkpoints | None, BeforeValidator(switchable)] = settings.Checkpoints()
    """When to save and what to keep, or `false`."""
    storage: Annotated[str | None, BeforeValidator(_storage)] = None
    """Where checkpoints go: a folder that all nodes share, or a URI like `s3://bucket/path`. Default: `output`."""
    mlflow: Annotated[settings.Mlflow | None, BeforeValidator(switchable)] = settings.Mlflow()
    """Where results go, or `false`."""
    ray: Annotated[settings.Ray, BeforeValidator(_or_empty)] = settings.Ray()
    """Which Ray runs the trials."""
    output: Annotated[str | None, BeforeValidator(_path)] = None
    """The search folder. Default: `runs/<name>`."""

    _directory: Path = PrivateAttr(default_factory=Path.cwd)
    _file: SourceFile | None = PrivateAttr(default=None)
    _places: dict[tuple[str | int, ...], str] = PrivateAttr(default_factory=dict)

    @property
    def directory(self) -> Path:
        """The experiment's folder, where relative paths start."""
        return self._directory

    @property
    def file(self) -> SourceFile | None:
        return self._file

    @property
    def folder(self) -> Path:
        return (self.directory / (self.output or Path("runs", self.name))).resolve()

    @cached_property
    def objective(self) -> Objective:
        return Objective.of(self.model_dump(include={"metric", "mode", "score", "constraints", "tradeoff", "repeats"}))

    @property
    def threads(self) -> int:
        return max(1, math.floor(self.resources.cpu or 1))

    @property
    def axis(self) -> Axis:
        return Axis.of({"epochs": self.epochs, "steps": self.steps})

    @property
    def grace(self) -> float:
        """The first position at which a trial can be pruned."""
        return self.scheduler.grace or math.ceil((self.steps or 1) / _STEPS_PER_DEFAULT_GRACE)

    @property
    def rungs(self) -> list[float] | None:
        """The positions at which the scheduler can prune a trial. `None`: at any."""
        kind, end = self.scheduler.type, self.axis.end
        if kind not in ("auto", "asha"):
            return [] if kind in ("none", "pbt") else None
        # Unrounded, so that a third of the steps is a rung, and not a step more.
        first = self.scheduler.grace or max((self.steps or 1) / _STEPS_PER_DEFAULT_GRACE, 1)
        ratios = (self.scheduler.reduction**n if kind == "asha" else round(2 ** (n / 2)) for n in count())
        rungs = sorted(set(takewhile(lambda rung: rung < end, (as_position(first * ratio) for ratio in ratios))))
        # Pruning in the second half saves little, and can still lose the winner.
        return rungs if kind == "asha" else rungs[:1] + [rung for rung in rungs[1:] if rung <= end / 2]

    @property
    def limits(self) -> TrialLimits:
        return TrialLimits(self.patience, self.target, self.watchdog.retries)

    @property
    def interval(self) -> int | None:
        """Between two selections of a population. `None` without one."""
        return self.scheduler.interval or math.ceil(self.axis.end / 10) if self.scheduler.type == "pbt" else None

    @property
    def mutated(self) -> list[str]:
        params = self.search_space.params
        floats = [each.name for each in params if type(draw_at(each.domain, 0.5)) is float]
        return floats if self.scheduler.mutate is None else self.scheduler.mutate

    @property
    def planned_trials(self) -> int | None:
        """`trials`, or a finite space's configs if they are fewer. `None` if only the time budget ends the search."""
        space = self.search_space
        if not space.is_finite or self.require:
            return self.trials
        cells = space.count(space.params, self.trials or MOST_TRIALS_COUNTED)
        return cells if self.trials or cells < MOST_TRIALS_COUNTED else None

    @cached_property
    def search_space(self) -> Space:
        return parse_space(self.space)

    @cached_property
    def starts(self) -> list[Draws]:
        guess = [self.search_space.guess] if self.search_space.guess else []
        return [*map(self.draws_of, self.start_with), *guess]

    def draws_of(self, values: Mapping[Any, Any]) -> Draws:
        """An Optuna objective has no space to check them against."""
        if self.space:
            return parse_start(self.search_space, values)
        named = {**values, **flatten(values)}  # A mapping may be one choice, or hold dotted names.
        return {
            name: value if type(value) in (int, float) else draw_label(value, name) for name, value in named.items()
        }

    def allows(self, draws: Draws, trial: int = 0) -> bool:
        """Whether the config meets every rule in `require`."""
        return not self.require or meets(self.require, self.config_and_seed(trial, draws)[0])

    def with_space(self, space: dict[str, Any]) -> "Experiment":
        changed = self.model_copy(update={"space": space, "start_with": []})
        for cached in ("search_space", "starts"):
            vars(changed).pop(cached, None)
        return changed

    def config_and_seed(self, trial: int, draws: Draws) -> tuple[dict[str, Any], int]:
        """As the journal holds them."""
        seed = derive_seed(self.seed, trial if self.repeats == 1 else "repeat")
        return plain(self.search_space.config(draws, seed=config_seed(seed, trial, self.repeats))), seed

    def locate(self, problem: Problem) -> Problem:
        """The problem with the file and line of its key."""
        return located(problem, self._places)

    def describe(self) -> dict[str, Any]:
        """The experiment as the journal records it."""
        described = self.model_dump(exclude={"trainable", "space", "start_with", "output"})
        extra = {"trainable": self.trainable, "start_with": self.start_with}
        for key, section in ("sampler", self.sampler), ("scheduler", self.scheduler):
            if isinstance(section, SamplerObject | SchedulerObject):
                extra[key] = {"type": section.type}
        if not isinstance(self.scheduler, SchedulerObject):
            described["scheduler"] |= {"grace": self.grace, "interval": self.interval}
        if self.notify and self.notify.url:
            described["notify"]["url"] = MASK  # A webhook's URL is its password.
        return {**plain(described | extra), "space": self.search_space.describe()}


def located(problem: Problem, places: dict[tuple[str | int, ...], str]) -> Problem:
    prefixes = (problem.key[:length] for length in range(len(problem.key), -1, -1))
    place = problem.place or next((places[key] for key in prefixes if key in places), "")
    return Problem(problem.key, problem.message, problem.fix, place)
