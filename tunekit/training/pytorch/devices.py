"""Choose the device that a rank trains on."""

from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import Job
from tunekit.system import gpus


def device_of(job: Job, rank: int) -> Any:
    """Return this rank's torch device: the first GPU of its share of the trial's, or the CPU if it has none."""
    import torch

    if not job.gpu:
        return torch.device("cpu")
    if job.is_gpu_optional and not torch.cuda.is_available():  # The machine has a GPU, but this torch cannot use it.
        return torch.device("cpu")
    if gpus.is_apple_silicon():
        return torch.device("mps")
    names = gpus.visible() or ["0"]
    index = rank * len(names) // job.ranks  # Ranks have equal shares of the trial's GPUs.
    if index and names[index].startswith("MIG-"):
        raise TunekitError("a process sees only one MIG slice, so ranks cannot share out several; use `ranks: 1`")
    return torch.device("cuda", index)


def select_device(job: Job, rank: int) -> None:
    """Make this rank's GPU torch's current device.

    NCCL runs a collective on the current device, which would otherwise be the first GPU on every rank.
    """
    import torch

    if job.gpu and job.ranks > 1 and torch.cuda.is_available():
        torch.cuda.set_device(device_of(job, rank))
