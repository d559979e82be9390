"""A search space: constants, and hyperparameters that each have a domain and perhaps a condition."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any

from tunekit.basics.errors import KeyPath, Problem
from tunekit.basics.secrets import by_reference
from tunekit.basics.values import derive_seed, flatten, label, plain
from tunekit.experiment.space.computed import Computed, Uncomputable, as_recorded, compute
from tunekit.model.events import Draws

_SEEDS_TO_NOTICE_CHANCE = 8


@dataclass(frozen=True)
class Range:
    """Both ends are included."""

    low: float
    high: float
    integer: bool = False
    log: bool = False
    step: float | None = None

    @property
    def size(self) -> float:
        if self.low == self.high:
            return 1
        if not (self.integer or self.step):
            return math.inf
        return int((_exact(self.high) - _exact(self.low)) / _exact(self.step or 1)) + 1

    def nth(self, index: int) -> int | float:
        value = _exact(self.low) + index * _exact(self.step or 1)
        return int(value) if self.integer else float(value)

    def snap(self, value: float) -> int | float:
        """The nearest allowed value, without float dust such as 0.30000000000000004."""
        value = min(max(value, self.low), self.high)
        if self.size == math.inf:
            return float(value)
        return self.nth(min(round((value - self.low) / (self.step or 1)), int(self.size) - 1))

    def draws(self) -> Iterator[int | float]:
        return map(self.nth, range(int(self.size)))

    def admits(self, draw: object) -> bool:
        return isinstance(draw, int | float) and math.isclose(self.snap(draw), draw, rel_tol=1e-12)

    def describe(self) -> dict[str, Any]:
        kind = ("log" if self.log else "") + ("int" if self.integer else "uniform")
        return {kind: [self.low, self.high], **({"step": self.step} if self.step else {})}


@dataclass(frozen=True)
class Normal:
    mean: float
    deviation: float
    step: float | None = None
    size = math.inf

    def snap(self, value: float) -> float:
        return float(round(value / self.step) * _exact(self.step)) if self.step else float(value)

    def admits(self, draw: object) -> bool:
        return isinstance(draw, int | float)

    def describe(self) -> dict[str, Any]:
        return {"normal": [self.mean, self.deviation], **({"step": self.step} if self.step else {})}

    def quantile_of(self, value: float) -> float:
        return NormalDist(self.mean, self.deviation).cdf(value)

    def value_at(self, share: float) -> float:
        return NormalDist(self.mean, self.deviation).inv_cdf(share)


@dataclass(frozen=True)
class FromScipy(Normal):
    """Like a normal distribution, any of SciPy's is sampled through its quantiles."""

    frozen: Any = None

    def snap(self, value: float) -> float:
        value = float(min(max(value, (ends := self.frozen.support())[0]), ends[1]))
        return round(value) if hasattr(self.frozen, "pmf") else value

    def describe(self) -> dict[str, Any]:
        return {"scipy": plain([self.frozen.dist.name, *self.frozen.args, *self.frozen.kwds.values()])}

    def quantile_of(self, value: float) -> float:
        return float(self.frozen.cdf(value))

    def value_at(self, share: float) -> float:
        return float(self.frozen.ppf(share))


@dataclass(frozen=True)
class Choice:
    values: Sequence[Any]
    weights: Sequence[float] | None = None
    grid: bool = False
    """Every value is tried, instead of sampled."""
    name: str = field(default="", compare=False)
    """The hyperparameter's, which says whether the values are secrets."""

    @cached_property
    def by_label(self) -> dict[str, Any]:
        labelled: dict[str, Any] = {}
        for index, value in enumerate(self.values):
            name = draw_label(value, self.name)
            # Two lambdas have one name.
            labelled[f"{name}#{index}" if name in labelled else name] = value
        return labelled

    @property
    def size(self) -> float:
        return len(self.values)

    def draws(self) -> Iterator[str]:
        return iter(self.by_label)

    def admits(self, draw: object) -> bool:
        return draw in self.by_label

    def describe(self) -> dict[str, Any]:
        weights = {"weights": list(self.weights)} if self.weights else {}
        return {"grid" if self.grid else "choice": plain(self.values), **weights}


Domain = Range | Normal | Choice


def draw_label(value: Any, name: str) -> str:
    """A choice as the journal holds it, without a secret from the environment."""
    return label(by_reference(value, name))


@dataclass(frozen=True)
class Param:
    path: KeyPath
    domain: Domain
    when: Mapping[str, frozenset[int | float | str]] = field(default_factory=dict)
    """The draws of other hyperparameters under which this one exists."""

    @cached_property
    def name(self) -> str:
        return dotted(self.path)

    @property
    def is_grid(self) -> bool:
        return isinstance(self.domain, Choice) and self.domain.grid

    def is_active(self, draws: Draws) -> bool:
        return all(draws.get(name) in allowed for name, allowed in self.when.items())


@dataclass(frozen=True)
class Space:
    template: Mapping[Any, Any] = field(default_factory=dict)
    """The config, with a `Placeholder` wherever a hyperparameter goes."""
    params: Sequence[Param] = ()
    """Each after those that its condition names."""
    computed: Sequence[Computed] = ()
    doubts: Sequence[Problem] = ()
    """What is allowed, but probably not what was meant."""
    guess: Draws = field(default_factory=dict)
    """What `around` gives."""

    @property
    def is_finite(self) -> bool:
        """With nothing to search, trials differ only by seed, and there is no end to those."""
        is_countable = bool(self.params) and all(param.domain.size < math.inf for param in self.params)
        return is_countable and not self._computes_at_random

    def combinations(self, params: Sequence[Param], fixed: Draws | None = None) -> Iterator[Draws]:
        """Every way to draw these finite hyperparameters that agrees with `fixed`."""

        def extend(index: int, draws: Draws) -> Iterator[Draws]:
            if index == len(params):
                yield draws
                return
            param = params[index]
            assert not isinstance(param.domain, Normal)
            if not param.is_active(draws):
                yield from extend(index + 1, draws)
                return
            for draw in [fixed[param.name]] if fixed and param.name in fixed else param.domain.draws():
                yield from extend(index + 1, {**draws, param.name: draw})

        return extend(0, {})

    def count(self, params: Sequence[Param], most: int) -> int:
        """How many `combinations` there are, or `most` if that is fewer, without listing them."""
        # Combinations so far differ only in which of the later hyperparameters they rule out: a bit mask.
        by_ruled_out = Counter({0: 1})
        for index, param in enumerate(params):
            bit = 1 << index
            heirs = {1 << at: heir.when[param.name] for at, heir in enumerate(params) if param.name in heir.when}
            named = frozenset().union(*heirs.values())
            effects = Counter(sum(heir for heir, allowed in heirs.items() if draw not in allowed) for draw in named)
            effects += Counter({sum(heirs): int(param.domain.size) - len(named)})
            before, by_ruled_out = by_ruled_out, Counter()
            for ruled_out, ways in before.items():
                for effect, draws in [(sum(heirs), 1)] if ruled_out & bit else effects.items():
                    by_ruled_out[(ruled_out | effect) & ~bit] += ways * draws
            if by_ruled_out.total() >= most:
                return most
        return by_ruled_out.total()

    def config(self, draws: Draws, recorded: Mapping[str, Any] | None = None, seed: int = 0) -> dict[str, Any]:
        """The config for these draws. `recorded` supplies choices that have since left the space."""
        fill = partial(self._fill, draws, recorded)
        return fill(compute(self.computed, fill, seed))

    def corners(self) -> list[dict[str, Any]]:
        """A few configs in which every hyperparameter takes each of its extremes or choices."""
        return [self._fill(draws, None, values) for draws, values in self._corners() if not _failures(values)]

    def failures(self) -> list[Uncomputable]:
        """Those of the computed values, if not one corner can be computed."""
        by_corner = [_failures(values) for _, values in self._corners()] if self.computed else [[]]
        return by_corner[0] if all(by_corner) else []

    def _corners(self, seed: int = 0) -> Iterator[tuple[Draws, dict[KeyPath, Any]]]:
        extremes = {param.name: _extremes(param.domain) for param in self.params}
        for index in range(max(map(len, extremes.values()), default=1)):
            for shift in (index, -1 - index):
                draws: Draws = {}
                for param in self.params:
                    if param.is_active(draws):
                        values = extremes[param.name]
                        draws[param.name] = values[max(min(shift, len(values) - 1), -len(values))]
                yield draws, compute(self.computed, partial(self._fill, draws, None), derive_seed(seed, shift))

    @cached_property
    def _computes_at_random(self) -> bool:
        outcomes = ([values for _, values in self._corners(seed)] for seed in range(_SEEDS_TO_NOTICE_CHANCE))
        return bool(self.computed) and len(set(map(label, outcomes))) > 1

    def _fill(self, draws: Draws, recorded: Mapping[str, Any] | None, values: dict[KeyPath, Any]) -> dict[str, Any]:
        by_name = {param.name: param for param in self.params}

        def fill(node: Any, known: Any) -> Any:
            if isinstance(node, Placeholder):
                domain, draw = by_name[node.name].domain, draws[node.name]
                return domain.by_label.get(str(draw), known) if isinstance(domain, Choice) else draw
            if isinstance(node, Constant):
                return node.value
            if isinstance(node, Computed):
                return as_recorded(values.get(node.path, node), known)
            if isinstance(node, dict):
                return {
                    key: fill(item, known.get(key, known.get(str(key))) if isinstance(known, dict) else None)
                    for key, item in node.items()
                    if not isinstance(item, Placeholder) or item.name in draws
                }
            items = known if isinstance(known, list | tuple) and len(known) == len(node) else [None] * len(node)
            return type(node)(map(fill, node, items))

        config: dict[str, Any] = fill(self.template, recorded)
        return config

    def describe(self) -> dict[str, Any]:
        """The space as the journal records it, by dotted names."""
        searched = {
            param.name: param.domain.describe()
            | ({"when": {k: sorted(v, key=str) for k, v in param.when.items()}} if param.when else {})
            for param in self.params
        }
        return {"searched": searched, "constants": dict(_constants(self.template, ()))}


@dataclass(frozen=True)
class Placeholder:
    name: str


@dataclass(frozen=True)
class Constant:
    value: Any


def _extremes(domain: Domain) -> list[Any]:
    if isinstance(domain, Range):
        return [domain.snap(domain.low), domain.snap(domain.high)]
    return list(domain.by_label)[:10] if isinstance(domain, Choice) else [domain.snap(domain.mean)]


def _failures(values: dict[KeyPath, Any]) -> list[Uncomputable]:
    return [value for value in values.values() if isinstance(value, Uncomputable)]


def _constants(node: Any, path: KeyPath) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Constant):
        yield from flatten({dotted(path): plain(node.value)}).items()
    elif isinstance(node, Computed):
        yield dotted(path), repr(node)
    elif not isinstance(node, Placeholder):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _constants(item, (*path, key))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _exact(number: float) -> Decimal:
    return Decimal(repr(number))
