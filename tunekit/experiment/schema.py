"""The JSON Schema of an experiment file. It describes what people type, where the model holds what that means."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema

from tunekit.experiment.experiment import MODES, Experiment
from tunekit.experiment.settings import WORDS
from tunekit.experiment.space.forms import FORMS
from tunekit.model.events import ScoreRule

Schema = dict[str, Any]

_NOTHING: Schema = {"type": "null"}
_VALUE: Schema = {"$ref": "#/$defs/Value"}
# pydantic leaves a bound under its own name when it follows a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_MEANINGS = {
    "uniform": "A float from low to high.",
    "loguniform": "A float from low to high, on a log scale.",
    "int": "A whole number from low to high, both included.",
    "logint": "A whole number from low to high, both included, on a log scale.",
    "normal": "A float from a normal distribution, given as mean and deviation.",
    "choice": "One of the values.",
    "grid": "Every one of the values.",
}
_OPTIONS: dict[str, Schema] = {
    "step": {"type": "number", "exclusiveMinimum": 0, "description": "The distance between allowed values."},
    "weights": {
        "type": "array",
        "items": {"type": "number", "exclusiveMinimum": 0},
        "description": "How likely each value is.",
    },
    "around": {"description": "A guess, which is tried first and favoured until the data disagrees."},
    "when": {"type": "object", "description": "The values of other hyperparameters under which this one exists."},
}


class _Untitled(GenerateJsonSchema):
    """So that a title always names a kind of value."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Schema:
    schema = Experiment.model_json_schema(schema_generator=_Untitled)
    keys, sections = schema["properties"], schema["$defs"]
    for key, forms in _typed_forms(keys, sections):
        keys[key] = {"description": keys[key]["description"], "anyOf": forms}
    for section in (schema, *sections.values()):
        for field in section.get("properties", {}).values():
            for form in field.get("anyOf", [field]):
                form |= {name: form.pop(bound) for bound, name in _BOUNDS.items() if bound in form}
            # The model holds `auto` and `none` as `None`.
            words = [form["const"] for form in field.get("anyOf", []) if "const" in form]
            if words and field.get("default", "") is None:
                field["default"] = words[0]
    command = sections["Command"]["properties"]
    for key in ("run", "resume"):
        command[key] |= {"type": ["string", "array"], "items": {"type": ["string", "number"]}}
    command["env"]["additionalProperties"] = {"type": ["string", "number", "boolean"]}
    sections["Value"] = _value()
    return {
        "$schema": _Untitled.schema_dialect,
        **schema,
        "title": "tunekit experiment",
        "required": [key for key in schema["required"] if key != "name"],
        "anyOf": [{"required": ["trainable"]}, {"required": ["command"]}],
        "oneOf": [{"required": [key], "properties": {key: {"not": _NOTHING}}} for key in ("epochs", "steps")],
    }


def as_written(described: Mapping[str, Any]) -> dict[str, Any]:
    """`Experiment.describe()` in the file's order and words, without the keys that are not set."""
    schema = json_schema()

    def written(values: Mapping[str, Any], section: Schema) -> Iterator[tuple[str, Any]]:
        for key, field in section["properties"].items():
            value, inner = values.get(key), section_of(field, schema)
            if value is None:
                value = False if {"type": "boolean"} in field.get("anyOf", []) else field.get("default")
            if value not in (None, [], {}) or key == "shared":  # Whose default is not empty.
                yield key, dict(written(value, inner)) if inner and isinstance(value, Mapping) else value

    return dict(written(described, schema))


def section_of(field: Schema, schema: Schema) -> Schema | None:
    """The keys that this key holds, if it is a section."""
    names = (form["$ref"].rpartition("/")[2] for form in field.get("anyOf", [field]) if "$ref" in form)
    return next((schema["$defs"][name] for name in names), None)


def _typed_forms(keys: Schema, sections: Schema) -> Iterator[tuple[str, list[Schema]]]:
    def section(key: str) -> Schema:
        return {"$ref": f"#/$defs/{key.title()}"}

    yield "name", [{"type": "string"}, {"type": "number"}]
    yield "trainable", [{"type": "string"}]
    yield "command", [{"type": "string"}, {"type": "array"}, section("command")]
    yield "mode", [{"enum": ["min", "max"]}, _in_any_case(["min", "max", *MODES])]
    yield "score", [{"enum": list(get_args(ScoreRule))}, _in_any_case(list(get_args(ScoreRule)))]
    yield "patience", [*keys["patience"]["anyOf"], {"enum": ["off", "none", False]}]
    yield "space", [{"type": "object", "additionalProperties": _VALUE}, _NOTHING]
    for key in ("sampler", "scheduler"):
        names = sections[key.title()]["properties"]["type"]["enum"]
        off = [_NOTHING] if "none" in names else []
        yield key, [{"enum": names}, _in_any_case(names), section(key), *off]
    for key in ("warm_start", "require", "shared", "ignore", "inputs"):
        yield key, [{"type": "array", "items": {"type": "string"}}, {"type": "string"}, _NOTHING]
    for key in ("checkpoints", "mlflow", "confirm"):
        yield key, [section(key), {"type": "boolean"}, _in_any_case(list(WORDS)), _NOTHING]
    for key in ("resources", "watchdog", "ray"):
        yield key, [section(key), _NOTHING]


def _in_any_case(words: list[str]) -> Schema:
    """JSON Schema's patterns have no flag for it."""
    patterns = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(patterns)})$"}


def _value() -> Schema:
    """Anything in a space: a range, a constant, or more of both."""
    names_a_form = {"anyOf": [{"required": [kind]} for kind in FORMS]}
    escaped = {"value": {"description": "A constant, taken as it is."}}
    return {
        "anyOf": [
            *map(_form, FORMS),
            {"type": "object", "properties": escaped, "required": ["value"], "additionalProperties": False},
            {"type": "object", "additionalProperties": _VALUE, "not": names_a_form},
            {"type": "array", "items": _VALUE},
            {"type": ["string", "number", "boolean", "null"]},
        ]
    }


def _form(kind: str) -> Schema:
    number: Schema = {"type": "integer" if kind.endswith("int") else "number"}
    if kind.startswith("log"):
        number["exclusiveMinimum"] = 0
    items = {"minItems": 1} if kind in ("choice", "grid") else {"items": number, "minItems": 2, "maxItems": 2}
    options = {name: _OPTIONS[name] for name in FORMS[kind]}
    return {
        "type": "object",
        "properties": {kind: {"type": "array", "description": _MEANINGS[kind], **items}, **options},
        "required": [kind],
        "additionalProperties": False,
    }
