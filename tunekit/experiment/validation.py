"""Build an `Experiment`, or say everything that is wrong with it at once.

Many checks read the keys as they were written, and not the model. They can so add their problems even when pydantic has
refused another key.
"""

import inspect
import math
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunekit.basics import spelling
from tunekit.basics.errors import InputError, KeyPath, Problem, suggest
from tunekit.basics.secrets import masked
from tunekit.basics.units import count
from tunekit.basics.values import GAP, flatten, plain
from tunekit.experiment.command import Command, as_command
from tunekit.experiment.command_checks import argument_problems, placement_problems, program_problems
from tunekit.experiment.experiment import Experiment, located
from tunekit.experiment.field_validators import as_typed_section
from tunekit.experiment.optuna_objective import is_objective
from tunekit.experiment.pydantic_errors import as_problem
from tunekit.experiment.space.defaults import parse_defaults
from tunekit.experiment.space.domains import Choice
from tunekit.experiment.space.parsing import draw_for, parse_space, parse_start
from tunekit.experiment.space.quantiles import random_draws
from tunekit.experiment.space.search_space import Param, Space
from tunekit.experiment.trainable import Reference, reference_problems
from tunekit.model.events import Draws
from tunekit.model.require import meets, rule_problems

LARGEST_GRID = 100_000
_DEFAULT_POPULATION = 8
_SAMPLES_FOR_A_RULE = 2000


def build_experiment(
    written: Mapping[str, Any], root: Path, places: dict[KeyPath, str] | None = None, checks_code: bool = True
) -> Experiment:
    """Return the experiment with these keys, or raise `InputError` with all its problems.

    Relative paths start at `root`, and `places` has the file and line of each key. Without `checks_code`, the files of
    the training code may be broken or gone.
    """
    places = places or {}
    if gaps := _gaps_in(written):
        fix = f"write its value in place of {GAP}"
        raise InputError(*(located(Problem(key, "is a gap that `init` has left", fix), places) for key in gaps))
    is_for_optuna = not written.get("space") and is_objective(written.get("trainable"), root)
    if is_for_optuna:
        written = {"score": "last", **written}  # The value that an Optuna objective returns is its score.
    written = _with_the_population_as_trials(written)
    experiment: Experiment | None = None
    problems: list[Problem] = []
    try:
        experiment = validated(written, root)
    except InputError as error:
        problems += error.problems
    problems += _axis_problems(written)
    problems += _space_problems(written, checks_starts=not is_for_optuna)
    if checks_code and not _concern_the_code(problems):
        problems += _code_problems(written, root)
    if experiment:
        problems = problems or _problems_with_configs(experiment, checks_code)
        problems += _gpu_problems(experiment)
    if problems:
        raise InputError(*(located(problem, places) for problem in problems))
    assert experiment
    experiment._places = places
    return experiment


def validated(written: Mapping[str, Any], root: Path = Path()) -> Experiment:
    """Return the experiment after checking only each key by itself, and not how the keys fit together."""
    try:
        experiment = Experiment.model_validate(written)
    except ValidationError as error:
        raise InputError(*map(as_problem, error.errors())) from None
    experiment._directory = root
    return experiment


def likely_mistakes(experiment: Experiment) -> list[str]:
    """Return a warning for each thing in the experiment that is allowed, but is probably not what the user meant."""
    space = experiment.search_space
    mistakes = list(_under(("space",), space.likely_mistakes))
    for param in space.params:
        mistakes += _likely_mistakes_in_searching(param)
    if experiment.command:
        mistakes += [each.problem for each in argument_problems(experiment.command, experiment)]
    return [str(experiment.locate(mistake)) for mistake in mistakes]


def _likely_mistakes_in_searching(param: Param) -> Iterator[Problem]:
    """Yield a warning if this hyperparameter is a seed, or if its values will be masked as secrets."""
    key = ("space", *param.path)
    if re.fullmatch(r"(\w+_)?seed|random_state", str(param.path[-1])):
        fix = "remove it, use `trial.seed` or {seed}, and set `repeats: 5` to average over seeds"
        yield Problem(key, "is searched, so the luckiest seed will win", fix)
    if isinstance(param.domain, Choice):
        values = plain(param.domain.values)
        if masked(values, param.name) != values:
            message = "is searched, but looks like a secret, so its values are shown as ***"
            yield Problem(key, message, "if it is none, rename it")


def _gaps_in(written: Mapping[str, Any]) -> list[KeyPath]:
    """Return the keys that `tunekit init` has left for the user to fill in."""
    values: dict[KeyPath, Any] = {(key,): value for key, value in written.items()}
    if isinstance(command := written.get("command"), Mapping):
        values["command", "run"] = command.get("run")
    return [key for key, value in values.items() if isinstance(value, str) and value == GAP]


def _with_the_population_as_trials(written: Mapping[str, Any]) -> Mapping[str, Any]:
    """Under PBT, set `trials` to the size of the population, since only its first members are new configs."""
    if not isinstance(written.get("scheduler"), str | dict):
        return written
    scheduler = as_typed_section(written["scheduler"])
    if scheduler.get("type") != "pbt":
        return written
    population = scheduler.get("population") or written.get("trials") or written.get("trainings")
    return {**written, "trials": population or _DEFAULT_POPULATION}


# Checks of the keys as they were written


def _axis_problems(written: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield a problem unless exactly one of `epochs` and `steps` is set."""
    has_epochs, has_steps = written.get("epochs") is not None, written.get("steps") is not None
    if not has_epochs and not has_steps:
        fix = "add the most that a trial may run, like `epochs: 27` or `steps: 20000`, so that every trial ends"
        yield Problem(("epochs",), "is missing", fix)
    if has_epochs and has_steps:
        without_epochs = "epochs=None" if spelling.is_for_python() else "--set epochs=null"
        yield Problem(("steps",), "is given as well as `epochs`", f"remove one of them, as with `{without_epochs}`")


def _concern_the_code(problems: list[Problem]) -> bool:
    """Tell whether `trainable` or `command` has been refused already, so that it cannot be looked into."""
    return any(problem.key[0] in ("trainable", "command") for problem in problems)


def _code_problems(written: Mapping[str, Any], root: Path) -> Iterator[Problem]:
    """Yield a problem unless exactly one of `trainable` and `command` is set, exists, and suits the `isolation`."""
    trainable, command = written.get("trainable"), written.get("command")
    if trainable is None and command is None:
        fix = "name the training code, like `trainable: train.py:train`, or give a `command`"
        yield Problem(("trainable",), "is missing", fix)
    elif trainable is not None and command is not None:
        yield Problem(("command",), "is given as well as `trainable`", "remove one of them")
    elif command is None:
        yield from reference_problems(trainable, root)
    else:
        yield from program_problems(Command.model_validate(as_command(command)), root)
    is_one_python_process = command is None and written.get("ranks", 1) == 1
    if written.get("isolation") == "ray" and not is_one_python_process:
        yield Problem(("isolation",), "`ray` runs one Python process", "remove it, or `command` and `ranks`")


def _space_problems(written: Mapping[str, Any], checks_starts: bool) -> Iterator[Problem]:
    """Yield the problems of `space`. If it can be parsed, `start_with` and the budget are checked against it."""
    written_space = written.get("space") or {}
    if not isinstance(written_space, Mapping):
        return  # pydantic has refused it.
    try:
        space = parse_space(written_space)
    except InputError as error:
        yield from _under(("space",), error.problems)
        return
    for failure in space.failures():
        yield Problem(("space", *failure.path), f"its sample_from {failure.reason}", "correct that function")
    if checks_starts:
        yield from _start_problems(written.get("start_with"), space)
        yield from _problems_of_the_defaults(written.get("defaults"), space)
    yield from budget_problems(written, space)


def _start_problems(start_with: Any, space: Space) -> Iterator[Problem]:
    """Yield a problem for each config of `start_with` that is outside the space. Wrong types are left to pydantic."""
    if not isinstance(start_with, list):
        return
    for index, entry in enumerate(start_with):
        if not isinstance(entry, Mapping):
            continue
        try:
            parse_start(space, entry)
        except InputError as error:
            yield from _under(("start_with", index), error.problems)


def _problems_of_the_defaults(defaults: Any, space: Space) -> Iterator[Problem]:
    """Yield the reasons why `defaults` is no whole config. A wrong type is left to pydantic."""
    if isinstance(defaults, Mapping):
        try:
            parse_defaults(space, defaults)
        except InputError as error:
            yield from _under(("defaults",), error.problems)


def budget_problems(written: Mapping[str, Any], space: Space) -> Iterator[Problem]:
    """Yield a problem if the search would never end, or if it cannot cover its grid."""
    is_all_a_grid = _sampler_name(written) == "grid"
    grid = [param for param in space.params if is_all_a_grid or param.is_grid]
    if any(param.domain.size == math.inf for param in grid):
        fix = "give each range a `step`, or use another sampler"
        yield Problem(("sampler",), "a grid cannot cover a continuous range", fix)
        return
    yield from _grid_size_problems(written, space.count(grid, LARGEST_GRID + 1), _are_defaults_off(grid, written))
    ends_with_its_grid = grid and space.is_finite
    if not _has_a_budget(written) and not ends_with_its_grid:
        yield Problem(("trials",), "the search has no end", "add `trainings: 15`, `trials: 40` or `time_budget: 2h`")
    yield from _too_few_trainings(written)


def _too_few_trainings(written: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield a problem if `trainings` cannot pay for all the seeds of one config, and of the defaults."""
    trainings, repeats = written.get("trainings"), written.get("repeats", 1)
    if not isinstance(trainings, int) or not isinstance(repeats, int):
        return
    configs, what = (1, "one config") if written.get("defaults") is None else (2, "the defaults and one more config")
    if 0 < trainings < configs * repeats:
        message = f"{trainings} cannot pay for {what} on {count(repeats, 'seed')}"
        yield Problem(("trainings",), message, f"raise it to at least {configs * repeats}")


def _are_defaults_off(grid: list[Param], written: Mapping[str, Any]) -> bool:
    """Tell whether the defaults lie in no cell of the grid, and so take a trial beside those of the cells."""
    defaults = written.get("defaults")
    if not isinstance(defaults, Mapping):
        return False
    values = {**flatten(defaults), **defaults}
    return any(draw_for(param, values[param.name]) is None for param in grid if param.name in values)


def _grid_size_problems(written: Mapping[str, Any], cells: int, needs_one_more: bool) -> Iterator[Problem]:
    """Yield a problem if the grid is too large to list, or has more cells than `trials` can try."""
    trials = written.get("trials")
    # `sampler: grid` may stop partway, and `require` may rule cells out.
    must_try_every_cell = _sampler_name(written) != "grid" and not written.get("require")
    if cells > LARGEST_GRID:
        yield Problem(("space",), f"the grid has over {LARGEST_GRID:,} cells", "sample them with `choice`")
    elif must_try_every_cell and isinstance(trials, int) and 0 < trials < cells + needs_one_more:
        fix = f"raise it to {cells + needs_one_more}, or sample the values with `choice`"
        beside = " beside the defaults" if needs_one_more else ""
        yield Problem(("trials",), f"{trials} trials cannot try all {cells} cells of the grid{beside}", fix)


def _sampler_name(written: Mapping[str, Any]) -> str:
    """Return the sampler's name in lower case, be it written as `grid` or as `{type: grid}`."""
    sampler = written.get("sampler")
    if isinstance(sampler, Mapping):
        sampler = sampler.get("type")
    return str(sampler).lower()


def _has_a_budget(written: Mapping[str, Any]) -> bool:
    """Tell whether `trainings`, `trials` or `time_budget` is set. The word `none` for a time is as good as null."""
    has_a_count = written.get("trainings") is not None or written.get("trials") is not None
    return has_a_count or str(written.get("time_budget")).lower() != "none"


# Checks of the validated experiment


def _problems_with_configs(experiment: Experiment, checks_code: bool) -> list[Problem]:
    """Run the checks that try configs from the space, up to the first that fails. Each needs all else to be valid."""
    problems: list[Problem] = []
    if experiment.command:
        problems += _command_problems(experiment.command, experiment, checks_code)
    if experiment.require and not problems:
        problems += _requirement_problems(experiment)
    if experiment.scheduler.type == "pbt" and not problems:
        problems += _population_problems(experiment)
    return problems


def _command_problems(command: Command, experiment: Experiment, checks_code: bool) -> Iterator[Problem]:
    """Yield the reasons why the program would not get its values. Those in its own files need `checks_code`."""
    try:
        yield from placement_problems(command, experiment)
    except InputError as error:  # The values cannot be laid over its config file.
        if checks_code:
            yield from error.problems
        return
    if checks_code:
        yield from (each.problem for each in argument_problems(command, experiment) if each.is_refused)


def _requirement_problems(experiment: Experiment) -> Iterator[Problem]:
    """Try the rules of `require` on a sample of the space. If they work, each config of `start_with` must meet them."""
    generator = random.Random(0)
    configs = []
    for trial, draws in enumerate(_fair_sample(experiment.search_space, generator)):
        config, _ = experiment.config_and_seed(trial, draws)
        configs.append(config)
    if problems := list(rule_problems(experiment.require, configs)):
        yield from problems
        return
    for index, values in enumerate(experiment.start_with):
        if not can_meet_the_rules(experiment, experiment.draws_of(values), generator):
            yield Problem(("start_with", index), "does not meet `require`", "change one of them")
    if experiment.space and (defaults := experiment.parsed_defaults):
        config, _ = experiment.config_and_seed(0, defaults.draws, defaults.space)
        if not meets(experiment.require, config):
            yield Problem(("defaults",), "does not meet `require`", "change one of them")


def _fair_sample(space: Space, generator: random.Random) -> list[Draws]:
    """Return every config of a small finite space, and random ones of any other."""
    if space.is_finite and space.count(space.params, _SAMPLES_FOR_A_RULE) < _SAMPLES_FOR_A_RULE:
        return list(space.combinations(space.params))
    return [random_draws(space, {}, generator) for _ in range(_SAMPLES_FOR_A_RULE)]


def can_meet_the_rules(experiment: Experiment, fixed: Draws, generator: random.Random) -> bool:
    """Tell whether these draws can be completed to a config that meets `require`, going by many random tries."""
    tries = (random_draws(experiment.search_space, fixed, generator) for _ in range(_SAMPLES_FOR_A_RULE))
    return any(map(experiment.allows, tries))


def _population_problems(experiment: Experiment) -> Iterator[Problem]:
    """Yield a problem for each setting under which PBT cannot work."""
    if not experiment.checkpoints:
        yield Problem(("checkpoints",), "are off, but PBT goes on from its leaders' checkpoints", "remove this key")
    if experiment.trainings and experiment.trials and experiment.trainings < experiment.trials:
        message = f"{experiment.trainings} cannot pay for a population of {experiment.trials}"
        yield Problem(("trainings",), message, "raise it, or lower `population`")
    if experiment.confirm or experiment.repeats > 1:
        key = "confirm" if experiment.confirm else "repeats"
        yield Problem((key,), "trains a config again, but PBT finds a schedule", "use `tunekit retrain --set seed=1`")
    names = [param.name for param in experiment.search_space.params]
    for name in experiment.mutated:
        if name not in names:
            yield Problem(("scheduler", "mutate"), f"`{name}` is not a searched hyperparameter", suggest(name, names))
    if not (experiment.mutated or experiment.scheduler.replay):
        yield Problem(("scheduler",), "PBT has nothing to change", "give `space` a range of floats, or set `mutate`")


def _gpu_problems(experiment: Experiment) -> Iterator[Problem]:
    """Yield a problem if ranks would have to share a GPU, or if Ray cannot reserve the amount that a trial needs."""
    per_rank, has_several_ranks, key = experiment.resources.gpu, experiment.ranks > 1, ("resources", "gpu")
    if per_rank == "pack" and has_several_ranks:
        yield Problem(key, "`pack` puts several trials on one GPU, but each rank needs its own", "write `auto` or 1")
    if isinstance(per_rank, str):
        return
    total = round(per_rank * experiment.ranks, 6)
    if has_several_ranks and 0 < per_rank < 1 and not _mentions_gloo(experiment):
        fix = 'give each rank `gpu: 1`; only code that names the "gloo" backend can share one'
        yield Problem(key, f"{per_rank:g} would put several ranks on one GPU, which NCCL refuses", fix)
    elif total > 1 and total != int(total):
        yield Problem(key, f"a trial would need {total:g} GPUs, and above one Ray gives only whole ones", "round it")


def _mentions_gloo(experiment: Experiment) -> bool:
    """Tell whether the code, its command or its space names torch's gloo backend, whose ranks can share a GPU."""
    texts = _texts_that_give_the_code(experiment)
    files = [experiment.directory / text for text in texts]
    texts += [file.read_text(errors="replace") for file in files if os.path.isfile(file)]
    return any("gloo" in text for text in [*texts, str(experiment.space)])


def _texts_that_give_the_code(experiment: Experiment) -> list[str]:
    """Return the source of a function, the paths at which named code may be, or else the words of the command."""
    trainable = experiment.trainable
    if callable(trainable):
        with suppress(OSError, TypeError):  # It was typed at a prompt, or is no function.
            return [inspect.getsource(trainable)]
    elif trainable:
        home = Reference.parse(trainable).home
        return [home, f"{home.replace('.', '/')}.py"]
    if experiment.command:
        return list(experiment.command.run)
    return []


def _under(prefix: KeyPath, problems: Iterable[Problem]) -> Iterator[Problem]:
    """Give problems of a part of the experiment their full keys, by putting that part's own key in front."""
    return (replace(problem, key=(*prefix, *problem.key)) for problem in problems)
