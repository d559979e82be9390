"""Read `defaults`: the one config that names every hyperparameter, and whose values may lie outside the space."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tunekit.basics.errors import InputError, Problem
from tunekit.experiment.space.domains import Choice, Draw, draw_label
from tunekit.experiment.space.forms import is_number
from tunekit.experiment.space.parsing import draw_for, written_values
from tunekit.experiment.space.search_space import Param, Space
from tunekit.model.events import Draws


class Defaults(NamedTuple):
    draws: Draws
    space: Space
    """The search's space, with a choice of the default value in place of each domain that could not give it."""


def parse_defaults(space: Space, written: Mapping[Any, Any]) -> Defaults:
    """Return the draws of the defaults, or refuse them if they leave out a hyperparameter whose condition holds."""
    values = {param.name: value for param, value, _ in written_values(space, written)}
    draws: Draws = {}
    params, missing = [], []
    for param in space.params:
        if param.is_active(draws) and param.name in values:
            param, draws[param.name] = _able_to_give(param, values[param.name])
        elif param.is_active(draws):
            missing.append(param.name)
        params.append(param)
    if missing:
        fix = "give each hyperparameter the value that you would run without a search"
        raise InputError(Problem((), f"has no value for {', '.join(missing)}", fix))
    return Defaults(draws, replace(space, params=params))


def _able_to_give(param: Param, value: Any) -> tuple[Param, Draw]:
    """Return the hyperparameter, changed if need be so that it can give this value, and the draw that does."""
    draw = draw_for(param, value)
    if draw is not None:
        return param, draw
    if is_number(value) and not isinstance(param.domain, Choice):
        return param, value  # A range takes any number as it is.
    return replace(param, domain=Choice([value], name=param.name)), draw_label(value, param.name)


def nearest_draws(space: Space, draws: Draws) -> Draws:
    """Move each draw to the nearest that the space has. A value that is no number has none, and is left out."""
    nearest: Draws = {}
    for param in space.params:
        draw = draws.get(param.name)
        if draw is not None and param.domain.admits(draw):
            nearest[param.name] = draw
        elif isinstance(draw, int | float) and not isinstance(param.domain, Choice):
            nearest[param.name] = param.domain.snap(draw)
    return nearest
