"""Copy a state in memory, so that later changes to the objects do not reach the copy."""

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PLAIN = (type(None), bool, int, float, complex, str, bytes, set)
_BYTES_IN_A_PIECE = 2**24

Buffers = list[Any]
"""The tensors of a copy, in order."""


def size_of(state: Any) -> int | None:
    """Return the bytes of the state's tensors, or `None` if it holds something that `copied` would leave shared.

    The size decides whether a copy for a save in the background is worth it, and fits in memory.
    """
    sizes = {}
    for leaf in _leaves(state):
        if is_dense(leaf):
            sizes[_identity(leaf)] = leaf.nbytes
        elif not is_plain(leaf) and type(leaf).__name__ not in ("dtype", "device"):
            return None
    return sum(sizes.values())


def copied(state: Any, buffers: Buffers, may_pin: bool = False) -> Any:
    """Return a copy of the state on the CPU. It uses `buffers` as far as they fit, and leaves its own tensors there.

    A save in the background writes the copy while the training goes on. A draft keeps one to see what the turn changes.
    With `may_pin`, new buffers for CUDA tensors are pinned, as a GPU fills those several times quicker.
    """
    copier = _Copier(buffers, may_pin)
    torch = sys.modules.get("torch")
    if torch is None:
        return copier.copy(state)
    # A buffer that was made while the code reported under `inference_mode` could not be filled again outside it.
    with torch.inference_mode(False):
        return copier.copy(state)


class _Copier:
    """Makes one copy of a state. Its n-th distinct tensor goes into the n-th buffer, so tied weights stay one."""

    def __init__(self, buffers: Buffers, may_pin: bool) -> None:
        self._buffers, self._may_pin = buffers, may_pin
        self._index_of: dict[object, int] = {}

    def copy(self, part: Any) -> Any:
        """Return a copy of the containers and tensors in this part of the state. Anything else is shared."""
        if isinstance(part, dict):
            return dict_like(part, {key: self.copy(item) for key, item in part.items()})
        if isinstance(part, set):
            return set(part)
        if isinstance(part, list | tuple):
            return type(part)(map(self.copy, part))
        if is_dense(part):
            return self._copy_tensor(part)
        return part

    def _copy_tensor(self, tensor: Any) -> Any:
        """Return a tensor or a parameter like this one, whose values are in a buffer."""
        identity = _identity(tensor)
        if identity not in self._index_of:
            self._index_of[identity] = len(self._index_of)
            self._fill_buffer(self._index_of[identity], tensor)
        buffer = self._buffers[self._index_of[identity]]
        torch = sys.modules["torch"]
        if type(tensor) is torch.Tensor:
            return buffer.detach().requires_grad_(tensor.requires_grad)
        return torch.nn.Parameter(buffer, requires_grad=tensor.requires_grad)

    def _fill_buffer(self, index: int, tensor: Any) -> None:
        """Copy the tensor into this buffer. If it does not fit, the state's layout is new, and the rest are dropped."""
        buffers = self._buffers
        if index < len(buffers) and (buffers[index].shape, buffers[index].dtype) == (tensor.shape, tensor.dtype):
            buffers[index].copy_(tensor.detach())
        else:
            del buffers[index:]
            buffers.append(self._in_a_new_buffer(tensor.detach()))

    def _in_a_new_buffer(self, tensor: Any) -> Any:
        """Return a copy on the CPU. If the system refuses to pin more memory, the rest of the state does without."""
        if self._may_pin and tensor.is_cuda and not tensor.is_quantized:
            try:
                buffer = sys.modules["torch"].empty_like(tensor, device="cpu", pin_memory=True)
            except RuntimeError:
                self._may_pin = False
            else:
                return buffer.copy_(tensor)
        return tensor.to("cpu", copy=True)


def is_plain(value: Any) -> bool:
    """Tell whether it is `None`, a number, a string, bytes or a set, which a checkpoint holds as they are."""
    return type(value) in _PLAIN


def is_dense(value: Any) -> bool:
    """Tell whether it is an ordinary tensor with its values in memory: not sparse, not sharded, and no subclass.

    Only such a tensor can safely be copied, compared and checksummed by its bytes.
    """
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_meta


def are_equal(tensor: Any, on_the_cpu: Any) -> bool:
    """Tell whether two tensors hold the same values. Comparing bytes is several times quicker than `torch.equal`.

    A checkpoint leaves out a tensor that equals its earlier copy, so that it is stored only once.
    """
    if (tensor.dtype, tensor.shape) != (on_the_cpu.dtype, on_the_cpu.shape):
        return False
    if tensor.is_cuda and _is_one_run_of_bytes(tensor) and _is_one_run_of_bytes(on_the_cpu):
        with suppress(sys.modules["torch"].cuda.OutOfMemoryError):  # On a full GPU, they are compared on the CPU.
            return _are_equal_on_its_device(tensor, on_the_cpu)
    tensor = tensor.cpu()
    if not (_is_one_run_of_bytes(tensor) and _is_one_run_of_bytes(on_the_cpu)):
        return bool(tensor.equal(on_the_cpu))
    first, second = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(on_the_cpu.data_ptr())
    return not ctypes.pythonapi.memcmp(first, second, ctypes.c_size_t(tensor.nbytes))


def _is_one_run_of_bytes(tensor: Any) -> bool:
    """Tell whether its values lie in memory in their order, and just as they are meant."""
    return tensor.is_contiguous() and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _are_equal_on_its_device(tensor: Any, on_the_cpu: Any) -> bool:
    """Send the copy to the GPU piece by piece, and compare it there.

    Fetching the tensor instead would copy the whole state into new pageable memory, which is the slowest way.
    """
    pieces = zip(_bytes_in_pieces(tensor), _bytes_in_pieces(on_the_cpu), strict=True)
    return all(own.equal(copy.to(own.device)) for own, copy in pieces)


def _bytes_in_pieces(tensor: Any) -> Any:
    flat = tensor.detach().as_strided([tensor.numel()], [1])
    return flat.view(sys.modules["torch"].uint8).split(_BYTES_IN_A_PIECE)


def dict_like(original: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Return the items in a dict of the original's kind, where torch depends on that.

    MultiStepLR relies on a Counter, and a module's state is an OrderedDict with version notes in its attributes.
    """
    if type(original).__name__ == "Counter":
        return type(original)(items)
    if not isinstance(original, OrderedDict):
        return items
    copy = OrderedDict(items)
    vars(copy).update(vars(original))
    return copy


def _leaves(state: Any) -> Iterator[Any]:
    """Yield everything in the state that is not itself a dict, a list or a tuple."""
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        for item in state:
            yield from _leaves(item)
    else:
        yield state


def _identity(tensor: Any) -> object:
    """Return a key that is equal for two views of the very same values, as tied weights are in a `state_dict`."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
