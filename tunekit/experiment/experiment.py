"""`Experiment` is the one model of what the user asks for, be it in a file, with `--set` or through the Python API.

The docstring of each field is user documentation, which `make docs` copies into the manual and the JSON Schema. Each
key is validated by itself here. `build_experiment` in validation.py also checks how the keys fit together.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, WrapValidator

from tunekit.basics.errors import KeyPath, Problem
from tunekit.basics.secrets import MASK
from tunekit.basics.values import config_seed, derive_seed, flatten, plain
from tunekit.experiment import settings
from tunekit.experiment.command import Command, as_command
from tunekit.experiment.field_validators import (
    as_gitignore_line,
    as_keyword,
    as_list,
    as_mapping,
    as_name,
    as_path,
    as_storage,
    as_trainable,
    as_warm_start,
    off_by_default,
    on_by_default,
    or_off,
)
from tunekit.experiment.objects import SamplerObject, SchedulerObject, as_sampler, as_scheduler
from tunekit.experiment.quantities import Count, Number, OptionalDuration, Whole
from tunekit.experiment.settings import Section
from tunekit.experiment.space.defaults import Defaults, nearest_draws, parse_defaults
from tunekit.experiment.space.domains import draw_label
from tunekit.experiment.space.parsing import parse_space, parse_start
from tunekit.experiment.space.quantiles import draw_at
from tunekit.experiment.space.search_space import Space
from tunekit.model.axis import Axis, as_position, default_grace_in_steps
from tunekit.model.events import Draws, Mode, ScoreRule
from tunekit.model.limits import TrialLimits
from tunekit.model.objective import Objective
from tunekit.model.require import meets

MOST_TRIALS_COUNTED = 1_000_000
_DEFAULT_INTERVALS_PER_TRAINING = 10

_Paths = Annotated[list[Annotated[str, BeforeValidator(as_path)]], BeforeValidator(as_list)]
_GitignoreLines = Annotated[list[Annotated[str, BeforeValidator(as_gitignore_line)]], BeforeValidator(as_list)]
_WarmStarts = Annotated[list[Annotated[str, WrapValidator(as_warm_start)]], BeforeValidator(as_list)]


class SourceFile(NamedTuple):
    name: str
    text: str


class Experiment(Section):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: Annotated[str, BeforeValidator(as_name), Field(max_length=200)]
    """Default: the file's stem, or the function's name."""
    trainable: Annotated[Any, BeforeValidator(as_trainable)] = None
    """The training code: `file.py:name` or `package.module:name`, or an RLlib algorithm such as `PPO`."""
    command: Annotated[Command | None, BeforeValidator(as_command)] = None
    """Any program, instead of `trainable`."""
    metric: Annotated[str, Field(min_length=1)]
    """The reported metric to optimize."""
    mode: Annotated[Mode, BeforeValidator(as_keyword)]
    """Whether lower (`min`) or higher (`max`) is better."""
    score: Annotated[ScoreRule, BeforeValidator(as_keyword)] = "best"
    """Which value of the metric is a trial's score: its `best`, its `last`, the `mean` of its reports, or that of the
    `recent` tenth of its training."""
    repeats: Annotated[Count, Field(le=1000)] = 1
    """A config that stays among the leaders is trained on up to so many seeds, and its score is their mean."""
    epochs: Count | None = None
    """No trial runs longer. This or `steps` is required."""
    steps: Count | None = None
    """Instead of `epochs`, for training that is counted in steps."""
    trainings: Count | None = None
    """The budget: the epochs or steps of so many full trainings, over as many trials as that pays for. This, `trials`,
    `time_budget` or a finite grid is required."""
    trials: Count | None = None
    """Try no more than so many configs."""
    time_budget: OptionalDuration = None
    """End the search after this much running time, over all resumes."""
    target: Number | None = None
    """End the search once a trial reaches this score."""
    plateau: Count | None = None
    """End the search after so many trials without a better winner."""
    max_failed_trials: Count | None = None
    """Abort the search after so many failed trials, `diverged` and `oom` aside."""
    patience: Annotated[Count | None, BeforeValidator(or_off)] = None
    """Complete a trial after so many epochs without improvement, or under `steps` so many scores."""
    seed: Whole = 0
    """Seeds the sampler and every trial."""
    concurrency: Count | None = None
    """Trials at a time. Default: what the resources allow."""
    resources: Annotated[settings.Resources, BeforeValidator(as_mapping)] = settings.Resources()
    """What each rank of a trial reserves."""
    ranks: Annotated[Count, Field(le=256)] = 1
    """Processes per trial, on one machine, for DDP and FSDP."""
    isolation: Literal["auto", "fork", "spawn", "ray"] = "auto"
    """How an attempt's process starts."""
    import_once: bool = False
    """Run the top of the training file once for many trials, as under Optuna. By default each trial imports it."""
    workdir: Literal["private", "copy", "project"] = "private"
    """Where a trial runs: in a working folder of its own, which under `copy` is never an overlay, or in the project."""
    root: Annotated[str | None, BeforeValidator(as_path)] = None
    """The folder of which each trial gets its own version. Default: the git repository, or the experiment's folder."""
    shared: _Paths = Field(default=["data"])
    """Paths that all trials share for writing, such as downloads and caches."""
    ignore: _GitignoreLines = Field(default_factory=list)
    """Files that trials do not see, as lines of a .gitignore file."""
    inputs: _GitignoreLines = Field(default_factory=list)
    """Files that every trial starts from, even if it then writes over its own copy."""
    space: Annotated[dict[Any, Any], BeforeValidator(as_mapping)] = Field(default_factory=dict)
    """The config: constants and ranges."""
    defaults: dict[Any, Any] | None = None
    """What you would run without a search: a value for each hyperparameter, which may lie outside its range. It runs
    first and to its end, and the summary says by how much the winner beats it."""
    start_with: list[dict[Any, Any]] = Field(default_factory=list)
    """Configs to try first. Hyperparameters that one leaves out are sampled."""
    warm_start: _WarmStarts = Field(default_factory=list)
    """Earlier searches, whose best configs guide this one: folders, or Optuna studies like `sqlite:///study.db#NAME`."""
    require: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Expressions over the config, like `dim % heads == 0`. Other configs are never run."""
    constraints: dict[str, settings.Bounds] = Field(default_factory=dict)
    """Bounds on reported metrics, like `{latency_ms: {max: 20}}`. A trial that breaks one is never best."""
    tradeoff: dict[str, Annotated[Mode, BeforeValidator(as_keyword)]] = Field(default_factory=dict)
    """Further objectives, like `{latency_ms: min}`, for a Pareto front."""
    confirm: Annotated[settings.Confirm | None, BeforeValidator(off_by_default)] = None
    """At the end, run the finalists again on fresh seeds."""
    notify: settings.Notify | None = None
    """Whom to tell of the end, and of the first incident of each kind."""
    sampler: Annotated[settings.SamplerSettings, BeforeValidator(as_sampler)] = settings.SamplerSettings()
    """How configs are chosen."""
    scheduler: Annotated[settings.SchedulerSettings, BeforeValidator(as_scheduler)] = settings.SchedulerSettings()
    """How poor trials are pruned."""
    watchdog: Annotated[settings.Watchdog, BeforeValidator(as_mapping)] = settings.Watchdog()
    """Limits on each trial."""
    checkpoints: Annotated[settings.Checkpoints | None, BeforeValidator(on_by_default)] = settings.Checkpoints()
    """When to save and what to keep, or `false`."""
    storage: Annotated[str | None, BeforeValidator(as_storage)] = None
    """Where checkpoints go: a folder that all nodes share, or a URI like `s3://bucket/path`. Default: `output`."""
    mlflow: Annotated[settings.Mlflow | None, BeforeValidator(on_by_default)] = settings.Mlflow()
    """Where results go, or `false`."""
    ray: Annotated[settings.Ray, BeforeValidator(as_mapping)] = settings.Ray()
    """Which Ray runs the trials."""
    output: Annotated[str | None, BeforeValidator(as_path)] = None
    """The search folder. Default: `runs/<name>`."""

    _directory: Path = PrivateAttr(default_factory=Path.cwd)
    _file: SourceFile | None = PrivateAttr(default=None)
    _places: dict[KeyPath, str] = PrivateAttr(default_factory=dict)

    @property
    def directory(self) -> Path:
        """The experiment's folder, where relative paths start."""
        return self._directory

    @property
    def file(self) -> SourceFile | None:
        """The file from which the experiment was read, if there is one."""
        return self._file

    @property
    def folder(self) -> Path:
        """The search folder, which gets the journal and the trials' files."""
        return (self.directory / (self.output or Path("runs", self.name))).resolve()

    @cached_property
    def objective(self) -> Objective:
        return Objective.of(self.model_dump(include={"metric", "mode", "score", "constraints", "tradeoff", "repeats"}))

    @property
    def threads(self) -> int:
        """The size of a trial's thread pools: the whole CPUs that it reserves, and at least 1."""
        return max(1, math.floor(self.resources.cpu or 1))

    @property
    def axis(self) -> Axis:
        return Axis.of({"epochs": self.epochs, "steps": self.steps})

    @property
    def limits(self) -> TrialLimits:
        return TrialLimits(self.patience, self.target, self.watchdog.retries)

    # Where the scheduler acts

    @property
    def grace(self) -> float:
        """The first position at which a trial can be pruned."""
        return self.scheduler.grace or math.ceil(self._default_grace)

    @property
    def rungs(self) -> list[float] | None:
        """The positions at which the scheduler can prune a trial. It is `None` if that can happen at any score."""
        match self.scheduler.type:
            case "none" | "pbt":
                return []
            case "asha":
                return self._rungs_at(self.scheduler.reduction**power for power in count())
            case "auto":
                rungs = self._rungs_at(round(2 ** (power / 2)) for power in count())  # These are 1, 2, 3, 4, 6, 8...
                # Pruning in the second half saves little, and can still lose the winner.
                return rungs[:1] + [rung for rung in rungs[1:] if rung <= self.axis.end / 2]
        return None

    def _rungs_at(self, multiples: Iterable[float]) -> list[float]:
        """Return these rising multiples of the grace, each once, as far as they lie before the end."""
        # The default grace is not rounded here, so that a third of the steps is a rung, and not a step more.
        first, end = self.scheduler.grace or self._default_grace, self.axis.end
        positions = (as_position(first * multiple) for multiple in multiples)
        return sorted(set(takewhile(lambda position: position < end, positions)))

    @property
    def _default_grace(self) -> float:
        """One epoch, or a 27th of the steps but at least one."""
        return default_grace_in_steps(self.steps) if self.steps else 1

    @property
    def interval(self) -> int | None:
        """The epochs or steps between two selections of PBT's population. It is `None` under any other scheduler."""
        if self.scheduler.type != "pbt":
            return None
        return self.scheduler.interval or math.ceil(self.axis.end / _DEFAULT_INTERVALS_PER_TRAINING)

    @property
    def mutated(self) -> list[str]:
        """The names of the hyperparameters that PBT changes. By default they are those that draw floats."""
        if self.scheduler.mutate is not None:
            return self.scheduler.mutate
        return [param.name for param in self.search_space.params if type(draw_at(param.domain, 0.5)) is float]

    # The space and its configs

    @property
    def planned_trials(self) -> int | None:
        """How many trials will run: `trials`, or a finite space's configs if they are fewer. `None` means unknown."""
        space = self.search_space
        if self.trainings and not self.trials:
            return None
        if not space.is_finite or self.require:
            return self.trials
        if self.trials:
            return space.count(space.params, self.trials)
        configs = space.count(space.params, MOST_TRIALS_COUNTED)
        if configs >= MOST_TRIALS_COUNTED:
            return None
        return configs

    @cached_property
    def search_space(self) -> Space:
        """The parsed form of `space`."""
        return parse_space(self.space)

    @cached_property
    def starts(self) -> list[Draws]:
        """The draws to try first: those of `start_with`, and then the guess that `around` gives."""
        starts = [self.draws_of(values) for values in self.start_with]
        if self.search_space.guess:
            starts.append(self.search_space.guess)
        return starts

    @cached_property
    def parsed_defaults(self) -> Defaults | None:
        """The draws of `defaults`, with a space that has their values."""
        if self.defaults is None:
            return None
        if self.space:
            return parse_defaults(self.search_space, self.defaults)
        return Defaults(self.draws_of(self.defaults), self.search_space)

    @property
    def guesses(self) -> list[Draws]:
        """The draws near which the sampler looks first: those of `around`, and the nearest to the `defaults`."""
        guesses = [self.search_space.guess]
        if self.parsed_defaults:
            guesses.append(nearest_draws(self.search_space, self.parsed_defaults.draws))
        return [draws for draws in guesses if draws]

    def draws_of(self, values: Mapping[Any, Any]) -> Draws:
        """Return the draws that give these values of hyperparameters, and refuse a value outside the space.

        An Optuna objective has no space to check them against, so all its values are taken as they are.
        """
        if self.space:
            return parse_start(self.search_space, values)
        draws: Draws = {}
        # A mapping may be the value of one choice, or hold values with dotted names. Both readings are offered.
        for name, value in {**values, **flatten(values)}.items():
            draws[name] = value if type(value) in (int, float) else draw_label(value, name)
        return draws

    def allows(self, draws: Draws, trial: int = 0) -> bool:
        """Tell whether the config that these draws give meets every rule in `require`."""
        if not self.require:
            return True
        config, _ = self.config_and_seed(trial, draws)
        return meets(self.require, config)

    def with_space(self, space: dict[str, Any]) -> "Experiment":
        """Return a copy with another space, and without `start_with`, whose configs may not fit it."""
        defaults = self.parsed_defaults
        changed = self.model_copy(update={"space": space, "start_with": []})
        for cached in ("search_space", "starts"):  # The copy has taken over what was cached for the old space.
            vars(changed).pop(cached, None)
        vars(changed)["parsed_defaults"] = defaults
        return changed

    def config_and_seed(self, trial: int, draws: Draws, space: Space | None = None) -> tuple[dict[str, Any], int]:
        """Return the config and the seed of a new trial, as the journal holds them.

        Each trial has a seed of its own. But under `repeats` all configs share their seeds, to compare fairly.
        `space` stands in for the experiment's own, which may lack the values of the `defaults`.
        """
        seed = derive_seed(self.seed, trial if self.repeats == 1 else "repeat")
        config = (space or self.search_space).config(draws, seed=config_seed(seed, trial, self.repeats))
        return plain(config), seed

    # For messages and for the journal

    def locate(self, problem: Problem) -> Problem:
        """Return the problem with the file and line of its key."""
        return located(problem, self._places)

    def describe(self) -> dict[str, Any]:
        """Return the experiment as the journal records it: in plain values, with the scheduler's defaults filled in."""
        described = self.model_dump(exclude={"trainable", "space", "start_with", "defaults", "output"})
        described |= {"trainable": self.trainable, "start_with": self.start_with, "defaults": self.defaults}
        # Of a sampler or scheduler that is an object, only the name of its class is recorded.
        if isinstance(self.sampler, SamplerObject):
            described["sampler"] = {"type": self.sampler.type}
        if isinstance(self.scheduler, SchedulerObject):
            described["scheduler"] = {"type": self.scheduler.type}
        else:
            described["scheduler"] |= {"grace": self.grace, "interval": self.interval}
        if self.notify and self.notify.url:
            described["notify"]["url"] = MASK  # A webhook's URL is its password.
        return {**plain(described), "space": self.search_space.describe()}


def located(problem: Problem, places: dict[KeyPath, str]) -> Problem:
    """Return the problem with the place where its key was written, or else that of the nearest key around it."""
    if problem.place:
        return problem
    for length in range(len(problem.key), -1, -1):
        if problem.key[:length] in places:
            return replace(problem, place=places[problem.key[:length]])
    return problem
