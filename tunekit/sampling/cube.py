"""A space as the unit cube, in which each hyperparameter is its quantile. Uniform points give random search."""

import bisect
import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunekit.spec.events import Draws
from tunekit.spec.space import Choice, Domain, Normal, Range, Space

Array = NDArray[np.float64]

MARGIN = 1e-9  # A normal distribution has no value at the quantiles 0 and 1.
_MOST_CATEGORIES = 64


class Cube:
    def __init__(self, space: Space) -> None:
        self._params = space.params
        self.dimensions = len(space.params)
        self._edges = [
            _edges(param.domain) if param.domain.size <= _MOST_CATEGORIES else None for param in self._params
        ]
        self._axes = {param.name: axis for axis, param in enumerate(space.params)}

    def draws(self, point: Sequence[float] | Array, fixed: Draws) -> Draws:
        draws: Draws = {}
        for param, share in zip(self._params, point, strict=True):
            if param.is_active(draws):
                draws[param.name] = fixed[param.name] if param.name in fixed else draw_at(param.domain, float(share))
        return draws

    def point(self, draws: Draws) -> Array:
        """NaN for each hyperparameter that the draws lack."""
        return np.array([quantile(p.domain, draws[p.name]) if p.name in draws else np.nan for p in self._params])

    def features(self, points: Array) -> Array:
        """The points for a model: equal where the configs are, and with no order among unordered choices."""
        columns = []
        active: list[NDArray[np.bool_]] = []
        for param, edges, shares in zip(self._params, self._edges, points.T, strict=True):
            is_active = ~np.isnan(shares)
            for name, allowed in param.when.items():
                axis = self._axes[name]
                is_active &= active[axis] & _is_among(self._params[axis].domain, allowed, points[:, axis])
            active.append(is_active)
            if edges is None:
                columns.append(np.where(is_active, shares, 0.5))
                continue
            cells = np.searchsorted(edges[1:-1], shares, side="right")
            if _is_ordered(param.domain):
                columns.append(np.where(is_active, np.convolve(edges, [0.5, 0.5], "valid")[cells], 0.5))
            else:
                columns += [0.4 * (is_active & (cells == cell)) for cell in range(len(edges) - 1)]
        return np.column_stack(columns)


def draw_at(domain: Domain, share: float) -> int | float | str:
    share = min(max(share, MARGIN), 1 - MARGIN)
    if isinstance(domain, Normal):
        return domain.snap(NormalDist(domain.mean, domain.deviation).inv_cdf(share))
    if isinstance(domain, Choice):
        return list(domain.by_label)[bisect.bisect(_edges(domain), share) - 1]
    low, high = _ends(domain)
    value = (1 - share) * low + share * high
    return domain.snap(math.exp(value) if domain.log else value)


def quantile(domain: Domain, draw: Any) -> float:
    low, high = _cell(domain, draw)
    return min(max((low + high) / 2, MARGIN), 1 - MARGIN)


def _cell(domain: Domain, draw: Any) -> tuple[float, float]:
    """The quantiles between which this is drawn."""
    if isinstance(domain, Normal):
        share = NormalDist(domain.mean, domain.deviation).cdf(draw)
        return share, share
    if isinstance(domain, Choice):
        index, edges = list(domain.by_label).index(draw), _edges(domain)
        return edges[index], edges[index + 1]
    (low, high), (start, end) = _ends(domain), _around(domain, draw)
    return ((start - low) / (high - low), (end - low) / (high - low)) if low < high else (0.0, 1.0)


def _around(domain: Range, value: float) -> tuple[float, float]:
    """What rounds to the value, on the range's scale. So the two ends of a range are as likely as the rest."""
    half = (domain.step or int(domain.integer)) / 2
    if domain.log:
        return math.log(max(value - half, value / 2)), math.log(value + half)
    return value - half, value + half


def _ends(domain: Range) -> tuple[float, float]:
    last = domain.high if domain.size == math.inf else domain.nth(int(domain.size) - 1)
    return _around(domain, domain.low)[0], _around(domain, last)[1]


def _edges(domain: Domain) -> list[float]:
    if isinstance(domain, Range):
        return [0.0, *(_cell(domain, draw)[1] for draw in domain.draws())]
    assert isinstance(domain, Choice)
    totals = list(accumulate(domain.weights or [1] * len(domain.values), initial=0.0))
    return [total / totals[-1] for total in totals]


def _is_among(domain: Domain, draws: frozenset[int | float | str], shares: Array) -> NDArray[np.bool_]:
    cells = np.array([_cell(domain, draw) for draw in draws]).reshape(-1, 2, 1)
    return np.asarray(((cells[:, 0] <= shares) & (shares <= cells[:, 1])).any(axis=0))


def _is_ordered(domain: Domain) -> bool:
    if not isinstance(domain, Choice) or domain.size <= 2:
        return True
    values = list(domain.values)
    return all(isinstance(value, int | float) for value in values) and sorted(values) in (values, values[::-1])
