"""Values that a function computes from the rest of a trial's config: Ray's `tune.sample_from`."""

import inspect
import numbers
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from tunekit.basics.errors import KeyPath, TunekitError
from tunekit.basics.values import derive_seed, plain
from tunekit.experiment.space.foreign_domains import is_rays


@dataclass(frozen=True)
class Computed:
    path: KeyPath
    function: Callable[..., Any]

    def __repr__(self) -> str:
        return "tune.sample_from(...)"


@dataclass(frozen=True)
class Uncomputable:
    """Stands in for the value, and raises where the config is unpickled. So one trial fails, not the search."""

    path: KeyPath
    reason: str

    def __repr__(self) -> str:
        return f"<{self.reason}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _fail, (f"the sample_from of `{'.'.join(map(str, self.path))}` {self.reason}",)


def compute(
    computed: Sequence[Computed], config_with: Callable[[dict[KeyPath, Any]], dict[str, Any]], seed: int
) -> dict[KeyPath, Any]:
    """Each value by its path. A function that reads another's value is called again once that is known."""
    values: dict[KeyPath, Any] = {}
    while pending := [item for item in computed if item.path not in values]:
        for item in pending:
            try:
                with _seeded(derive_seed(seed, *item.path)):
                    values[item.path] = _call(item.function, config_with(values))
            except _NotYet:
                continue
            except Exception as error:  # noqa: BLE001 - the user's function can raise anything
                values[item.path] = Uncomputable(item.path, f"raised {type(error).__name__}: {error}")
        if not any(item.path in values for item in pending):
            values |= {item.path: Uncomputable(item.path, "depends on its own value") for item in pending}
    return values


def as_recorded(value: Any, recorded: Any) -> Any:
    """A function with a random source of its own may give another value on a resume. The journal's stands."""
    is_exact = isinstance(value, numbers.Real | str) and type(plain(value)) is type(recorded)
    return recorded if is_exact and plain(value) != recorded else value


def _call(function: Callable[..., Any], config: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(config)
    except TypeError:
        value = function()
    else:
        value = function(_Spec(config))
    return value.sample() if is_rays(value) else dict(value) if isinstance(value, _View) else value


class _NotYet(BaseException):
    """Not an `Exception`, which the user's function might catch."""


class _View(dict[Any, Any]):
    """A config whose keys are attributes too."""

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if any(isinstance(item, Computed) for item in (value if isinstance(value, list | tuple) else [value])):
            raise _NotYet
        return _View(value) if type(value) is dict else value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the config has no `{name}`") from None


class _Spec(_View):
    """Serves both `config["a"]` and the older `spec.config.a`."""

    def __missing__(self, key: Any) -> Any:
        if key != "config":
            raise KeyError(key)
        return dict(self)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The global random streams start from the seed, and are afterwards as they were."""
    import numpy

    streams: list[tuple[Any, Any, Any]] = [
        (random.seed, random.setstate, random.getstate()),
        (numpy.random.seed, numpy.random.set_state, numpy.random.get_state()),
    ]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        streams.append((generator.manual_seed, generator.set_state, generator.get_state()))
    try:
        for reseed, _, _ in streams:
            reseed(seed)
        yield
    finally:
        for _, restore, state in streams:
            restore(state)


def _fail(message: str) -> NoReturn:
    raise TunekitError(message)
