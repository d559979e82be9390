"""Compute the values that Ray's `tune.sample_from` derives from the rest of a trial's config.

A resume must get the same values again, so the global random generators are seeded for each call. A function that
raises fails only its own trial, and not the search.
"""

import inspect
import numbers
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from tunekit.basics.errors import KeyPath, TunekitError
from tunekit.basics.values import derive_seed, plain
from tunekit.experiment.space.foreign_domains import is_ray_domain


@dataclass(frozen=True)
class Computed:
    """This marks the place in a config whose value a `sample_from` function gives."""

    path: KeyPath
    function: Callable[..., Any]

    def __repr__(self) -> str:
        return "tune.sample_from(...)"


@dataclass(frozen=True)
class Uncomputable:
    """This stands in a config for a value whose function has failed."""

    path: KeyPath
    reason: str

    def __repr__(self) -> str:
        return f"<{self.reason}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Make unpickling raise the error. A config is unpickled in its trial's process, so only that trial fails."""
        return _fail, (f"the sample_from of `{'.'.join(map(str, self.path))}` {self.reason}",)


def compute(
    computed: Sequence[Computed], config_with: Callable[[dict[KeyPath, Any]], dict[str, Any]], seed: int
) -> dict[KeyPath, Any]:
    """Return each computed value by its path. `config_with` gives the config with the values that are known so far.

    A function may read another's value. It is then put off to a later round, until that value is known.
    """
    values: dict[KeyPath, Any] = {}
    pending = list(computed)
    while pending:
        put_off = []
        for item in pending:
            try:
                with _seeded(derive_seed(seed, *item.path)):
                    values[item.path] = _call(item.function, config_with(values))
            except _NotComputedYet:
                put_off.append(item)
            except Exception as error:  # noqa: BLE001 - the user's function can raise anything
                values[item.path] = Uncomputable(item.path, f"raised {type(error).__name__}: {error}")
        if len(put_off) == len(pending):  # They all wait for each other.
            return values | {item.path: Uncomputable(item.path, "depends on its own value") for item in put_off}
        pending = put_off
    return values


def as_recorded(value: Any, recorded: Any) -> Any:
    """Return the journal's number or text if a function has now given another of that type, and else the new value.

    A function with a random source of its own cannot be seeded, but its trial must keep its config over a resume.
    """
    is_recorded_exactly = isinstance(value, numbers.Real | str) and type(plain(value)) is type(recorded)
    if is_recorded_exactly and plain(value) != recorded:
        return recorded
    return value


def _call(function: Callable[..., Any], config: dict[str, Any]) -> Any:
    """Call a `sample_from` function, with the config if it takes an argument, and return a value for the config."""
    try:
        inspect.signature(function).bind(config)
    except TypeError:
        value = function()
    else:
        value = function(_RootConfigView(config))
    if is_ray_domain(value):  # It may return a range, such as `tune.uniform(0, config["top"])`.
        return value.sample()
    if isinstance(value, _ConfigView):
        return dict(value)
    return value


class _NotComputedYet(BaseException):
    """A function has read a value that is still to be computed. This is no `Exception`, which it might catch."""


class _ConfigView(dict[Any, Any]):
    """This is the config as a `sample_from` function sees it. Its keys are attributes too, as they are under Ray."""

    def __getitem__(self, key: Any) -> Any:
        """Return the value, or put the function off if that value, or an item of it, is still to be computed."""
        value = super().__getitem__(key)
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Computed) for item in items):
            raise _NotComputedYet
        if type(value) is dict:
            return _ConfigView(value)
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        """Look the key up through `__getitem__`, which a dict's own `get` would bypass."""
        if key in self:
            return self[key]
        return default

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the config has no `{name}`") from None


class _RootConfigView(_ConfigView):
    def __missing__(self, key: Any) -> Any:
        """Give the whole config for the key `config`, so that Ray's older `spec.config.a` works like `config["a"]`."""
        if key != "config":
            raise KeyError(key)
        return dict(self)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch for the block, and restore their states afterwards."""
    import numpy

    with ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        random.seed(seed)
        afterwards.callback(numpy.random.set_state, numpy.random.get_state())
        numpy.random.seed(seed)
        # torch is slow to import, so it is only seeded if it is loaded already.
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            afterwards.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def _fail(message: str) -> NoReturn:
    raise TunekitError(message)
