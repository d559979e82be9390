"""What a function or class carries with it: to tell when it has changed, and which part cannot be pickled."""

import dis
import hashlib
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tunekit.attempts.stacks import is_users_file
from tunekit.basics.values import label
from tunekit.system import pickling

_DEEPEST = 12
_MOST_VALUES, _MOST_PARTS, _LONGEST_PATH = 20_000, 500, 300


def fingerprint(trainable: Any) -> str:
    """The same in every kernel for the same code and data, whatever their cells, lines and comments."""
    digest = hashlib.sha256()

    def add(value: Any, path: tuple[int, ...]) -> None:
        if id(value) in path or len(path) > _DEEPEST:
            return
        parts = [(name, part) for name, part in _parts(value) if not _is_private_state(value, name, part)]
        digest.update((type(value).__name__ if parts else _content(value)).encode())
        for name, part in parts:
            digest.update(name.encode(errors="replace"))
            add(part, (*path, id(value)))

    add(trainable, ())
    return digest.hexdigest()[:16]


def texts_in(trainable: Any) -> list[str]:
    """Return the short texts and paths that it carries, and the names that its code uses."""
    texts: dict[str, None] = {}
    seen: dict[int, Any] = {}  # It holds the values too, or the id of one that is gone could come again.
    waiting = deque([trainable] if callable(trainable) else [])
    while waiting and len(seen) < _MOST_VALUES:
        value = waiting.popleft()
        if isinstance(value, str | PurePath) and len(str(value)) <= _LONGEST_PATH:
            texts[str(value)] = None
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting += (part for _, part in islice(_parts(value), _MOST_PARTS))
    return list(texts)


def unpicklable_part(value: Any) -> str | None:
    """The innermost variable that stands in the way, such as "`loader.lock`, a lock"."""
    names: list[str] = []
    seen = {id(value)}
    while found := next(((name, part) for name, part in _parts(value) if _is_culprit(part, seen)), None):
        name, value = found
        names = [*names, name] if name[0] in ".[" else [name]
    return f"`{''.join(names).lstrip('.')}`, a {type(value).__name__}," if names else None


def _is_culprit(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or isinstance(value, CodeType):
        return False
    seen.add(id(value))
    try:
        pickling.dumps(value)
    except Exception:  # noqa: BLE001 - the caller reports the error of the whole
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        if is_users_file(value.__code__.co_filename) or "<locals>" in value.__qualname__:
            yield from _function_parts(value)
    elif isinstance(value, CodeType):
        yield from {"code": value.co_code, "names": value.co_names, "constants": value.co_consts}.items()
    elif isinstance(value, partial):
        yield from {"function": value.func, "arguments": value.args, **value.keywords}.items()
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from {"function": value.__func__, "self": getattr(value, "__self__", None)}.items()
    elif isinstance(value, property):
        yield "getter", value.fget
    elif isinstance(value, type):
        if _is_users_class(value):
            yield "bases", value.__bases__
            yield from ((f".{name}", part) for name, part in vars(value).items() if _is_member(name, part))
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]" if isinstance(key, str) else f"[{label(key)}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif hasattr(value, "__dict__") and not isinstance(value, ModuleType) and not hasattr(type(value), "__array__"):
        yield "class", type(value)
        yield from ((f".{name}", part) for name, part in vars(value).items())


def _function_parts(function: FunctionType) -> Iterator[tuple[str, Any]]:
    def names(code: CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for constant in code.co_consts:
            yield from names(constant) if isinstance(constant, CodeType) else ()

    code = function.__code__
    yield from {"code": code, "defaults": function.__defaults__, **(function.__kwdefaults__ or {})}.items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    if is_users_file(code.co_filename):
        known = function.__globals__
        yield from ((name, known[name]) for name in dict.fromkeys(names(code)) if name in known)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", "")
    return is_users_file(file) and kind.__module__ not in sys.builtin_module_names


def _is_member(name: str, value: Any) -> bool:
    return not name.startswith("_") or inspect.isfunction(value)


def _is_private_state(owner: Any, name: str, part: Any) -> bool:
    """Such as caches and iterators, which use changes. A torch module keeps its layers and weights this way."""
    if (isinstance(part, int | float | str) or hasattr(type(part), "__array__")) and _is_users_class(type(owner)):
        return False
    return not isinstance(owner, type) and name.startswith("._") and name not in ("._modules", "._parameters")


def _content(value: Any) -> str:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, ModuleType):
        return value.__name__
    return label(value)
