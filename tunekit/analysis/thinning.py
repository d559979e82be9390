"""Thin out a long list of candidates, so that an analysis stays quick on a large search."""

import math
from typing import TypeVar

T = TypeVar("T")


def thinned(items: list[T], most: int) -> list[T]:
    """Return at most `most` of the items, evenly spaced and beginning with the first."""
    stride = max(math.ceil(len(items) / most), 1)
    return items[::stride]
