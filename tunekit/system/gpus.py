"""Find the GPUs that this process may use, and read how they are used, without initialising CUDA in it."""

import ctypes
import os
import platform
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tunekit.system.processes import python_command

T = TypeVar("T")

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
"""Ray sets one of them, for NVIDIA or for AMD, to the GPUs that it has reserved."""
OF_THE_NODE = "TUNEKIT_GPUS"
"""Names all the GPUs of a node that tunekit has started."""
_CUDA_SUCCESS, _CUDA_ERROR_NOT_INITIALIZED = 0, 3
_LEAST_CONTEXT = 50 * 2**20
"""A GPU with fewer bytes in use holds no CUDA context."""
_SAMPLED_SECONDS = 2.0


def visible() -> list[str] | None:
    """Return the GPUs to which a variable restricts this process, or `None` if no variable does.

    As in CUDA, the list ends before the first word that names no GPU, such as `-1` or Slurm's `NoDevFiles`.
    """
    for variable in VISIBILITY_VARIABLES:
        if variable in os.environ:
            return list(takewhile(_names_a_gpu, map(str.strip, os.environ[variable].split(","))))
    return None


def _names_a_gpu(word: str) -> bool:
    return word.isdigit() or word.startswith(("GPU-", "MIG-"))


def count() -> int:
    """Count the GPUs that this process may use: its cards, or the MIG slices that are named. Apple Silicon has one."""
    if is_apple_silicon():
        return 1
    nvml = _nvml()
    cards = int(nvml.nvmlDeviceGetCount()) if nvml else _amd_cards()
    names = visible()
    if names is None:
        return cards
    if cards and any(name.startswith("MIG-") for name in names):
        return len(set(names))  # One card has several slices.
    return min(cards, len(set(names)))


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def device_names() -> list[str]:
    """Return the name of each GPU that this process may use, as `make_visible` takes it.

    `tunekit worker --gpus` and a trial that runs without a driver take the first few of these. A variable may name more
    GPUs than the machine has, so the list is cut to their count.
    """
    number = count()
    names = visible() or list(map(str, range(number)))
    return names[:number]


def make_visible(*devices: str) -> None:
    """Restrict the processes that are started from now on to these GPUs.

    If neither variable is set yet, both are, so that this holds for NVIDIA and for AMD.
    """
    variables = [name for name in VISIBILITY_VARIABLES if name in os.environ] or VISIBILITY_VARIABLES
    os.environ.update(dict.fromkeys(variables, ",".join(devices)))


@dataclass(frozen=True)
class GpuUse:
    utilization: float | None
    """The share of the time in which the GPU works for the processes, from 0 to 1. A MIG slice does not tell."""
    memory: int
    size: int
    """The GPU's memory."""
    free: int | None = field(default=None, compare=False)
    """The part of it that no process of any user holds."""

    @property
    def shares(self) -> tuple[float, float] | None:
        """Their shares of the GPU's time and memory, unless the driver cannot tell or they hold no memory."""
        if self.utilization is None or not self.memory:
            return None
        return self.utilization, self.memory / self.size


def use_by(pids: Collection[int]) -> GpuUse | None:
    """Return these processes' use of the visible GPU that they use most, or `None` if NVML cannot tell."""
    return max(_read(partial(_use_by, pids)), key=lambda use: (use.utilization or 0, use.memory), default=None)


def _use_by(pids: Collection[int], nvml: Any, gpu: Any) -> GpuUse:
    """Return these processes' use of one GPU, apart from that of their neighbours where NVML can tell them apart."""
    memory = nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)
    listed = [*nvml.nvmlDeviceGetComputeRunningProcesses(gpu), *nvml.nvmlDeviceGetGraphicsRunningProcesses(gpu)]
    # On WSL, NVML gives no memory by process. Each then counts for an equal part.
    equal_part = _equal_part(memory.used, listed)
    own_memory = {each.pid: each.usedGpuMemory or equal_part for each in listed if each.pid in pids}
    utilization = _utilization(nvml, gpu)
    if not own_memory:
        return _use_by_unlisted_processes(listed, utilization, memory)
    has_neighbours = any(each.pid not in own_memory for each in listed)
    if has_neighbours and utilization is not None:
        utilization = _own_share(utilization, own_memory, nvml, gpu)
    return GpuUse(utilization, sum(own_memory.values()), memory.total, memory.total - memory.used)


def _utilization(nvml: Any, gpu: Any) -> float | None:
    try:
        return float(nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)
    except nvml.NVMLError:
        return None  # It is a MIG slice, whose memory can be read all the same.


def _equal_part(used: int, listed: list[Any]) -> int:
    return used // max(len({each.pid for each in listed}), 1)


def _use_by_unlisted_processes(listed: list[Any], utilization: float | None, memory: Any) -> GpuUse:
    """Return the use by processes that are not among those which NVML has `listed` for a GPU.

    If all listed ones are other processes here, they use nothing. But in a container, NVML may name processes by the
    host's ids, or not at all. Then all of the GPU's work counts as theirs, and an equal part of its memory.
    """
    if listed and all(each.pid > 1 and psutil.pid_exists(each.pid) for each in listed):
        return GpuUse(0.0, 0, memory.total, memory.total - memory.used)
    used = memory.used if memory.used > _LEAST_CONTEXT else 0
    return GpuUse(utilization, _equal_part(used, listed), memory.total, memory.total - memory.used)


def _own_share(utilization: float, pids: Collection[int], nvml: Any, gpu: Any) -> float:
    """Return the part of a GPU's utilization that these processes have caused, or all of it if NVML cannot tell."""
    since_microseconds = int(1e6 * (time.time() - _SAMPLED_SECONDS))
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(gpu, since_microseconds)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NOT_FOUND:
            return 0.0  # There is no sample, as no process has used the GPU in that time.
        return utilization
    percent: int = sum(sample.smUtil for sample in samples if sample.pid in pids)
    return min(utilization, percent / 100)


def free_memory() -> float | None:
    """Return the free bytes of the fullest visible GPU, or `None` if NVML cannot tell."""
    return min(_read(lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).free), default=None)


def is_cuda_initialized() -> bool:
    """Tell whether this process has initialised CUDA, after which no forked child can use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
    except (OSError, AttributeError):
        return False  # The driver is not loaded.


def main() -> None:
    """Print the UUIDs of the visible devices. This initialises CUDA, so it has a process of its own."""
    driver = ctypes.CDLL("libcuda.so.1")
    devices = ctypes.c_int()
    if driver.cuInit(0) != _CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(devices)) != _CUDA_SUCCESS:
        return
    found = ctypes.create_string_buffer(16)
    for device in range(devices.value):
        if driver.cuDeviceGetUuid(found, device) == _CUDA_SUCCESS:
            print(f"GPU-{uuid.UUID(bytes=found.raw)}")


def _read(read: Callable[[Any, Any], T]) -> list[T]:
    """Return `read(nvml, handle)` for each visible GPU, or nothing if NVML is missing or fails.

    Readings of a GPU only refine what tunekit does, so their lack must not fail a trial.
    """
    nvml = _nvml()
    if nvml is None:
        return []
    try:
        handles = [_handle(nvml, name) for name in _names_for_nvml(nvml)]
        return [read(nvml, handle) for handle in handles]
    except nvml.NVMLError:
        return []


def _names_for_nvml(nvml: Any) -> list[str]:
    """Return an index or a UUID for each visible GPU.

    CUDA numbers the fastest card first, and NVML goes by the bus. So where only some cards are visible, their numbers
    are translated to UUIDs.
    """
    cards = nvml.nvmlDeviceGetCount()
    names = visible() or list(map(str, range(cards)))
    if len(names) < cards and any(map(str.isdigit, names)):
        return _uuids(tuple(names)) or names
    return names


def _handle(nvml: Any, name: str) -> Any:
    if name.isdigit():
        return nvml.nvmlDeviceGetHandleByIndex(int(name))
    return nvml.nvmlDeviceGetHandleByUUID(name)


@cache
def _uuids(names: tuple[str, ...]) -> list[str]:
    """Ask CUDA, in another process, for the UUIDs of the visible GPUs. Return none if it does not answer.

    That process finds the GPUs in its environment, so `names` is only the key of the cache.
    """
    try:
        return subprocess.run(python_command(__name__), capture_output=True, text=True, timeout=15).stdout.split()
    except subprocess.TimeoutExpired:
        return []


@cache
def _nvml() -> Any:
    """Return NVIDIA's management library, ready for use, or `None` on a machine without its driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None  # There is no driver.
    return pynvml


def _amd_cards() -> int:
    """Count the GPUs that AMD's driver lists. It lists the CPUs too, with the id 0."""
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id")
    return sum(node.read_text().strip() != "0" for node in nodes if os.access(node, os.R_OK))
