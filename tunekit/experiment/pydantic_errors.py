"""Put pydantic's validation errors into the user's terms, each with a fix."""

from dataclasses import replace

from pydantic_core import ErrorDetails

from tunekit.basics.errors import InputError, KeyPath, Problem, suggest
from tunekit.experiment.command import Command, MetricFiles
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import Bounds, Section, Workers, sections

_FIXES_FOR_MISSING_KEYS = {
    "metric": "name the reported metric to optimize, like `metric: val_loss`",
    "mode": "add `mode: min` if lower is better, or `mode: max`",
}
_KEYS_OF_OTHER_TOOLS = {
    "max_steps": "steps",
    "max_epochs": "epochs",
    "num_samples": "trials",
    "n_trials": "trials",
    "param_space": "space",
    "direction": "mode",
    "grace_period": "grace",
    "reduction_factor": "reduction",
}
_TYPES_IN_WORDS = {
    "int": "a whole number",
    "float": "a number, with a dot for decimals",
    "finite": "a finite number",
    "string": "text, in quotes if need be",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "list": "a list",
}
"""The expected type, by the first word of an error's kind, such as `int_parsing`."""


def as_problem(error: ErrorDetails) -> Problem:
    """Return one of pydantic's errors as a problem with a fix."""
    key, kind, value = error["loc"], error["type"], error["input"]
    if kind == "missing":
        return Problem(key, "is missing", _FIXES_FOR_MISSING_KEYS.get(str(key[-1]), "add it"))
    if kind in ("extra_forbidden", "invalid_key"):
        return Problem(key, "is not a known key", _fix_for_an_unknown_key(key))
    if kind == "value_error":
        return _raised_by_a_validator(error["ctx"]["error"], key)
    shown = repr(value)[:80]
    if kind == "literal_error":
        # pydantic lists the allowed words only in a sentence, like "'min' or 'max'".
        allowed = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return Problem(key, f"{shown} is not known", suggest(str(value), allowed))
    expected_type, _, _ = kind.partition("_")
    if expected_type in _TYPES_IN_WORDS and not kind.endswith(("too_short", "too_long")):
        return Problem(key, f"{shown} does not fit here", f"write {_TYPES_IN_WORDS[expected_type]}")
    return Problem(key, f"{shown} is out of range", error["msg"].replace("Input", "it", 1))


def _raised_by_a_validator(error: Exception, key: KeyPath) -> Problem:
    """Return the error of one of tunekit's own validators, with the key, which the validator does not know."""
    if isinstance(error, InputError):
        return replace(error.problems[0], key=key)
    return Problem(key, str(error))


def _fix_for_an_unknown_key(key: KeyPath) -> str:
    """Return a fix for a key that may be another tool's word, stand in the wrong section, or be misspelt."""
    word, known = str(key[-1]), _section_around(key).model_fields
    if _KEYS_OF_OTHER_TOOLS.get(word) in known:
        return f"did you mean `{_KEYS_OF_OTHER_TOOLS[word]}`?"
    if word in Experiment.model_fields:
        return "move it to the top level"
    for name, section in sections().items():
        if word in section.model_fields:
            return f"move it under `{name}`"
    return suggest(word, known)


def _section_around(key: KeyPath) -> type[Section]:
    """Return the section in which this key was written. For a top-level key, that is the experiment itself."""
    match key:
        case [_]:
            return Experiment
        case ["command", _]:
            return Command
        case ["command", *_]:
            return MetricFiles
        case ["ray", "workers", _]:
            return Workers
        case ["constraints", *_]:
            return Bounds
    return sections().get(str(key[0]), Experiment)
