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

_PENDING = "pending-gradients.pt"
_CLEARED = "cleared-gradients.json"
_DEEPEST = 3


class PendingGradients:
    def __init__(self, objects: Iterable[Any] = ()) -> None:
        """Begin to follow the optimizers' steps, if the objects have any parameters. Only then is torch imported."""
        self._objects = list(objects)
        self._last_used: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], int]] = weakref.WeakKeyDictionary()
        """For each optimizer, one gradient of its last step and the version that this had then."""
        if self._parameters():
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(self._note_a_step)

    def write(self, folder: Path) -> None:
        """Save the gradients that await a step. Of those that are used up or zero, only the indices are saved."""
        pending, cleared = self._sort_gradients()
        if pending:
            sys.modules["torch"].save(pending, folder / _PENDING)
        if cleared:
            (folder / _CLEARED).write_text(json.dumps(cleared))

    def restore(self, folder: Path) -> None:
        """Give each parameter its pending gradient, or zeros if its gradient was used up."""
        parameters = self._parameters()
        if (folder / _CLEARED).exists():
            for index in json.loads((folder / _CLEARED).read_text()):
                parameters[index].grad = parameters[index].new_zeros(parameters[index].shape)
        if (folder / _PENDING).exists():
            pending = sys.modules["torch"].load(folder / _PENDING, map_location="cpu", weights_only=True)
            for index, gradient in pending.items():
                parameters[index].grad = gradient.to(parameters[index].device)

    def _sort_gradients(self) -> tuple[dict[int, Any], list[int]]:
        """Return the pending gradients by their parameter's index, and the indices of those that come back as zeros."""
        used = self._parameters_with_used_gradients()
        pending, cleared = {}, []
        for index, parameter in enumerate(self._parameters()):
            gradient = parameter.grad
            is_used = id(parameter) in used
            if is_dense(gradient) and (is_used or not gradient.any()):
                cleared.append(index)
            elif type(gradient) is sys.modules["torch"].Tensor and not is_used:
                pending[index] = gradient
        return pending, cleared

    def _parameters(self) -> list[Any]:
        """Return each parameter of the objects once, in an order that is the same after a restart."""
        found = (parameter for value in self._objects for parameter in _parameters_in(value))
        return list({id(parameter): parameter for parameter in found}.values())

    def _note_a_step(self, optimizer: Any, *arguments: object) -> None:
        """Remember which gradient this step has used, so that a save can tell whether new ones have come since."""
        if sys.modules["torch"].compiler.is_dynamo_compiling():
            return
        gradient = _first_gradient(optimizer)
        if gradient is not None:
            self._last_used[optimizer] = weakref.ref(gradient), version_of(gradient)

    def _parameters_with_used_gradients(self) -> set[int]:
        """Return the ids of the parameters whose gradients are still those of their optimizer's last step.

        Those need not be saved. A backward pass since that step would have replaced the gradient, or raised its
        version.
        """
        ids: set[int] = set()
        for optimizer, (used, version) in self._last_used.items():
            gradient = _first_gradient(optimizer)
            if gradient is not None and gradient is used() and version_of(gradient) == version:
                ids.update(map(id, _parameters_of(optimizer)))
        return ids


def _parameters_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the parameters of a model, an optimizer, or an object that holds these, such as a trainer."""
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
    """Return the optimizer's first gradient, or `None`. One stands for all, as this runs in every step."""
    return next((parameter.grad for parameter in _parameters_of(optimizer) if parameter.grad is not None), None)
