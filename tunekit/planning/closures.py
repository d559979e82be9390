"""Look into what a function or class carries with it: its code, defaults, closure and the globals that it names.

Training code from a script or a notebook is pickled with all of that. So that is what must stay the same over a resume,
and where a part that cannot be pickled is found.
"""

import dis
import hashlib
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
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
    """Return a digest that is equal in every kernel for the same code and data, whatever their lines and comments.

    A resume tells by it whether a function from a notebook was edited, as that has no file to compare.
    """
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
    """Return the short texts and paths that it carries, and the names that its code uses.

    A function from a notebook has no file to read, so these tell which modules and files it may need.
    """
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
    """Return the innermost variable that cannot be pickled, in words such as "`loader.lock`, a lock,".

    Pickle's own error names only a type, which does not tell the user what to change.
    """
    path, seen = "", {id(value)}
    while culprit := _first_unpicklable_part(value, seen):
        name, value = culprit
        is_an_attribute_or_item = name[0] in ".["
        path = path + name if is_an_attribute_or_item else name
    return f"`{path.lstrip('.')}`, a {type(value).__name__}," if path else None


def _first_unpicklable_part(value: Any, seen: set[int]) -> tuple[str, Any] | None:
    return next(((name, part) for name, part in _parts(value) if _is_culprit(part, seen)), None)


def _is_culprit(value: Any, seen: set[int]) -> bool:
    """Tell whether it cannot be pickled. What has been seen already is no culprit, or a cycle would never end."""
    if id(value) in seen or isinstance(value, CodeType):
        return False
    seen.add(id(value))
    try:
        pickling.dumps(value)
    except Exception:  # noqa: BLE001 - the caller reports the error of the whole
        return True
    return False


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    """Return the values that it holds, each with a name. A library's functions and classes count as having none."""
    if isinstance(value, FunctionType):
        is_pickled_by_value = is_users_file(value.__code__.co_filename) or "<locals>" in value.__qualname__
        return _function_parts(value) if is_pickled_by_value else ()
    if isinstance(value, type):
        return _class_parts(value) if _is_users_class(value) else ()
    if isinstance(value, CodeType):
        return {"code": value.co_code, "names": value.co_names, "constants": value.co_consts}.items()
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}.items()
    if isinstance(value, MethodType | staticmethod | classmethod):
        return {"function": value.__func__, "self": getattr(value, "__self__", None)}.items()
    if isinstance(value, property):
        return [("getter", value.fget)]
    return _data_parts(value)


def _data_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a container's items or an object's attributes, each named as the user would write it.

    Modules and arrays are not looked into. `_content` stands for them by their name or their data.
    """
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield f"[{repr(key) if isinstance(key, str) else label(key)}]", part
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif hasattr(value, "__dict__") and not isinstance(value, ModuleType) and not _is_an_array(value):
        yield "class", type(value)
        yield from ((f".{name}", part) for name, part in vars(value).items())


def _class_parts(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield a user's class's bases, methods and public attributes.

    Other private attributes are left out, as they are mostly Python's own bookkeeping, and no part of the training.
    """
    yield "bases", kind.__bases__
    for name, part in vars(kind).items():
        if not name.startswith("_") or inspect.isfunction(part):
            yield f".{name}", part


def _function_parts(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield all that is pickled with a function: its code, its defaults, its closure and the globals it reads.

    The globals of a library's function are not the user's to edit, so they are left out.
    """
    code = function.__code__
    yield from {"code": code, "defaults": function.__defaults__, **(function.__kwdefaults__ or {})}.items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents
    if is_users_file(code.co_filename):
        known = function.__globals__
        yield from ((name, known[name]) for name in dict.fromkeys(_global_names(code)) if name in known)


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the globals that the code and its inner functions read. A notebook's other variables do not matter."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", "")
    return is_users_file(file) and kind.__module__ not in sys.builtin_module_names


def _is_an_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def _is_private_state(owner: Any, name: str, part: Any) -> bool:
    """Tell whether it is a private attribute that mere use changes, such as a cache or an iterator.

    The user's own numbers, texts and arrays are not, and neither are the layers and weights of a torch module. The
    fingerprint leaves those out, or running a cell again would count as an edit.
    """
    if isinstance(owner, type) or not name.startswith("._") or name in ("._modules", "._parameters"):
        return False
    is_plain_data = isinstance(part, int | float | str) or _is_an_array(part)
    return not (is_plain_data and _is_users_class(type(owner)))


def _content(value: Any) -> str:
    """Return a text that stands for a value without parts in the fingerprint, and is the same in every process."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, ModuleType):
        return value.__name__
    return label(value)
