"""Choose which hyperparameters a view shows if they do not all fit, and under which names."""

from collections.abc import Collection

from tunekit.analysis.searched import searched_names
from tunekit.model.search_record import SearchRecord

_LONGEST_WHOLE_NAME = 24


def chosen_names(record: SearchRecord, most: int) -> list[str]:
    """Return all hyperparameters in the space's order if there are at most `most`, and else those that matter most."""
    names = searched_names(record)
    if len(names) <= most:
        return names
    return by_importance(record)[:most]


def by_importance(record: SearchRecord) -> list[str]:
    """Return all hyperparameters, the most important first. Those with no known importance keep the space's order.

    Tables and plots have room for only a few, and take them from the front of this list.
    """
    # This imports NumPy, which the views of a search with few hyperparameters can do without.
    from tunekit.analysis.importances import importances_of

    return list(dict.fromkeys([*importances_of(record).shares, *searched_names(record)]))


def short_names(names: Collection[str]) -> dict[str, str]:
    """Return a label for each dotted name. A long name loses as many of its first parts as still leaves it distinct."""
    return {name: _shortened(name, names) for name in names}


def _shortened(name: str, names: Collection[str]) -> str:
    """Return the shortest tail of a long name with which no other name ends. It must not begin with a list's index.

    A name such as `model.encoder.attention.dropout` would crowd a column or an axis, and its end says the most.
    """
    if len(name) <= _LONGEST_WHOLE_NAME:
        return name
    parts = name.split(".")
    for length in range(1, len(parts)):
        tail = ".".join(parts[-length:])
        names_with_this_tail = sum(f".{other}".endswith(f".{tail}") for other in names)
        if names_with_this_tail == 1 and not tail[:1].isdigit():
            return tail
    return name
