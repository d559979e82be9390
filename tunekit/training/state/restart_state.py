"""Save and restore what a restart needs besides the `state_dict`s of the objects.

That is the random state, the place in the data, the gradients that await a step, and which parameters are frozen.
A checkpoint also notes what its config has built. So a fork with another config can keep its own hyperparameters.
"""

import json
import pickle
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tunekit.basics.values import flatten
from tunekit.protocol.attempt import Job
from tunekit.training.state.constants import Constants
from tunekit.training.state.gradients import PendingGradients
from tunekit.training.state.in_place import PartsInPlace
from tunekit.training.state.loader_generators import LoaderGenerators
from tunekit.training.state.open_passes import OpenPasses
from tunekit.training.state.randomness import random_state, set_random_state
from tunekit.training.state.settings import OptimizerSettings
from tunekit.training.state.trainable_parts import TrainableParts

_RANDOM_STATE = "random-state.json"
_NOTES = "restart-notes.json"


class _NotesFile(NamedTuple):
    """The content of `restart-notes.json`, which holds these fields as a list."""

    config_checksum: int
    settings_as_built: list[dict[str, Any]]
    constants_as_built: dict[str, Any]
    notes: dict[str, Any]


def rank_folder(checkpoint: Path, rank: int) -> Path:
    """Return the subfolder with what this rank has that differs from rank 0's state."""
    return checkpoint / f"rank-{rank}"


class RestartState:
    def __init__(self, job: Job, rank: int, passes: OpenPasses) -> None:
        self.passes = passes
        self.settings = OptimizerSettings([])
        self.trainable_parts = TrainableParts()
        self.loader_generators = LoaderGenerators()
        self.notes: Callable[[], dict[str, Any]] = passes.places
        """Gives what this rank's loop wants to know after a restart, as plain JSON values."""
        self.restored_notes: dict[str, Any] = {}
        self.is_from_another_config = False
        """Whether the restored checkpoint was saved under another config than this trial's."""
        self._job = job
        self._rank = rank
        self._restored_settings: list[dict[str, Any]] = []
        self._constants = Constants()
        self._in_place = PartsInPlace({})
        self._gradients = PendingGradients()

    def track(self, objects: dict[str, Any]) -> None:
        """Record how the objects of a plain loop were built. Call this before any restore.

        Against that, a save finds what the training has changed, and a fork finds the settings of its own config.
        """
        self.settings = OptimizerSettings(objects.values())
        self.note_constants(objects.values)
        self._in_place = PartsInPlace(objects)
        self.trainable_parts = TrainableParts(objects.values)
        self._gradients = PendingGradients(objects.values())
        self.passes.checkpointed = list(objects.values())

    def note_constants(self, objects: Callable[[], Iterable[Any]]) -> None:
        """Note the values that this config has built into the objects. Call this before any restore.

        That is needed only where a checkpoint can be another config's: in a population, or in a user's own Tuner.
        """
        if self._job.is_in_a_population or self._job.tune_trial:
            self._constants = Constants(objects, with_tensors=self._job.is_in_a_population)

    def write(self, folder: Path) -> None:
        """Write this rank's files. Apart from the random state, a file that would be empty is left out."""
        (folder / _RANDOM_STATE).write_text(json.dumps([random_state()]))
        self._in_place.write(folder)
        self.trainable_parts.write(folder)
        self._gradients.write(folder)
        self.loader_generators.write(folder)
        settings, constants, notes = self.settings.as_built, self._constants.as_built, self.notes()
        if settings or constants or notes:
            content = _NotesFile(self._config_checksum, settings, constants, notes)
            (folder / _NOTES).write_text(json.dumps(content))

    def read(self, checkpoint: Path) -> None:
        """Read the checkpoint's notes. Call this before the objects are loaded, while they are still as built."""
        path = self._own_files_in(checkpoint) / _NOTES
        if path.exists():
            saved = _NotesFile(*json.loads(path.read_text()))
            self._restored_settings = saved.settings_as_built
            self.restored_notes = saved.notes
            self.is_from_another_config = saved.config_checksum != self._config_checksum
            if self.is_from_another_config:
                self._constants.keep_own(saved.constants_as_built)
        self.trainable_parts.read(checkpoint)

    @contextmanager
    def restoring_objects(self, checkpoint: Path) -> Iterator[None]:
        """Surround the loading of a plain loop's objects, and then restore what their states do not hold."""
        with self._in_place.refilled_from(checkpoint):
            yield
        self.passes.restore(self.restored_notes)
        own_files = self._own_files_in(checkpoint)
        self.loader_generators.read(own_files)
        self._gradients.restore(own_files)
        self.finish_restoring()

    def finish_restoring(self) -> None:
        """Freeze the parameters that were frozen, and put back the hyperparameters of this trial's own config.

        Call this once the optimizers and schedules have been loaded, which gave them the checkpoint's settings.
        """
        self.trainable_parts.restore()
        if self.is_from_another_config:
            self.settings.put_back(self._restored_settings)
            self._constants.put_back()
            self.settings.compute_rates_again()

    def restore_random_state(self, checkpoint: Path) -> None:
        """Restore this rank's random state. A rank that has no file of its own finds it in the top folder."""
        for folder in (rank_folder(checkpoint, self._rank), checkpoint):
            if (folder / _RANDOM_STATE).exists():
                states = json.loads((folder / _RANDOM_STATE).read_text())
                set_random_state(states[self._rank % len(states)])
                return

    def _own_files_in(self, checkpoint: Path) -> Path:
        """Return the folder that this rank gave to `write`. Rank 0 writes into the top of the checkpoint."""
        if self._rank == 0:
            return checkpoint
        return rank_folder(checkpoint, self._rank)

    @cached_property
    def _config_checksum(self) -> int:
        """A checksum of the config's values. Unlike one of its pickle, it is the same in every process.

        It shows whether a checkpoint is another config's, whose hyperparameters this trial must not take over.
        """
        values = flatten(pickle.loads(self._job.config))
        entries = [repr((name, value, getattr(value, "__dict__", None))) for name, value in values.items()]
        without_addresses = re.sub(r" at 0x\w+", "", repr(sorted(entries)))
        return zlib.crc32(without_addresses.encode())
