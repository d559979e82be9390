"""Restore the generators of DataLoaders that the loop was not given, as in `DataLoader(..., generator=generator)`.

Some code seeds such a generator once, and some in every turn. Only the first kind carries it from turn to turn, and
only a loader's second turn shows which it is. Until then, no checkpoint is a place to go on from.
"""

import sys
from collections.abc import Collection
from typing import Any

from tunekit.training.state.randomness import as_text, as_torch_state


def is_newly_seeded(generator: Any) -> bool:
    like_it = sys.modules["torch"].Generator(generator.device).manual_seed(generator.initial_seed())
    return bool(generator.get_state().equal(like_it.get_state()))


class LoaderGenerators:
    """Loaders are known by their keys, which are the same after a restart."""

    def __init__(self) -> None:
        self.saved: list[dict[str, Any]] = []
        """The entries of the restored checkpoint that no generator has taken yet."""
        self._carried: dict[Any, set[str]] = {}
        """Each generator that is carried from turn to turn, with the keys of its loaders."""
        self._first_turns: dict[str, int] = {}
        self._undecided: dict[str, Any] = {}
        self._last_seeded: tuple[Any, int] | None = None

    def note_a_pass(self, key: str, generator: Any, turn: int, was_newly_seeded: bool) -> None:
        """Call this at a pass's first batch. After a restart, it gives the generator its saved state."""
        if was_newly_seeded:
            self._last_seeded = generator, turn
        if generator in self._carried or self._restore(key, generator):
            self._carried.setdefault(generator, set()).add(key)
        elif self._first_turns.setdefault(key, turn) == turn:
            self._undecided[key] = generator
        else:
            self._undecided.pop(key, None)
            if self._last_seeded != (generator, turn):
                self._carried[generator] = {key}

    def are_known(self, besides: Collection[str]) -> bool:
        """Tell whether it is known of each generator if it is carried, but for the loaders with these keys."""
        return all(key in besides or generator in self._carried for key, generator in self._undecided.items())

    def entries(self) -> list[dict[str, Any]]:
        own = [
            {"keys": sorted(keys), "seed": generator.initial_seed(), "state": as_text(generator.get_state())}
            for generator, keys in self._carried.items()
        ]
        return own + self.saved

    def _restore(self, key: str, generator: Any) -> bool:
        """A generator to which the code has given another seed since the checkpoint is left as it is."""
        entry = next((each for each in self.saved if key in each["keys"]), None)
        if entry is None:
            return False
        self.saved.remove(entry)
        if entry["seed"] == generator.initial_seed():
            generator.set_state(as_torch_state(entry["state"]))
        return True
