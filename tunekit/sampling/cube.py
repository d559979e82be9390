"""A space as the unit cube, in which each hyperparameter is its quantile. Uniform points give random search."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunekit.experiment.space.domains import Choice, Domain, Space
from tunekit.experiment.space.quantiles import cell_of, draw_at, edges_of, quantile
from tunekit.model.events import Draws

Array = NDArray[np.float64]

_MOST_CATEGORIES = 64


class Cube:
    def __init__(self, space: Space) -> None:
        self._params = space.params
        self.dimensions = len(space.params)
        self._edges = [
            edges_of(param.domain) if param.domain.size <= _MOST_CATEGORIES else None for param in self._params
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


def _is_among(domain: Domain, draws: frozenset[int | float | str], shares: Array) -> NDArray[np.bool_]:
    cells = np.array([cell_of(domain, draw) for draw in draws]).reshape(-1, 2, 1)
    return np.asarray(((cells[:, 0] <= shares) & (shares <= cells[:, 1])).any(axis=0))


def _is_ordered(domain: Domain) -> bool:
    if not isinstance(domain, Choice) or domain.size <= 2:
        return True
    values = list(domain.values)
    return all(isinstance(value, int | float) for value in values) and sorted(values) in (values, values[::-1])
