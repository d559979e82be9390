"""Build an `Experiment`, or say everything that is wrong with it at once."""

import inspect
import math
import os
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tunekit.basics.errors import InputError, KeyPath, Problem, suggest
from tunekit.basics.secrets import masked
from tunekit.basics.values import plain
from tunekit.experiment.command import Command, MetricFiles, as_command
from tunekit.experiment.command_doubts import argument_doubts, placement_problems
from tunekit.experiment.experiment import Experiment, located
from tunekit.experiment.optuna_objective import is_objective
from tunekit.experiment.settings import Bounds, sections
from tunekit.experiment.space.domains import Choice, Space
from tunekit.experiment.space.forms import parse_space, parse_start
from tunekit.experiment.space.quantiles import random_draws
from tunekit.experiment.trainable import Reference, check_reference
from tunekit.model.require import rule_problems

LARGEST_GRID = 100_000
_POPULATION = 8
_SAMPLES_FOR_A_RULE = 2000

_WHEN_MISSING = {
    "metric": "name the reported metric to optimize, like `metric: val_loss`",
    "mode": "add `mode: min` if lower is better, or `mode: max`",
}
_KEYS_ELSEWHERE = {
    "max_steps": "steps",
    "max_epochs": "epochs",
    "num_samples": "trials",
    "n_trials": "trials",
    "param_space": "space",
    "direction": "mode",
    "grace_period": "grace",
    "reduction_factor": "reduction",
}
_EXPECTED = {
    "int": "a whole number",
    "float": "a number, with a dot for decimals",
    "finite": "a finite number",
    "string": "text, in quotes if need be",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "list": "a list",
}


def build_experiment(
    written: Mapping[str, Any], root: Path, places: dict[KeyPath, str] | None = None, checks_code: bool = True
) -> Experiment:
    """`places` gives the file and line of each key. Without `checks_code`, its files may be broken or gone."""
    places = places or {}
    problems: list[Problem] = []
    experiment = None
    if is_optunas := not written.get("space") and is_objective(written.get("trainable"), root):
        written = {"score": "last", **written}  # Its returned value is its score.
    if isinstance(scheduler := written.get("scheduler"), str | dict) and (given := _of_pbt(scheduler)) is not None:
        written = {**written, "trials": given.get("population") or written.get("trials") or _POPULATION}
    try:
        experiment = validated(written, root)
    except InputError as error:
        problems += error.problems
    problems += _axis_problems(written)
    problems += _space_problems({**written, "start_with": []} if is_optunas else written)
    if checks_code and not any(problem.key[0] in ("trainable", "command") for problem in problems):
        problems += _code_problems(written, root)
    if experiment and experiment.command and not problems:
        experiment._directory = root
        try:
            problems += placement_problems(experiment, plain(experiment.search_space.corners(), is_strict=False))
            problems += [doubt for doubt, is_sure in argument_doubts(experiment) if is_sure and checks_code]
        except InputError as error:
            problems += error.problems if checks_code else ()
    if experiment and experiment.require and not problems:
        problems += _requirement_problems(experiment)
    if experiment and experiment.interval and not problems:
        problems += _population_problems(experiment)
    if experiment:
        problems += _gpu_problems(experiment, root)
    if problems or experiment is None:
        raise InputError(*(located(problem, places) for problem in problems))
    experiment._places = places
    return experiment


def validated(written: Mapping[str, Any], root: Path = Path()) -> Experiment:
    """Only each key by itself."""
    try:
        experiment = Experiment.model_validate(written)
    except ValidationError as error:
        raise InputError(*map(_from_pydantic, error.errors())) from None
    experiment._directory = root
    return experiment


def doubts(experiment: Experiment) -> list[str]:
    """Warnings of what is allowed, but probably not what was meant."""
    space = experiment.search_space
    found = [replace(doubt, key=("space", *doubt.key)) for doubt in space.doubts]
    for param in space.params:
        if re.fullmatch(r"(\w+_)?seed|random_state", str(param.path[-1])):
            fix = "remove it, use `trial.seed` or {seed}, and set `repeats: 5` to average over seeds"
            found.append(Problem(("space", *param.path), "is searched, so the luckiest seed will win", fix))
        if isinstance(param.domain, Choice) and masked(values := plain(param.domain.values), param.name) != values:
            message = "is searched, but looks like a secret, so its values are shown as ***"
            found.append(Problem(("space", *param.path), message, "if it is none, rename it"))
    if experiment.command:
        found += [doubt for doubt, _ in argument_doubts(experiment)]
    return [str(experiment.locate(doubt)) for doubt in found]


def _axis_problems(written: Mapping[str, Any]) -> Iterator[Problem]:
    if written.get("epochs") is None and written.get("steps") is None:
        fix = "add the most that a trial may run, like `epochs: 27` or `steps: 20000`, so that every trial ends"
        yield Problem(("epochs",), "is missing", fix)
    elif written.get("epochs") is not None and written.get("steps") is not None:
        yield Problem(("steps",), "is given as well as `epochs`", "remove one of them; with --set, write epochs=null")


def _code_problems(written: Mapping[str, Any], root: Path) -> Iterator[Problem]:
    trainable, command = written.get("trainable"), written.get("command")
    if trainable is None and command is None:
        fix = "name the training code, like `trainable: train.py:train`, or give a `command`"
        yield Problem(("trainable",), "is missing", fix)
    elif command is None:
        yield from check_reference(trainable, root)
    elif trainable is not None:
        yield Problem(("command",), "is given as well as `trainable`", "remove one of them")
    else:
        yield from Command.model_validate(as_command(command)).problems(root)
    if written.get("isolation") == "ray" and (command is not None or written.get("ranks", 1) != 1):
        yield Problem(("isolation",), "`ray` runs one Python process", "remove it, or `command` and `ranks`")


def _requirement_problems(experiment: Experiment) -> Iterator[Problem]:
    space, generator = experiment.search_space, random.Random(0)
    if space.is_finite and space.count(space.params, _SAMPLES_FOR_A_RULE) < _SAMPLES_FOR_A_RULE:
        samples = list(space.combinations(space.params))
    else:
        samples = [random_draws(space, {}, generator) for _ in range(_SAMPLES_FOR_A_RULE)]
    configs = [experiment.config_and_seed(number, draws)[0] for number, draws in enumerate(samples)]
    yield from (problems := list(rule_problems(experiment.require, configs)))
    for index, start in enumerate([] if problems else experiment.starts[: len(experiment.start_with)]):
        if not any(experiment.allows(random_draws(space, start, generator)) for _ in range(_SAMPLES_FOR_A_RULE)):
            yield Problem(("start_with", index), "does not meet `require`", "change one of them")


def _of_pbt(scheduler: Any) -> dict[str, Any] | None:
    options = scheduler if isinstance(scheduler, dict) else {"type": scheduler.lower()}
    return options if options.get("type") == "pbt" else None


def _population_problems(experiment: Experiment) -> Iterator[Problem]:
    names = [param.name for param in experiment.search_space.params]
    if not experiment.checkpoints:
        yield Problem(("checkpoints",), "are off, but PBT goes on from its leaders' checkpoints", "remove this key")
    for key in ("confirm",) if experiment.confirm else ("repeats",) if experiment.repeats > 1 else ():
        yield Problem((key,), "trains a config again, but PBT finds a schedule", "use `tunekit retrain --set seed=1`")
    for name in experiment.mutated:
        if name not in names:
            yield Problem(("scheduler", "mutate"), f"`{name}` is not a searched hyperparameter", suggest(name, names))
    if not (experiment.mutated or experiment.scheduler.replay):
        yield Problem(("scheduler",), "PBT has nothing to change", "give `space` a range of floats, or set `mutate`")


def _gpu_problems(experiment: Experiment, root: Path) -> Iterator[Problem]:
    share, key = experiment.resources.gpu, ("resources", "gpu")
    if share == "pack" and experiment.ranks > 1:
        yield Problem(key, "`pack` puts several trials on one GPU, but each rank needs its own", "write `auto` or 1")
    if isinstance(share, str):
        return
    total = round(share * experiment.ranks, 6)
    if 0 < share < 1 < experiment.ranks and "gloo" not in _own_source(experiment, root):
        fix = 'give each rank `gpu: 1`; only code that names the "gloo" backend can share one'
        yield Problem(key, f"{share:g} would put several ranks on one GPU, which NCCL refuses", fix)
    elif total > 1 and total != int(total):
        yield Problem(key, f"a trial would need {total:g} GPUs, and above one Ray gives only whole ones", "round it")


def _own_source(experiment: Experiment, root: Path) -> str:
    """Of the named code, with the config and the command, any of which may name a backend."""
    code, words = experiment.trainable, experiment.command.run if experiment.command else []
    if callable(code):
        with suppress(OSError, TypeError):  # It was typed at a prompt, or is no function.
            words = [inspect.getsource(code)]
    elif code:
        home = Reference.parse(code).home
        words = [home, f"{home.replace('.', '/')}.py"]
    texts = [(root / word).read_text(errors="replace") for word in words if os.path.isfile(root / word)]
    return " ".join([*words, *texts, str(experiment.space)])


def _from_pydantic(error: ErrorDetails) -> Problem:
    key, kind, value = error["loc"], error["type"], error["input"]
    context = error.get("ctx", {})
    if kind == "missing":
        return Problem(key, "is missing", _WHEN_MISSING.get(str(key[-1]), "add it"))
    if kind in ("extra_forbidden", "invalid_key"):
        return Problem(key, "is not a known key", _fix_for_unknown(key))
    if kind == "value_error":
        raised = context["error"]
        return replace(raised.problems[0], key=key) if isinstance(raised, InputError) else Problem(key, str(raised))
    shown = repr(value)[:80]
    if kind == "literal_error":
        allowed = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return Problem(key, f"{shown} is not known", suggest(str(value), allowed))
    if expected := _EXPECTED.get(kind.split("_")[0] if kind[-4:] not in ("hort", "long") else ""):
        return Problem(key, f"{shown} does not fit here", f"write {expected}")
    return Problem(key, f"{shown} is out of range", error["msg"].replace("Input", "it", 1))


def _fix_for_unknown(key: KeyPath) -> str:
    word = str(key[-1])
    owners = sections() | {"command": MetricFiles if key[2:] else Command}
    owners |= {"constraints": Bounds}
    known = owners.get(str(key[0]) if key[1:] else "", Experiment).model_fields
    if _KEYS_ELSEWHERE.get(word) in known:
        return f"did you mean `{_KEYS_ELSEWHERE[word]}`?"
    if word in Experiment.model_fields:
        return "move it to the top level"
    homes = [name for name, section in sections().items() if word in section.model_fields]
    return f"move it under `{homes[0]}`" if homes else suggest(word, known)


def _space_problems(written: Mapping[str, Any]) -> Iterator[Problem]:
    if not isinstance(written_space := written.get("space") or {}, Mapping):
        return
    try:
        space = parse_space(written_space)
    except InputError as error:
        yield from _under(("space",), error)
        return
    for failure in space.failures():
        yield Problem(("space", *failure.path), f"its sample_from {failure.reason}", "correct that function")
    starts = written.get("start_with")
    for index, entry in enumerate(starts if isinstance(starts, list) else []):
        try:
            parse_start(space, entry if isinstance(entry, Mapping) else {})
        except InputError as error:
            yield from _under(("start_with", index), error)
    yield from budget_problems(written, space)


def budget_problems(written: Mapping[str, Any], space: Space) -> Iterator[Problem]:
    sampler = written.get("sampler")
    all_grid = str(sampler.get("type") if isinstance(sampler, Mapping) else sampler).lower() == "grid"
    if all_grid and any(param.domain.size == math.inf for param in space.params):
        fix = "give each range a `step`, or use another sampler"
        yield Problem(("sampler",), "a grid cannot cover a continuous range", fix)
        return
    grid = [param for param in space.params if all_grid or param.is_grid]
    cells = space.count(grid, LARGEST_GRID + 1)
    trials = written.get("trials")
    if cells > LARGEST_GRID:
        yield Problem(("space",), f"the grid has over {LARGEST_GRID:,} cells", "sample them with `choice`")
    elif isinstance(trials, int) and 0 < trials < cells and not (all_grid or written.get("require")):
        fix = f"raise it to {cells}, or sample the values with `choice`"
        yield Problem(("trials",), f"{trials} trials cannot try all {cells} cells of the grid", fix)
    has_budget = trials is not None or str(written.get("time_budget")).lower() != "none"
    if not has_budget and not (grid and space.is_finite):
        yield Problem(("trials",), "the search has no end", "add `trials: 40` or `time_budget: 2h`")


def _under(prefix: KeyPath, error: InputError) -> Iterator[Problem]:
    return (replace(problem, key=(*prefix, *problem.key)) for problem in error.problems)
