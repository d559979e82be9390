"""Move the best configs of earlier searches into this search's space, for `warm_start`.

No score is carried over, so the data, the code and the metric may all differ.
"""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

from tunekit.basics.values import value_at
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.space.domains import Choice, Draw
from tunekit.experiment.space.parsing import draw_for
from tunekit.experiment.space.search_space import Param
from tunekit.importers.optuna_history import MOST_CONFIGS
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord

_ABSENT = object()


def leading_configs(record: SearchRecord) -> list[dict[str, Any]]:
    """Return the best few distinct configs of an earlier search, best first."""
    return [trial.config for trial in record.standing.leaders(MOST_CONFIGS, record.standing.ranking)]


def best_configs(sources: Sequence[Sequence[dict[str, Any]]], experiment: Experiment) -> list[Draws]:
    """Merge the ranked configs of several searches into distinct draws for this one.

    Their scores cannot be compared, so they take turns: each source's best, then each one's second best, and so on.
    """
    in_turns = filter(None, chain.from_iterable(zip_longest(*sources)))
    distinct = {}
    for config in in_turns:
        if draws := _draws_in_this_space(config, experiment):
            distinct[frozenset(draws.items())] = draws
    return list(distinct.values())[:MOST_CONFIGS]


def _draws_in_this_space(config: dict[str, Any], experiment: Experiment) -> Draws:
    """Return the draws that come nearest to an earlier config. What it gives no value for is left to the sampler."""
    if not experiment.space:  # An Optuna objective has no space yet.
        return experiment.draws_of(config)
    draws: Draws = {}
    for param in experiment.search_space.params:
        draw = _nearest_draw(param, value_at(config, param.name, _ABSENT))
        if draw is not None:
            draws[param.name] = draw
    return draws


def _nearest_draw(param: Param, value: Any) -> Draw | None:
    """Return the draw for an earlier value, or `None`. A number moves into its range, but a choice must still exist."""
    if value is _ABSENT or param.is_grid:  # A grid tries all its values anyway.
        return None
    if isinstance(param.domain, Choice):
        return draw_for(param, value)
    if type(value) in (int, float):
        return param.domain.snap(value)
    return None
