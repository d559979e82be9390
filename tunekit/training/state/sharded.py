"""Checkpoint what is spread over ranks, such as an FSDP model.

Such an object is saved whole, so that its checkpoint loads into a plain one too. Gathering its state is a *collective*:
every rank must take part, or the others wait for ever.
"""

import sys
import zlib
from collections.abc import Mapping
from typing import Any

from tunekit.training.torch_private import unwrapped


def from_every_rank(value: Any) -> list[Any]:
    """Return each rank's `value`, or only this one without a process group. Every rank must call this.

    The managed loop gathers its ranks' metrics and their numbers of batches with it.
    """
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def with_unsharded_views(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the objects, with each sharded model or optimizer replaced by a view that has its whole state."""
    result = dict(objects)
    for name, value in objects.items():
        if hasattr(value, "consolidate_state_dict"):
            result[name] = _UnshardedZero(value)
        if _is_an_fsdp_model(value):
            result[name] = _UnshardedFsdp(value)
            for optimizer_name in _optimizers_of(value, objects):
                result[optimizer_name] = _UnshardedFsdp(value, objects[optimizer_name])
    return result


def is_unsharded_view(value: Any) -> bool:
    return isinstance(value, _UnshardedFsdp | _UnshardedZero)


def is_collective(value: Any) -> bool:
    """Tell whether taking its state may need every rank."""
    bases = type(unwrapped(value)).__mro__
    return is_unsharded_view(value) or any(base.__module__.startswith("torch.distributed.") for base in bases)


def models_in(objects: Mapping[str, Any]) -> list[Any]:
    """Return the models among the objects, in their attributes as in a `Stateful`, or in a list or dict there.

    Their shards are what is checked for a change between a score and its save.
    """
    parts = []
    for value in objects.values():
        parts += [value, *vars(value).values()]
    for sequence in [part for part in parts if isinstance(part, list | tuple)]:
        parts += sequence
    for mapping in [part for part in parts if isinstance(part, dict)]:
        parts += mapping.values()
    return list(dict.fromkeys(part for part in parts if isinstance(part, sys.modules["torch"].nn.Module)))


def checksum(objects: Mapping[str, Any]) -> int:
    """Return a checksum of this rank's shards of the models. It shows a change without needing the other ranks."""
    total = 0
    for model in models_in(objects):
        for tensor in (*model.parameters(), *model.buffers()):
            shard = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            as_bytes = shard.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8)
            total = zlib.crc32(as_bytes.numpy(), total)
    return total


def _is_an_fsdp_model(value: Any) -> bool:
    """Tell whether it is a model of which FSDP, in either of its versions, has sharded some module."""
    if not hasattr(value, "modules"):
        return False
    bases = (base for module in value.modules() for base in type(module).__mro__)
    return any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in bases)


def _optimizers_of(model: Any, objects: Mapping[str, Any]) -> list[str]:
    """Return the names of the optimizers among the objects that hold any of the model's parameters.

    Their state is sharded along with the model's, and can be gathered only together with it.
    """
    own = set(map(id, model.parameters()))
    names = []
    for name, value in objects.items():
        groups = getattr(value, "param_groups", ())
        if any(id(parameter) in own for group in groups for parameter in group["params"]):
            names.append(name)
    return names


class _UnshardedZero:
    """A view of a ZeroRedundancyOptimizer, whose whole state only one rank can hold."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.load_state_dict = optimizer.load_state_dict
        self.param_groups = optimizer.param_groups

    def state_dict(self) -> Any:
        """Gather the whole state on rank 0, and return it there. The other ranks take part, and get `None`."""
        self._optimizer.consolidate_state_dict(to=0)
        if self._optimizer.rank != 0:
            return None
        return self._optimizer.state_dict()


class _UnshardedFsdp:
    """A view of an FSDP model, or with `optimizer` of that optimizer of the model."""

    def __init__(self, model: Any, optimizer: Any = None) -> None:
        from torch.distributed.checkpoint import state_dict

        self._api = state_dict
        self._options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
        self.model = model
        self._optimizer = optimizer

    def state_dict(self) -> Any:
        """Gather the whole state from all ranks' shards. Only rank 0 receives it."""
        if self._optimizer is None:
            return self._api.get_model_state_dict(self.model, options=self._options)
        return self._api.get_optimizer_state_dict(self.model, self._optimizer, options=self._options)

    def load_state_dict(self, state: Any) -> None:
        """Take this rank's shards from a whole state."""
        if self._optimizer is None:
            self._api.set_model_state_dict(self.model, state, options=self._options)
        else:
            self._api.set_optimizer_state_dict(self.model, self._optimizer, state, options=self._options)
