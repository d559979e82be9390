"""Keep the managed loop's place in its training data, so that a restart can go on in the middle of a pass."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tunekit.training.state.loaders import Allow, Pass, PassPlace, samplers_of
from tunekit.training.torch_private import is_stateful_loader


class TrainingPasses:
    def __init__(self, loader: Iterable[Any], allow: Allow) -> None:
        self.number = 0
        """The number of the latest pass, from 1."""
        self._loader = loader
        self._allow = allow
        self._running: Pass | None = None
        self._restored_place: PassPlace | None = None
        """The checkpoint's place, until a pass has gone to it. It is `None` if that pass had ended."""

    @property
    def shuffler(self) -> torch.Generator | None:
        """The loader's own random generator, if it has one. A checkpoint must hold it."""
        generator = getattr(self._loader, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    def state_dict(self) -> dict[str, Any]:
        """Return the number of the pass and the place in it. Before any pass has run, that is the restored place."""
        place = self._running.place() if self._running else self._restored_place
        return {"number": self.number, "place": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number = state["number"]
        self._restored_place = state.get("place")

    def batches(self, number: int) -> Iterator[Any]:
        """Yield the batches of this pass. If it is the restored pass, yield only what is left of it."""
        is_resumed = number == self.number
        self.number = number
        place, self._restored_place = self._restored_place, None
        if is_resumed and not place:
            return
        for sampler in samplers_of(self._loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
        self._running = Pass(self._loader)
        if place and not is_stateful_loader(self._loader):  # A StatefulDataLoader goes to its place by itself.
            self._running.go_to(place, self._allow)
        yield from self._running
        self._running = None
