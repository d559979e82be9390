"""Write a change to an experiment so that its user can paste it.

An experiment file gets YAML, the command gets `--set`, Python gets keywords, and an Optuna objective gets a call of
`trial.suggest_*`. Each snippet is in backticks, which the report turns into a code span.
"""

import json
import re
import shlex
from typing import Any

from tunekit.basics import spelling
from tunekit.basics.values import label
from tunekit.experiment.settings import sections
from tunekit.model.search_record import SearchRecord

_NEEDS_NO_QUOTES_IN_YAML = re.compile(r"(?!(true|false|null|yes|no|on|off)$)[a-z][\w.]*", re.IGNORECASE)


def setting_snippet(record: SearchRecord, key: str, value: Any) -> str:
    """Return what sets a dotted key: `--set epochs=24` for the command, and otherwise `epochs=24`."""
    if _has_a_file(record) and not spelling.is_for_python():
        assignment = f"{key}={_written(value, in_yaml=True)}"
        return f"`--set {shlex.quote(assignment)}`"
    section, _, option = key.partition(".")
    if option:  # A keyword argument replaces the whole section, so it must repeat the user's other options.
        value = _options_that_were_set(record, section) | {option: value}
    return f"`{section}={_written(value, in_yaml=False)}`"


def range_snippet(record: SearchRecord, name: str, kind: str, values: list[Any]) -> str:
    """Return what gives a hyperparameter new bounds or choices, while it keeps its `step` and its `when`."""
    old_form = record.searched.get(name, {})
    form: dict[str, Any] = {kind: values}
    if "step" in old_form:
        form["step"] = old_form["step"]
    if name in record.suggested:
        return _suggest_call(name, kind, form)
    if old_form.get("when"):
        form["when"] = {other: _condition_as_written(draws) for other, draws in old_form["when"].items()}
    return space_snippet(record, name, form)


def space_snippet(record: SearchRecord, name: str, value: Any) -> str:
    """Return what sets one entry of the space. For a nested entry, it also says where that goes."""
    # A key may have a dot in its own name. Then it is at the top of the configs.
    is_nested = "." in name and not any(name in trial.config for trial in record.own_trials)
    if not is_nested:
        in_yaml = _has_a_file(record)
        return f"`{_written(name, in_yaml)}: {_written(value, in_yaml)}`"
    if _has_a_file(record) and spelling.is_for_python():
        section, _, last = name.rpartition(".")
        return f"`{_written(last, in_yaml=True)}: {_written(value, in_yaml=True)}` under space.{section}"
    if _has_a_file(record):
        return setting_snippet(record, f"space.{name}", value)
    subscripts = "".join(map(_subscript, name.split(".")))
    return f"`space{subscripts} = {_written(value, in_yaml=False)}`"


def _has_a_file(record: SearchRecord) -> bool:
    """Tell whether the experiment came from a YAML file, and not from keyword arguments in Python."""
    return bool(record.experiment.get("source", {}).get("file"))


def _options_that_were_set(record: SearchRecord, section: str) -> dict[str, Any]:
    """Return the options of a section, such as `scheduler`, that differ from their defaults.

    A snippet that replaces the section must repeat them, or pasting it would undo them.
    """
    defaults = sections()[section]()
    return {name: value for name, value in record.experiment[section].items() if value != getattr(defaults, name)}


def _suggest_call(name: str, kind: str, form: dict[str, Any]) -> str:
    """Return the call with which an Optuna objective asks for a hyperparameter of this form."""
    if kind == "choice":
        method, positional = "suggest_categorical", [name, form[kind]]
    elif kind.endswith("int"):
        method, positional = "suggest_int", [name, *form[kind]]
    else:
        method, positional = "suggest_float", [name, *form[kind]]
    arguments = [_written(argument, in_yaml=False) for argument in positional]
    if "step" in form:
        arguments.append(f"step={form['step']}")
    if "log" in kind:
        arguments.append("log=True")
    return f"`trial.{method}({', '.join(arguments)})`"


def _condition_as_written(draws: list[Any]) -> Any:
    """Turn the recorded draws of a `when` back into what a user writes, which is one value or a list of several."""
    values = [_value_of_a_draw(draw) for draw in draws]
    return values if len(values) > 1 else values[0]


def _value_of_a_draw(draw: Any) -> Any:
    """Decode the draw of a choice, which is its value as JSON. One with a suffix like `#2` is no JSON, and stays."""
    if isinstance(draw, str) and "#" not in draw[-4:]:
        return json.loads(draw)
    return draw


def _subscript(key: str) -> str:
    """Return one part of a dotted name as Python indexes by it: `[0]` for a list, and `["lr"]` for a dict."""
    return f"[{key}]" if key.isdigit() else f"[{label(key)}]"


def _written(value: Any, in_yaml: bool) -> str:
    """Return the value on one line, as YAML or as Python. Floats are rounded to four digits.

    The advice's numbers are estimates, and more digits would only make a snippet harder to read.
    """
    if isinstance(value, dict):
        entries = (f"{_written(key, in_yaml)}: {_written(item, in_yaml)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_written(item, in_yaml) for item in value) + "]"
    if isinstance(value, float):
        return repr(float(f"{value:.4g}"))
    if isinstance(value, str):
        is_bare = in_yaml and _NEEDS_NO_QUOTES_IN_YAML.fullmatch(value)
        return value if is_bare else label(value)
    return label(value) if in_yaml else repr(value)  # Of `True`, JSON makes the `true` that YAML has too.
