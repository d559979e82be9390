"""Recognise an Optuna objective, and put together the space that it defines as it runs."""

import ast
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunekit.spec.trainable import Reference
from tunekit.spec.values import label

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


def widened(known: Mapping[str, Any] | None, form: Mapping[str, Any]) -> dict[str, Any]:
    """A form that covers both. Bounds may depend on other hyperparameters."""
    kind = next(iter(form))
    if known is None or kind not in known or known == form:
        return dict(form)
    if kind == "choice":
        return {kind: list({label(value): value for value in [*known[kind], *form[kind]]}.values())}
    lows, highs = zip(known[kind], form[kind], strict=True)
    step = form.get("step")
    is_one_grid = step and step == known.get("step") and round((lows[0] - lows[1]) / step, 9) % 1 == 0
    return {kind: [min(lows), max(highs)], **({"step": step} if is_one_grid else {})}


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
