"""Check a `command` without running it: that its program exists, and that the program will get each trial's values.

A value that does not arrive is the worst case, since the trial's score is then recorded for a config that never ran.
"""

import importlib.util
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tunekit.basics.errors import KeyPath, Problem, suggest
from tunekit.basics.values import flatten, plain, value_at
from tunekit.experiment.command import OWN_PYTHON, Command, placeholders_in
from tunekit.experiment.config_file import laid_over
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.program_source import Declaration, ProgramSource

_ABSENT = object()
_LITERAL_DEFAULT = re.compile(r"True|[-\d.e]+|'.+'")


class ArgumentProblem(NamedTuple):
    """The program may not get a value as it is recorded."""

    problem: Problem
    is_refused: bool
    """Whether the experiment is refused for it. Otherwise it is only a warning."""


# What the command needs


def program_problems(command: Command, root: Path) -> Iterator[Problem]:
    """Yield a problem if the program, its script or its config file is missing, or if its metrics cannot be read."""
    program, *arguments = command.run
    if not _is_a_program(program, root):
        yield Problem(("command",), f"there is no program `{program}`", "install it, or make it executable")
    if arguments and arguments[0].endswith(".py"):
        yield from _missing_file(("command",), arguments[0], root)
    if command.config:
        yield from _missing_file(("command", "config"), command.config, root)
    if not command.metrics:
        return
    if command.pattern:
        yield Problem(("command", "pattern"), "is for the output, but `metrics` is set", "remove one of them")
    if command.metric_files and command.metric_files.tensorboard and not importlib.util.find_spec("tensorboard"):
        yield Problem(("command", "metrics"), "needs TensorBoard's reader", "install 'tunekit-ray[tensorboard]'")


def _is_a_program(word: str, root: Path) -> bool:
    """Tell whether a command's first word can be run. A path starts at `root`, and a bare name is sought on PATH."""
    if word in OWN_PYTHON:
        return True
    if "/" in word:
        return bool(shutil.which(root / word))
    return bool(shutil.which(word))


def _missing_file(key: KeyPath, path: str, root: Path) -> Iterator[Problem]:
    """Yield a problem for this key if there is no file at the path."""
    if not (root / path).is_file():
        yield Problem(key, f"there is no {path} in {root}", "paths start at the file's folder")


# Placeholders and files


def placement_problems(command: Command, experiment: Experiment) -> Iterator[Problem]:
    """Yield the problems of the command's placeholders, its file of metrics and its config file.

    If the space's values cannot be laid over the config file, that raises `InputError`.
    """
    configs = plain(experiment.search_space.corners(), is_strict=False)
    yield from _unknown_placeholders(command, experiment.axis.key)
    yield from _unknown_hyperparameters(command, configs)
    if experiment.concurrency != 1 and _trials_share_their_metrics_file(command, experiment):
        fix = "let the program write into {dir}, and put that into the path; or set `concurrency: 1`"
        yield Problem(("command", "metrics"), "trials that run at once would read each other's metrics", fix)
    if not command.config:
        return
    if experiment.workdir == "project" and not any("{config}" in text for text in command.texts):
        yield Problem(("command", "config"), "is not copied under `workdir: project`", "pass the program {config}")
    for config in configs:
        laid_over(experiment.directory / command.config, config)


def _unknown_placeholders(command: Command, length_key: str) -> Iterator[Problem]:
    """Yield a problem for each `{name}` that would not be filled in. `length_key` is `epochs` or `steps`."""
    known = ["config", "dir", "seed", "trial", "repeat", length_key]
    listed = ", ".join(f"{{{name}}}" for name in [*known, "config.NAME"])
    # A word with a space, or one after `-c`, is a script or JSON, which has braces of its own.
    words = [word for flag, word in pairwise(["", *command.texts, *command.resume]) if flag != "-c" and " " not in word]
    if command.metric_files:
        words.append(command.metric_files.place.path)
    for name in dict.fromkeys(placeholders_in(words)):
        if name not in known and not name.startswith(("config.", "{")):
            fix = f"use one of {listed}; or write {{{{{name}}}}} to pass it to the program as it is"
            yield Problem(("command",), f"{{{name}}} is not a known placeholder", fix)


def _unknown_hyperparameters(command: Command, configs: Sequence[Mapping[str, Any]]) -> Iterator[Problem]:
    """Yield a problem for each `{config.NAME}` whose name none of these sample configs has."""
    for name in command.placed:
        if all(value_at(config, name, _ABSENT) is _ABSENT for config in configs):
            known = [key for config in configs for key in flatten(config)]
            yield Problem(("command",), f"{{config.{name}}} is not in the space", suggest(name, known))


def _trials_share_their_metrics_file(command: Command, experiment: Experiment) -> bool:
    """Tell whether all trials write their metrics to one path that lies outside their own working folders."""
    if not command.metric_files:
        return False
    path = command.metric_files.place.path
    if "{dir}" in path or "{trial}" in path:
        return False
    is_in_a_shared_folder = any(Path(path).is_relative_to(shared) for shared in experiment.shared)
    return is_in_a_shared_folder or experiment.workdir == "project" or path.startswith(("/", "~"))


# Appended values


def argument_problems(command: Command, experiment: Experiment) -> Iterator[ArgumentProblem]:
    """Yield a problem for each appended value that the program may misread, going by its source."""
    source = ProgramSource(command.run, experiment.directory)
    appended = [command.appended(config) for config in plain(experiment.search_space.corners())]
    has_a_text = bool(_names_where(appended, lambda value: isinstance(value, str)))
    if command.used_style == "k=v" and has_a_text and source.imports("hydra"):
        problem = Problem(("command",), "Hydra may split or convert a text that is not quoted", "set `style: hydra`")
        yield ArgumentProblem(problem, is_refused=False)
    if command.used_style not in ("--k=v", "--k v"):
        return
    for name in _names_where(appended, lambda value: value is False):
        yield from _problems_with_false(name, command, source.declaration_of(name))
    for name in _names_where(appended, lambda value: value is None):
        yield from _problems_with_null(name, command, source.declaration_of(name))


def _names_where(configs: Sequence[Mapping[str, Any]], test: Callable[[Any], bool]) -> list[str]:
    """Return each name whose value passes the test in any of the configs, once."""
    names: list[str] = []
    for config in configs:
        names += [name for name, value in config.items() if test(value)]
    return list(dict.fromkeys(names))


def _problems_with_false(name: str, command: Command, declaration: Declaration | None) -> Iterator[ArgumentProblem]:
    """Yield a problem if the program may take this option for true, although the config has it false."""
    keywords = declaration or {}
    if keywords.get("type") == "bool" and command.false_flags != "empty":
        message = f"the program declares --{name} with type=bool, for which any text is True and a bare flag an error"
        yield _lost_value(name, command, message, "set `false_flags: empty` in `command`", is_certain=True)
        return
    if command.false_flags != "omit":
        return
    fix = f"set `false_flags` in `command`: `value` passes false, `python` False, and `no` passes --no-{name}"
    if keywords.get("default") == "True" or keywords.get("action") == "'store_false'":
        message = f"false is left out of the command line, but the program's default for --{name} is True"
        yield _lost_value(name, command, message, fix, is_certain=True)
    elif declaration is None or keywords.get("default", "False") not in ("False", "None", "0"):
        message = "false is left out of the command line, so the program may use a default of True"
        yield _lost_value(name, command, message, f"{fix}; `omit` if leaving it out is right", is_certain=False)


def _problems_with_null(name: str, command: Command, declaration: Declaration | None) -> Iterator[ArgumentProblem]:
    """Yield a problem if a null is left out of the command line, and the program's default may be something else."""
    if command.false_flags == "python":
        return  # That passes `None` on.
    is_certain = False
    if declaration is not None:
        default = declaration.get("default", "None")
        if default == "None":
            return
        is_certain = bool(_LITERAL_DEFAULT.fullmatch(default))
    message = "null is left out of the command line, so the program uses its own default"
    fix = "give that value instead, or set `false_flags`: `python` passes None; `omit` suits a default of None"
    yield _lost_value(name, command, message, fix, is_certain)


def _lost_value(name: str, command: Command, message: str, fix: str, is_certain: bool) -> ArgumentProblem:
    """Return the problem of a false or a null that may not arrive.

    A certain loss is refused. A mere suspicion is refused too, until the user has answered it by setting `false_flags`.
    """
    is_answered = "false_flags" in command.model_fields_set
    return ArgumentProblem(Problem(("space", *name.split(".")), message, fix), is_certain or not is_answered)
