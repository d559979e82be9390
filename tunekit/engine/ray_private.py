"""Every private name of Ray's that the driver uses. tests/engine/test_ray_contract.py checks them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray
from ray._private.node import Node
from ray.air._internal import usage

from tunekit.spec.errors import TunekitError


def without_api_server() -> AbstractContextManager[None]:
    """Ray starts this process even with the dashboard off, and it asks cloud metadata addresses about the host."""
    return _disabled(Node, "start_api_server")


def without_callback_census() -> AbstractContextManager[None]:
    """Tune imports MLflow and other trackers to classify its callbacks, even with usage statistics off."""
    return _disabled(usage, "tag_callbacks")


def actor_of(tune_trial: Any) -> Any:
    """The handle of the actor that runs a Tune trial, or `None` while it has none."""
    return _require(_require(tune_trial, "temporary_state"), "ray_actor")


@contextmanager
def _disabled(owner: object, name: str) -> Iterator[None]:
    original = _require(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: None)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _require(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise TunekitError(f"Ray {ray.__version__} lacks `{name}`, which tunekit needs; install 'ray[tune]==2.61.*'")
    return getattr(owner, name)
