"""Every private name of Ray's that the driver uses. tests/engine/test_ray_contract.py checks them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private.node import Node

from tunekit.spec.errors import TunekitError


@contextmanager
def without_api_server() -> Iterator[None]:
    """Ray starts this process even with the dashboard off, and it asks cloud metadata addresses about the host."""
    original = _require(Node, "start_api_server")
    Node.start_api_server = lambda *arguments, **keywords: None
    try:
        yield
    finally:
        Node.start_api_server = original


def actor_of(tune_trial: Any) -> Any:
    """The handle of the actor that runs a Tune trial, or `None` while it has none."""
    return _require(_require(tune_trial, "temporary_state"), "ray_actor")


def _require(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise TunekitError(f"Ray {ray.__version__} lacks `{name}`, which tunekit needs; install 'ray[tune]==2.61.*'")
    return getattr(owner, name)
