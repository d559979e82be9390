"""Turn whatever was reported into names and numbers."""

import numbers
from collections.abc import Mapping
from typing import Any

from tunekit.basics.values import flatten, plain, printable


def split_metrics(reported: Mapping[Any, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the numbers, and the other values in a plain form. Nested names are joined by a slash, as in Ray Tune."""
    metrics, others = {}, {}
    for name, value in flatten(reported, "/").items():
        number = _as_number(value)
        if number is not None:
            metrics[printable(name)] = number
        elif not _is_empty(value):
            others[printable(name)] = _as_recorded(value)
    return metrics, others


def _as_number(value: Any) -> float | None:
    """Return a number, or a tensor or array of one element, as a float. Return `None` for anything else."""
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


def _as_recorded(value: Any) -> Any:
    """Return a plain value for the journal. Of a tensor or an array, only the shape is recorded."""
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return plain(value)
