"""Keep what a fork has built from its own config, such as a loss's weights, though it restores its parent's state.

A fork has its parent's seed, so what it builds differently comes from the config. Such a value is a constant if the
parent's training has left it as it was built.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tunekit.training.state.settings import MOST_ITEMS, is_optimizing

_MOST_ELEMENTS = 1_000_000  # A larger tensor is data.


class Constants:
    def __init__(self, objects: Callable[[], Iterable[Any]] = list, with_tensors: bool = False) -> None:
        """Without the parent's seed, a tensor of several values may differ by chance, and must be left out."""
        self._objects, self._most_elements = objects, _MOST_ELEMENTS if with_tensors else 1
        values = {path: holder[key] for path, holder, key in self._places()}
        self._own = {path: each.to("cpu", copy=True) if _is_a_tensor(each) else each for path, each in values.items()}
        self.as_built = {path: _fingerprint(value) for path, value in self._own.items()}

    def replace(self, as_built_before: dict[str, float]) -> None:
        for path, holder, key in list(self._places()):
            restored, own = holder[key], self._own.get(path)
            if own is not None and _fingerprint(restored) == as_built_before.get(path) != self.as_built[path]:
                holder[key] = own.to(restored) if _is_a_tensor(own) else own

    def _places(self) -> Iterator[tuple[str, dict[Any, Any], Any]]:
        """The numbers and tensors in dicts, attributes and buffers, each with its path, its holder and its key."""
        for index, value in enumerate(self._objects()):
            own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            if len(own) > MOST_ITEMS or is_optimizing(value):
                continue  # Data, or an optimizer or a schedule, which `Settings` sees to.
            buffers = {
                f"{attribute}.{name}": module._buffers
                for attribute, model in [("", value), *own.items()]
                for name, module in (model.named_modules() if hasattr(type(model), "named_modules") else ())
            }
            for place, holder in ({"": own} | buffers).items():
                for key, item in holder.items():
                    if type(item) in (int, float) or (_is_a_tensor(item) and item.numel() <= self._most_elements):
                        yield f"{index}/{place}/{key}", holder, key


def _is_a_tensor(value: Any) -> bool:
    """Of floats that are not learned."""
    if type(value).__name__ != "Tensor" or not hasattr(value, "is_floating_point"):
        return False
    return value.is_floating_point() and "strided" in str(value.layout) and not (value.requires_grad or value.is_meta)


def _fingerprint(value: Any) -> Any:
    return zlib.crc32(value.cpu().double().numpy().tobytes()) if _is_a_tensor(value) else value
