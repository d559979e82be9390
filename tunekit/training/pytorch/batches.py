"""Look into a batch of any shape: tensors, nested in mappings, lists and tuples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tunekit.basics.errors import TunekitError

_MOST_KEYS_LISTED = 10


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    """Yield each tensor, however it is nested, so that a batch of any shape can be checked and measured."""
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        yield from tensors_in(list(batch.values()))
    elif isinstance(batch, list | tuple):
        for part in batch:
            yield from tensors_in(part)


def on_device(batch: Any, device: torch.device) -> Any:
    """Return the batch with all its tensors on this device."""
    return _with_each_tensor(batch, lambda part: part.to(device))


def copied_to_cpu(batch: Any) -> Any:
    """Return the batch with copies of its tensors. Saving a mere slice would save the whole data set behind it."""
    return _with_each_tensor(batch, _copy_if_a_tensor)


def _copy_if_a_tensor(part: Any) -> Any:
    """Return a copy of a tensor on the CPU.

    Any other part with a `to` method stays as it is, as it may not take `copy`.
    """
    if not torch.is_tensor(part):
        return part
    return part.detach().to("cpu", copy=True)


def _with_each_tensor(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Return the batch in the same shape, with `change` applied to each part that has a `to` method.

    Such a part is a tensor, or a container that moves itself, such as a PackedSequence.
    """
    if hasattr(batch, "to"):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _with_each_tensor(part, change) for key, part in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch
    parts = [_with_each_tensor(part, change) for part in batch]
    if hasattr(batch, "_fields"):  # A named tuple takes its parts one by one.
        return type(batch)(*parts)
    return type(batch)(parts)


def defect_of(batch: Any, required_keys: Sequence[str]) -> str | None:
    """Return why this batch must be skipped, in words that follow "the batch", or `None` if it can be used."""
    if batch is None:
        return "is None"
    if required_keys and not isinstance(batch, Mapping):
        raise TunekitError(f"required_keys is set, but a batch is a {type(batch).__name__}; yield dicts, or unset it")
    missing = [key for key in required_keys if batch.get(key) is None]
    if not missing:
        return None
    present = [key for key in batch if key not in missing]
    return f"lacks {_listed(missing)} and has {_listed(present)}"


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys[:_MOST_KEYS_LISTED]) or "nothing else"
