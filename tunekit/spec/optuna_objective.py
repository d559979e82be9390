"""Recognise an Optuna objective, and put together the space that it defines as it runs."""

import ast
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunekit.spec.trainable import Reference
from tunekit.spec.values import label

_OPTUNAS_TRIAL = re.compile(r"optuna.*Trial|^\W?(Base)?Trial\W?$")


def is_objective(trainable: Any, root: Path | None = None) -> bool:
    """Whether its only parameter is named `trial`, or is annotated as Optuna's. Named code is read, and not run."""
    if isinstance(trainable, str):
        parameters = _parameters_in_source(Reference.parse(trainable), root or Path())
    elif callable(trainable) and not inspect.isclass(trainable):
        try:
            signature = inspect.signature(trainable).parameters.values()
        except ValueError:
            return False  # It is built in.
        parameters = [
            (p.name, str(p.annotation)) for p in signature if p.default is p.empty and "VAR" not in p.kind.name
        ]
    else:
        return False
    return len(parameters) == 1 and (parameters[0][0] == "trial" or bool(_OPTUNAS_TRIAL.search(parameters[0][1])))


def widened(known: Mapping[str, Any] | None, form: Mapping[str, Any]) -> dict[str, Any]:
    """A form that covers both. Bounds may depend on other hyperparameters."""
    kind = next(iter(form))
    if known is None or kind not in known or known == form:
        return dict(form)
    if kind == "choice":
        return {kind: list({label(value): value for value in [*known[kind], *form[kind]]}.values())}
    return {kind: [min(known[kind][0], form[kind][0]), max(known[kind][1], form[kind][1])]}


def _parameters_in_source(reference: Reference, root: Path) -> list[tuple[str, str]]:
    """Those without a default."""
    path = root / (reference.home if reference.is_file else f"{reference.home.replace('.', '/')}.py")
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []  # Validation reports it.
    for node in reversed(statements):
        if isinstance(node, ast.FunctionDef) and node.name == reference.name:
            needed = node.args.args[: len(node.args.args) - len(node.args.defaults)]
            return [(each.arg, ast.unparse(each.annotation) if each.annotation else "") for each in needed]
    return []
