"""A `Space` has constants, and hyperparameters that each have a domain and perhaps a condition.

It turns a sampler's draws into a config. A hyperparameter whose condition does not hold has no draw, and is not in the
config.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from tunekit.basics.errors import KeyPath, Problem
from tunekit.basics.values import derive_seed, label
from tunekit.experiment.space.computed import Computed, Uncomputable, compute
from tunekit.experiment.space.domains import Choice, Domain, Draw, Normal, Range
from tunekit.experiment.space.template import TemplateFiller, constants_in, dotted
from tunekit.model.events import Draws

_SEEDS_TO_NOTICE_CHANCE = 8
_MOST_CHOICES_IN_CORNERS = 10


@dataclass(frozen=True)
class Param:
    """This is one searched hyperparameter."""

    path: KeyPath
    domain: Domain
    when: Mapping[str, frozenset[Draw]] = field(default_factory=dict)
    """The draws of other hyperparameters under which this one exists."""

    @cached_property
    def name(self) -> str:
        return dotted(self.path)

    @property
    def is_grid(self) -> bool:
        return isinstance(self.domain, Choice) and self.domain.grid

    def is_active(self, draws: Draws) -> bool:
        """Tell whether its condition holds under the draws so far, so that it gets a draw too."""
        return all(draws.get(name) in allowed for name, allowed in self.when.items())

    def describe(self) -> dict[str, Any]:
        """Return its domain and its condition as the journal records them."""
        form = self.domain.describe()
        if self.when:
            form["when"] = {name: sorted(allowed, key=str) for name, allowed in self.when.items()}
        return form


class _Corner(NamedTuple):
    """This is a config at the extremes of the space."""

    draws: Draws
    computed: dict[KeyPath, Any]

    @property
    def failures(self) -> list[Uncomputable]:
        return [value for value in self.computed.values() if isinstance(value, Uncomputable)]


@dataclass(frozen=True)
class Space:
    template: Mapping[Any, Any] = field(default_factory=dict)
    """The config, with a `Placeholder` wherever a hyperparameter goes."""
    params: Sequence[Param] = ()
    """The hyperparameters. Each comes after those that its condition names, so they can be drawn in this order."""
    computed: Sequence[Computed] = ()
    likely_mistakes: Sequence[Problem] = ()
    """What is allowed, but is probably not what the user meant."""
    guess: Draws = field(default_factory=dict)
    """The draws that `around` gives."""

    @property
    def is_finite(self) -> bool:
        """Whether a search can use up its configs. With nothing to search it cannot, as trials then differ by seed."""
        is_countable = bool(self.params) and all(param.domain.size < math.inf for param in self.params)
        return is_countable and not self._computes_at_random

    def config(self, draws: Draws, recorded: Mapping[str, Any] | None = None, seed: int = 0) -> dict[str, Any]:
        """Return the config for these draws. `seed` is for `sample_from` functions.

        `recorded` is the trial's config in the journal. It supplies choices that have since left the space.
        """
        config_with = partial(self._filled, draws, recorded)
        return config_with(compute(self.computed, config_with, seed))

    def describe(self) -> dict[str, Any]:
        """Return the space as the journal records it, by dotted names."""
        searched = {param.name: param.describe() for param in self.params}
        return {"searched": searched, "constants": dict(constants_in(self.template))}

    def _filled(self, draws: Draws, recorded: Mapping[str, Any] | None, computed: dict[KeyPath, Any]) -> dict[str, Any]:
        """Return the template with the draws and the computed values filled in."""
        domains = {param.name: param.domain for param in self.params}
        config: dict[str, Any] = TemplateFiller(domains, draws, computed).fill(self.template, recorded)
        return config

    # Listing and counting finite hyperparameters

    def combinations(self, params: Sequence[Param], fixed: Draws | None = None) -> Iterator[Draws]:
        """Yield every way to draw these finite hyperparameters that agrees with `fixed`."""
        return _completions({}, params, fixed or {})

    def count(self, params: Sequence[Param], most: int) -> int:
        """Return how many `combinations` there are, but at most `most`, without listing them.

        The combinations of the first few hyperparameters differ only in which of the later ones their conditions rule
        out. So they are counted in groups, by a bit mask of those that are ruled out.
        """
        groups = Counter({0: 1})
        for index in range(len(params)):
            groups = _groups_after_drawing(params, index, groups)
            if groups.total() >= most:
                return most
        return groups.total()

    # Sample configs for checks

    def corners(self) -> list[dict[str, Any]]:
        """Return a few configs to check code with, in which every hyperparameter takes each of its extremes."""
        return [self._filled(each.draws, None, each.computed) for each in self._corners() if not each.failures]

    def failures(self) -> list[Uncomputable]:
        """Return the errors of `sample_from` functions if every corner has one.

        Otherwise only some trials will fail.
        """
        if not self.computed:
            return []
        corners = list(self._corners())
        if not all(corner.failures for corner in corners):
            return []
        return corners[0].failures

    def _corners(self, seed: int = 0) -> Iterator[_Corner]:
        """Yield the corner with each hyperparameter's first extreme, then that with its last, its second, and so on."""
        extremes = {param.name: _extremes(param.domain) for param in self.params}
        for from_the_front in range(max(map(len, extremes.values()), default=1)):
            for index in (from_the_front, -1 - from_the_front):
                draws: Draws = {}
                for param in self.params:
                    if param.is_active(draws):
                        draws[param.name] = _item_nearest(extremes[param.name], index)
                config_with = partial(self._filled, draws, None)
                yield _Corner(draws, compute(self.computed, config_with, derive_seed(seed, index)))

    @cached_property
    def _computes_at_random(self) -> bool:
        """Whether a `sample_from` function gives other values on another seed, so that configs need never repeat."""
        if not self.computed:
            return False
        results = set()
        for seed in range(_SEEDS_TO_NOTICE_CHANCE):
            results.add(label([corner.computed for corner in self._corners(seed)]))
        return len(results) > 1


def _completions(draws: Draws, params: Sequence[Param], fixed: Draws) -> Iterator[Draws]:
    """Yield every way to add draws of these finite hyperparameters to the draws so far. Those in `fixed` are kept."""
    if not params:
        yield draws
        return
    param, later = params[0], params[1:]
    if not param.is_active(draws):
        yield from _completions(draws, later, fixed)
        return
    assert not isinstance(param.domain, Normal)
    options: Iterable[Draw] = param.domain.draws()
    if param.name in fixed:
        options = [fixed[param.name]]
    for draw in options:
        yield from _completions({**draws, param.name: draw}, later, fixed)


def _groups_after_drawing(params: Sequence[Param], index: int, groups: Counter[int]) -> Counter[int]:
    """Extend the counted combinations by the hyperparameter at this index.

    A group's key is a bit mask, in which bit n says that hyperparameter n is ruled out. Its value is its combinations.
    """
    param, own_bit = params[index], 1 << index
    allowed_by_dependent = {1 << at: each.when[param.name] for at, each in enumerate(params) if param.name in each.when}
    effects_if_drawn = _effects_of_draws(param, allowed_by_dependent)
    effects_if_ruled_out = Counter({sum(allowed_by_dependent): 1})  # It has no draw, so no dependent has one either.
    after = Counter[int]()
    for ruled_out, combinations in groups.items():
        effects = effects_if_ruled_out if ruled_out & own_bit else effects_if_drawn
        for newly_ruled_out, draws in effects.items():
            # Its own bit no longer matters, and clearing it lets groups merge.
            after[(ruled_out | newly_ruled_out) & ~own_bit] += combinations * draws
    return after


def _effects_of_draws(param: Param, allowed_by_dependent: Mapping[int, frozenset[Draw]]) -> Counter[int]:
    """Count the hyperparameter's draws by which of its dependents they rule out, as a mask of the dependents' bits.

    Only the draws that a condition names are looked at. All others rule out every dependent, and may be very many.
    """
    named = frozenset().union(*allowed_by_dependent.values())
    effects = Counter[int]()
    for draw in named:
        effects[sum(bit for bit, allowed in allowed_by_dependent.items() if draw not in allowed)] += 1
    return effects + Counter({sum(allowed_by_dependent): int(param.domain.size) - len(named)})


def _extremes(domain: Domain) -> Sequence[Draw]:
    """Return the draws that corners take: a range's two ends, a choice's first values, or a distribution's middle."""
    if isinstance(domain, Range):
        return [domain.snap(domain.low), domain.snap(domain.high)]
    if isinstance(domain, Choice):
        return list(domain.by_label)[:_MOST_CHOICES_IN_CORNERS]
    return [domain.snap(domain.mean)]


def _item_nearest(items: Sequence[Draw], index: int) -> Draw:
    """Return `items[index]`. An index past either end, from the front or from the back, gives the item at that end."""
    return items[max(min(index, len(items) - 1), -len(items))]
