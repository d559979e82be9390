"""Map between a domain's draws and quantiles from 0 to 1, so that samplers can treat all domains alike.

A uniformly random quantile gives a draw of random search. Each value of a finite domain has a *cell*: the span of
quantiles that give it, whose width is its chance.
"""

import bisect
import math
import random
from itertools import accumulate
from typing import Any, NamedTuple

from tunekit.experiment.space.domains import Choice, Domain, Draw, Normal, Range
from tunekit.experiment.space.search_space import Space
from tunekit.model.events import Draws

MARGIN = 1e-9
"""Quantiles keep this far from 0 and 1, where a normal distribution has no value."""


class Span(NamedTuple):
    start: float
    end: float


def draw_at(domain: Domain, share: float) -> Draw:
    """Return the draw at this quantile."""
    share = _within_the_margins(share)
    if isinstance(domain, Normal):
        return domain.snap(domain.value_at(share))
    if isinstance(domain, Choice):
        cell = bisect.bisect(edges_of(domain), share) - 1
        return list(domain.by_label)[cell]
    whole = _span_of_the_range(domain)
    value = (1 - share) * whole.start + share * whole.end
    return domain.snap(math.exp(value) if domain.log else value)


def random_draws(space: Space, fixed: Draws, generator: random.Random) -> Draws:
    """Return draws for a whole config: those in `fixed`, and random ones for the other active hyperparameters."""
    draws: Draws = {}
    for param in space.params:
        if param.is_active(draws):
            draws[param.name] = fixed.get(param.name, draw_at(param.domain, generator.random()))
    return draws


def quantile(domain: Domain, draw: Any) -> float:
    """Return the quantile in the middle of the draw's cell. This is the inverse of `draw_at`."""
    cell = cell_of(domain, draw)
    return _within_the_margins((cell.start + cell.end) / 2)


def cell_of(domain: Domain, draw: Any) -> Span:
    """Return the span of quantiles that give this draw. In a continuous domain, that is a single point."""
    if isinstance(domain, Normal):
        share = domain.quantile_of(draw)
        return Span(share, share)
    if isinstance(domain, Choice):
        index, edges = list(domain.by_label).index(draw), edges_of(domain)
        return Span(edges[index], edges[index + 1])
    whole, own = _span_of_the_range(domain), _span_that_rounds_to(draw, domain)
    width = whole.end - whole.start
    if width <= 0:  # The range has only one value.
        return Span(0.0, 1.0)
    return Span((own.start - whole.start) / width, (own.end - whole.start) / width)


def edges_of(domain: Domain) -> list[float]:
    """Return the quantiles at which the cells of a finite domain meet, from 0 to 1."""
    if isinstance(domain, Range):
        return [0.0, *(cell_of(domain, draw).end for draw in domain.draws())]
    assert isinstance(domain, Choice)
    weights = domain.weights or [1] * len(domain.values)
    totals = list(accumulate(weights, initial=0.0))
    return [total / totals[-1] for total in totals]


def _span_that_rounds_to(value: float, domain: Range) -> Span:
    """Return the numbers within half a step of the value, or their logarithms if the range has a log scale."""
    step = domain.step or int(domain.integer)  # That is 0 for a continuous range.
    start, end = value - step / 2, value + step / 2
    if domain.log:
        return Span(math.log(max(start, value / 2)), math.log(end))  # Half a step down may be 0 or less.
    return Span(start, end)


def _span_of_the_range(domain: Range) -> Span:
    """Return all that rounds into the range.

    It has half a step more at each end, or those would be drawn less often.
    """
    return Span(_span_that_rounds_to(domain.low, domain).start, _span_that_rounds_to(domain.last, domain).end)


def _within_the_margins(share: float) -> float:
    return min(max(share, MARGIN), 1 - MARGIN)
