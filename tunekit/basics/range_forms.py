"""Write a numeric range in the form that an experiment file has, such as `{loguniform: [0.001, 0.1]}`."""

from typing import Any

_KINDS_BY_INTEGER_AND_LOG = {
    (False, False): "uniform",
    (False, True): "loguniform",
    (True, False): "int",
    (True, True): "logint",
}


def range_kind(integer: bool, log: bool) -> str:
    return _KINDS_BY_INTEGER_AND_LOG[bool(integer), bool(log)]


def range_form(low: float, high: float, integer: bool, log: bool, step: float | None = None) -> dict[str, Any]:
    """Return the range as an experiment file has it. The key `step` is only there if the range has one.

    Ranges of Ray's, Optuna's and W&B's are translated with this, and a space describes its own with it.
    """
    form: dict[str, Any] = {range_kind(integer, log): [low, high]}
    if step:
        form["step"] = step
    return form
