"""The managed loop's place in its training data, which a restart takes up in mid-pass."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from tunekit.training.state.randomness import random_state, set_random_state
from tunekit.training.torch_private import is_stateful_loader


class Passes:
    """A StatefulDataLoader keeps its own place. Any other loader begins its pass again, from the same random state,
    and the batches that were already trained on are skipped.
    """

    def __init__(self, loader: Iterable[Any], heartbeat: Callable[[], None]) -> None:
        self._loader, self._heartbeat = loader, heartbeat
        self._state: dict[str, Any] = {"number": 0, "taken": None, "random": None, "shuffler": None}

    @property
    def number(self) -> int:
        return int(self._state["number"])

    @property
    def shuffler(self) -> torch.Generator | None:
        generator = getattr(self._loader, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    @property
    def is_mid_pass(self) -> bool:
        return self._state["taken"] is not None

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def batches(self, number: int) -> Iterator[Any]:
        """This pass, or what a restart has left of it."""
        for name in ("sampler", "batch_sampler"):
            if set_epoch := getattr(getattr(self._loader, name, None), "set_epoch", None):
                set_epoch(number)
        if not self.is_mid_pass:
            self._state = {"number": number, "taken": 0, **self._randomness()}
        for batch in (
            self._replayed() if self._state["taken"] and not is_stateful_loader(self._loader) else self._loader
        ):
            self._state["taken"] += 1
            yield batch
        self._state["taken"] = None

    def _replayed(self) -> Iterator[Any]:
        current = self._randomness()
        self._restore(self._state)
        batches = iter(self._loader)
        for _ in islice(batches, self._state["taken"]):
            self._heartbeat()
        set_random_state(current["random"])
        return batches

    def _randomness(self) -> dict[str, Any]:
        return {"random": random_state(), "shuffler": self.shuffler and self.shuffler.get_state()}

    def _restore(self, state: dict[str, Any]) -> None:
        set_random_state(state["random"])
        if self.shuffler:
            self.shuffler.set_state(state["shuffler"])
