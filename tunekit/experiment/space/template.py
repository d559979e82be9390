"""A space's template has the shape of its configs.

It is made of dicts, lists and tuples. Each leaf is a `Constant`, a `Placeholder` for a hyperparameter, or a `Computed`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunekit.basics.errors import KeyPath
from tunekit.basics.values import flatten, plain
from tunekit.experiment.space.computed import Computed, as_recorded
from tunekit.experiment.space.domains import Choice, Domain
from tunekit.model.events import Draws


@dataclass(frozen=True)
class Placeholder:
    name: str
    """The hyperparameter's dotted name."""


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class TemplateFiller:
    """This turns a template into the config for one set of draws."""

    domains: Mapping[str, Domain]
    draws: Draws
    computed: Mapping[KeyPath, Any]
    """The values that `sample_from` functions have given so far. Any other stays a `Computed` in the config."""

    def fill(self, node: Any, recorded: Any) -> Any:
        """Return the part of the config for this node. `recorded` is the same part in the journal, or `None`."""
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Placeholder):
            return self._drawn_value(node.name, recorded)
        if isinstance(node, Computed):
            return as_recorded(self.computed.get(node.path, node), recorded)
        if isinstance(node, dict):
            return self._fill_dict(node, recorded)
        if not isinstance(recorded, list | tuple) or len(recorded) != len(node):
            recorded = [None] * len(node)
        return type(node)(map(self.fill, node, recorded))

    def _drawn_value(self, name: str, recorded: Any) -> Any:
        """Return the value for a hyperparameter's draw. For a label that the space lacks, it is the recorded one."""
        domain, draw = self.domains[name], self.draws[name]
        if isinstance(domain, Choice):
            return domain.by_label.get(str(draw), recorded)
        return recorded if isinstance(draw, str) else draw

    def _fill_dict(self, node: dict[Any, Any], recorded: Any) -> dict[Any, Any]:
        """Fill in each entry. A hyperparameter without a draw is left out, as its `when` does not hold."""
        if not isinstance(recorded, dict):
            recorded = {}
        filled = {}
        for key, item in node.items():
            if isinstance(item, Placeholder) and item.name not in self.draws:
                continue
            # The journal may have turned an integer key into text.
            filled[key] = self.fill(item, recorded.get(key, recorded.get(str(key))))
        return filled


def constants_in(node: Any, path: KeyPath = ()) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and plain value of everything in a template that the sampler does not choose."""
    if isinstance(node, Constant):
        yield from flatten({dotted(path): plain(node.value)}).items()
    elif isinstance(node, Computed):
        yield dotted(path), repr(node)
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from constants_in(item, (*path, key))
    elif isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from constants_in(item, (*path, index))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
