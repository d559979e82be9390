"""Look up the names that Ray does not promise to keep. If one is gone, the error says which Ray to install."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tunekit.basics.errors import TunekitError


def require(owner: object, name: str) -> Any:
    """Return an attribute of an object, or of the module that a string names. Fail clearly if Ray lacks it."""
    owner = _resolved(owner)
    if not hasattr(owner, name):
        raise lacking(name)
    return getattr(owner, name)


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that must exist. Plain assignment would succeed without effect once Ray reads another name."""
    require(owner, name)
    setattr(_resolved(owner), name, value)


@contextmanager
def replaced(owner: object, name: str, value: object, is_required: bool = True) -> Iterator[None]:
    """Replace an attribute for a while. One that only saves time is not required, and is left out if Ray lacks it."""
    owner = _resolved(owner)
    if not is_required and not hasattr(owner, name):
        yield
        return
    original = require(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _resolved(owner: object) -> object:
    """Return the owner itself, or if it is a string the module of that name."""
    if not isinstance(owner, str):
        return owner
    try:
        return import_module(owner)
    except ModuleNotFoundError as error:
        # Another missing package is not mended by another version of Ray.
        if not (error.name or "").startswith("ray."):
            raise
        raise lacking(owner) from None


def lacking(name: str) -> TunekitError:
    """Return the error for a private name that the installed Ray does not have."""
    import ray

    return TunekitError(f"Ray {ray.__version__} lacks `{name}`, which tunekit needs; install 'ray[tune]==2.61.*'")
