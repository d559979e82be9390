"""Say how sure a mean over a few seeds is."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from tunekit.analysis.wording import number


def interval_of(values: Sequence[float]) -> list[float] | None:
    """Return both ends of Student's 95% interval for the mean. It takes two or more values, all of them finite."""
    return interval_beside(values, others=[])


def interval_beside(values: Sequence[float], others: Sequence[Sequence[float]]) -> list[float] | None:
    """Return that interval for the best of several samples, with at least the deviation that they have on average.

    A few seeds often miss a config's rare bad ones, and that very luck makes it the best. Its rivals show the noise.
    """
    if not _can_show_noise(values):
        return None
    from scipy.special import stdtrit  # type: ignore[import-untyped]

    variances = [variance(sample) for sample in others if _can_show_noise(sample)]
    deviation = math.sqrt(max(variance(values), fmean(variances or [0.0])))
    margin = float(stdtrit(len(values) - 1, 0.975)) * deviation / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]


def _can_show_noise(values: Sequence[float]) -> bool:
    return len(values) >= 2 and all(map(math.isfinite, values))


def interval_of_the_difference(first: Sequence[float], second: Sequence[float]) -> list[float] | None:
    """Return the interval for the mean difference between two configs that have run on the same seeds."""
    return interval_of([own - theirs for own, theirs in zip(first, second, strict=True)])


def includes_zero(interval: Sequence[float]) -> bool:
    low, high = interval
    return low <= 0 <= high


def interval_text(interval: Sequence[float]) -> str:
    low, high = interval
    return f"{number(low)} to {number(high)}"


def seed_made_no_difference(scores: Sequence[float]) -> bool:
    """Tell whether several seeds gave exactly the same score, which means that the code ignores the trial's seed."""
    return len(scores) > 1 and len(set(scores)) == 1
