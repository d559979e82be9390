"""Suggest the nearest key when the training code asks its config for one that it lacks."""

import ast
import linecache
import traceback
from typing import Any

from tunekit.spec.errors import suggest
from tunekit.training.protocol import Explanation
from tunekit.watchdog.diagnoses import Diagnosis


def explain(error: KeyError, config: dict[str, Any]) -> None:
    """Add a fix to the error, if the line that raised it looks its key up in the config or a part of it."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # The file has been edited since it was imported.
        return
    names = {**frame.f_globals, **frame.f_locals}
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and node.end_lineno == line:
            mapping, key = _value_of(node.value, names), _value_of(node.slice, names)
            if isinstance(key, str) and error.args == (key,) and _is_part(mapping, config) and key not in mapping:
                fix = f"This trial's config has no `{key}`: {suggest(key, map(str, mapping))}"[:500]
                Explanation(Diagnosis(fix)).on(error).add_note(fix)
                return


def _value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """The value of an expression like `self.config["model"]`, or `None` if finding it would run code."""
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return names.get(node.id)
        case ast.Attribute():
            return getattr(_value_of(node.value, names), "__dict__", {}).get(node.attr)
        case ast.Subscript(slice=ast.Constant(key)) if type(owner := _value_of(node.value, names)) is dict:
            return owner.get(key)
    return None


def _is_part(value: Any, config: Any) -> bool:
    return type(config) is dict and (value is config or any(_is_part(value, part) for part in config.values()))
