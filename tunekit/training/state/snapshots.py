"""Copies of a state in memory, which later changes to the objects do not reach."""

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

PLAIN = (bool, int, float, complex, str, bytes, set)

Buffers = list[Any]
"""The tensors of a copy, in order."""


def size_of(state: Any) -> int | None:
    """The bytes of its tensors. `None` if it holds something that `copied` would leave shared."""
    sizes = {}
    for leaf in _leaves(state):
        if is_dense(leaf):
            sizes[_identity(leaf)] = leaf.nbytes
        elif not (leaf is None or type(leaf) in PLAIN or type(leaf).__name__ in ("dtype", "device")):
            return None
    return sum(sizes.values())


def copied(state: Any, buffers: Buffers) -> Any:
    """On the CPU, and in `buffers` as far as they fit. Tied weights stay one tensor."""
    places: dict[object, int] = {}

    def copy(part: Any) -> Any:
        if isinstance(part, dict):
            return like(part, {key: copy(item) for key, item in part.items()})
        if isinstance(part, list | tuple | set):
            return set(part) if isinstance(part, set) else type(part)(map(copy, part))
        if not is_dense(part):
            return part
        torch, is_new = sys.modules["torch"], _identity(part) not in places
        at = places.setdefault(_identity(part), len(places))
        if is_new and at < len(buffers) and (buffers[at].shape, buffers[at].dtype) == (part.shape, part.dtype):
            buffers[at].copy_(part.detach())
        elif is_new:
            buffers[at:] = []
            buffers.append(part.detach().to("cpu", copy=True))
        if type(part) is torch.Tensor:
            return buffers[at].detach().requires_grad_(part.requires_grad)
        return torch.nn.Parameter(buffers[at], requires_grad=part.requires_grad)

    # A buffer that was made while the code reported under `inference_mode` could not be filled again outside it.
    with sys.modules["torch"].inference_mode(False) if "torch" in sys.modules else nullcontext():
        return copy(state)


def is_dense(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_meta


def are_equal(tensor: Any, other: Any) -> bool:
    """`other` is on the CPU. Comparing bytes is several times quicker than `torch.equal`."""
    if (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return False
    if not (tensor := tensor.cpu()).is_contiguous() or not other.is_contiguous() or tensor.is_quantized:
        return bool(tensor.equal(other))
    addresses = (ctypes.c_void_p(each.data_ptr()) for each in (tensor, other))
    return not ctypes.pythonapi.memcmp(*addresses, ctypes.c_size_t(tensor.nbytes))


def like(original: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Keeps the version notes on a module's state, and the Counter that MultiStepLR relies on."""
    if type(original).__name__ == "Counter":
        return type(original)(items)
    if not isinstance(original, OrderedDict):
        return items
    copy = OrderedDict(items)
    vars(copy).update(vars(original))
    return copy


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _leaves(item)
    else:
        yield state


def _identity(tensor: Any) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
