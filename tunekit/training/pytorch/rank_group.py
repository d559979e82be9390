"""Let the ranks of a managed loop work together. With one rank, nothing here communicates.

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
        """Join the ranks in a process group for this block, unless there is only one."""
        if self._is_alone:
            yield
            return
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self._device.type == "cuda" else "gloo")
        yield
        # This is skipped after an error, as it can wait for ranks that are still in a collective.
        dist.destroy_process_group()

    def copy_from_rank_0(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite these tensors on every rank with rank 0's values.

        There is no DistributedDataParallel here to keep the ranks' weights and buffers alike.
        """
        if self._is_alone:
            return
        for tensor in tensors:
            dist.broadcast(tensor.detach(), src=0)

    def sum(self, counts: list[int]) -> list[int]:
        """Return the total of each count over all ranks.

        The loop adds up a step's batches and examples so, to weight the gradients and to end a pass on all ranks at
        once.
        """
        if self._is_alone:
            return counts
        totals = torch.tensor(counts, device=self._device)
        dist.all_reduce(totals)
        return list(totals.tolist())

    def sum_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        """Replace each gradient by its sum over all ranks. A parameter that no rank has used keeps having none."""
        if self._is_alone:
            return
        ranks_with_a_gradient = self.sum([int(parameter.grad is not None) for parameter in parameters])
        for parameter, count in zip(parameters, ranks_with_a_gradient, strict=True):
            if not count:
                continue
            if parameter.grad is None:  # Every rank must take part in the sum.
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
