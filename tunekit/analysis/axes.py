"""Each hyperparameter as an axis: its scale, and every trial's value on it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tunekit.analysis.wording import searched_values
from tunekit.basics.values import label
from tunekit.model.search_record import SearchRecord


@dataclass
class ParamAxis:
    name: str
    values: dict[int, Any]
    """By trial. One whose condition left the hyperparameter out is missing."""
    choices: list[Any] = field(default_factory=list)
    """Empty for a range."""
    low: float = 0
    high: float = 0
    log: bool = False

    @property
    def is_numeric(self) -> bool:
        return all(type(choice) in (int, float) for choice in self.choices)

    def share(self, value: float) -> float:
        """Where a value lies in a range, from 0 to 1."""
        low, high, value = map(math.log, (self.low, self.high, value)) if self.log else (self.low, self.high, value)
        return (value - low) / (high - low) if high > low else 0.5


def axes_of(record: SearchRecord) -> list[ParamAxis]:
    """The bounds cover every trial, also those from before a range was edited."""
    columns: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for trial in record.own_trials:
        for name, value in searched_values(record, trial).items():
            columns[name][trial.id] = label(value) if isinstance(value, list | dict) else value
    forms = record.searched
    axes = [_axis(name, values, forms.get(name, {})) for name, values in columns.items()]
    return [axis for axis in axes if axis.name in forms or len(set(axis.values.values())) > 1]


def _axis(name: str, values: dict[int, Any], form: dict[str, Any]) -> ParamAxis:
    seen = list(dict.fromkeys(values.values()))
    are_numbers = all(type(value) in (int, float) for value in seen)
    if not are_numbers or "choice" in form or "grid" in form:
        return ParamAxis(name, values, sorted(seen, key=None if are_numbers else str))
    kind = next((kind for kind in form if kind.endswith(("uniform", "int"))), "")
    ends = [*seen, *form.get(kind, [])]
    if any(isinstance(end, float) for end in ends):
        ends = list(map(float, ends))
    low, high = min(ends), max(ends)
    return ParamAxis(name, values, [], low, high, low > 0 and (kind.startswith("log") if form else high > 100 * low))
