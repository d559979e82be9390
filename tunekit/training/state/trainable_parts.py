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
        """Note the parameter groups and the frozen parameters as they were built. Make this before a restore."""
        self._objects = objects
        self._groups_as_built = self._groups()
        self._flags_as_built = self._flags()
        self._restored_flags: list[bool] = []

    @property
    def has_gained_groups(self) -> bool:
        """Whether an optimizer's parameter groups differ from those that a restart would build.

        The optimizer's saved state would then not load.
        """
        return self._groups() != self._groups_as_built

    def write(self, folder: Path) -> None:
        """Save which parameters are trainable, if that has changed since the model was built."""
        flags = self._flags()
        if flags != self._flags_as_built:
            (folder / _FILE).write_text(json.dumps(flags))

    def read(self, folder: Path) -> None:
        """Read which parameters were trainable, for `restore` to apply later."""
        if (folder / _FILE).exists():
            self._restored_flags = json.loads((folder / _FILE).read_text())

    def restore(self) -> None:
        """Freeze and unfreeze the parameters as they were in the checkpoint.

        Call this once the optimizers have been built, as they may take only the parameters that were trainable.
        """
        for parameter, is_trainable in zip(self._parameters(), self._restored_flags, strict=False):
            parameter.requires_grad_(is_trainable)

    def _groups(self) -> list[list[int]]:
        """Return, for each optimizer, the number of parameters in each of its groups."""
        optimizers = (each for each in self._objects() if hasattr(each, "param_groups"))
        return [[len(group["params"]) for group in optimizer.param_groups] for optimizer in optimizers]

    def _flags(self) -> list[bool]:
        """Return, for each parameter, whether it is trainable."""
        return [parameter.requires_grad for parameter in self._parameters()]

    def _parameters(self) -> list[Any]:
        models = [each for each in self._objects() if hasattr(each, "named_modules")]
        return [parameter for model in models for parameter in model.parameters()]
