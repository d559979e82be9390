"""Describe each hyperparameter as an axis, with its scale and every trial's value on it.

The plots, the advice and the importances all work on these axes. An axis covers every trial, including those from
before a range was edited.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tunekit.analysis.searched import searched_values
from tunekit.basics.values import label
from tunekit.model.search_record import SearchRecord

_SPAN_OF_A_LOG_SCALE = 100


@dataclass
class ParamAxis:
    name: str
    values: dict[int, Any]
    """The value of each trial, by its id. A trial whose condition left the hyperparameter out is missing."""
    choices: list[Any] = field(default_factory=list)
    """The values of a choice, in order. A range has none, and has `low`, `high` and `log` instead."""
    low: float = 0
    high: float = 0
    log: bool = False

    @property
    def is_numeric(self) -> bool:
        """Whether it is a range, or a choice among numbers."""
        return _are_numbers(self.choices)

    def fraction(self, value: float) -> float:
        """Return where a value lies in the range on its own scale, from 0 at `low` to 1 at `high`."""
        low, high = self.low, self.high
        if self.log:
            low, high, value = math.log(low), math.log(high), math.log(value)
        if high > low:
            return (value - low) / (high - low)
        return 0.5


def axes_of(record: SearchRecord, has_all_defaults: bool = False) -> list[ParamAxis]:
    """Return an axis for each hyperparameter that is in the space, or that differs between trials.

    A value of the defaults that lies outside its range is left out, unless `has_all_defaults`.
    """
    forms = record.searched
    axes = []
    for name, values in _values_by_name(record, has_all_defaults).items():
        if name in forms or len(set(values.values())) > 1:
            axes.append(_axis(name, values, forms.get(name, {})))
    return axes


def suits_a_log_scale(low: float, high: float) -> bool:
    """Tell whether values are positive and span more than two orders of magnitude."""
    return low > 0 and high > _SPAN_OF_A_LOG_SCALE * low


def hashable(value: Any) -> Any:
    """Return the value as an axis holds it. A list or a dict becomes text, so that it can be in a set."""
    return label(value) if isinstance(value, list | dict) else value


def _values_by_name(record: SearchRecord, has_all_defaults: bool) -> dict[str, dict[int, Any]]:
    """Return, for each hyperparameter, the value of each trial by its id."""
    values: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for trial in record.own_trials:
        may_be_left_out = record.trials[trial.lineage].origin.is_defaults and not has_all_defaults
        for name, value in searched_values(record, trial).items():
            if not (may_be_left_out and _is_outside_a_range(value, record.searched.get(name, {}))):
                values[name][trial.id] = hashable(value)
    return values


def _is_outside_a_range(value: Any, form: dict[str, Any]) -> bool:
    """Tell whether a default value would distort its axis, as a 0 would a log scale."""
    if "choice" in form or "grid" in form:
        return False
    low, high = form.get(_bounded_kind(form), [-math.inf, math.inf])
    return not (_are_numbers([value]) and low <= value <= high)


def _bounded_kind(form: dict[str, Any]) -> str:
    """Return the key under which a range has its two bounds, such as "loguniform", if it has any."""
    return next((kind for kind in form if kind.endswith(("uniform", "int"))), "")


def _axis(name: str, values: dict[int, Any], form: dict[str, Any]) -> ParamAxis:
    """Build a choice or a range. `form` is its entry in the space, such as `{"uniform": [0, 1]}`, and may be empty."""
    seen = list(dict.fromkeys(values.values()))
    if not _are_numbers(seen):
        return ParamAxis(name, values, choices=sorted(seen, key=str))
    if "choice" in form or "grid" in form:
        return ParamAxis(name, values, choices=sorted(seen))
    return _range_axis(name, values, form)


def _range_axis(name: str, values: dict[int, Any], form: dict[str, Any]) -> ParamAxis:
    """Build a range that covers both the space's bounds and the trials' values. Without a form, guess its scale."""
    bounded_kind = _bounded_kind(form)
    distinct = list(dict.fromkeys(values.values()))
    covered = [*distinct, *form.get(bounded_kind, [])]
    if any(isinstance(number, float) for number in covered):
        covered = [float(number) for number in covered]  # Readers take an `int` bound to mean whole numbers only.
    low, high = min(covered), max(covered)
    if not form:
        return ParamAxis(name, values, low=low, high=high, log=suits_a_log_scale(low, high))
    return ParamAxis(name, values, low=low, high=high, log=low > 0 and bounded_kind.startswith("log"))


def _are_numbers(values: list[Any]) -> bool:
    """Tell whether all are ints or floats. Booleans do not count, which is why this avoids `isinstance`."""
    return all(type(value) in (int, float) for value in values)
