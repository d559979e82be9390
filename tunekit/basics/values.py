"""Config values as the journal holds them."""

import ast
import hashlib
import json
import math
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

_TEXT_OR_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\d.])(\d+)(e[-+]\d+)|(Infinity)')
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def plain(value: Any, is_strict: bool = True) -> Any:
    """The value as JSON. Any other object becomes a text that is the same in every process.

    Unless `is_strict`, infinities and integer keys stay as they are.
    """
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) or not is_strict else str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str | PurePath):
        return printable(str(value))
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, int) and not is_strict else printable(str(key)) for key in value)
        return {key: plain(item, is_strict) for key, item in zip(keys, value.values(), strict=True)}
    if isinstance(value, list | tuple | range):
        return [plain(item, is_strict) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(item) for item in value), key=str)
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "__array__") and hasattr(value, "shape"):
        content = value.numpy(force=True) if hasattr(value, "detach") else value.__array__()
        digest = hashlib.sha256(pickle.dumps(content)).hexdigest()[:8]
        return f"<{type(value).__name__} {tuple(value.shape)} {digest}>"
    return printable(_ADDRESS.sub("", repr(value))[:200])


def becomes_text(value: Any) -> bool:
    """Whether `plain` turns a part of it into text."""
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return any(map(becomes_text, value.values() if isinstance(value, Mapping) else value))
    return isinstance(plain(value), str) and not isinstance(value, str)


def json_text(value: Any, **options: Any) -> str:
    """Strict JSON, in which infinity is a number too large for a float. PyYAML reads it alike, unlike `3e-05`."""
    return _TEXT_OR_FLOAT.sub(
        lambda found: "1.0e+999" if found[3] else f"{found[1]}.0{found[2]}" if found[1] else found[0],
        json.dumps(value, **options),
    )


def printable(text: str) -> str:
    """Lone surrogates, as in undecodable file names, cannot be written as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def label(value: Any) -> str:
    return json.dumps(plain(value), sort_keys=True, ensure_ascii=False)


def flatten(mapping: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    def leaves(node: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, Mapping) and value:
                yield from leaves(value, f"{prefix}{key}{separator}")
            else:
                yield f"{prefix}{key}", value

    return dict(leaves(mapping, ""))


def derive_seed(*parts: int | str) -> int:
    """A seed that every library accepts, and that differs for neighbouring inputs."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


def config_seed(seed: int, trial: int, repeats: int) -> int:
    """For `sample_from`. Under `repeats` all configs train on one seed, yet must draw differently."""
    return seed if repeats == 1 else derive_seed(seed, trial)


def value_at(node: Any, name: str, otherwise: Any = None) -> Any:
    """By a dotted name, whose keys may have dots themselves."""
    if isinstance(node, Mapping) and name in node:
        return node[name]
    items = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list) else ()
    for key, item in items:
        if f"{name}.".startswith(f"{key}."):
            return item if name == str(key) else value_at(item, name[len(f"{key}.") :], otherwise)
    return otherwise


def as_literal(value: Any) -> str | None:
    """A Python literal for a value that `plain` would change, and "" for any other. `None` if it has no literal."""
    if (text := repr(value)) == repr(plain(value)):
        return ""
    try:
        from_literal(text)
    except (SyntaxError, ValueError, TypeError):
        return None
    return text


def from_literal(text: str) -> Any:
    return ast.literal_eval(_NonFinite().visit(ast.parse(text, mode="eval")))


class _NonFinite(ast.NodeTransformer):
    """Python writes these floats as names, which are no literals."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node
