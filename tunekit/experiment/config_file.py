"""A program's config file, with a trial's values laid over it."""

import io
import json
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tunekit.basics.errors import InputError, refusal
from tunekit.basics.values import flatten, json_text

_FLOAT = "tag:yaml.org,2002:float"


def laid_over(base: Path | None, values: Mapping[Any, Any]) -> bytes:
    """In the base's format, or without one as JSON."""
    if base is None:
        return json_text(values, indent=1, ensure_ascii=False).encode()
    try:
        text = base.read_text(encoding="utf-8-sig")
        if base.suffix == ".json":
            return laid_over(None, _lay_all(json.loads(text), json.loads(json.dumps(values))))
        if base.suffix == ".toml":
            return tomlkit.dumps(_lay_all(tomlkit.parse(text), values)).encode()
        yaml, written = _yaml(), io.BytesIO()
        yaml.dump(_lay_all(yaml.load(text) or {}, _for_yaml(values)), written)
        return written.getvalue()
    except InputError:
        raise
    except (OSError, ValueError, TypeError, YAMLError, tomlkit.exceptions.TOMLKitError) as error:
        fix = "save it as a mapping in UTF-8, and give it only values that its format can hold"
        raise refusal(f"the values cannot be laid over {base.name}: {error}", fix, ("command", "config")) from None


def as_yaml(values: Mapping[Any, Any]) -> str:
    _yaml().dump(_for_yaml(values), written := io.StringIO())
    return written.getvalue()


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Constructor, yaml.Representer, yaml.preserve_quotes, yaml.width = _Constructor, _Representer, True, 4096
    return yaml


def _lay_all(base: Any, values: Mapping[Any, Any]) -> Any:
    """A new key is added, unless the file has it further down, where the program reads it."""
    known = flatten(base) if isinstance(base, Mapping) else {}
    for name in flatten(values):
        is_new = not any(f"{each}.".startswith(f"{name}.") for each in known)
        if is_new and (meant := next((each for each in known if each.endswith(f".{name}")), None)):
            fix = f"name it `{meant}`, or if the program does read `{name}`, add that to the file"
            raise refusal(f"the config file has no `{name}`, but has `{meant}`", fix, ("command", "config"))
    return _lay(base, values)


def _lay(base: Any, values: Mapping[Any, Any]) -> Any:
    if not isinstance(base, MutableMapping):
        raise ValueError("it is no mapping")
    for key, value in values.items():
        if key not in base and isinstance(key, str) and "." in key:
            key, rest = key.split(".", 1)
            value = {rest: value}
        # As in an edit by hand, a new value reaches the aliases of a YAML anchor, and not the other way round.
        old, place = base.get(key), (base.lc.data or {}).get(key) if hasattr(base, "lc") else None
        is_alias = place[2:] < place[:2] if place else hasattr(base, "lc") or type(base) is dict
        if value and isinstance(value, Mapping):
            if isinstance(old.value if isinstance(old, _Anchored) else old, list):
                raise ValueError(f"`{key}` is a list, which can only be set as a whole")
            value = _lay({} if not isinstance(old, Mapping) else dict(old) if is_alias else old, value)
        if isinstance(old, _Anchored) and not is_alias:
            old.value = value
        else:
            base[key] = value
    return base


class _Anchored(SimpleNamespace):
    """One `value` for a YAML anchor and all its aliases."""


class _Constructor(RoundTripConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        made = super().construct_object(node, deep)
        if node.anchor and not isinstance(node, MappingNode) and not isinstance(made, _Anchored):
            self.constructed_objects[node] = made = _Anchored(value=made)
        return made


class _Representer(RoundTripRepresenter):
    pass


_Constructor.add_constructor(_FLOAT, lambda _, node: ScalarNode(_FLOAT, node.value))  # So that no digit changes.
_Representer.add_representer(ScalarNode, lambda _, node: ScalarNode(_FLOAT, node.value))
_Representer.add_representer(_Anchored, lambda representer, anchored: representer.represent_data(anchored.value))


def _for_yaml(value: Any) -> Any:
    """So that YAML 1.1 and 1.2 read it alike."""
    if isinstance(value, Mapping):
        return {key: _for_yaml(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_yaml(item) for item in value]
    if isinstance(value, float):
        return ScalarNode(_FLOAT, json_text(value).replace("1.0e+999", ".inf").replace("NaN", ".nan"))
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value
