"""Checkpoint what is spread over ranks."""

import sys
import zlib
from collections.abc import Mapping
from typing import Any

from tunekit.training.torch_private import unwrapped


def from_every_rank(value: Any) -> list[Any]:
    """A collective, which every rank must call."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def whole(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects, with each FSDP model and its optimizers replaced by an unsharded view."""
    result = dict(objects)
    for name, model in objects.items():
        if hasattr(model, "consolidate_state_dict"):
            result[name] = _Consolidated(model)
        if hasattr(model, "modules") and any(map(_is_sharded, model.modules())):
            result[name] = _Whole(model)
            own = {id(parameter) for parameter in model.parameters()}
            for other, value in objects.items():
                if any(id(p) in own for group in getattr(value, "param_groups", ()) for p in group["params"]):
                    result[other] = _Whole(model, value)
    return result


def is_whole(value: Any) -> bool:
    return isinstance(value, _Whole | _Consolidated)


def is_collective(value: Any) -> bool:
    """Whether taking its state may need every rank."""
    bases = type(unwrapped(value)).__mro__
    return is_whole(value) or any(base.__module__.startswith("torch.distributed.") for base in bases)


def models_in(objects: Mapping[str, Any]) -> list[Any]:
    """Also those in an attribute, as of a `Stateful`, or in a list or dict there."""
    parts = [part for value in objects.values() for part in (value, *vars(value).values())]
    parts += [item for part in parts if isinstance(part, list | tuple) for item in part]
    parts += [item for part in parts if isinstance(part, dict) for item in part.values()]
    return list(dict.fromkeys(part for part in parts if isinstance(part, sys.modules["torch"].nn.Module)))


def checksum(objects: Mapping[str, Any]) -> int:
    """Of this rank's shards of the models, without a collective."""
    total = 0
    for model in models_in(objects):
        for tensor in (*model.parameters(), *model.buffers()):
            shard = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
            total = zlib.crc32(shard.cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy(), total)
    return total


def _is_sharded(module: object) -> bool:
    return any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in type(module).__mro__)


class _Consolidated:
    """A ZeroRedundancyOptimizer, whose whole state only one rank can hold."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.load_state_dict = optimizer, optimizer.load_state_dict
        self.param_groups = optimizer.param_groups

    def state_dict(self) -> Any:
        self._optimizer.consolidate_state_dict(to=0)
        return None if self._optimizer.rank else self._optimizer.state_dict()


class _Whole:
    """Saves and loads the unsharded state, so that the checkpoint loads into a plain model too."""

    def __init__(self, model: Any, optimizer: Any = None) -> None:
        from torch.distributed.checkpoint import state_dict

        self._api = state_dict
        self._options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
        self.model = model
        self._optimizer = optimizer

    def state_dict(self) -> Any:
        if self._optimizer is None:
            return self._api.get_model_state_dict(self.model, options=self._options)
        return self._api.get_optimizer_state_dict(self.model, self._optimizer, options=self._options)

    def load_state_dict(self, state: Any) -> None:
        if self._optimizer is None:
            self._api.set_model_state_dict(self.model, state, options=self._options)
        else:
            self._api.set_optimizer_state_dict(self.model, self._optimizer, state, options=self._options)
