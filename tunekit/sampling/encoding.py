"""How each domain looks to Optuna."""

import bisect
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tunekit.spec.space import Choice, Domain, Normal, Range

# Optuna has no normal or weighted distribution, so those are searched by their quantile.
_QUANTILE = FloatDistribution(1e-9, 1 - 1e-9)


def distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice) and not domain.weights:
        return CategoricalDistribution(list(domain.by_label))
    if not isinstance(domain, Range):
        return _QUANTILE
    if _is_indexed(domain):
        return IntDistribution(0, int(domain.size) - 1)
    if domain.integer:
        return IntDistribution(int(domain.low), int(domain.high), log=True)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


def decode(domain: Domain, sampled: Any) -> int | float | str:
    if isinstance(domain, Range):
        return domain.nth(sampled) if _is_indexed(domain) else domain.snap(sampled)
    if isinstance(domain, Normal):
        return domain.snap(NormalDist(domain.mean, domain.deviation).inv_cdf(sampled))
    if domain.weights:
        return list(domain.by_label)[bisect.bisect(_edges(domain), sampled) - 1]
    return str(sampled)


def encode(domain: Domain, draw: Any) -> Any:
    if isinstance(domain, Range):
        return round((draw - domain.low) / (domain.step or 1)) if _is_indexed(domain) else draw
    if isinstance(domain, Normal):
        quantile = NormalDist(domain.mean, domain.deviation).cdf(draw)
    elif domain.weights:
        index, edges = list(domain.by_label).index(draw), _edges(domain)
        quantile = (edges[index] + edges[index + 1]) / 2
    else:
        return draw
    return min(max(quantile, _QUANTILE.low), _QUANTILE.high)


def _is_indexed(domain: Range) -> bool:
    return not domain.log and bool(domain.integer or domain.step)


def _edges(domain: Choice) -> list[float]:
    weights = domain.weights or []
    return [total / sum(weights) for total in accumulate(weights, initial=0)]
