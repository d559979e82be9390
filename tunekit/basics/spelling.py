"""Name an option as its user would type it: as a flag of the command, or as a keyword in Python.

Messages are for the command unless they are made inside `for_python`, which the Python API wraps around its calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_FOR_PYTHON = ContextVar("is_for_python", default=False)


@contextmanager
def for_python() -> Iterator[None]:
    """Spell options as keywords in this thread, for the length of a block or of a decorated function."""
    token = _IS_FOR_PYTHON.set(True)
    try:
        yield
    finally:
        _IS_FOR_PYTHON.reset(token)


def is_for_python() -> bool:
    return _IS_FOR_PYTHON.get()


def option(name: str, value: str | None = None) -> str:
    """Return `--retry-failed` or `retry_failed=True`, and with a value `--code new` or `code="new"`."""
    if is_for_python():
        return f"`{name}=True`" if value is None else f'`{name}="{value}"`'
    flag = "--" + name.replace("_", "-")
    return f"`{flag}`" if value is None else f"`{flag} {value}`"
