"""The GPUs that this process may use, read without initialising CUDA in it."""

import ctypes
import os
import platform
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tunekit.system.processes import python_command

T = TypeVar("T")

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
"""Ray sets one of them, for NVIDIA or for AMD, to the GPUs that it has reserved."""
OF_THE_NODE = "TUNEKIT_GPUS"
"""Names all the GPUs of a node that tunekit has started."""
_CUDA_ERROR_NOT_INITIALIZED = 3
_LEAST_CONTEXT = 50 * 2**20
_SAMPLED_SECONDS = 2.0


def visible() -> list[str] | None:
    """`None` if no variable restricts them."""
    text = next((os.environ[name] for name in VISIBILITY_VARIABLES if name in os.environ), None)
    return None if text is None else [name for name in text.split(",") if name not in ("", "-1")]


def count() -> int:
    """As Ray counts them: physical cards, and one on Apple Silicon."""
    if is_apple_silicon():
        return 1
    nvml = _nvml()
    cards = nvml.nvmlDeviceGetCount() if nvml else _amd_cards()
    return int(cards if (names := visible()) is None else min(cards, len(set(names))))


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def device_names() -> list[str]:
    return (visible() or list(map(str, range(count()))))[: count()]


def make_visible(*devices: str) -> None:
    """Only these, to the processes that are started from now on."""
    variables = [name for name in VISIBILITY_VARIABLES if name in os.environ] or VISIBILITY_VARIABLES
    os.environ.update(dict.fromkeys(variables, ",".join(devices)))


@dataclass(frozen=True)
class GpuUse:
    utilization: float
    """From 0 to 1."""
    memory: int
    size: int
    """The GPU's memory."""


def use_by(pids: Collection[int]) -> GpuUse | None:
    """Of the visible GPU that these processes use most. `None` without NVML."""
    return max(_read(partial(_use_by, pids)), key=lambda use: (use.utilization, use.memory), default=None)


def _use_by(pids: Collection[int], nvml: Any, gpu: Any) -> GpuUse:
    """In a container, NVML may name processes by the host's ids, or not at all. Then all use counts as these ones'."""
    memory = nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)
    listed = [*nvml.nvmlDeviceGetComputeRunningProcesses(gpu), *nvml.nvmlDeviceGetGraphicsRunningProcesses(gpu)]
    own = {each.pid: each.usedGpuMemory or memory.used for each in listed if each.pid in pids}
    whole = nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
    if not own and listed and all(each.pid > 1 and psutil.pid_exists(each.pid) for each in listed):
        return GpuUse(0.0, 0, memory.total)
    if not own:
        return GpuUse(whole, memory.used if memory.used > _LEAST_CONTEXT else 0, memory.total)
    if any(each.pid not in own for each in listed):
        try:
            samples = nvml.nvmlDeviceGetProcessUtilization(gpu, int(1e6 * (time.time() - _SAMPLED_SECONDS)))
            whole = min(whole, sum(sample.smUtil for sample in samples if sample.pid in own) / 100)
        except nvml.NVMLError as error:
            whole = 0.0 if error.value == nvml.NVML_ERROR_NOT_FOUND else whole
    return GpuUse(whole, sum(own.values()), memory.total)


def free_memory() -> float | None:
    """Of the fullest one."""
    return min(_read(lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).free), default=None)


def is_cuda_initialized() -> bool:
    """Then no forked child can use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
    except (OSError, AttributeError):
        return False  # The driver is not loaded.


def main() -> None:
    """Print the UUIDs of the visible devices. This initialises CUDA, so it has a process of its own."""
    driver, devices, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(devices))):
        for device in range(devices.value):
            if not driver.cuDeviceGetUuid(found, device):
                print(f"GPU-{uuid.UUID(bytes=found.raw)}")


def _read(read: Callable[[Any, Any], T]) -> list[T]:
    nvml = _nvml()
    if nvml is None:
        return []
    try:
        cards = nvml.nvmlDeviceGetCount()
        names = visible() or list(map(str, range(cards)))
        if len(names) < cards and any(map(str.isdigit, names)):
            names = _uuids(tuple(names)) or names
        handles = [
            nvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else nvml.nvmlDeviceGetHandleByUUID(name)
            for name in names
        ]
        return [read(nvml, handle) for handle in handles]
    except nvml.NVMLError:
        return []


@cache
def _uuids(names: tuple[str, ...]) -> list[str]:
    """CUDA numbers the fastest card first, and NVML goes by the bus. Nothing if CUDA does not answer."""
    try:
        return subprocess.run(python_command(__name__), capture_output=True, text=True, timeout=15).stdout.split()
    except subprocess.TimeoutExpired:
        return []


@cache
def _nvml() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None  # There is no driver.
    return pynvml


def _amd_cards() -> int:
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id")
    return sum(node.read_text().strip() != "0" for node in nodes if os.access(node, os.R_OK))
