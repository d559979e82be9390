"""Turn one form of a space, such as `{loguniform: [1e-4, 1e-1]}`, into its domain, or refuse it with a fix."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from tunekit.basics.errors import nearest, refusal
from tunekit.basics.values import label
from tunekit.experiment.space.domains import Choice, Domain, FromScipy, Normal, Range
from tunekit.experiment.space.foreign_domains import as_form, is_list_like, is_sample_from, is_scipy_distribution

FORMS = {
    **dict.fromkeys(["uniform", "loguniform", "int", "logint", "normal"], ("step", "when", "around")),
    "choice": ("weights", "when", "around"),
    "grid": ("when",),
}
"""Each kind of range, with the options that it takes."""
_OPTIONS = set().union(*FORMS.values())
_KINDS_BY_RAY_NAME = {"randint": "int", "lograndint": "logint", "quniform": "uniform", "randn": "normal"}
_FIRST_LETTERS_OF_KINDS = "cgilnqru"
"""Each of our kinds and of Ray's names begins with one of these."""
_LARGEST = 1e15
"""Not far beyond this, a float can no longer hold every whole number."""


def parse_domain(value: Any) -> Domain | None:
    """Return the domain that a value of the space stands for, or `None` if it is no range. A faulty one is refused."""
    form = as_form(value)
    if is_scipy_distribution(form):
        return FromScipy(float(form.median()), float(form.std()), frozen=form)
    if not isinstance(form, Mapping):
        return None
    kind = next((key for key in form if key in FORMS), None)
    if kind is None:
        _refuse_a_misspelt_kind(form)
        return None
    _refuse_unknown_options(kind, form)
    if kind in ("choice", "grid"):
        return _choice(kind, form)
    if kind == "normal":
        return _normal(form)
    return _range(kind, form)


def holds_a_domain(value: Any) -> bool:
    """Tell whether the value is a range or a `sample_from`, or has one anywhere in its mappings and lists."""
    value = as_form(value)
    if isinstance(value, Mapping):
        return _kind_like_key(value) in FORMS or any(map(holds_a_domain, value.values()))
    if is_list_like(value):
        return any(map(holds_a_domain, value))
    return is_sample_from(value) or is_scipy_distribution(value)


def is_number(value: Any) -> bool:
    """Tell whether this can be a bound or a value of a range: a finite number, also of NumPy's, but no boolean."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and bool(abs(value) < _LARGEST)


def _kind_like_key(mapping: Mapping[Any, Any]) -> Any:
    """Return the key that stands where a form has its kind, or `None`.

    That is the only key beside options, and it holds a list.
    """
    keys = [key for key in mapping if key not in _OPTIONS]
    if len(keys) == 1 and is_list_like(mapping[keys[0]]):
        return keys[0]
    return None


def _refuse_a_misspelt_kind(mapping: Mapping[Any, Any]) -> None:
    """Refuse a mapping like `{unifrom: [0, 1]}`. It would pass for a constant, and nothing would be searched."""
    key = _kind_like_key(mapping)
    if key is None or not isinstance(mapping[key], list):
        return
    if meant := _kind_meant_by(str(key)):
        fix = f"did you mean `{meant}`? For a plain mapping write {{value: {{...}}}}"
        raise refusal("is not a kind of range", fix, (key,))


def _kind_meant_by(word: str) -> str | None:
    """Return the kind for Ray's name of it, or for a typing error. A word that is merely similar may be a real key."""
    if word in _KINDS_BY_RAY_NAME:
        return _KINDS_BY_RAY_NAME[word]
    kind = nearest(word, FORMS)
    if kind and abs(len(word) - len(kind)) <= 1 and word[0].lower() in _FIRST_LETTERS_OF_KINDS:
        return kind
    return None


def _refuse_unknown_options(kind: str, form: Mapping[Any, Any]) -> None:
    for key in form:
        if key != kind and key not in FORMS[kind]:
            fix = f"`{kind}` takes {' and '.join(FORMS[kind])}; for a plain mapping write {{value: {{...}}}}"
            raise refusal(f"does not go with `{kind}`", fix, (key,))


def _choice(kind: str, form: Mapping[Any, Any]) -> Choice:
    """Return the domain of a `choice` or a `grid`, whose values must be distinct constants."""
    values, weights = form[kind], form.get("weights")
    if getattr(values, "ndim", 0) == 1:  # It is an array or a tensor.
        values = values.tolist()
    if not isinstance(values, list | tuple | range) or not values:
        raise refusal("needs a list of values", f"write it like {{{kind}: [a, b]}}", (kind,))
    if any(map(holds_a_domain, values)):
        raise refusal("a value holds a range of its own", "give that range its own key and `when`", (kind,))
    # Other objects are not compared, since different ones can have one label.
    labels = [label(value) for value in values if isinstance(value, int | float | str | list | dict | None)]
    if len(set(labels)) < len(labels):
        raise refusal("lists a value twice", "remove it; `weights` makes a choice likelier", (kind,))
    if weights is not None and not _are_weights(weights, len(values)):
        raise refusal(f"needs {len(values)} positive numbers", "give one weight for each value", ("weights",))
    return Choice(list(values), weights, grid=kind == "grid")


def _are_weights(weights: Any, count: int) -> bool:
    """Tell whether this is a list of so many positive numbers."""
    return isinstance(weights, list | tuple) and len(weights) == count and all(map(_is_positive, weights))


def _is_positive(value: Any) -> bool:
    return is_number(value) and bool(value > 0)


def _normal(form: Mapping[Any, Any]) -> Normal:
    """Return the domain of a form like `{normal: [mean, deviation]}`."""
    mean, deviation = map(float, _two_numbers("normal", form, "mean, deviation"))
    step = _step(form)
    if deviation <= 0:
        raise refusal("the deviation must be above 0", "write it as [mean, deviation]", ("normal",))
    return Normal(mean, deviation, step)


def _range(kind: str, form: Mapping[Any, Any]) -> Range:
    """Return the domain of a `uniform`, `loguniform`, `int` or `logint`."""
    is_integer, is_log = kind.endswith("int"), kind.startswith("log")
    low, high = map(float, _two_numbers(kind, form, "low, high"))
    step = _step(form)
    if is_integer:
        low, high = _whole(low, kind), _whole(high, kind)
    if is_integer and step:
        step = _whole(step, kind)
    if low > high:
        raise refusal("the bounds are reversed", f"write [{high}, {low}]", (kind,))
    if is_log and low <= 0:
        fix = f"start above 0, or use `{kind.removeprefix('log')}`"
        raise refusal("a log range cannot include 0 or less", fix, (kind,))
    if step and (high - low) / step > _LARGEST:
        raise refusal("is too fine for this range", "remove it", ("step",))
    return Range(low, high, is_integer, is_log, step)


def _two_numbers(kind: str, form: Mapping[Any, Any], meaning: str) -> Sequence[Any]:
    """Return the form's pair of numbers, and refuse anything else. `meaning` names the two in the fix."""
    pair = form[kind]
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_number, pair))):
        fix = f"write it like {{{kind}: [{meaning}]}}, with a dot for decimals"
        raise refusal(f"needs two finite numbers, not {pair!r}", fix, (kind,))
    return pair


def _step(form: Mapping[Any, Any]) -> float | None:
    """Return the form's `step`, which must be positive, or `None` if it has none."""
    step = form.get("step")
    if step is None:
        return None
    if not _is_positive(step):
        raise refusal(f"{step!r} is not a positive number", "write it like `step: 0.1`", ("step",))
    return float(step)


def _whole(number: float, kind: str) -> int:
    """Return a bound or step of an integer range as an `int`, and refuse a fraction."""
    if number != int(number):
        raise refusal("needs whole numbers", f"for fractions use `{kind.replace('int', 'uniform')}`", (kind,))
    return int(number)
