"""Recognise a range that is written as for W&B, Ax, NNI or Hydra, and say how tunekit would spell it.

To tunekit such a range would be a constant, and nothing would be searched. So it is refused, with the right spelling.
"""

import re
from collections.abc import Mapping
from typing import Any

from tunekit.basics.range_forms import range_kind
from tunekit.importers.wandb_sweep import form_of

_CALL = re.compile(
    r"(?P<log>tag\(log, *)?(?P<function>choice|range|interval|(?:log|q)?uniform|randint)\((?P<arguments>.*?)\)\)?"
)
_KINDS_BY_FUNCTION = {"interval": "uniform", "quniform": "uniform", "range": "int", "randint": "int"}
_KEYS_OF_WANDB = {"distribution", "min", "max", "q", "mu", "sigma", "a", "b"}
_KEYS_OF_A_KIND = ("distribution", "type", "_type", "parameter_type", "value_type", "scaling", "scale")
_KEYS_OF_OPTIONS = {*_KEYS_OF_A_KIND, "name", "log", "log_scale", "q", "step", "is_ordered", "probabilities"}
_KEYS_OF_ENDS = (("min", "max"), ("low", "high"), ("lower", "upper"), ("min_value", "max_value"))


def own_spelling(value: Any) -> str | None:
    """Return tunekit's spelling of a range that is written as for another tool, or `None` if the value is no range."""
    if isinstance(value, str):
        return _spelling_of_a_call(value)
    if isinstance(value, Mapping):
        return _spelling_of_a_wandb_parameter(value) or _spelling_of_a_mapping(value)
    return None


def _spelling_of_a_call(text: str) -> str | None:
    """Return the spelling for a text like Hydra's `choice(a, b)` or `tag(log, interval(0.1, 1))`."""
    call = _CALL.fullmatch(text.strip())
    if not call:
        return None
    kind = _KINDS_BY_FUNCTION.get(call["function"], call["function"])
    if call["log"]:
        kind = f"log{kind}"
    arguments = [argument.strip() for argument in call["arguments"].split(",")]
    if kind == "choice" or len(arguments) < 2:
        return f"{{{kind}: [{call['arguments']}]}}"
    low, high, *step = arguments
    if kind.endswith("int") and re.fullmatch(r"-?\d+", high):
        high = str(int(high) - 1)  # `range` and `randint` leave out their upper end, and tunekit does not.
    return _spelling_of_a_range(kind, f"[{low}, {high}]", next(iter(step), None))


def _spelling_of_a_range(kind: str, ends: str, step: object) -> str:
    return f"{{{kind}: {ends}, step: {step}}}" if step else f"{{{kind}: {ends}}}"


def _spelling_of_a_wandb_parameter(value: Mapping[Any, Any]) -> str | None:
    """Return the spelling for a mapping like `{distribution: log_uniform, ...}`, by converting it as a sweep."""
    if "distribution" not in value or not value.keys() <= _KEYS_OF_WANDB:
        return None
    if form := form_of(value):
        return repr(form).replace("'", "")
    return None


def _spelling_of_a_mapping(value: Mapping[Any, Any]) -> str | None:
    """Return the spelling for a mapping that has only options and either choices or the two ends of a range."""
    kind = " ".join(str(value.get(key, "")) for key in _KEYS_OF_A_KIND).lower().strip()
    content = {key: item for key, item in value.items() if key not in _KEYS_OF_OPTIONS}
    listed = _listed_numbers_or_choices(content)
    if listed is None:
        return None
    is_named_like_choices = content.keys() <= {"values", "choices"}
    has_its_own_list = len(content) == 1
    if is_named_like_choices or (has_its_own_list and "choice" in kind):
        return f"{{choice: {listed}}}"
    return _spelling_of_ends(listed, kind, value)


def _listed_numbers_or_choices(content: dict[Any, Any]) -> list[Any] | None:
    """Return the list under a lone key like `values` or `bounds`, or the values of a pair like `min` and `max`."""
    for key in ("values", "choices", "bounds", "_value"):
        if content.keys() == {key} and isinstance(content[key], list):
            return list(content[key])
    for low, high in _KEYS_OF_ENDS:
        if content.keys() == {low, high}:
            return [content[low], content[high]]
    return None


def _spelling_of_ends(ends: list[Any], kind: str, options: Mapping[Any, Any]) -> str | None:
    """Return the spelling for a range between two numbers.

    If it names no kind, integer ends make it a range of those.
    """
    types = set(map(type, ends))
    if not types or not types <= {int, float}:
        return None
    if kind == "normal":
        return f"{{normal: {ends[:2]}}}"
    if kind == "randint" and len(ends) == 2:
        ends = [ends[0], ends[1] - 1]  # NNI leaves out the upper end.
    is_log = bool("log" in kind or options.get("log") or options.get("log_scale"))
    is_whole = "int" in kind or (not kind and types == {int})
    return _spelling_of_a_range(range_kind(is_whole, is_log), str(ends[:2]), options.get("step") or options.get("q"))
