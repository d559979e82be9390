"""What this machine, or the container on it, has to give."""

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
    """The machine's memory, or that of the tightest cgroup around this process."""
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in _cgroups(root, "memory"):
        limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
        if not limit or limit >= machine.total:
            continue
        used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
        stat = _counters(group / "memory.stat")
        prefix = "total_" if "total_inactive_file" in stat else ""
        reclaimable = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
        total, free = min(total, limit), min(free, limit - used + reclaimable)
    return MachineMemory(total, max(free, 0))


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory, in our cgroup where that is known."""
    for group in _cgroups(root, "memory"):
        for name in ("memory.events", "memory.oom_control"):
            if (count := _counters(group / name).get("oom_kill")) is not None:
                return count
    return _counters(root / "proc/vmstat").get("oom_kill", 0)


def cpus(root: Path = Path("/")) -> int:
    """The CPUs that affinity and cgroup quotas allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            count = min(count, max(1, int(words[0]) // int(words[1])))
    return count


def reachable_address() -> str:
    """That of this machine's name, or else of its first network. Ray would look up its route to the internet."""
    up = [name for name, status in psutil.net_if_stats().items() if status.isup]
    every = (each for name, addresses in psutil.net_if_addrs().items() if name in up for each in addresses)
    own = [each.address for each in every if each.family == socket.AF_INET and not each.address.startswith("127.")]
    with suppress(OSError):  # The name has no address.
        if len(own) > 1 and (named := socket.gethostbyname(socket.gethostname())) in own:
            return named
    return next(iter(own), "127.0.0.1")


def fits(needs: Mapping[str, float], has: Mapping[str, float]) -> int:
    """How many times a node's resources cover these needs."""
    times = [has.get(name, 0) / amount for name, amount in needs.items() if amount]
    if 0 < needs.get("GPU", 0) < 1:  # A fraction never spans two GPUs.
        times.append(math.floor(1 / needs["GPU"] + 1e-9) * has.get("GPU", 0))
    return math.floor(min(times, default=1) + 1e-9)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, innermost first, for cgroups v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            inner = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    words = _words(path)
    return int(words[0]) if words and words[0].isdigit() else None


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}
