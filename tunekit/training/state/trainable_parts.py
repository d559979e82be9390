"""Follow what a training unfreezes on its way, which no `state_dict` holds.

Which parameters are trainable is saved and restored. A parameter group that an optimizer has gained cannot be: only the
user's code knows how to build it. So from then on, a restart goes back to before that.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_FILE = "trainable.json"


class TrainableParts:
    def __init__(self, objects: Callable[[], Iterable[Any]] = list) -> None:
        """Make this before a restore."""
        self._objects = objects
        self._groups_as_built, self._flags_as_built = self._groups(), self._flags()
        self._restored_flags: list[bool] | None = None

    @property
    def has_gained_groups(self) -> bool:
        return self._groups() != self._groups_as_built

    def write(self, folder: Path) -> None:
        if (flags := self._flags()) != self._flags_as_built:
            (folder / _FILE).write_text(json.dumps(flags))

    def read(self, folder: Path) -> None:
        if (folder / _FILE).exists():
            self._restored_flags = json.loads((folder / _FILE).read_text())

    def restore(self) -> None:
        """Call this once the optimizers have been built, as they may take only the parameters that were trainable."""
        for parameter, is_trainable in zip(self._parameters(), self._restored_flags or (), strict=False):
            parameter.requires_grad_(is_trainable)

    def _groups(self) -> list[list[int]]:
        optimizers = (each for each in self._objects() if hasattr(each, "param_groups"))
        return [[len(group["params"]) for group in optimizer.param_groups] for optimizer in optimizers]

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters()]

    def _parameters(self) -> list[Any]:
        return [each for model in self._objects() if hasattr(model, "named_modules") for each in model.parameters()]
