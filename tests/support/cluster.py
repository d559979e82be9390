"""A real Ray cluster on loopback. Each worker has its own host name and working folder, and cannot see `private`."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.system.files import make_scratch

# The `ray` command, without its refusal to join a head while Ray is held to loopback. Its monitors and
# metrics agents would take most of these tests' CPU time.
# Each node unpacks the project into a folder of its own, as on a real cluster. In a shared one, Ray would delete the
# copy in which another node's worker has already started.
RAY = """
import socket
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
from ray._private import ray_constants
ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME += f"_{socket.gethostname()}"
from tunekit.ray_backend.ray_private import without_api_server
with without_api_server():
    scripts.main()
"""
UNSHARE = ["unshare", "--mount", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
HIDE_THEN_RUN = 'mount -t tmpfs -o size=16m none "$1" && hostname "$2" && shift 2 && exec "$@"'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    def __init__(self, command, folder, **variables):
        folder.mkdir()
        self._log = folder / "node.log"
        with self._log.open("w") as log:
            self._popen = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | variables)
        self._root = psutil.Process(self._popen.pid)
        self._known = []

    def wait_until_up(self):
        wait_until(lambda: "--block" in self._log.read_text() or self._popen.poll() is not None, 90)
        assert "Ray runtime started" in self._log.read_text()
        return self

    def processes(self):
        self._known = processes.with_descendants([self._root, *filter(processes.is_alive, self._known)])
        return self._known

    def freeze(self):
        for _ in range(2):  # The second round gets what the first let fork.
            processes.send(self.processes(), signal.SIGSTOP)

    def thaw(self, only=lambda process: True):
        processes.send(filter(only, filter(processes.is_alive, self.processes())), signal.SIGCONT)

    def kill(self):
        self.freeze()
        assert processes.kill_all(self.processes, 20) == []
        self._popen.poll()


class Cluster:
    """The head has no CPU, so every trial runs on a worker."""

    def __init__(self, folder, scratch):
        self.private, self.shared = folder / "private", folder / "shared"
        self.private.mkdir()
        self.shared.mkdir()
        self.address = f"127.0.0.1:{(port := free_port())}"
        self.nodes = {}
        self._folder = folder
        head = ["--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={scratch}"]
        self.head = Node(_ray_start(*head), folder / "head", PYTHONUNBUFFERED="1")

    def add(self, name, **variables):
        start = _ray_start(f"--address={self.address}", "--num-cpus=1", "--num-gpus=2")
        command = [*UNSHARE, "sh", "-c", HIDE_THEN_RUN, "sh", str(self.private), name, *start]
        self.nodes[name] = Node(command, self._folder / name, PYTHONUNBUFFERED="1", **variables)
        return self.nodes[name]

    def remove(self, name):
        self.nodes.pop(name).kill()

    def trial_processes(self):
        """Fork servers, reapers and attempts."""
        found = []
        for process in [process for node in self.nodes.values() for process in node.processes()]:
            with suppress(psutil.NoSuchProcess):
                found += [process] * ("tunekit.entry" in " ".join(process.cmdline()))
        return found


def _ray_start(*options):
    ports = [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
    sizes = ["--object-store-memory=100000000", '--resources={"TPU": 0}']
    return [sys.executable, "-c", RAY, "start", "--block", "--node-ip-address=127.0.0.1", *ports, *sizes, *options]


@contextmanager
def running_cluster(folder, *names):
    """Relies on the scratch home of conftest.py, which keeps Ray from asking for cloud metadata."""
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists()
    trial = [*UNSHARE, "sh", "-c", HIDE_THEN_RUN, "sh", str(folder), "node", "true"]
    if sys.platform != "linux" or subprocess.run(trial, capture_output=True, timeout=10).returncode:
        pytest.skip("nodes with folders of their own need mount namespaces")
    scratch = make_scratch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        cluster = Cluster(folder, scratch)
        try:
            cluster.head.wait_until_up()
            for name in names:  # One by one, or they race for the names of their sockets.
                cluster.add(name).wait_until_up()
            yield cluster
        finally:
            for node in [*cluster.nodes.values(), cluster.head]:
                node.kill()
            shutil.rmtree(scratch, ignore_errors=True)
