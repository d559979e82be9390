"""Checkpoint what is spread over ranks. Every rank must make these calls, as they are collectives."""

import sys
from collections.abc import Mapping
from typing import Any


def from_every_rank(value: Any) -> list[Any]:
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
        if hasattr(model, "modules") and any(map(_is_sharded, model.modules())):
            result[name] = _Whole(model)
            own = {id(parameter) for parameter in model.parameters()}
            for other, value in objects.items():
                if any(id(p) in own for group in getattr(value, "param_groups", ()) for p in group["params"]):
                    result[other] = _Whole(model, value)
    return result


def _is_sharded(module: object) -> bool:
    return any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in type(module).__mro__)


class _Whole:
    """Saves and loads the unsharded state, so that the checkpoint loads into a plain model too."""

    def __init__(self, model: Any, optimizer: Any = None) -> None:
        from torch.distributed.checkpoint import state_dict

        self._api = state_dict
        self._options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
        self._model = model
        self._optimizer = optimizer

    def state_dict(self) -> Any:
        if self._optimizer is None:
            return self._api.get_model_state_dict(self._model, options=self._options)
        return self._api.get_optimizer_state_dict(self._model, self._optimizer, options=self._options)

    def load_state_dict(self, state: Any) -> None:
        if self._optimizer is None:
            self._api.set_model_state_dict(self._model, state, options=self._options)
        else:
            self._api.set_optimizer_state_dict(self._model, self._optimizer, state, options=self._options)
