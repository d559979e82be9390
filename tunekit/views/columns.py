"""Which hyperparameters a view shows if they do not all fit, and under which names."""

from collections.abc import Collection
from typing import Any

from tunekit.analysis.wording import searched_names
from tunekit.model.search_record import SearchRecord


def chosen_names(record: SearchRecord, most: int) -> list[str]:
    """All of them in the space's order, or else those that matter most."""
    names = searched_names(record)
    return names if len(names) <= most else by_importance(record)[:most]


def by_importance(record: SearchRecord) -> list[str]:
    from tunekit.analysis.importances import importances_of  # It needs NumPy, which a narrow search's views do not.

    return list(dict.fromkeys([*importances_of(record).shares, *searched_names(record)]))


def short_names(names: Collection[str]) -> dict[str, str]:
    """A long dotted name loses as many of its first parts as leaves it distinct."""

    def shortened(name: str) -> str:
        parts = name.split(".")
        tails = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        fitting = (tail for tail in tails if sum(f".{other}".endswith(f".{tail}") for other in names) == 1)
        return next((tail for tail in fitting if not tail[:1].isdigit()), name) if len(name) > 24 else name

    return {name: shortened(name) for name in names}


def range_text(form: dict[str, Any]) -> str:
    """As the experiment file would have it."""
    kind, values = next(iter(form.items()))
    listed = ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
    return f"{{{kind}: [{listed}]}}"
