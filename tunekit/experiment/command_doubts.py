"""Where a program would not get the value that is recorded, as far as its source shows without running it."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunekit.basics.errors import Problem, suggest
from tunekit.basics.values import flatten, plain, value_at
from tunekit.experiment.command import Command
from tunekit.experiment.config_file import laid_over
from tunekit.experiment.experiment import Experiment

_ABSENT = object()


def placement_problems(experiment: Experiment, configs: Sequence[Mapping[str, Any]]) -> Iterator[Problem]:
    command, is_private = experiment.command, experiment.workdir != "project"
    assert command
    yield from command.unknown_placeholders(experiment.axis.key)
    for name in command.placed:
        if all(value_at(config, name, _ABSENT) is _ABSENT for config in configs):
            known = [key for config in configs for key in flatten(config)]
            yield Problem(("command",), f"{{config.{name}}} is not in the space", suggest(name, known))
    if (
        command.metrics
        and experiment.concurrency != 1
        and not re.search("{(dir|trial)}", path := command.metrics.place[1])
    ):
        is_shared = any(Path(path).is_relative_to(shared) for shared in experiment.shared)
        if is_shared or not is_private or path.startswith(("/", "~")):
            fix = "let the program write into {dir}, and put that into the path; or set `concurrency: 1`"
            yield Problem(("command", "metrics"), "trials that run at once would read each other's metrics", fix)
    if command.config:
        if not is_private and not any("{config}" in text for text in command.texts):
            yield Problem(("command", "config"), "is not copied under `workdir: project`", "pass the program {config}")
        for config in configs:
            laid_over(experiment.directory / command.config, config)


def argument_doubts(experiment: Experiment) -> Iterator[tuple[Problem, bool]]:
    """Each with whether it is refused. A doubt of a false or a null is, until the experiment has set `false_flags`."""
    command, configs, root = experiment.command, plain(experiment.search_space.corners()), experiment.directory
    assert command
    values = [item for config in configs for item in command.appended(config).items()]
    modules = _modules(command, root)
    uses_hydra = any("hydra" in _imported(module) for module in modules)
    if command.used_style == "k=v" and uses_hydra and any(isinstance(v, str) for _, v in values):
        yield Problem(("command",), "Hydra may split or convert a text that is not quoted", "set `style: hydra`"), False
    if not command.used_style.startswith("--"):
        return
    is_unanswered = "false_flags" not in command.model_fields_set
    for name in dict.fromkeys(name for name, value in values if value is False):
        if doubt := _doubt_of_false(name, command.false_flags, _declaration(name, modules)):
            yield Problem(("space", *name.split(".")), *doubt[:2]), doubt[2] or is_unanswered
    for name in dict.fromkeys(name for name, value in values if value is None and command.false_flags != "python"):
        options = _declaration(name, modules)
        if options is None or options.get("default", "None") != "None":
            message = "null is left out of the command line, so the program uses its own default"
            fix = "give that value instead, or set `false_flags`: `python` passes None; `omit` suits a default of None"
            is_sure = _is_a_literal((options or {}).get("default"))
            yield Problem(("space", *name.split(".")), message, fix), is_sure or is_unanswered


def _is_a_literal(source: str | None) -> bool:
    return bool(source and re.fullmatch(r"True|[-\d.e]+|'.+'", source))


def _doubt_of_false(name: str, false_flags: str, options: dict[str, str] | None) -> tuple[str, str, bool] | None:
    known = options or {}
    if known.get("type") == "bool" and false_flags != "empty":
        message = f"the program declares --{name} with type=bool, for which any text is True and a bare flag an error"
        return message, "set `false_flags: empty` in `command`", True
    if false_flags != "omit":
        return None
    fix = "set `false_flags` in `command`: `value` passes false, `python` False, and `no` passes --no-" + name
    if known.get("default") == "True" or known.get("action") == "'store_false'":
        return f"false is left out of the command line, but the program's default for --{name} is True", fix, True
    if options is None or known.get("default", "False") not in ("False", "None", "0"):
        message = "false is left out of the command line, so the program may use a default of True"
        return message, f"{fix}; `omit` if leaving it out is right", False
    return None


def _declaration(name: str, modules: Sequence[ast.Module]) -> dict[str, str] | None:
    """The keywords of a call like `add_argument("--name", ...)`, `option(...)` or `DEFINE_boolean("name", True)`.

    Failing that, the default of a dataclass's field of that name, as for tyro and Hugging Face.
    """
    for call in (node for module in modules for node in ast.walk(module) if isinstance(node, ast.Call)):
        words = [ast.unparse(argument).strip("'") for argument in call.args if isinstance(argument, ast.Constant)]
        options = {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}
        if f"--{name}" in words and ast.unparse(call.func).endswith(("add_argument", "option")):
            return options
        if words[:1] == [name] and "DEFINE_" in ast.unparse(call.func):
            return dict(zip(["default"], words[1:], strict=False)) | options
    classes = (node for module in modules for node in ast.walk(module) if isinstance(node, ast.ClassDef))
    for field in (each for kind in classes for each in kind.body if isinstance(each, ast.AnnAssign)):
        if ast.unparse(field.target) == name.replace("-", "_") and field.value:
            keywords = {str(each.arg): ast.unparse(each.value) for each in getattr(field.value, "keywords", [])}
            return {"default": keywords.get("default", ast.unparse(field.value))}
    return None


def _modules(command: Command, root: Path) -> list[ast.Module]:
    """The script, and then the files beside it that it imports, where its options may be."""
    paths = [root / word for word in command.run if word.endswith(".py")][:1]
    modules = []
    for path in paths:
        try:
            modules.append(ast.parse(path.read_bytes()))
        except (OSError, SyntaxError, ValueError):
            continue  # It is a library, or is written for another Python.
        if len(modules) == 1:
            paths += [path.parent / f"{name.replace('.', '/')}.py" for name in _imported(modules[0])]
    return modules


def _imported(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
