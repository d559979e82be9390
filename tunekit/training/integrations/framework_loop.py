"""`trial.epochs` turned inside out, for a framework that owns the loop and has a checkpoint format of its own."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunekit.spec.errors import TunekitError
from tunekit.training.trial import Writer, current_trial


class FrameworkLoop:
    """Call `begin`, then `end_epoch` for as long as they return True, then `end`. Every rank makes each call."""

    def __init__(self, write: Writer) -> None:
        self._trial = current_trial()
        self._write = write
        self.objective = self._trial._link.job.metric
        self.resumed_from: Path | None = None

    def begin(self, load: Callable[[Path], object] = lambda folder: None) -> bool:
        """Fetch the trial's checkpoint, if it has one. Returns whether an epoch is left to run."""
        trial = self._trial
        if trial._objects is not None:
            raise TunekitError(
                "a trial has one loop of epochs, and this one has had it; "
                "give the callback to one training run, outside any trial.epochs()"
            )

        def remember_and_load(folder: Path) -> None:
            self.resumed_from = folder
            load(folder)

        trial._objects = {}
        trial._write = self._write
        self._epochs = trial._loop(trial._resume(remember_and_load))
        return next(self._epochs, None) is not None

    def end_epoch(self, metrics: Mapping[str, Any]) -> bool:
        """Report, and save if that is due. Returns whether to run another epoch."""
        self._trial._report(metrics)
        return next(self._epochs, None) is not None

    def end(self) -> None:
        """From here on, reports are summary metrics."""
        self._trial._leave_loop()

    def restore_random_state(self) -> None:
        """Again, for a framework that seeds or draws between `begin` and its first epoch."""
        if self.resumed_from:
            self._trial._restore_random_state(self.resumed_from)

    def warn_if_shorter(self, setting: str, epochs: float) -> None:
        allowed = self._trial._link.job.epochs
        if 0 < epochs < allowed:
            message = f"its Trainer ends after epoch {epochs:g}, though the search allows {allowed}"
            self._trial._notice("short_trainer", f"{message}; raise `{setting}`, or lower `epochs`")
