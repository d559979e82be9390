"""Save the gradients that no optimizer step has used yet, as when their accumulation spans two turns.

No `state_dict` holds gradients. Most of the time they are left over from the last step, and the code clears them before
it uses them again. So they are saved only if they have changed since that step.
"""

import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunekit.training.state.snapshots import is_dense
from tunekit.training.torch_private import version_of

_FILE = "pending-gradients.pt"


class PendingGradients:
    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self._optimizers = [each for each in objects if hasattr(each, "param_groups")]
        self._used: dict[int, tuple[weakref.ref[Any], int]] = {}
        """One gradient that each optimizer's last step used, and its version. A wrapper has its optimizer's key."""
        if self._optimizers and "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(self._note_a_step)

    def write(self, folder: Path) -> None:
        pending: dict[tuple[int, int], Any] = {}
        for index, optimizer in enumerate(self._optimizers):
            if self._has_new_gradients(optimizer):
                gradients = enumerate(parameter.grad for parameter in _parameters(optimizer))
                pending |= {(index, place): each for place, each in gradients if is_dense(each) and each.any()}
        if pending:
            sys.modules["torch"].save(pending, folder / _FILE)

    def restore(self, folder: Path) -> None:
        if not (folder / _FILE).exists():
            return
        parameters = [_parameters(optimizer) for optimizer in self._optimizers]
        pending = sys.modules["torch"].load(folder / _FILE, map_location="cpu", weights_only=True)
        for (index, place), gradient in pending.items():
            parameter = parameters[index][place]
            parameter.grad = gradient.to(parameter.device)

    def _note_a_step(self, optimizer: Any, *arguments: object) -> None:
        if (
            not sys.modules["torch"].compiler.is_dynamo_compiling()
            and (gradient := _first_gradient(optimizer)) is not None
        ):
            self._used[id(optimizer.param_groups)] = weakref.ref(gradient), version_of(gradient)

    def _has_new_gradients(self, optimizer: Any) -> bool:
        gradient, used = _first_gradient(optimizer), self._used.get(id(optimizer.param_groups))
        if gradient is None or used is None:
            return gradient is not None
        reference, version = used
        return reference() is not gradient or version != version_of(gradient)


def _first_gradient(optimizer: Any) -> Any:
    """One gradient stands for all, as this runs in every step."""
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return next((gradient for gradient in gradients if gradient is not None), None)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
