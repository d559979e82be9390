"""Find out how much memory and how many CPUs this machine, or the container on it, has to give."""

import math
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class MachineMemory:
    total: int
    free: int


def memory(root: Path = Path("/")) -> MachineMemory:
    """Return the machine's total and free memory, or those of the tightest cgroup around this process.

    Inside a container psutil gives the host's figures, though the kernel kills at the cgroup's limit.
    """
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in _cgroups(root, "memory"):
        limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
        if limit and limit < machine.total:
            total = min(total, limit)
            free = min(free, limit - _memory_used_by(group))
    return MachineMemory(total, max(free, 0))


def _memory_used_by(group: Path) -> int:
    """Return the bytes that a cgroup of either version uses, less its cached files, which the kernel can reclaim."""
    used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
    stat = _counters(group / "memory.stat")
    prefix = "total_" if "total_inactive_file" in stat else ""
    return used - stat.get(f"{prefix}inactive_file", 0) - stat.get(f"{prefix}active_file", 0)


def oom_kills(root: Path = Path("/")) -> int:
    """Count the processes that the kernel has killed for memory: in this cgroup if it says, or else on the machine.

    Such a kill looks like any other SIGKILL, so only a rise of this count shows why a process has died.
    """
    for group in _cgroups(root, "memory"):
        for name in ("memory.events", "memory.oom_control"):
            counters = _counters(group / name)
            if "oom_kill" in counters:
                return counters["oom_kill"]
    return _counters(root / "proc/vmstat").get("oom_kill", 0)


def cpus(root: Path = Path("/")) -> int:
    """Count the CPUs that this process's affinity and cgroup quotas allow.

    `os.cpu_count` alone would give all of the host's, even in a container or a Slurm job.
    """
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    quotas = filter(None, map(_cpu_quota, _cgroups(root, "cpu")))
    return min([count, *quotas])


def _cpu_quota(group: Path) -> int | None:
    """Return the whole CPUs, at least one, to which a cgroup of either version is limited, or `None` if it is not."""
    words = _words(group / "cpu.max")
    if not words:
        words = [*_words(group / "cpu.cfs_quota_us"), *_words(group / "cpu.cfs_period_us")]
    if len(words) != 2:
        return None
    quota, period = words
    if not quota.isdigit():
        return None  # It is "max" or -1.
    return max(1, int(quota) // int(period))


def reachable_address() -> str:
    """Return an address at which other machines reach this one: that of its name, or else of its first network.

    Left to itself, Ray would look up its route to the internet.
    """
    own = _network_addresses()
    if not own:
        return "127.0.0.1"
    if len(own) > 1:
        with suppress(OSError):  # The name has no address.
            named = socket.gethostbyname(socket.gethostname())
            if named in own:
                return named
    return own[0]


def _network_addresses() -> list[str]:
    """Return the IPv4 addresses of the interfaces that are up, without loopback and link-local ones.

    A link-local address often belongs to a server's management port, which no other machine can reach.
    """
    up = [name for name, status in psutil.net_if_stats().items() if status.isup]
    own = []
    for name, addresses in psutil.net_if_addrs().items():
        if name in up:
            own += [each.address for each in addresses if each.family == socket.AF_INET]
    return [address for address in own if not address.startswith(("127.", "169.254."))]


def fits(needs: Mapping[str, float], has: Mapping[str, float]) -> int:
    """Return how many trials with these needs fit on a node that `has` these resources.

    A tiny amount is added before rounding down, since a quotient like 0.3 / 0.1 falls just short of 3.
    """
    times = [has.get(name, 0) / amount for name, amount in needs.items() if amount]
    if 0 < needs.get("GPU", 0) < 1:  # A fraction never spans two GPUs.
        times.append(math.floor(1 / needs["GPU"] + 1e-9) * has.get("GPU", 0))
    return math.floor(min(times, default=1) + 1e-9)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, innermost first, for cgroups v1 and v2.

    A limit on any of them holds for this process too.
    """
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            inner = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    """Return the words in a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    """Return the number with which a file begins, or `None` if it is missing or says something like "max"."""
    words = _words(path)
    if words and words[0].isdigit():
        return int(words[0])
    return None


def _counters(path: Path) -> dict[str, int]:
    """Read a file of the kernel's in which each line has a name and a number."""
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}
