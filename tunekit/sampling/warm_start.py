"""What earlier searches have to teach: their best configs, moved into this search's space. No score is carried over."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

from tunekit.basics.values import value_at
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.space.domains import Choice, Param
from tunekit.experiment.space.forms import draw_for
from tunekit.importers.optuna_history import MOST_CONFIGS
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord

_ABSENT = object()


def leading_configs(record: SearchRecord) -> list[dict[str, Any]]:
    return [trial.config for trial in record.standing.leaders(MOST_CONFIGS, record.standing.ranking)]


def best_configs(sources: Sequence[Sequence[dict[str, Any]]], experiment: Experiment) -> list[Draws]:
    """Each source's best, then each one's second best, and so on."""
    moved = (_moved(config, experiment) for config in chain.from_iterable(zip_longest(*sources)) if config)
    return list({frozenset(draws.items()): draws for draws in moved if draws}.values())[:MOST_CONFIGS]


def _moved(config: dict[str, Any], experiment: Experiment) -> Draws:
    if not experiment.space:
        return experiment.draws_of(config)
    draws = {
        param.name: _draw(param, value_at(config, param.name, _ABSENT)) for param in experiment.search_space.params
    }
    return {name: draw for name, draw in draws.items() if draw is not None}


def _draw(param: Param, value: Any) -> int | float | str | None:
    """A value that the range no longer has becomes the nearest that it has."""
    if isinstance(param.domain, Choice):
        return None if value is _ABSENT or param.is_grid else draw_for(param, value)
    return param.domain.snap(value) if type(value) in (int, float) else None
