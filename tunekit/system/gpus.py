"""The GPUs that this process may use, read without initialising CUDA in it."""

import ctypes
import os
import platform
import subprocess
import sys
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tunekit.system.processes import python_command

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
"""Ray sets one of them, for NVIDIA or for AMD, to the GPUs that it has reserved."""
_CUDA_ERROR_NOT_INITIALIZED = 3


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


def utilization() -> float | None:
    """Of the busiest one, from 0 to 1; `None` without NVML.

    NVML's figures per process need the host's pids, which a container does not have. On a shared GPU this
    takes a neighbour's work for ours, which errs towards patience.
    """
    return max(_read(lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100), default=None)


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


def _read(read: Callable[[Any, Any], float]) -> list[float]:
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
        return [float(read(nvml, handle)) for handle in handles]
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
