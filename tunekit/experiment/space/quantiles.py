"""A domain's draws by their quantiles. A uniform quantile gives a draw of random search."""

import bisect
import math
import random
from itertools import accumulate
from typing import Any

from tunekit.experiment.space.domains import Choice, Domain, Normal, Range, Space
from tunekit.model.events import Draws

MARGIN = 1e-9  # A normal distribution has no value at the quantiles 0 and 1.


def draw_at(domain: Domain, share: float) -> int | float | str:
    share = min(max(share, MARGIN), 1 - MARGIN)
    if isinstance(domain, Normal):
        return domain.snap(domain.value_at(share))
    if isinstance(domain, Choice):
        return list(domain.by_label)[bisect.bisect(edges_of(domain), share) - 1]
    low, high = _ends(domain)
    value = (1 - share) * low + share * high
    return domain.snap(math.exp(value) if domain.log else value)


def random_draws(space: Space, fixed: Draws, generator: random.Random) -> Draws:
    draws: Draws = {}
    for param in space.params:
        if param.is_active(draws):
            draws[param.name] = fixed.get(param.name, draw_at(param.domain, generator.random()))
    return draws


def quantile(domain: Domain, draw: Any) -> float:
    low, high = cell_of(domain, draw)
    return min(max((low + high) / 2, MARGIN), 1 - MARGIN)


def cell_of(domain: Domain, draw: Any) -> tuple[float, float]:
    """The quantiles between which this is drawn."""
    if isinstance(domain, Normal):
        share = domain.quantile_of(draw)
        return share, share
    if isinstance(domain, Choice):
        index, edges = list(domain.by_label).index(draw), edges_of(domain)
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


def edges_of(domain: Domain) -> list[float]:
    if isinstance(domain, Range):
        return [0.0, *(cell_of(domain, draw)[1] for draw in domain.draws())]
    assert isinstance(domain, Choice)
    totals = list(accumulate(domain.weights or [1] * len(domain.values), initial=0.0))
    return [total / totals[-1] for total in totals]
