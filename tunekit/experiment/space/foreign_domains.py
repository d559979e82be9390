"""Turn Ray's domains, and Optuna's and SciPy's distributions, into the forms of an experiment file.

An object is recognised by the module of its class, so none of these libraries is imported.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from tunekit.basics.errors import KeyPath
from tunekit.basics.range_forms import range_form

# A constant may be a whole data set or model. The search for a range in it must not go through all of that.
_MOST_ITEMS = 100
_DEEPEST = 3
_KINDS_BY_SCIPY_NAME = {"uniform": "uniform", "loguniform": "loguniform", "reciprocal": "loguniform", "randint": "int"}


def is_ray_domain(value: object) -> bool:
    return _comes_from(value, "ray.tune.search.sample")


def is_sample_from(value: object) -> bool:
    """Tell whether this is the result of Ray's `tune.sample_from`, the one domain that holds a function."""
    return is_ray_domain(value) and hasattr(value, "func")


def is_scipy_distribution(value: object) -> bool:
    """Tell whether this is one of SciPy's frozen distributions, which have their parameters, like `norm(0, 1)`."""
    return _comes_from(value, "scipy.stats._distn_infrastructure") and hasattr(value, "dist")


def _is_optuna_distribution(value: object) -> bool:
    return _comes_from(value, "optuna.distributions")


def _comes_from(value: object, module: str) -> bool:
    """Tell whether the value's class or one of its bases is defined in this module, without importing that."""
    return any(kind.__module__ == module for kind in type(value).__mro__)


def as_form(value: Any) -> Any:
    """Return another library's range as a form like `{uniform: [0, 1]}`.

    A value that has no form is returned as it is.
    """
    if is_scipy_distribution(value) and value.dist.name in _KINDS_BY_SCIPY_NAME:
        return {_KINDS_BY_SCIPY_NAME[value.dist.name]: [end.item() for end in value.support()]}
    if is_ray_domain(value) and not is_sample_from(value):
        return _from_ray(value)
    if _is_optuna_distribution(value):
        return _from_optuna(value)
    if isinstance(value, Mapping) and set(value) == {"grid_search"}:
        return _from_grid_search(value["grid_search"])
    return value


def is_list_like(value: object) -> bool:
    """Tell whether this is a list, a tuple, or a short sequence of another kind. A long one may be a data set."""
    if isinstance(value, list | tuple):
        return True
    if isinstance(value, str | bytes | bytearray | range):
        return False
    return isinstance(value, Sequence) and len(value) <= _MOST_ITEMS


def find_domain(value: Any, depth: int = _DEEPEST) -> KeyPath | None:
    """Return the path to another library's range that is hidden inside this object, or `None` if none is found."""
    if is_ray_domain(value) or is_scipy_distribution(value) or _is_optuna_distribution(value):
        return ()
    if depth == 0:
        return None
    for key, part in islice(_parts(value), _MOST_ITEMS):
        path = find_domain(part, depth - 1)
        if path is not None:
            return (key, *path)
    return None


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's items or an object's attributes, each with its key. A callable is not looked into."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        names_or_indices = getattr(value, "_fields", range(len(value)))  # A named tuple has `_fields`.
        return zip(names_or_indices, value, strict=False)
    if callable(value):
        return ()
    # A dataclass with slots has its fields outside `__dict__`.
    fields = {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}
    return {**getattr(value, "__dict__", {}), **fields}.items()


def _from_grid_search(values: Any) -> dict[str, Any]:
    """Return the form for Ray's `tune.grid_search`. What is no collection is passed on, for validation to refuse."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return {"grid": list(values)}
    return {"grid": values}


def _from_ray(domain: Any) -> dict[str, Any]:
    """Return the form that has the same values as one of Ray's domains, such as `tune.randint(0, 10)`."""
    if hasattr(domain, "categories"):
        return {"choice": list(domain.categories)}
    sampler = domain.get_sampler()
    step = getattr(sampler, "q", None)
    sampler = getattr(sampler, "sampler", sampler)  # A quantized sampler wraps the real one.
    if hasattr(sampler, "sd"):
        return {"normal": [sampler.mean, sampler.sd], "step": step}
    is_integer, is_log = type(domain).__name__ == "Integer", "Log" in type(sampler).__name__
    if is_integer and step in (None, 1):
        return range_form(domain.lower, domain.upper - 1, is_integer, is_log)  # Ray's randint excludes the top.
    if not step:
        return range_form(domain.lower, domain.upper, is_integer, is_log)
    # Ray's quantized values are multiples of the step, where ours count up from the low end.
    first, last = math.ceil(round(domain.lower / step, 9)), math.floor(round(domain.upper / step, 9))
    exact_step = Decimal(str(step))
    return range_form(float(first * exact_step), float(last * exact_step), is_integer, is_log, step)


def _from_optuna(distribution: Any) -> dict[str, Any]:
    """Return the form that has the same values as one of Optuna's distributions."""
    if hasattr(distribution, "choices"):
        return {"choice": list(distribution.choices)}
    is_integer, step = "Int" in type(distribution).__name__, distribution.step
    if is_integer and step == 1:
        step = None  # That is Optuna's default, and goes without saying.
    return range_form(distribution.low, distribution.high, is_integer, distribution.log, step)
