"""Turn users' names of metrics, params and tags into names that MLflow accepts, without letting two of them collide."""

import re
from dataclasses import dataclass, field
from decimal import Decimal

from tunekit.basics.values import label

_LONGEST = 240
_FITS_ANY_COLUMN = 8


def param_text(value: object) -> str:
    """Return a config's value as a param. A float has no exponent, as MLflow would cut 8.391e-05 to "8.39…"."""
    if isinstance(value, list | dict):
        return label(value)
    if isinstance(value, float) and len(repr(value)) > _FITS_ANY_COLUMN:
        return f"{Decimal(repr(value)):f}"
    return str(value)


class Names:
    """Map each name to a legal one that no other name has. The same order of calls gives the same names."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, name: str) -> str:
        """Return MLflow's name for this one. It is remembered, so that all values of a metric go to one series."""
        if name not in self._given:
            self._given[name] = self._first_free(_legal(name))
            self._taken.add(self._given[name])
        return self._given[name]

    def _first_free(self, legal: str) -> str:
        """Return the name itself if no other has been given it, and otherwise the name with `_2`, `_3` and so on.

        Two names such as `acc(1)` and `acc[1]` have the same legal form, and their values must not mix.
        """
        candidate = legal
        suffix = 1
        while candidate in self._taken:
            suffix += 1
            candidate = f"{legal}_{suffix}"
        return candidate


@dataclass
class NameTables:
    """The names that one search has given out. A metric, a param and a tag may have the same name."""

    metrics: Names = field(default_factory=Names)
    params: Names = field(default_factory=Names)
    tags: Names = field(default_factory=Names)


def _legal(name: str) -> str:
    """Return the name with only the characters that MLflow accepts, and short enough to take a suffix."""
    name = name.replace("@", "_at_").replace("%", "pct")
    name = re.sub(r"[^\w.\-/: ]", "_", name)
    # Mending a path can lengthen it, and cutting it can spoil its end. So it is mended before the cut and after it.
    return _as_a_normal_path(_as_a_normal_path(name)[:_LONGEST])


def _as_a_normal_path(name: str) -> str:
    """Replace each part that is empty or `.`, and any leading `..`. MLflow refuses a name that is no normal path."""
    parts = [re.sub(r"^\.\.|^\.$", "_", part) or "_" for part in name.split("/")]
    return "/".join(parts)
