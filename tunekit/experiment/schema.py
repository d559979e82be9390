"""Build the JSON Schema of an experiment file, for editors and for the manual's tables.

pydantic's own schema describes what the model holds. People type more than that, such as `sampler: TPE` or
`mlflow: off`, so those forms are added here.
"""

import re
from collections.abc import Mapping
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema

from tunekit.experiment.experiment import Experiment
from tunekit.experiment.field_validators import BOOLEAN_WORDS, MODES
from tunekit.experiment.space.forms import FORMS
from tunekit.model.events import ScoreRule

Schema = dict[str, Any]

_NULL: Schema = {"type": "null"}
_VALUE: Schema = {"$ref": "#/$defs/Value"}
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


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """Give fields no titles, so that a title always names a kind of value, such as "duration"."""
        return False

    def normalize_name(self, name: str) -> str:
        """Name a section after its key, so that `SamplerSettings` is published as `Sampler`."""
        return super().normalize_name(name).removesuffix("Settings")


def json_schema() -> Schema:
    """Return the schema of an experiment file: pydantic's for the model, with all the forms that people may type."""
    schema = Experiment.model_json_schema(schema_generator=_SchemaGenerator)
    keys, sections = schema["properties"], schema["$defs"]
    for key, forms in _accepted_forms(keys, sections).items():
        keys[key] = {"description": keys[key]["description"], "anyOf": forms}
    for name, section in sections.items():
        section["title"] = name
    for section in (schema, *sections.values()):
        for field in section.get("properties", {}).values():
            _rename_bounds(field)
            _spell_out_the_default(field)
    _accept_more_in_a_command(sections["Command"]["properties"])
    sections["Value"] = _value_in_a_space()
    return {
        "$schema": _SchemaGenerator.schema_dialect,
        **schema,
        "title": "tunekit experiment",
        "required": [key for key in schema["required"] if key != "name"],  # The file's own name is the default.
        "anyOf": [{"required": ["trainable"]}, {"required": ["command"]}],
        "oneOf": [{"required": [key], "properties": {key: {"not": _NULL}}} for key in ("epochs", "steps")],
    }


def as_written(described: Mapping[str, Any]) -> dict[str, Any]:
    """Return `Experiment.describe()` as a file would have it: in its order and words, without keys that are not set."""
    schema = json_schema()
    return _section_as_written(described, schema, schema)


def _section_as_written(values: Mapping[str, Any], section: Schema, schema: Schema) -> dict[str, Any]:
    """Return the values of one section, and of those inside it, as a file would have them."""
    written = {}
    for key, field in section["properties"].items():
        value = values.get(key)
        if value is None:
            value = _spelling_of_none(field)
        # An empty `shared` must be written out, since its default is not empty.
        if value in (None, [], {}) and key != "shared":
            continue
        inner = section_of(field, schema)
        if inner and isinstance(value, Mapping):
            value = _section_as_written(value, inner, schema)
        written[key] = value
    return written


def _spelling_of_none(field: Schema) -> Any:
    """Return what a file has where the model holds `None`: `false` for a section, or a default like `auto`."""
    can_be_switched_off = {"type": "boolean"} in field.get("anyOf", [])
    if can_be_switched_off:
        return False
    return field.get("default")


def section_of(field: Schema, schema: Schema) -> Schema | None:
    """Return the schema of the section that this key holds, or `None` if it holds a plain value."""
    for form in _forms_of(field):
        if "$ref" in form:
            section: Schema = schema["$defs"][form["$ref"].removeprefix("#/$defs/")]
            return section
    return None


def _forms_of(field: Schema) -> list[Schema]:
    """Return the alternatives that a key takes. A key without any has itself as its only form."""
    forms: list[Schema] = field.get("anyOf", [field])
    return forms


def _rename_bounds(field: Schema) -> None:
    """Give bounds JSON Schema's names. pydantic leaves one as `ge` or `le` when it follows a validator."""
    for form in _forms_of(field):
        for pydantics_name, name in _BOUNDS.items():
            if pydantics_name in form:
                form[name] = form.pop(pydantics_name)


def _spell_out_the_default(field: Schema) -> None:
    """Show a default as `auto` or `none` where the model holds that word as `None`."""
    words = [form["const"] for form in field.get("anyOf", []) if "const" in form]
    if words and "default" in field and field["default"] is None:
        field["default"] = words[0]


def _accept_more_in_a_command(keys: Schema) -> None:
    """Allow a command line as one text, and numbers in it and in `env`. The model turns all of them into texts."""
    for key in ("run", "resume"):
        keys[key] |= {"type": ["string", "array"], "items": {"type": ["string", "number"]}}
    keys["env"]["additionalProperties"] = {"type": ["string", "number", "boolean"]}


def _accepted_forms(keys: Schema, sections: Schema) -> dict[str, list[Schema]]:
    """Return the forms of each top-level key whose validator accepts more than the type that the model holds."""
    score_rules = list(get_args(ScoreRule))
    forms: dict[str, list[Schema]] = {
        "name": [{"type": "string"}, {"type": "number"}],
        "trainable": [{"type": "string"}],
        "command": [{"type": "string"}, {"type": "array"}, _reference_to("command")],
        "mode": [{"enum": ["min", "max"]}, _in_any_case(["min", "max", *MODES])],
        "score": [{"enum": score_rules}, _in_any_case(score_rules)],
        "patience": [*keys["patience"]["anyOf"], {"enum": ["off", "none", False]}],
        "space": [{"type": "object", "additionalProperties": _VALUE}, _NULL],
    }
    for key in ("sampler", "scheduler"):
        names = sections[key.title()]["properties"]["type"]["enum"]
        forms[key] = [{"enum": names}, _in_any_case(names), _reference_to(key)]
    forms["scheduler"].append(_NULL)  # Null stands for `none`, which no sampler is named.
    for key in ("warm_start", "require", "shared", "ignore", "inputs"):
        forms[key] = [{"type": "array", "items": {"type": "string"}}, {"type": "string"}, _NULL]
    for key in ("checkpoints", "mlflow", "confirm"):
        forms[key] = [_reference_to(key), {"type": "boolean"}, _in_any_case(list(BOOLEAN_WORDS)), _NULL]
    for key in ("resources", "watchdog", "ray"):
        forms[key] = [_reference_to(key), _NULL]
    return forms


def _reference_to(section_key: str) -> Schema:
    return {"$ref": f"#/$defs/{section_key.title()}"}


def _in_any_case(words: list[str]) -> Schema:
    """Return a schema that takes these words in any case. Its patterns have no flag for that, so `on` is `[oO][nN]`."""
    patterns = [re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", word) for word in words]
    return {"type": "string", "pattern": f"^({'|'.join(patterns)})$"}


def _value_in_a_space() -> Schema:
    """Return the schema of anything in a space: a range, a constant, or a mapping or list with more of both."""
    names_a_form = {"anyOf": [{"required": [kind]} for kind in FORMS]}
    escaped = {"value": {"description": "A constant, taken as it is."}}
    return {
        "anyOf": [
            *map(_range_in_a_space, FORMS),
            {"type": "object", "properties": escaped, "required": ["value"], "additionalProperties": False},
            {"type": "object", "additionalProperties": _VALUE, "not": names_a_form},
            {"type": "array", "items": _VALUE},
            {"type": ["string", "number", "boolean", "null"]},
        ]
    }


def _range_in_a_space(kind: str) -> Schema:
    """Return the schema of one kind of range, such as `{loguniform: [low, high]}`, with the options that it takes."""
    values: Schema = {"type": "array", "description": _MEANINGS[kind]}
    if kind in ("choice", "grid"):
        values |= {"minItems": 1}
    else:
        number: Schema = {"type": "integer" if kind.endswith("int") else "number"}
        if kind.startswith("log"):
            number["exclusiveMinimum"] = 0
        values |= {"items": number, "minItems": 2, "maxItems": 2}
    options = {name: _OPTIONS[name] for name in FORMS[kind]}
    return {
        "type": "object",
        "properties": {kind: values, **options},
        "required": [kind],
        "additionalProperties": False,
    }
