"""How each domain looks to Optuna: by its real values where it can, since a sampler object may name them."""

import math
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tunekit.experiment.space.domains import Choice, Domain, Range
from tunekit.experiment.space.quantiles import MARGIN, draw_at, quantile


def distribution(domain: Domain) -> BaseDistribution:
    if _is_by_quantile(domain):
        return FloatDistribution(MARGIN, 1 - MARGIN)
    if isinstance(domain, Choice):
        return CategoricalDistribution(list(_categories(domain).values()))
    assert isinstance(domain, Range)
    high = domain.high if domain.size == math.inf else domain.nth(int(domain.size) - 1)
    if domain.integer:
        return IntDistribution(int(domain.low), int(high), domain.log, int(domain.step or 1))
    return FloatDistribution(domain.low, high, domain.log, domain.step)


def decode(domain: Domain, sampled: Any) -> int | float | str:
    if _is_by_quantile(domain):
        return draw_at(domain, sampled)
    if isinstance(domain, Choice):
        return {category: label for label, category in _categories(domain).items()}[sampled]
    return domain.snap(sampled)


def encode(domain: Domain, draw: Any) -> Any:
    if _is_by_quantile(domain):
        return quantile(domain, draw)
    return _categories(domain)[draw] if isinstance(domain, Choice) else draw


def _is_by_quantile(domain: Domain) -> bool:
    """Optuna has no normal or weighted distribution, and no steps on a log scale."""
    if isinstance(domain, Range):
        return domain.log and bool(domain.step)
    return not isinstance(domain, Choice) or bool(domain.weights)


def _categories(domain: Choice) -> dict[str, Any]:
    """By label. Optuna takes only scalars, and cannot tell `1` from `True`."""
    values = domain.values
    are_scalars = all(isinstance(value, int | float | str | None) and value == value for value in values)
    if are_scalars and len(set(values)) == len(values):
        return domain.by_label
    return {label: label for label in domain.by_label}
