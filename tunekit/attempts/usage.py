"""The CPU, I/O, memory and GPU use of a process tree."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
    """Cores."""
    io: float = 0.0
    """Bytes per second."""
    gpu: float | None = None
    stopped: bool = False
    starved: bool = False
    """It wants a CPU or the disk, whether or not it gets them."""

    @property
    def busy(self) -> bool:
        gpu_busy = (self.gpu or 0.0) >= _BUSY_GPU
        return self.cpu >= _BUSY_CPU or gpu_busy or self.starved

    @property
    def moves_data(self) -> bool:
        return self.io >= _ACTIVE_BYTES_PER_SECOND


class UsageMeter:
    def __init__(self, now: float) -> None:
        self._then = now
        self._totals: dict[psutil.Process, tuple[float, int]] = {}
        self._was_runnable = False

    def sample(self, tree: list[psutil.Process], now: float, gpu: float | None = None) -> Usage:
        totals, states = {}, set()
        for process in tree:
            with suppress(*_GONE), process.oneshot():
                states.add(process.status())
                totals[process] = (sum(process.cpu_times()[:4]), _io_bytes(process))
        seconds = max(now - self._then, 1e-3)
        cpu, io = (
            sum(max(total[kind] - self._totals.get(process, (0, 0))[kind], 0) for process, total in totals.items())
            for kind in (0, 1)
        )
        # On macOS every process is said to be running.
        runnable = psutil.LINUX and bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
        starved = runnable and self._was_runnable
        self._totals, self._then, self._was_runnable = totals, now, runnable
        return Usage(cpu / seconds, io / seconds, gpu, psutil.STATUS_STOPPED in states, starved)


def _io_bytes(process: psutil.Process) -> int:
    if not hasattr(process, "io_counters"):
        return 0
    with suppress(psutil.AccessDenied):
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars + counters.read_bytes)
    return 0


@dataclass(frozen=True)
class MemoryUse:
    total: int = 0
    in_children: int = 0


class MemoryMeter:
    """Counts the pages that cannot be dropped, and one that several processes share only once.

    Between such readings it follows private resident memory, which is cheap to read but blind to copy-on-write.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._overcount: dict[psutil.Process, int] = {}
        self._last_exact = time.monotonic()
        self._cost = 0.0
        self._resident = 0

    def sample(self, tree: list[psutil.Process], limit: float, exact: bool = False) -> MemoryUse:
        """`tree` has the ranks first."""
        # Copy-on-write can only take the tree to its limit if the sum of resident memory is past it.
        budget = _MEMORY_BUDGET_NEAR_LIMIT if self._resident > limit else _MEMORY_BUDGET
        exact = exact or time.monotonic() - self._last_exact >= max(self._cost / budget, 1.0)
        began = time.thread_time()
        sizes: list[int] = []
        overcount = {}
        for process in tree:
            with suppress(*_GONE):
                info = process.memory_info()
                resident = info.rss - getattr(info, "shared", 0)
                if exact:
                    overcount[process] = resident - _proportional_size(process, resident)
                else:
                    # A newly forked worker shares nearly everything with its parent.
                    overcount[process] = self._overcount.get(process, resident if sizes else 0)
                sizes.append(max(resident - overcount[process], 0))
        self._overcount, self._resident = overcount, sum(sizes) + sum(overcount.values())
        if exact:
            self._last_exact, self._cost = time.monotonic(), time.thread_time() - began
        return MemoryUse(sum(sizes), sum(sizes[self._ranks :]))


def _proportional_size(process: psutil.Process, otherwise: int) -> int:
    """psutil's PSS includes mapped files, whose pages the kernel drops when it needs room."""
    try:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return otherwise  # It has just gone, or this is not Linux.
    sizes = re.findall(r"^Pss_(?:Anon|Shmem): +(\d+) kB", text, re.MULTILINE)
    return 1024 * sum(map(int, sizes)) if sizes else otherwise
