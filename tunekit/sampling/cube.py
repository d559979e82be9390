"""Treat a space as the unit cube, in which each hyperparameter is one axis and each draw is its quantile.

Uniformly random points then give random search, whatever the domains are. NaN stands for a missing draw.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunekit.experiment.space.domains import Choice, Domain, Draw
from tunekit.experiment.space.quantiles import cell_of, draw_at, edges_of, quantile
from tunekit.experiment.space.search_space import Space
from tunekit.model.events import Draws

Array = NDArray[np.float64]
_Mask = NDArray[np.bool_]

_MOST_CELLS = 64
"""To a model, a domain with more values than this is continuous."""
_MIDDLE = 0.5
_TRIALS_THAT_SHOW_A_CONDITION = 2
_ONE_HOT = 0.4
"""A one-hot column has this in place of 1, which sets how far apart two unordered choices are."""


class Cube:
    def __init__(self, space: Space) -> None:
        self.dimensions = len(space.params)
        self.is_ordered = np.array([_is_ordered(param.domain) for param in space.params], dtype=bool)
        """For each axis, whether its values have an order, and so a middle."""
        self._params = space.params
        self._axes = {param.name: axis for axis, param in enumerate(space.params)}
        self._edges = {param.name: edges_of(param.domain) for param in space.params if param.domain.size <= _MOST_CELLS}

    def draws(self, point: Sequence[float] | Array, fixed: Draws) -> Draws:
        """Return the draws at a point, for the active hyperparameters. A value in `fixed` overrules the point."""
        draws: Draws = {}
        for param, share in zip(self._params, point, strict=True):
            if not param.is_active(draws):
                continue
            if param.name in fixed:
                draws[param.name] = fixed[param.name]
            else:
                draws[param.name] = draw_at(param.domain, float(share))
        return draws

    def point(self, draws: Draws) -> Array:
        """Return the point of these draws, with NaN for each hyperparameter that they lack."""
        point = np.full(self.dimensions, np.nan)
        for axis, param in enumerate(self._params):
            if param.name in draws:
                point[axis] = quantile(param.domain, draws[param.name])
        return point

    def features(self, points: Array) -> Array:
        """Return a row of features for each point, as the input of a model.

        Points that give the same config get the same features. So a value of a small domain moves to the middle of its
        cell, and an inactive hyperparameter is a constant. Choices that have no order get a column each.
        """
        columns: list[Array] = []
        for param, shares, is_active in zip(self._params, points.T, self._activity(points), strict=True):
            if param.name not in self._edges:
                columns.append(np.where(is_active, shares, _MIDDLE))
                continue
            edges = self._edges[param.name]
            cells = np.searchsorted(edges[1:-1], shares, side="right")
            if _is_ordered(param.domain):
                middles = np.convolve(edges, [0.5, 0.5], "valid")
                columns.append(np.where(is_active, middles[cells], _MIDDLE))
            else:
                columns += [_ONE_HOT * (is_active & (cells == cell)) for cell in range(len(edges) - 1)]
        return np.column_stack(columns)

    def without_unused(self, candidates: Array, tried: Array) -> Array:
        """Return the candidates with NaN for each hyperparameter that every tried point with the same choices lacks.

        An Optuna objective has no `when`. Only its trials show which hyperparameters it asks for after which choices.
        """
        candidates = candidates.copy()
        for name, edges in self._edges.items():
            axis = self._axes[name]
            has_a_choice = ~np.isnan(tried[:, axis])
            tried_cells = np.searchsorted(edges[1:-1], tried[:, axis], side="right")
            cells = np.searchsorted(edges[1:-1], candidates[:, axis], side="right")
            for cell in np.unique(tried_cells[has_a_choice]):
                alike = tried[has_a_choice & (tried_cells == cell)]
                if len(alike) >= _TRIALS_THAT_SHOW_A_CONDITION:
                    candidates[np.ix_(cells == cell, np.isnan(alike).all(axis=0))] = np.nan
        return candidates

    def _activity(self, points: Array) -> list[_Mask]:
        """Return for each hyperparameter a mask of the points at which it has a value and its `when` holds."""
        activity: list[_Mask] = []
        for param, shares in zip(self._params, points.T, strict=True):
            is_active = ~np.isnan(shares)
            for name, allowed in param.when.items():
                axis = self._axes[name]
                is_active &= activity[axis] & _give_one_of(allowed, self._params[axis].domain, points[:, axis])
            activity.append(is_active)
        return activity


def _give_one_of(draws: frozenset[Draw], domain: Domain, shares: Array) -> _Mask:
    """Tell for each quantile whether it lies in the cell of one of these draws."""
    is_inside = np.zeros(len(shares), dtype=bool)
    for draw in draws:
        cell = cell_of(domain, draw)
        is_inside |= (cell.start <= shares) & (shares <= cell.end)
    return is_inside


def _is_ordered(domain: Domain) -> bool:
    """Tell whether one axis suits the domain's values: it is a range, a pair, or a choice of sorted numbers."""
    if not isinstance(domain, Choice) or domain.size <= 2:
        return True
    values = list(domain.values)
    if not all(isinstance(value, int | float) for value in values):
        return False
    return sorted(values) in (values, values[::-1])
