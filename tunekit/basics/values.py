"""Turn config values into what the journal can hold, find them by dotted names, and derive seeds.

The journal is JSON, but a config may hold any object. Whatever stands for a value must be the same in every process,
since a resume compares it with what an earlier process wrote.
"""

import ast
import hashlib
import json
import math
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

_STRING_OR_AWKWARD_FLOAT = re.compile(
    r'"(?:[^"\\]|\\.)*"|(?<![\d.])(?P<digits>\d+)(?P<exponent>e[-+]\d+)|(?P<infinity>Infinity)'
)
"""This matches JSON's strings too, so that a number inside one is skipped."""
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LONGEST_REPR = 200

GAP = "???"
"""`tunekit init` writes this for a key whose value it could not choose."""


def plain(value: Any, is_strict: bool = True) -> Any:
    """Return the value in JSON's types. Any other object becomes a text that is the same in every process.

    Strict JSON has no infinity, NaN or integer key, so these become text too, unless `is_strict` is false.
    """
    if _is_a_scalar_array(value):
        value = value.item()
    if isinstance(value, float):
        return _plain_float(value, is_strict)
    if isinstance(value, int | None):
        return value
    if isinstance(value, Mapping):
        return {_plain_key(key, is_strict): plain(item, is_strict) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, is_strict) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)  # A set's own order differs from process to process.
    return _stable_text(value)


def _is_a_scalar_array(value: Any) -> bool:
    """Tell whether this is one of NumPy's numbers, or an array or tensor without dimensions."""
    return hasattr(value, "item") and getattr(value, "shape", None) == ()


def _plain_float(number: float, is_strict: bool) -> float | str:
    """Return the number, or its name if strict JSON cannot hold it."""
    if is_strict and not math.isfinite(number):
        return str(number)
    return number


def _plain_key(key: Any, is_strict: bool) -> int | str:
    """Return the key as text, which the journal's strict JSON demands. In a config for code, an integer stays one."""
    if isinstance(key, int) and not is_strict:
        return key
    return printable(str(key))


def _stable_text(value: Any) -> str:
    """Return a text for the object that is the same in every process, and so has no memory address in it."""
    if isinstance(value, str | PurePath):
        return printable(str(value))
    if hasattr(value, "__qualname__"):  # It is a class or a function.
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "__array__") and hasattr(value, "shape"):
        return _array_text(value)
    return printable(_MEMORY_ADDRESS.sub("", repr(value))[:_LONGEST_REPR])


def _array_text(array: Any) -> str:
    """Return the type, the shape and a digest of an array or tensor. Its `repr` would leave most elements out.

    By the digest, a resume notices that a constant's data has changed.
    """
    is_a_tensor = hasattr(array, "detach")
    content = array.numpy(force=True) if is_a_tensor else array.__array__()
    digest = hashlib.sha256(pickle.dumps(content)).hexdigest()[:8]
    return f"<{type(array).__name__} {tuple(array.shape)} {digest}>"


def becomes_text(value: Any) -> bool:
    """Tell whether `plain` turns any part of the value into text, so that the journal cannot give it back.

    An Optuna objective's value of that kind is pickled beside the journal, so that the result still has the object.
    """
    if isinstance(value, Mapping):
        return any(map(becomes_text, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(becomes_text, value))
    return isinstance(plain(value), str) and not isinstance(value, str)


def json_text(value: Any, **options: Any) -> str:
    """Return the value as JSON whose floats both a strict JSON parser and PyYAML read as floats."""
    return _STRING_OR_AWKWARD_FLOAT.sub(_portable_float, json.dumps(value, **options))


def _portable_float(match: re.Match[str]) -> str:
    """Return another spelling of a float that some parser would misread. A string is returned as it is."""
    if match["infinity"]:
        return "1.0e+999"  # JSON has no word for infinity, but this overflows to it.
    if match["digits"]:
        return f"{match['digits']}.0{match['exponent']}"  # PyYAML takes `3e-05` for text, as it has no dot.
    return match[0]


def printable(text: str) -> str:
    """Escape lone surrogates, as in undecodable file names, since they cannot be written as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def label(value: Any) -> str:
    """Return one canonical text for the value, by which values of any type can be compared and shown."""
    return json.dumps(plain(value), sort_keys=True, ensure_ascii=False)


def flatten(mapping: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """Return the values of a nested mapping by dotted names. An empty mapping counts as a value."""
    return dict(_leaves(mapping, "", separator))


def _leaves(mapping: Mapping[Any, Any], prefix: str, separator: str) -> Iterator[tuple[str, Any]]:
    """Yield each innermost value with its full name, which is the prefix and the keys that lead to it."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value


def is_within(name: str, outer: str) -> bool:
    """Tell whether a dotted name is `outer` or lies inside it, as `model.size` lies inside `model`."""
    return f"{name}.".startswith(f"{outer}.")


def value_at(node: Any, name: str, otherwise: Any = None) -> Any:
    """Return the value at a dotted name in nested mappings and lists, or `otherwise` if there is none.

    A key may have dots of its own, so the name cannot simply be split at them.
    """
    if isinstance(node, Mapping) and name in node:
        return node[name]
    for key, child in _children(node):
        if name == str(key):
            return child
        if name.startswith(f"{key}."):
            return value_at(child, name.removeprefix(f"{key}."), otherwise)
    return otherwise


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return a mapping's values with their keys, or a list's with their indices. Anything else has none."""
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list):
        return enumerate(node)
    return ()


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends only on the parts, and is unrelated to that of similar parts.

    It has 31 bits, so that every library accepts it.
    """
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


def config_seed(seed: int, trial: int, repeats: int) -> int:
    """Return the seed for the `sample_from` functions of a trial, which is usually the trial's own seed.

    Under `repeats` all configs train on the same seed. The trial's id is then mixed in, so that their values differ.
    """
    if repeats == 1:
        return seed
    return derive_seed(seed, trial)


def as_literal(value: Any) -> str | None:
    """Return a Python literal that keeps what JSON would lose of the value, such as a tuple or an integer key.

    Return "" if JSON loses nothing, so that no literal is needed. Return `None` if no literal can hold the value. The
    journal holds it beside a config, so that a trial that is run again gets exactly the values that it had.
    """
    text = repr(value)
    if text == repr(plain(value)):
        return ""
    try:
        from_literal(text)
    except (SyntaxError, ValueError, TypeError):
        return None
    return text


def from_literal(text: str) -> Any:
    """Return the value that `as_literal` has written. No code is run."""
    return ast.literal_eval(_NonFiniteFloats().visit(ast.parse(text, mode="eval")))


class _NonFiniteFloats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        """Turn `inf` and `nan` into constants. `repr` writes them as names, which `literal_eval` would refuse."""
        if node.id in ("inf", "nan"):
            return ast.Constant(float(node.id))
        return node
