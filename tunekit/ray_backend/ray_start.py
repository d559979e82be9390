"""Start a private Ray, or join the one that was named."""

import logging
import os
import socket
from pathlib import Path
from typing import Any

import ray

from tunekit.basics.errors import TunekitError
from tunekit.driver.backend import LAUNCH_MARK, Node
from tunekit.ray_backend.environment import move_the_token_to_a_file, ray_folder
from tunekit.ray_backend.ray_private import start_worker_node, without_api_server
from tunekit.system import gpus, machine
from tunekit.system.clock import wait_until

_HEAD_SECONDS = 10.0
_QUIET = {"log_to_driver": False, "logging_level": logging.WARNING}


def join_ray(address: str, code: Path | None) -> None:
    _wait_for_head(address)
    ray.init(address=address, runtime_env={"working_dir": str(code)} if code else None, **_QUIET)


def start_ray(scratch: Path, host: str | None = None, runs_trials: bool = True) -> None:
    """Start a private Ray. Without a `host` to listen at, `ray_environment` keeps it on loopback."""
    move_the_token_to_a_file(scratch)
    place = {"_temp_dir": str(ray_folder(scratch))} | ({"_node_ip_address": host} if host else {})
    offer = _prepare_node(machine.cpus())
    if not runs_trials:
        offer |= {"num_cpus": 0, "num_gpus": 0}
    with without_api_server():
        ray.init(address="local", include_dashboard=False, **offer, **place, **_QUIET)


def start_node(scratch: Path, address: str, host: str, cpus: int, launch: str) -> None:
    """Add this machine to the Ray at `address`, on ports that are free.

    If the search has launched this worker, the node carries the name of that `launch` as a resource.
    """
    move_the_token_to_a_file(scratch)
    offer = _prepare_node(cpus)
    if launch:
        offer["resources"][LAUNCH_MARK + launch] = 1
    with without_api_server():
        start_worker_node(gcs_address=address, node_ip_address=host, temp_dir=str(ray_folder(scratch)), **offer)


def _prepare_node(cpus: int) -> dict[str, Any]:
    """Return the resources that this machine offers, as arguments for the start of its Ray node.

    The names of its GPUs also go into the environment, which the node's supervisors inherit.
    """
    os.environ[gpus.OF_THE_NODE] = ",".join(gpus.device_names())
    return {
        "num_cpus": cpus,
        "num_gpus": 0 if gpus.visible() == [] else gpus.count() or None,  # With `None`, Ray counts them.
        "resources": {"TPU": 0},  # On a TPU host Ray would ask the metadata server about it.
        "object_store_memory": max(100_000_000, min(2_000_000_000, machine.memory().total // 10)),
    }


def _wait_for_head(address: str) -> None:
    """Fail early if nothing listens. Ray's own retries take minutes, and end in an unclear error."""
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


def living_nodes() -> list[Node]:
    """Return Ray's nodes in the driver's own form. Ray goes on listing dead ones, which have nothing to offer."""
    return [
        Node(node["NodeID"], node["NodeManagerHostname"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]
