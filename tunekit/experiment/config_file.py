"""Lay a trial's values over a program's config file, in YAML, JSON or TOML.

The result is as if the file had been edited by hand. All other keys stay as they are, and a new value for a YAML anchor
reaches its aliases, but a new value for an alias changes only that key.
"""

import io
import json
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tunekit.basics.errors import InputError, refusal
from tunekit.basics.values import flatten, is_within, json_text

CONFIG_FORMATS = (".yaml", ".yml", ".json", ".toml")
_FLOAT_TAG = "tag:yaml.org,2002:float"
_KEY = ("command", "config")
_SYNTAX_ERRORS = (json.JSONDecodeError, tomlkit.exceptions.ParseError, MarkedYAMLError)
_FIXES_FOR_THE_SYNTAX = {
    ".json": "correct that place; JSON has double quotes, no comments, and no comma after the last item",
    ".toml": "correct that place; TOML has `key = value`, text in quotes, and each key and table only once",
    ".yaml": "correct that place; YAML is indented by spaces, and has a space after each colon",
}


def laid_over(base: Path | None, values: Mapping[Any, Any]) -> bytes:
    """Return the content of the base file with these values set, in its own format. With no base, return JSON."""
    if base is None:
        return _as_json(values)
    try:
        return _edited(base.read_text(encoding="utf-8-sig"), base.suffix.lower(), values)
    except InputError:
        raise  # It is a `ValueError` too, but has its own message and fix.
    except _SYNTAX_ERRORS as error:
        fix = _FIXES_FOR_THE_SYNTAX.get(base.suffix.lower(), _FIXES_FOR_THE_SYNTAX[".yaml"])
        raise refusal(f"{base.name} cannot be read: {error}", fix, _KEY) from None
    except (OSError, ValueError, TypeError, YAMLError, tomlkit.exceptions.TOMLKitError) as error:
        fix = "save it as a mapping in UTF-8, and give it only values that its format can hold"
        raise refusal(f"the values cannot be laid over {base.name}: {error}", fix, _KEY) from None


def values_in(file: Path) -> dict[Any, Any]:
    """Return a config file's values, as far as they are plain. One that is no mapping is refused."""
    content, suffix = laid_over(file, {}).decode(), file.suffix.lower()
    if suffix == ".json":
        return dict(json.loads(content))
    if suffix == ".toml":
        return tomlkit.parse(content).unwrap()
    return dict(json.loads(json.dumps(YAML().load(content), default=str)))


def as_yaml(values: Mapping[Any, Any]) -> str:
    """Return the values as YAML that every parser reads alike."""
    written = io.StringIO()
    _yaml().dump(_for_yaml(values), written)
    return written.getvalue()


def _as_json(values: Mapping[Any, Any]) -> bytes:
    return json_text(values, indent=1, ensure_ascii=False).encode()


def _edited(text: str, suffix: str, values: Mapping[Any, Any]) -> bytes:
    """Parse a config file's text by its suffix, set the values in it, and return it in the same format."""
    if suffix == ".json":
        with_text_keys = json.loads(json.dumps(values))  # The key 1 must meet the file's "1".
        return _as_json(_with_values(json.loads(text), with_text_keys))
    if suffix == ".toml":
        return tomlkit.dumps(_with_values(tomlkit.parse(text), values)).encode()
    yaml, written = _yaml(), io.BytesIO()
    yaml.dump(_with_values(yaml.load(text) or {}, _for_yaml(values)), written)
    return written.getvalue()


def _with_values(content: Any, values: Mapping[Any, Any]) -> Any:
    """Set the values in a file's parsed content, and return that."""
    if not isinstance(content, MutableMapping):
        raise ValueError("it is no mapping")
    known = list(flatten(content))
    for name in flatten(values):
        _refuse_a_misplaced_name(name, known)
    _merge(content, values)
    return content


def _refuse_a_misplaced_name(name: str, known: list[str]) -> None:
    """Refuse to add a key like `lr` to a file that has `optim.lr`. The program would go on reading the old value."""
    if any(is_within(each, name) for each in known):
        return
    for meant in known:
        if meant.endswith(f".{name}"):
            fix = f"name it `{meant}`, or if the program does read `{name}`, add that to the file"
            raise refusal(f"the config file has no `{name}`, but has `{meant}`", fix, _KEY)


def _merge(mapping: MutableMapping[Any, Any], values: Mapping[Any, Any]) -> None:
    """Set each value in the file's mapping. A dotted name means nested keys, unless the file has that very key."""
    for key, value in values.items():
        if key not in mapping and isinstance(key, str) and "." in key:
            head, _, rest = key.partition(".")
            _set(mapping, head, {rest: value})
        else:
            _set(mapping, key, value)


def _set(mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    """Set one key of the file. A mapping is merged into the old one, and any other value replaces the old one."""
    old, is_borrowed = mapping.get(key), _is_borrowed(mapping, key)
    if isinstance(value, Mapping) and value:
        inner = _mapping_to_merge_into(old, key, is_borrowed)
        _merge(inner, value)
        value = inner
    if isinstance(old, _Anchored) and not is_borrowed:
        old.value = value  # All the anchor's aliases get it too.
    else:
        mapping[key] = value


def _mapping_to_merge_into(old: Any, key: Any, is_borrowed: bool) -> Any:
    """Return the key's old mapping, or a copy if it is borrowed from an anchor.

    Any other value but a list gives way.
    """
    if isinstance(old, Mapping):
        return dict(old) if is_borrowed else old
    if isinstance(old, _Anchored):
        old = old.value
    if isinstance(old, list):
        raise ValueError(f"`{key}` is a list, which can only be set as a whole")
    return {}


def _is_borrowed(mapping: Any, key: Any) -> bool:
    """Tell whether the key's value may belong to a YAML anchor elsewhere, so that it must not be changed in place."""
    if not hasattr(mapping, "lc"):  # ruamel keeps the lines and columns of a mapping's entries there.
        return type(mapping) is dict  # A plain dict may be the copy of a borrowed mapping.
    position = (mapping.lc.data or {}).get(key)
    if not position:
        return True  # The key is new, or was merged in with `<<`.
    key_line, key_column, value_line, value_column = position
    return bool((value_line, value_column) < (key_line, key_column))  # An alias's value stands at its earlier anchor.


def _yaml() -> YAML:
    """Return a YAML reader and writer that keeps a file's quotes, long lines and digits as they are."""
    yaml = YAML()
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.preserve_quotes = True
    yaml.width = 4096
    return yaml


class _Anchored(SimpleNamespace):
    """This box holds one `value` for a YAML anchor and all its aliases, so that a new value reaches them all."""


class _Constructor(RoundTripConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Put an anchored scalar or list into a box that its aliases share. A mapping can be changed in place."""
        made = super().construct_object(node, deep)
        if node.anchor and not isinstance(node, MappingNode) and not isinstance(made, _Anchored):
            made = _Anchored(value=made)
            self.constructed_objects[node] = made
        return made


class _Representer(RoundTripRepresenter):
    """This subclass gets the additions below, so that ruamel's own class stays as it is."""


# A float is kept as the text of its node from reading to writing, so that no digit of it changes.
_Constructor.add_constructor(_FLOAT_TAG, lambda _, node: ScalarNode(_FLOAT_TAG, node.value))
_Representer.add_representer(ScalarNode, lambda _, node: ScalarNode(_FLOAT_TAG, node.value))
_Representer.add_representer(_Anchored, lambda representer, anchored: representer.represent_data(anchored.value))


def _for_yaml(value: Any) -> Any:
    """Return the value with its texts quoted and a dot in each float, so that YAML 1.1 and 1.2 read it alike."""
    if isinstance(value, Mapping):
        return {key: _for_yaml(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_yaml(item) for item in value]
    if isinstance(value, float):
        return ScalarNode(_FLOAT_TAG, json_text(value).replace("1.0e+999", ".inf").replace("NaN", ".nan"))
    if isinstance(value, str):
        return DoubleQuotedScalarString(value)
    return value
