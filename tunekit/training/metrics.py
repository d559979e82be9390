"""Turn whatever was reported into names and numbers."""

import numbers
from collections.abc import Mapping
from typing import Any

from tunekit.basics.values import flatten, plain, printable


def split_metrics(reported: Mapping[Any, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the numbers, and the other values in a plain form. Nested names are joined by a slash, as in Ray Tune.

    Only numbers are recorded as metrics. The others serve to explain a mistake, and go to a user's own Tuner.
    """
    metrics, others = {}, {}
    for name, value in flatten(reported, "/").items():
        number = _as_number(value)
        if number is not None:
            metrics[printable(name)] = number
        elif not _is_empty(value):
            others[printable(name)] = _as_plain_value(value)
    return metrics, others


def _as_number(value: Any) -> float | None:
    """Return a number, or a tensor or array of one element, as a float. Return `None` for anything else.

    `item` raises for an array of several elements, with an error that differs from library to library.
    """
    try:
        if hasattr(value, "item"):
            value = value.item()
        if not isinstance(value, numbers.Real):
            return None
        return float(value)
    except (ValueError, RuntimeError, TypeError, OverflowError):
        return None


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, Mapping) and not value)


def _as_plain_value(value: Any) -> Any:
    """Return a reported value that is no number in a form that is small, and safe to send to the supervisor.

    It is quoted in errors, as when the objective is no number, and passed on in the results of a user's own Tuner. An
    array may be huge, so only its shape is given.
    """
    is_text = isinstance(value, str | bytes)  # NumPy's strings have a shape too.
    if hasattr(value, "shape") and not is_text:
        return f"an array of shape {tuple(value.shape)}"
    return plain(value)
