"""Stands in for NVML in every process that has this folder on its path. Training code calls `allocate`.

`SIMULATED_GPUS` names a folder, with a subfolder for each card, in which each process notes what it holds.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil

GIB, SIZE = 2**30, 100
nvmlMemory_v2 = 2


class NVMLError(Exception):
    pass


def _cards():
    return sorted(Path(os.environ["SIMULATED_GPUS"]).iterdir())


def _processes(card):
    notes = [note.name.split("-") for note in card.iterdir()]
    living = [(int(pid), int(size)) for pid, size in notes if psutil.pid_exists(int(pid))]
    return [SimpleNamespace(pid=pid, usedGpuMemory=size * GIB, smUtil=10) for pid, size in living]


def allocate(gibibytes):
    if not (device := os.environ["CUDA_VISIBLE_DEVICES"]):
        raise RuntimeError("No CUDA GPUs are available")
    card = _cards()[int(device)]
    (note := card / f"{os.getpid()}-{gibibytes}").touch()
    if nvmlDeviceGetMemoryInfo(card).free < 0:
        note.unlink()
        raise RuntimeError("CUDA error: out of memory")
    return card


def looks():
    """How often any process has read a card's utilization."""
    with open(os.environ["SIMULATED_GPUS"] + ".looks", "a") as marks:
        return marks.tell()


def nvmlDeviceGetUtilizationRates(card):
    with open(os.environ["SIMULATED_GPUS"] + ".looks", "a") as marks:
        marks.write(".")
    return SimpleNamespace(gpu=10 * len(_processes(card)))


def nvmlDeviceGetMemoryInfo(card, version=None):
    used = sum(process.usedGpuMemory for process in _processes(card))
    return SimpleNamespace(total=SIZE * GIB, used=used, free=SIZE * GIB - used)


nvmlInit = nvmlDeviceGetGraphicsRunningProcesses = lambda *_: []
nvmlDeviceGetComputeRunningProcesses = nvmlDeviceGetProcessUtilization = lambda card, *_: _processes(card)
nvmlDeviceGetCount = lambda: len(_cards())  # noqa: E731
nvmlDeviceGetHandleByIndex = lambda index: _cards()[index]  # noqa: E731
