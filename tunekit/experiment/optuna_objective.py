"""Recognise an Optuna objective by its arguments, without running it.

An objective takes a `trial` and defines its space as it runs. Other training code takes a config.
"""

import ast
import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Any

from tunekit.experiment.trainable import Reference

_NAMES_OF_A_CONFIG = re.compile(r"_.*|c|hp|.*(conf(ig)?|cfg|params?|parameters|args|options|settings)")
_ASSUMED_IF_HIDDEN = ["trial"]
"""A function whose arguments cannot be seen is taken for an objective."""


def is_objective(trainable: Any, root: Path | None = None) -> bool:
    """Tell whether the code of a search without a space is an Optuna objective.

    It is one if it needs exactly one argument, and that is not named like a config.
    """
    if isinstance(trainable, str):
        names = _required_arguments_in_source(Reference.parse(trainable), root or Path())
    elif callable(trainable) and not inspect.isclass(trainable):
        names = _required_arguments(trainable)
    else:
        return False
    return len(names) == 1 and not _NAMES_OF_A_CONFIG.fullmatch(names[0])


def _required_arguments(function: Callable[..., Any]) -> list[str]:
    """Return the names of the function's arguments that have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []  # It is built in, and has no signature.
    named = [each for each in parameters if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is Parameter.empty]
    if not required and any(each.kind is Parameter.VAR_POSITIONAL for each in parameters):
        return _ASSUMED_IF_HIDDEN  # A decorator's wrapper takes `*args`.
    return required


def _required_arguments_in_source(reference: Reference, root: Path) -> list[str]:
    """Return the names of a named function's arguments that have no default. Its file is read, and not run."""
    is_named_like_a_class = reference.name[:1].isupper()
    if not reference.home or is_named_like_a_class:
        return []
    file = reference.home if reference.is_file else f"{reference.home.replace('.', '/')}.py"
    try:
        statements = ast.parse((root / file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []  # It is installed elsewhere, or validation will report the error.
    for node in reversed(statements):  # Of several definitions, the last one holds.
        if isinstance(node, ast.FunctionDef) and node.name == reference.name:
            return _required_arguments_of_a_def(node)
    return _ASSUMED_IF_HIDDEN  # The name is imported or assigned.


def _required_arguments_of_a_def(function: ast.FunctionDef) -> list[str]:
    """Return the names of the arguments without a default. A decorator is assumed to fill in any after `trial`."""
    arguments, defaults = function.args.args, function.args.defaults
    required = [argument.arg for argument in arguments[: len(arguments) - len(defaults)]]
    if function.decorator_list and required[:1] == ["trial"]:
        return ["trial"]
    return required
