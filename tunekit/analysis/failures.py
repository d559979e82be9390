"""Which values of a hyperparameter go with a kind of failure, or with breaking a constraint."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.wording import number
from tunekit.model.search_record import SearchRecord

_FEWEST_FAILURES = 3
_CHANCE_OF_A_FALSE_REGION = 0.01


@dataclass
class Region:
    cause: str
    """Of a failure, or `infeasible`."""
    axis: ParamAxis
    side: str
    edge: Any
    inside: set[int]
    failed: set[int]
    trials: int
    others: list[Any]
    """The values outside it."""

    @property
    def where(self) -> str:
        return f"{self.side} {number(self.edge)}"

    @property
    def chance(self) -> float:
        """Of so many failures or more in the region, if they were spread at random: Fisher's exact test."""
        from scipy.stats import hypergeom  # type: ignore[import-untyped]

        hits = len(self.inside & self.failed)
        return float(hypergeom.sf(hits - 1, self.trials, len(self.failed), len(self.inside)))


def failing_regions(record: SearchRecord) -> list[Region]:
    """The surest one for each cause, if it is sure."""
    ended = [trial for trial in record.trials.values() if trial.is_final and trial.parent is None]
    by_cause: defaultdict[str | None, set[int]] = defaultdict(set)
    for trial in ended:
        by_cause[trial.cause or ("infeasible" if trial.is_infeasible else None)].add(trial.id)
    found = []
    for cause, failed in by_cause.items():
        if cause and len(failed) >= _FEWEST_FAILURES:
            axes, numbers = axes_of(record), [trial.id for trial in ended]
            regions = [(each.chance, each) for axis in axes for each in _regions(cause, axis, numbers, failed)]
            surest = sorted(regions, key=lambda pair: pair[0])[:1]
            found += [region for chance, region in surest if chance * len(axes) < _CHANCE_OF_A_FALSE_REGION]
    return found


def _regions(cause: str, axis: ParamAxis, trials: list[int], failed: set[int]) -> Iterator[Region]:
    values = {trial: axis.values[trial] for trial in trials if trial in axis.values}
    edges = list(dict.fromkeys(value for trial, value in values.items() if trial in failed))
    for edge in sorted(edges)[:: 1 + len(edges) // 20] if axis.is_numeric else edges:
        for side, is_inside in _sides(axis, edge):
            inside = {trial for trial, value in values.items() if is_inside(value)}
            if others := [value for value in dict.fromkeys(values.values()) if not is_inside(value)]:
                yield Region(cause, axis, side, edge, inside, failed, len(trials), others)


def _sides(axis: ParamAxis, edge: Any) -> list[tuple[str, Callable[[Any], bool]]]:
    if not axis.is_numeric:
        return [("=", lambda value: value == edge)]
    return [("of at least", lambda value: value >= edge), ("of at most", lambda value: value <= edge)]
