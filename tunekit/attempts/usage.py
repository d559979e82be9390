"""Measure how much CPU, I/O and memory a process tree uses.

The watchdog tells a slow trial from a hung one by these figures. A process can end at any moment, so one that is gone
is left out and is no error.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

_BUSY_CPU = 0.05
_BUSY_GPU = 0.05
_ACTIVE_BYTES_PER_SECOND = 8_000
# Reading proportional memory walks the page tables, so it gets at most this share of a core.
_MEMORY_BUDGET, _MEMORY_BUDGET_NEAR_LIMIT = 0.002, 0.03
_GONE = (psutil.NoSuchProcess, psutil.AccessDenied)


@dataclass(frozen=True)
class Usage:
    cpu: float = 0.0
    """The cores in use."""
    io: float = 0.0
    """The bytes read and written in a second."""
    gpu: float | None = None
    stopped: bool = False
    """Whether a process has been stopped by a signal."""
    starved: bool = False
    """Whether the tree has wanted a CPU or the disk in two samples in a row, even if it got neither."""

    @property
    def busy(self) -> bool:
        gpu_busy = (self.gpu or 0.0) >= _BUSY_GPU
        return self.cpu >= _BUSY_CPU or gpu_busy or self.starved

    @property
    def moves_data(self) -> bool:
        return self.io >= _ACTIVE_BYTES_PER_SECOND


class _Totals(NamedTuple):
    """What one process has used since it began."""

    cpu_seconds: float = 0.0
    io_bytes: int = 0


class UsageMeter:
    """Turns the processes' running totals into rates."""

    def __init__(self, now: float) -> None:
        self._sampled_at = now
        self._totals: dict[psutil.Process, _Totals] = {}
        self._was_runnable = False

    def sample(self, tree: list[psutil.Process], now: float, gpu: float | None = None) -> Usage:
        """Return the tree's mean use since the last sample."""
        totals, states = {}, set()
        for process in tree:
            with suppress(*_GONE), process.oneshot():
                states.add(process.status())
                totals[process] = _Totals(_cpu_seconds(process), _io_bytes(process))

        cpu_seconds, io_bytes = 0.0, 0
        for process, total in totals.items():
            before = self._totals.get(process, _Totals())
            cpu_seconds += max(total.cpu_seconds - before.cpu_seconds, 0)
            io_bytes += max(total.io_bytes - before.io_bytes, 0)

        seconds = max(now - self._sampled_at, 1e-3)
        # On macOS every process is said to be running, so the state tells something only on Linux.
        is_runnable = psutil.LINUX and bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
        is_starved = is_runnable and self._was_runnable
        self._totals = totals
        self._sampled_at = now
        self._was_runnable = is_runnable
        return Usage(cpu_seconds / seconds, io_bytes / seconds, gpu, psutil.STATUS_STOPPED in states, is_starved)


def _cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of a process and of its ended children, which may have come and gone between two samples."""
    times = process.cpu_times()
    return float(times.user + times.system + times.children_user + times.children_system)


def _io_bytes(process: psutil.Process) -> int:
    """Return the bytes that a process has read and written, or 0 where the system does not tell."""
    if not hasattr(process, "io_counters"):
        return 0
    try:
        counters = process.io_counters()
    except psutil.AccessDenied:
        return 0
    return int(counters.read_chars + counters.write_chars + counters.read_bytes)


@dataclass(frozen=True)
class MemoryUse:
    total: int = 0
    in_children: int = 0
    """The part of the total that is outside the ranks, as in a DataLoader's workers."""


class MemoryMeter:
    """Counts the pages that cannot be dropped, and a page that several processes share only once.

    Such an exact reading is slow. So in between the meter reads resident memory, which counts a copy-on-write page in
    every process, and takes off what that counted too much at the last exact reading.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._overcounts: dict[psutil.Process, int] = {}
        self._last_exact_at = time.monotonic()
        self._seconds_of_an_exact_reading = 0.0
        self._resident = 0

    def sample(self, tree: list[psutil.Process], limit: float, exact: bool = False) -> MemoryUse:
        """Return the memory in use by a tree, which is listed with its ranks first."""
        exact = exact or self._is_an_exact_reading_due(limit)
        began = time.thread_time()
        sizes: list[int] = []
        overcounts = {}
        for process in tree:
            with suppress(*_GONE):
                resident = _private_resident_size(process)
                if exact:
                    overcount = resident - _proportional_size(process, resident)
                else:
                    # A newly forked worker shares nearly everything with its parent.
                    overcount = self._overcounts.get(process, resident if sizes else 0)
                overcounts[process] = overcount
                sizes.append(max(resident - overcount, 0))
        self._overcounts = overcounts
        self._resident = sum(sizes) + sum(overcounts.values())
        if exact:
            self._last_exact_at = time.monotonic()
            self._seconds_of_an_exact_reading = time.thread_time() - began
        return MemoryUse(sum(sizes), sum(sizes[self._ranks :]))

    def _is_an_exact_reading_due(self, limit: float) -> bool:
        """Tell whether a slow, exact reading fits its budget of CPU time, which is larger when the limit is near."""
        # Copy-on-write can only take the tree to its limit if the sum of resident memory is past it.
        share_of_a_core = _MEMORY_BUDGET_NEAR_LIMIT if self._resident > limit else _MEMORY_BUDGET
        interval = max(self._seconds_of_an_exact_reading / share_of_a_core, 1.0)
        return time.monotonic() - self._last_exact_at >= interval


def _private_resident_size(process: psutil.Process) -> int:
    info = process.memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def _proportional_size(process: psutil.Process, otherwise: int) -> int:
    """Return the process's share of the anonymous and shared pages that it uses.

    psutil's own figure is not used, as it includes mapped files, whose pages the kernel drops when it needs room.
    """
    try:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return otherwise  # It has just gone, or this is not Linux.
    kilobytes = re.findall(r"^Pss_(?:Anon|Shmem): +(\d+) kB", text, re.MULTILINE)
    if not kilobytes:
        return otherwise
    return 1024 * sum(map(int, kilobytes))
