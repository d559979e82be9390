"""Save the gradients that no optimizer step has used yet, as when their accumulation spans two turns.

No `state_dict` holds gradients. Most of the time they are left over from the last step, and the code clears them before
it uses them again. Those come back as zeros, since an optimizer treats a missing gradient otherwise than a zero one.
"""

import json
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tunekit.training.state.snapshots import is_dense
from tunekit.training.torch_private import version_of

_PENDING, _CLEARED = "pending-gradients.pt", "cleared-gradients.json"
_DEEPEST = 3


class Gradients:
    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self._objects = list(objects)
        self._last_used: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], int]] = weakref.WeakKeyDictionary()
        """For each optimizer, one gradient of its last step and the version that this had then."""
        if self._parameters():
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(self._note_a_step)

    def write(self, folder: Path) -> None:
        used = {id(parameter) for optimizer in self._without_new_gradients() for parameter in _parameters_of(optimizer)}
        pending, cleared = {}, []
        for place, parameter in enumerate(self._parameters()):
            gradient = parameter.grad
            if is_dense(gradient) and (id(parameter) in used or not gradient.any()):
                cleared.append(place)
            elif type(gradient) is sys.modules["torch"].Tensor and id(parameter) not in used:
                pending[place] = gradient
        if pending:
            sys.modules["torch"].save(pending, folder / _PENDING)
        if cleared:
            (folder / _CLEARED).write_text(json.dumps(cleared))

    def restore(self, folder: Path) -> None:
        parameters = self._parameters()
        if (folder / _CLEARED).exists():
            for place in json.loads((folder / _CLEARED).read_text()):
                parameters[place].grad = parameters[place].new_zeros(parameters[place].shape)
        if (folder / _PENDING).exists():
            pending = sys.modules["torch"].load(folder / _PENDING, map_location="cpu", weights_only=True)
            for place, gradient in pending.items():
                parameters[place].grad = gradient.to(parameters[place].device)

    def _parameters(self) -> list[Any]:
        """Their order is the same after a restart."""
        found = (parameter for value in self._objects for parameter in _parameters_in(value))
        return list({id(parameter): parameter for parameter in found}.values())

    def _note_a_step(self, optimizer: Any, *arguments: object) -> None:
        if sys.modules["torch"].compiler.is_dynamo_compiling():
            return
        if (gradient := _first_gradient(optimizer)) is not None:
            self._last_used[optimizer] = weakref.ref(gradient), version_of(gradient)

    def _without_new_gradients(self) -> Iterator[Any]:
        """Return the optimizers whose gradients are still those of their last step."""
        for optimizer, (used, version) in self._last_used.items():
            gradient = _first_gradient(optimizer)
            if gradient is not None and gradient is used() and version_of(gradient) == version:
                yield optimizer


def _parameters_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Look into a model, an optimizer, or an object that holds these, such as a trainer."""
    if hasattr(type(value), "named_modules"):
        yield from value.parameters()
    elif hasattr(value, "param_groups"):
        yield from _parameters_of(value)
    elif hasattr(type(value), "state_dict") and depth < _DEEPEST:
        for part in getattr(value, "__dict__", {}).values():
            if hasattr(type(part), "state_dict"):
                yield from _parameters_in(part, depth + 1)


def _parameters_of(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _first_gradient(optimizer: Any) -> Any:
    """One gradient stands for all, as this runs in every step."""
    return next((parameter.grad for parameter in _parameters_of(optimizer) if parameter.grad is not None), None)
