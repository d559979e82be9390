"""A domain is what one hyperparameter is drawn from: a range, a distribution or a choice.

Every domain has a `size`, which may be infinite, tells whether it `admits` a draw, and can `describe` itself for the
journal. A draw of a choice is a label and not the value, since that may be any object.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from statistics import NormalDist
from typing import Any

from tunekit.basics.range_forms import range_form
from tunekit.basics.secrets import by_reference
from tunekit.basics.values import label, plain

Draw = int | float | str


@dataclass(frozen=True)
class Range:
    """A range has the numbers from `low` to `high`, both included. With a step, they count up from `low`."""

    low: float
    high: float
    integer: bool = False
    log: bool = False
    step: float | None = None

    @property
    def size(self) -> float:
        """How many values it has. That is infinite for floats without a step."""
        if self.low == self.high:
            return 1
        if not (self.integer or self.step):
            return math.inf
        return int((_exact(self.high) - _exact(self.low)) / _exact(self.step or 1)) + 1

    @property
    def last(self) -> float:
        """Its highest value, which is below `high` if the steps do not land there."""
        if self.size == math.inf:
            return self.high
        return self.nth(int(self.size) - 1)

    def nth(self, index: int) -> int | float:
        """Return the value that is so many steps above `low`."""
        value = _exact(self.low) + index * _exact(self.step or 1)
        return int(value) if self.integer else float(value)

    def snap(self, value: float) -> int | float:
        """Return the value of the range that is nearest to this number."""
        value = min(max(value, self.low), self.high)
        if self.size == math.inf:
            return float(value)
        steps = round((value - self.low) / (self.step or 1))
        return self.nth(min(steps, int(self.size) - 1))

    def draws(self) -> Iterator[int | float]:
        """Return every value of a finite range, in order."""
        return map(self.nth, range(int(self.size)))

    def admits(self, draw: object) -> bool:
        """Tell whether the draw is a value of this range, apart from floating-point error."""
        return isinstance(draw, int | float) and math.isclose(self.snap(draw), draw, rel_tol=1e-12)

    def describe(self) -> dict[str, Any]:
        return range_form(self.low, self.high, self.integer, self.log, self.step)


@dataclass(frozen=True)
class Normal:
    mean: float
    deviation: float
    step: float | None = None
    size = math.inf

    def snap(self, value: float) -> float:
        """Return the nearest multiple of the step, or without a step the number itself."""
        if not self.step:
            return float(value)
        return float(round(value / self.step) * _exact(self.step))

    def admits(self, draw: object) -> bool:
        return isinstance(draw, int | float)

    def describe(self) -> dict[str, Any]:
        form: dict[str, Any] = {"normal": [self.mean, self.deviation]}
        if self.step:
            form["step"] = self.step
        return form

    def quantile_of(self, value: float) -> float:
        return NormalDist(self.mean, self.deviation).cdf(value)

    def value_at(self, quantile: float) -> float:
        return NormalDist(self.mean, self.deviation).inv_cdf(quantile)


@dataclass(frozen=True)
class FromScipy(Normal):
    """This is any of SciPy's distributions. Like a normal distribution, it is sampled through its quantiles."""

    frozen: Any = None
    """SciPy's frozen distribution, such as `expon(scale=9)`."""

    def snap(self, value: float) -> float:
        """Return the nearest value that the distribution can give. That is a whole number if it is discrete."""
        low, high = self.frozen.support()
        value = float(min(max(value, low), high))
        is_discrete = hasattr(self.frozen, "pmf")
        return round(value) if is_discrete else value

    def describe(self) -> dict[str, Any]:
        return {"scipy": plain([self.frozen.dist.name, *self.frozen.args, *self.frozen.kwds.values()])}

    def quantile_of(self, value: float) -> float:
        return float(self.frozen.cdf(value))

    def value_at(self, quantile: float) -> float:
        return float(self.frozen.ppf(quantile))


@dataclass(frozen=True)
class Choice:
    values: Sequence[Any]
    weights: Sequence[float] | None = None
    grid: bool = False
    """Whether every value is tried, instead of sampled."""
    name: str = field(default="", compare=False)
    """The hyperparameter's name, which tells whether its values are secrets."""

    @cached_property
    def by_label(self) -> dict[str, Any]:
        """The values by their labels, which stand for them in draws."""
        by_label: dict[str, Any] = {}
        for index, value in enumerate(self.values):
            text = draw_label(value, self.name)
            if text in by_label:  # Different objects can have one label, as two lambdas do.
                text = f"{text}#{index}"
            by_label[text] = value
        return by_label

    @property
    def size(self) -> float:
        return len(self.values)

    def draws(self) -> Iterator[str]:
        return iter(self.by_label)

    def admits(self, draw: object) -> bool:
        return draw in self.by_label

    def describe(self) -> dict[str, Any]:
        form = {"grid" if self.grid else "choice": plain(self.values)}
        if self.weights:
            form["weights"] = list(self.weights)
        return form


Domain = Range | Normal | Choice


def draw_label(value: Any, name: str) -> str:
    """Return the text that stands for a choice's value in the journal. A secret from the environment is left out."""
    return label(by_reference(value, name))


def _exact(number: float) -> Decimal:
    """Return the number as the decimal that was typed, so that three steps of 0.1 give exactly 0.3."""
    return Decimal(repr(number))
