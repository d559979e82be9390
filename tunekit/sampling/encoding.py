"""Translate domains and draws for Optuna.

Optuna sees the real values wherever it can, since a user's sampler object may name them, as a `GridSampler` does. A
domain that it has no distribution for is shown to it as a uniform quantile.
"""

from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tunekit.experiment.space.domains import Choice, Domain, Draw, Range
from tunekit.experiment.space.quantiles import MARGIN, draw_at, quantile


def distribution(domain: Domain) -> BaseDistribution:
    """Return the distribution from which Optuna is to sample this domain."""
    if _is_sampled_by_quantile(domain):
        return FloatDistribution(MARGIN, 1 - MARGIN)
    if isinstance(domain, Choice):
        return CategoricalDistribution(list(_categories_by_label(domain).values()))
    assert isinstance(domain, Range)
    if domain.integer:
        return IntDistribution(int(domain.low), int(domain.last), domain.log, int(domain.step or 1))
    return FloatDistribution(domain.low, domain.last, domain.log, domain.step)


def decode(domain: Domain, sampled: Any) -> Draw:
    """Return the draw for a value that Optuna has sampled from the domain's `distribution`."""
    if _is_sampled_by_quantile(domain):
        return draw_at(domain, sampled)
    if isinstance(domain, Choice):
        labels_by_category = {category: label for label, category in _categories_by_label(domain).items()}
        return labels_by_category[sampled]
    return domain.snap(sampled)


def encode(domain: Domain, draw: Any) -> Any:
    """Return the value that stands for a draw in Optuna's study. This is the inverse of `decode`."""
    if _is_sampled_by_quantile(domain):
        return quantile(domain, draw)
    if isinstance(domain, Choice):
        return _categories_by_label(domain)[draw]
    return draw


def _is_sampled_by_quantile(domain: Domain) -> bool:
    """Tell whether Optuna lacks this kind of domain.

    It has no steps on a log scale, no weighted choice, and no normal or SciPy distribution.
    """
    if isinstance(domain, Range):
        return domain.log and bool(domain.step)
    if isinstance(domain, Choice):
        return bool(domain.weights)
    return True


def _categories_by_label(choice: Choice) -> dict[str, Any]:
    """Return Optuna's categories for a choice: the real values if it can handle them, and else their labels.

    Optuna takes only scalars, and tells them apart by `==`. That fails for NaN, and for `1` beside `True`.
    """
    values = choice.values
    are_comparable_scalars = all(isinstance(value, int | float | str | None) and value == value for value in values)
    if are_comparable_scalars and len(set(values)) == len(values):
        return choice.by_label
    return {label: label for label in choice.by_label}
