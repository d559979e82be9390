"""These are the pydantic types for the experiment's numbers, durations, sizes and amounts of GPUs.

Each validates what people type, and describes it for the JSON Schema. A key that is set to `auto` or `none` is held as
`None`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from tunekit.basics.errors import refusal
from tunekit.basics.units import parse_duration, parse_size

_DURATION = {"title": "duration", "type": ["number", "string"], "pattern": r"^\s*[\d.][\d.a-zA-Z ]*$"}
_SIZE = {"title": "size", "type": ["number", "string"], "pattern": r"^\s*[\d.]+\s*([kKmMgGtT][iI]?)?[bB]?\s*$"}
_POSITIVE = {"type": "number", "exclusiveMinimum": 0}
_GPUS = {"anyOf": [{"type": "number", "minimum": 0}, {"enum": ["auto", "pack"]}]}


def _word_or(word: str, parse: Callable[[object], object]) -> BeforeValidator:
    """Return a validator that turns a word like `auto` into `None`, and gives any other value to `parse`."""

    def validate(value: object) -> object:
        if value is None or str(value).lower() == word:
            return None
        return parse(value)

    return BeforeValidator(validate)


def _schema_of_word_or(word: str, *forms: dict[str, Any]) -> WithJsonSchema:
    """Return the JSON Schema of a key that takes one of these forms, a word like `auto`, or null."""
    return WithJsonSchema({"anyOf": [*forms, {"const": word}, {"type": "null"}]})


def _refuse_a_boolean(value: object) -> object:
    """Refuse `true` and `false`, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise refusal(f"{str(value).lower()} is not a number", "write a number")
    return value


def _validate_gpus(value: Any) -> object:
    """Let `auto`, `pack` or an amount pass. Refuse all else in one message, where pydantic has one for each type."""
    with suppress(TypeError, ValueError):
        if value in ("auto", "pack"):
            return value
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return value
    raise refusal(f"{value!r} is no amount of GPUs", "write auto, pack, or a number such as 0, 0.5 or 2")


def _parse_interval(value: object) -> int | str:
    """Return a number of epochs or steps as it is. A duration becomes seconds in a text, which tells the two apart."""
    if isinstance(value, int) and not isinstance(value, bool) and value > 0:
        return value
    if isinstance(value, str):
        with suppress(ValueError):  # The message below names both forms.
            return f"{parse_duration(value):f}s"
    raise refusal(f"{value!r} is not an interval", "write auto, a number of epochs or steps, or a duration like 10m")


Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_refuse_a_boolean)]
Whole = Annotated[int, Field(ge=0, le=2**63), BeforeValidator(_refuse_a_boolean)]
Number = Annotated[float, BeforeValidator(_refuse_a_boolean), Field(allow_inf_nan=False)]
Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_DURATION)]
AutoDuration = Annotated[float | None, _word_or("auto", parse_duration), _schema_of_word_or("auto", _DURATION)]
OptionalDuration = Annotated[float | None, _word_or("none", parse_duration), _schema_of_word_or("none", _DURATION)]
AutoSize = Annotated[int | None, _word_or("auto", parse_size), _schema_of_word_or("auto", _SIZE)]
Interval = Annotated[
    int | str | None, _word_or("auto", _parse_interval), _schema_of_word_or("auto", {"type": "integer"}, _DURATION)
]
Cpus = Annotated[
    Annotated[Number, Field(gt=0)] | None, _word_or("auto", _refuse_a_boolean), _schema_of_word_or("auto", _POSITIVE)
]
Gpus = Annotated[float | Literal["auto", "pack"], BeforeValidator(_validate_gpus), WithJsonSchema(_GPUS)]
