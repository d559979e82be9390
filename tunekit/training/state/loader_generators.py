"""Save the generators of the DataLoaders that were made before the loop, as if the loop had been given them.

A restart makes the same loaders in the same order, so their order is all that names them.
"""

import functools
import json
import sys
import weakref
from pathlib import Path
from typing import Any

from tunekit.standalone.imports import when_imported
from tunekit.training.state.loaders import generators_of
from tunekit.training.state.randomness import as_text, as_torch_state

_FILE = "loader-generators.json"
_loaders: list[weakref.ref[Any]] = []


def watch_for_loaders() -> None:
    """Patch DataLoader, once it is imported, to note each new loader that has a generator of its own."""

    def patch() -> None:
        kind = sys.modules["torch.utils.data"].DataLoader
        construct = kind.__init__

        @functools.wraps(construct)
        def construct_and_note(loader: Any, *arguments: Any, **keywords: Any) -> None:
            construct(loader, *arguments, **keywords)
            if generators_of(loader):
                _loaders.append(weakref.ref(loader))

        kind.__init__ = construct_and_note

    when_imported("torch.utils.data", patch)


class LoaderGenerators:
    def __init__(self) -> None:
        self.generators: list[Any] = []
        self._restored_states: list[str] = []

    def read(self, folder: Path) -> None:
        """Read the saved states, but do not apply them yet, as the code may still make loaders before its loop."""
        if (folder / _FILE).exists():
            self._restored_states = json.loads((folder / _FILE).read_text())

    def find_and_restore(self) -> None:
        """Collect the generators of the loaders made so far, and restore them. Call this just before the first turn."""
        found = []
        for reference in _loaders:
            found += generators_of(reference())  # A loader that is gone is `None`, which has no generators.
        self.generators = list(dict.fromkeys(found))
        for generator, state in zip(self.generators, self._restored_states, strict=False):
            generator.set_state(as_torch_state(state))

    def write(self, folder: Path) -> None:
        if self.generators:
            (folder / _FILE).write_text(json.dumps([as_text(each.get_state()) for each in self.generators]))
