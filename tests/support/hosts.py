"""Machines on one private network with no way out, as network namespaces. Creating them needs root and `ip`."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psutil

from tunekit.system import processes

NETWORK = "10.77.0."


def can_make_hosts():
    return os.geteuid() == 0 and shutil.which("ip") and not subprocess.run(["unshare", "--net", "true"]).returncode


def _ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=30)


class Hosts:
    """Host 1 has the address that ends in 1, and so on."""

    def __init__(self, cleanup):
        self._cleanup, self._prefix, self._made = cleanup, f"tunekit-{secrets.token_hex(3)}-", set()
        self._switch = self._add_namespace("switch")
        _ip("-n", self._switch, "link", "add", "switch", "up", "type", "bridge")

    def start(self, host, *command, **options):
        name = self._prefix + str(host)
        if host not in self._made:
            self._made.add(host)
            self._add_namespace(host)
            _ip("-n", name, "link", "add", "eth0", "type", "veth", "peer", f"port{host}", "netns", self._switch)
            _ip("-n", self._switch, "link", "set", f"port{host}", "master", "switch", "up")
            _ip("-n", name, "address", "add", f"{NETWORK}{host}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", name, "link", "set", device, "up")
        named = ["unshare", "--uts", "sh", "-c", f'hostname host{host} && exec "$@"', "sh"]
        started = subprocess.Popen(["nsenter", f"--net=/run/netns/{name}", *named, *command], **options)
        self._cleanup.callback(kill, started)
        return started

    def _add_namespace(self, name):
        _ip("netns", "add", name := f"{self._prefix}{name}")
        self._cleanup.callback(_ip, "netns", "delete", name)
        return name


def kill(started):
    """With all its processes, as when the power fails."""
    if started.poll() is None:
        root = psutil.Process(started.pid)
        processes.kill_all(lambda: processes.with_descendants([root]), 20)
        started.wait(20)


@contextmanager
def private_network():
    with ExitStack() as cleanup:
        yield Hosts(cleanup)
