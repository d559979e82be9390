"""Turn whatever was reported into names and numbers."""

import numbers
from collections.abc import Mapping
from typing import Any

from tunekit.basics.values import flatten, plain, printable


def split_metrics(reported: Mapping[Any, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """The numbers, and the rest as plain values. Nested names are joined by a slash, as in Ray Tune."""
    metrics, others = {}, {}
    for name, value in flatten(reported, "/").items():
        number = _as_number(value)
        if number is not None:
            metrics[printable(name)] = number
        elif value is not None and not (isinstance(value, Mapping) and not value):
            is_array = hasattr(value, "shape")
            others[printable(name)] = f"an array of shape {tuple(value.shape)}" if is_array else plain(value)
    return metrics, others


def _as_number(value: Any) -> float | None:
    try:
        if hasattr(value, "item"):
            value = value.item()
        return float(value) if isinstance(value, numbers.Real) else None
    except (ValueError, RuntimeError, TypeError, OverflowError):
        return None  # More than one element; it is listed among the other values.
