"""Ray's domains, and Optuna's and SciPy's distributions, as the forms of an experiment file, without importing any."""

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from tunekit.basics.errors import KeyPath

# A constant may be a whole data set or model, which must not be searched through.
_MOST_ITEMS, _DEEPEST = 100, 3
_SCIPYS_RANGES = {"uniform": "uniform", "loguniform": "loguniform", "reciprocal": "loguniform", "randint": "int"}


def is_rays(value: object) -> bool:
    return _comes_from(value, "ray.tune.search.sample")


def is_sample_from(value: object) -> bool:
    return is_rays(value) and hasattr(value, "func")


def is_scipys(value: object) -> bool:
    return _comes_from(value, "scipy.stats._distn_infrastructure") and hasattr(value, "dist")


def as_form(value: Any) -> Any:
    """Any other value is returned as it is."""
    if is_scipys(value) and (kind := _SCIPYS_RANGES.get(value.dist.name)):
        return {kind: [end.item() for end in value.support()]}
    if is_rays(value) and not is_sample_from(value):
        return _from_ray(value)
    if _comes_from(value, "optuna.distributions"):
        return _from_optuna(value)
    if isinstance(value, Mapping) and set(value) == {"grid_search"}:
        values = value["grid_search"]
        return {"grid": list(values) if isinstance(values, Iterable) and not isinstance(values, str) else values}
    return value


def is_list_like(value: object) -> bool:
    if isinstance(value, str | bytes | bytearray | range) or not isinstance(value, Sequence):
        return False
    return isinstance(value, list | tuple) or len(value) <= _MOST_ITEMS


def find_domain(value: Any, depth: int = _DEEPEST) -> KeyPath | None:
    """The way to another library's range inside a container, or among an object's attributes."""
    if is_rays(value) or is_scipys(value) or _comes_from(value, "optuna.distributions"):
        return ()
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    elif not callable(value):
        parts = {**getattr(value, "__dict__", {}), **_slots(value)}.items()
    for key, part in islice(parts, _MOST_ITEMS if depth else 0):
        if (inside := find_domain(part, depth - 1)) is not None:
            return (key, *inside)
    return None


def _slots(value: object) -> dict[str, Any]:
    return {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}


def _comes_from(value: object, module: str) -> bool:
    return any(kind.__module__ == module for kind in type(value).__mro__)


def _from_ray(domain: Any) -> dict[str, Any]:
    if hasattr(domain, "categories"):
        return {"choice": list(domain.categories)}
    sampler, integer = domain.get_sampler(), type(domain).__name__ == "Integer"
    step = getattr(sampler, "q", None)
    sampler = getattr(sampler, "sampler", sampler)
    if hasattr(sampler, "sd"):
        return {"normal": [sampler.mean, sampler.sd], "step": step}
    low, high = domain.lower, domain.upper
    if integer and step in (None, 1):
        high, step = high - 1, None  # Ray's randint excludes the top.
    elif step:
        # Ray's quantized values are multiples of the step, not offsets from the low end.
        first, last = math.ceil(round(low / step, 9)), math.floor(round(high / step, 9))
        low, high = (float(times * Decimal(str(step))) for times in (first, last))
    return _range(low, high, integer, "Log" in type(sampler).__name__, step)


def _from_optuna(distribution: Any) -> dict[str, Any]:
    if hasattr(distribution, "choices"):
        return {"choice": list(distribution.choices)}
    integer = "Int" in type(distribution).__name__
    step = None if integer and distribution.step == 1 else distribution.step
    return _range(distribution.low, distribution.high, integer, distribution.log, step)


def _range(low: float, high: float, integer: bool, log: bool, step: float | None) -> dict[str, Any]:
    kind = ("log" if log else "") + ("int" if integer else "uniform")
    return {kind: [low, high], **({"step": step} if step else {})}
