"""The ranks of a managed loop. With one rank, nothing here communicates.

Gradients are summed after the backward pass, not during it as DistributedDataParallel does. That gives up
overlap. In return a bad gradient is caught on the rank whose batch made it, a replay needs no other rank,
and ranks may have different numbers of batches.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist


class RankGroup:
    def __init__(self, size: int, device: torch.device) -> None:
        self._is_alone = size == 1
        self._device = device

    @contextmanager
    def joined(self) -> Iterator[None]:
        if not self._is_alone and not dist.is_initialized():
            dist.init_process_group("nccl" if self._device.type == "cuda" else "gloo")
        yield
        # Not after an error: this can wait for ranks that are still in a collective.
        if not self._is_alone:
            dist.destroy_process_group()

    def copy_from_rank_0(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in () if self._is_alone else tensors:
            dist.broadcast(tensor.detach(), src=0)

    def sum(self, counts: list[int]) -> list[int]:
        if self._is_alone:
            return counts
        totals = torch.tensor(counts, device=self._device)
        dist.all_reduce(totals)
        return list(totals.tolist())

    def sum_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        if self._is_alone:
            return
        users = self.sum([int(parameter.grad is not None) for parameter in parameters])
        for parameter, is_used in zip(parameters, users, strict=True):
            if is_used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad)
