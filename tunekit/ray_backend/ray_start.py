"""Start a private Ray, or join the one that was named, and see what fits on it."""

import logging
import socket
from collections import Counter
from pathlib import Path
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from tunekit.ray_backend.environment import ray_folder
from tunekit.ray_backend.ray_private import without_api_server
from tunekit.spec.errors import TunekitError, refusal
from tunekit.spec.units import format_amounts
from tunekit.system import machine
from tunekit.system.clock import wait_until

_HEAD_SECONDS = 10.0
_QUIET = {"log_to_driver": False, "logging_level": logging.WARNING}


def join_ray(address: str, code: Path | None) -> None:
    _wait_for_head(address)
    ray.init(address=address, runtime_env={"working_dir": str(code)} if code else None, **_QUIET)


def start_ray(scratch: Path) -> None:
    """The environment that keeps it on loopback is set by `DriverProcess`."""
    with without_api_server():
        ray.init(
            address="local",
            num_cpus=machine.cpus(),
            resources={"TPU": 0},  # On a TPU host Ray would ask the metadata server about it.
            object_store_memory=max(100_000_000, min(2_000_000_000, machine.memory().total // 10)),
            include_dashboard=False,
            _temp_dir=str(ray_folder(scratch)),
            **_QUIET,
        )


def _wait_for_head(address: str) -> None:
    """Ray's own retries take minutes, and end in an error that does not say what to check."""
    host, _, port = address.rpartition(":")
    if not port.isdigit():
        return  # Such as `auto`.

    def answers() -> bool:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        except OSError:
            return False
        return True

    if not wait_until(answers, _HEAD_SECONDS):
        raise TunekitError(f"nothing answers at {address}; check ray.address or RAY_ADDRESS, and that the head runs")


def living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def fit(request: PlacementGroupFactory, nodes: list[dict[str, Any]]) -> int:
    """How many trials fit at once."""
    offers = [node["Resources"] for node in nodes]
    largest = max(request.bundles, key=lambda needs: (needs.get("GPU", 0), needs.get("CPU", 0)))
    totals = {name: sum(offer.get(name, 0) for offer in offers) for name in request.required_resources}
    return min(sum(machine.fits(largest, offer) for offer in offers), machine.fits(request.required_resources, totals))


def capacity(request: PlacementGroupFactory, may_grow: bool) -> int:
    """At least 1. Refuses a request that can never be met."""
    nodes = living_nodes()
    if (count := fit(request, nodes)) or may_grow:
        return max(count, 1)
    most = {name: max(node["Resources"].get(name, 0) for node in nodes) for name in request.required_resources}
    main, *extra = (format_amounts(needs) for needs in request.bundles if needs)
    parts = [main, *(f"{times} x {part}" for part, times in Counter(extra).items())]
    needed = format_amounts(request.required_resources) + (f" ({' + '.join(parts)})" if len(parts) > 1 else "")
    offered = (
        f"this machine has {format_amounts(most)}"
        if len(nodes) == 1
        else f"no node has more than {format_amounts(most)}"
    )
    fix = "ask for less, or on a cluster that can grow set `ray.wait`"
    raise refusal(f"one trial needs {needed}, but {offered}", fix, ("resources",))
