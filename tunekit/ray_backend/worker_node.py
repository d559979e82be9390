"""The process that holds a worker's node of a search's Ray. It ends with the node, or with its parent."""

import os
import shutil
import sys
from pathlib import Path

import psutil

from tunekit.driver.messages import Alive
from tunekit.ray_backend import ray_start
from tunekit.system import processes


def main() -> None:
    """Start the node, tell the worker when it is up, and kill Ray's processes once it or the worker has ended.

    A worker that was killed cannot remove its scratch folder, so that is done here.
    """
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    owner, (scratch, address, host, cpus, launch) = processes.wire_to_parent(), sys.argv[2:]
    try:
        ray_start.start_node(Path(scratch), address, host, int(cpus), launch)
        [raylet] = (child for child in psutil.Process().children() if processes.name_of(child) == "raylet")
        owner.try_send(Alive())
        while processes.is_alive(raylet) and not owner.closed:
            owner.drain(0.5)
    finally:
        processes.kill_descendants()
        if owner.closed:
            shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
