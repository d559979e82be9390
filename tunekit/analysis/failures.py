"""Find the values of a hyperparameter that go with a kind of failure, or with breaking a constraint.

A region such as "lr of at least 0.1" is named only if chance is very unlikely to have put so many failures into it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.thinning import thinned
from tunekit.analysis.wording import number
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord

INFEASIBLE = "infeasible"
_FEWEST_FAILURES = 3
_MOST_EDGES = 20
_CHANCE_OF_A_FALSE_REGION = 0.01


class Side(Enum):
    """How the values in a region compare with its edge."""

    EQUAL = "="
    AT_LEAST = "of at least"
    AT_MOST = "of at most"

    def includes(self, value: Any, edge: Any) -> bool:
        if self is Side.AT_LEAST:
            return bool(value >= edge)
        if self is Side.AT_MOST:
            return bool(value <= edge)
        return bool(value == edge)


@dataclass
class Region:
    cause: str
    """The cause of a failure, or `INFEASIBLE` for breaking a constraint."""
    axis: ParamAxis
    side: Side
    edge: Any
    inside: set[int]
    """The ids of the trials in the region."""
    failed: set[int]
    """The ids of all trials with this cause, whether or not they are in the region."""
    trials: int
    """The number of all trials that were looked at."""
    values_outside: list[Any]

    @property
    def where(self) -> str:
        """The region in words, such as "of at least 0.1"."""
        return f"{self.side.value} {number(self.edge)}"

    @property
    def p_value(self) -> float:
        """The chance of so many failures in the region, or more, if they fell at random (Fisher's exact test)."""
        from scipy.stats import hypergeom  # type: ignore[import-untyped]

        hits = len(self.inside & self.failed)
        return float(hypergeom.sf(hits - 1, self.trials, len(self.failed), len(self.inside)))


def failing_regions(record: SearchRecord) -> list[Region]:
    """Return, for each cause of failure, the region that explains it best, if any does so beyond chance."""
    ended = [trial for trial in record.trials.values() if trial.is_final and trial.parent is None]
    ended_ids = [trial.id for trial in ended]
    regions = []
    for cause, failed in _ids_by_cause(ended).items():
        if len(failed) < _FEWEST_FAILURES:
            continue
        if region := _surest_region(cause, axes_of(record), ended_ids, failed):
            regions.append(region)
    return regions


def _ids_by_cause(trials: list[TrialRecord]) -> dict[str, set[int]]:
    """Group the trials that went wrong by their cause, as each cause may go with another region of the space."""
    ids: defaultdict[str, set[int]] = defaultdict(set)
    for trial in trials:
        if trial.cause:
            ids[trial.cause].add(trial.id)
        elif trial.is_infeasible:
            ids[INFEASIBLE].add(trial.id)
    return ids


def _surest_region(cause: str, axes: list[ParamAxis], trials: list[int], failed: set[int]) -> Region | None:
    """Return the region that chance is least likely to have made, unless even that one could be chance."""
    candidates = [region for axis in axes for region in _candidate_regions(cause, axis, trials, failed)]
    if not candidates:
        return None
    surest = min(candidates, key=lambda region: region.p_value)
    # Each hyperparameter is one more chance of a false find, so the test is that much stricter (Bonferroni).
    if surest.p_value * len(axes) < _CHANCE_OF_A_FALSE_REGION:
        return surest
    return None


def _candidate_regions(cause: str, axis: ParamAxis, trials: list[int], failed: set[int]) -> Iterator[Region]:
    """Yield the regions of one hyperparameter whose edge is a failed trial's value, and that leave some value out.

    A region is tightest when it ends at a failed trial, and one that holds every value would explain nothing.
    """
    values = {trial: axis.values[trial] for trial in trials if trial in axis.values}
    failed_values = [value for trial, value in values.items() if trial in failed]
    distinct_values = dict.fromkeys(values.values())
    for side, edge in _cuts(axis, failed_values):
        inside = {trial for trial, value in values.items() if side.includes(value, edge)}
        values_outside = [value for value in distinct_values if not side.includes(value, edge)]
        if values_outside:
            yield Region(cause, axis, side, edge, inside, failed, len(trials), values_outside)


def _cuts(axis: ParamAxis, failed_values: list[Any]) -> Iterator[tuple[Side, Any]]:
    """Yield the ways to cut an axis at these values. Numbers are cut to either side, and other choices singled out.

    Only some of many edges are tried, so that a large search's advice stays quick.
    """
    edges = list(dict.fromkeys(failed_values))
    if not axis.is_numeric:
        yield from ((Side.EQUAL, edge) for edge in edges)
        return
    for edge in thinned(sorted(edges), _MOST_EDGES):
        yield Side.AT_LEAST, edge
        yield Side.AT_MOST, edge
