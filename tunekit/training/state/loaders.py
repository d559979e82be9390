"""Give a restarted trial the batches that one which ran straight through would get.

A pass over a loader begins again from the random state that it first began from, and skips what it had given.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from tunekit.training.state.randomness import as_text, as_torch_state, random_state, set_random_state
from tunekit.training.torch_private import has_waiting_workers, stop_waiting_workers

_TIME_TO_SKIP_A_BATCH = "10m"

Allow = Callable[[str], AbstractContextManager[None]]
"""This is `trial.allow`, which tells the watchdog how long a block may be quiet."""

PassPlace = dict[str, Any]
"""How far a pass has come, as plain JSON values.

- `taken`: the number of batches that it has given.
- `at_start`, `at_first_batch`: the `order_state` when its iterator was made, and just before its first batch.
- `workers`: whether it found persistent workers from an earlier pass.
- `own`: the present states of the loader's own generators.
"""


def samplers_of(loader: Any) -> list[Any]:
    """Return the objects that may decide the loader's order. `None` stands for each one that it lacks.

    A sampler may also lie inside the batch sampler, and any of them may have a generator or an epoch to restore.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]


def generators_of(loader: Any) -> list[Any]:
    """Return the torch generators that the loader and its samplers were given."""
    generators = (getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader)))
    return [each for each in generators if isinstance(each, sys.modules["torch"].Generator)]


def order_state(loader: Any) -> dict[str, Any]:
    """Return what decides how the loader shuffles, as plain JSON values: the random state, and its own generators'."""
    return {"random": random_state(), "own": [as_text(each.get_state()) for each in generators_of(loader)]}


def set_order_state(loader: Any, state: dict[str, Any]) -> None:
    """Restore what `order_state` has returned, so that the loader shuffles as it did then."""
    set_random_state(state["random"])
    for generator, own in zip(generators_of(loader), state["own"], strict=False):
        generator.set_state(as_torch_state(own))


class Pass:
    """An iterator over a loader that knows its place, and can go to it in another process."""

    def __init__(self, loader: Any, begin: Callable[[Any], Iterator[Any]] = iter) -> None:
        """Make a pass that has not started. `begin` makes the loader's own iterator, once the pass starts."""
        self.loader = loader
        self._begin = begin
        self._batches: Any = None
        self._place: PassPlace = {}

    def start(self) -> None:
        """Make the loader's iterator, and note the random state from which it was made."""
        self._place = {"taken": 0, "at_start": order_state(self.loader), "workers": has_waiting_workers(self.loader)}
        self._batches = self._begin(self.loader)

    def place(self) -> PassPlace:
        """Return what `go_to` needs to come back to this point of the pass."""
        return self._place | {"own": order_state(self.loader)["own"]}

    def go_to(self, place: PassPlace, allow: Allow) -> None:
        """Begin the saved pass again, and skip the batches that it had given. The global random state is left as is."""
        now = random_state()
        self._start_like(place)
        with suppress(StopIteration):
            for _ in range(place["taken"]):
                with allow(_TIME_TO_SKIP_A_BATCH):
                    Pass.__next__(self)  # A subclass must not take this for a batch that the code has read.
        set_order_state(self.loader, {"random": now, "own": place["own"]})

    def _start_like(self, place: PassPlace) -> None:
        """Start with the same workers and random states as the saved pass did, so that it shuffles alike."""
        stop_waiting_workers(self.loader)
        if place["workers"]:
            # Starting workers takes a random number, which the saved pass did not take. So they are started before.
            self._begin(self.loader)
        set_order_state(self.loader, place["at_start"])
        self.start()
        if "at_first_batch" in place:
            set_order_state(self.loader, place["at_first_batch"])

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        """Return the next batch, and count it. The pass starts now if it has not yet."""
        if not self._place:
            self.start()
        if not self._place["taken"]:  # Without workers, a sampler shuffles only now.
            self._place["at_first_batch"] = order_state(self.loader)
        batch = next(self._batches)
        self._place["taken"] += 1
        return batch
