"""Look into a batch of any shape: tensors, nested in mappings, lists and tuples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tunekit.basics.errors import TunekitError


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


def moved(batch: Any, device: torch.device) -> Any:
    return _mapped(batch, lambda part: part.to(device) if hasattr(part, "to") else part)


def copied_to_cpu(batch: Any) -> Any:
    """A copy, because saving a slice would save the whole data set behind it."""
    return _mapped(batch, lambda part: part.detach().to("cpu", copy=True) if torch.is_tensor(part) else part)


def _mapped(batch: Any, change: Callable[[Any], Any]) -> Any:
    if hasattr(batch, "to"):  # A tensor, or a container that moves itself, such as PackedSequence.
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _mapped(part, change) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [_mapped(part, change) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def defect_of(batch: Any, required_keys: Sequence[str]) -> str | None:
    """Why this batch cannot be used, if it cannot."""
    if batch is None:
        return "is None"
    if required_keys and not isinstance(batch, Mapping):
        raise TunekitError(f"required_keys is set, but a batch is a {type(batch).__name__}; yield dicts, or unset it")
    if missing := [key for key in required_keys if batch.get(key) is None]:
        return f"lacks {_listed(missing)} and has {_listed([key for key in batch if key not in missing])}"
    return None


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys[:10]) or "nothing else"
