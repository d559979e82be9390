"""Recognise an Optuna objective by its arguments, without running it."""

import ast
import inspect
import re
from pathlib import Path
from typing import Any

from tunekit.experiment.trainable import Reference

_NAMES_OF_A_CONFIG = re.compile(r"_.*|c|hp|.*(conf(ig)?|cfg|params?|parameters|args|options|settings)")


def is_objective(trainable: Any, root: Path | None = None) -> bool:
    """For a search without a space: whether the code takes one argument, which is not named like a config.

    Named code is read, and not run. It is taken for an objective unless its `def` or `class` shows otherwise.
    """
    if isinstance(trainable, str):
        names = _parameters_in_source(Reference.parse(trainable), root or Path())
    elif callable(trainable) and not inspect.isclass(trainable):
        try:
            parameters = inspect.signature(trainable).parameters.values()
        except ValueError:
            return False  # It is built in.
        names = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
        names = names or ["trial" for each in parameters if each.kind is each.VAR_POSITIONAL]  # A decorator's wrapper.
    else:
        return False
    return len(names) == 1 and not _NAMES_OF_A_CONFIG.fullmatch(names[0])


def _parameters_in_source(reference: Reference, root: Path) -> list[str]:
    """Those without a default."""
    if not reference.home or reference.name[:1].isupper():
        return []
    path = root / (reference.home if reference.is_file else f"{reference.home.replace('.', '/')}.py")
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []  # It is installed elsewhere, or validation reports it.
    for node in reversed(statements):
        if isinstance(node, ast.FunctionDef) and node.name == reference.name:
            needed = [each.arg for each in node.args.args[: len(node.args.args) - len(node.args.defaults)]]
            is_filled_in = node.decorator_list and needed[:1] == ["trial"]
            return needed[:1] if is_filled_in else needed
    return ["trial"]
