"""The managed loop's place in its training data, which a restart takes up in mid-pass."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tunekit.training.state.loaders import Allow, Pass, samplers_of
from tunekit.training.torch_private import is_stateful_loader


class Passes:
    def __init__(self, loader: Iterable[Any], allow: Allow) -> None:
        self._loader, self._allow = loader, allow
        self.number = 0
        self._pass: Pass | None = None
        self._saved: dict[str, Any] | None = None

    @property
    def shuffler(self) -> torch.Generator | None:
        generator = getattr(self._loader, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    def state_dict(self) -> dict[str, Any]:
        return {"number": self.number, "place": self._pass.place() if self._pass else self._saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number, self._saved = state["number"], state.get("place")  # Without one, the next pass begins.

    def batches(self, number: int) -> Iterator[Any]:
        """This pass, or what a restart has left of it."""
        is_resumed, self.number = number == self.number, number
        saved, self._saved = self._saved, None
        if is_resumed and not saved:
            return
        for sampler in samplers_of(self._loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
        self._pass = Pass(self._loader)
        if saved and not is_stateful_loader(self._loader):
            self._pass.go_to(saved, self._allow)
        yield from self._pass
        self._pass = None
