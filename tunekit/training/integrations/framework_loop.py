"""The loop of epochs as calls, for a framework that runs its own loop and has its own checkpoint format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunekit.spec.errors import TunekitError
from tunekit.training.checkpointer import Writer
from tunekit.training.current import current_session


class FrameworkLoop:
    """Call `begin`, then `end_epoch` for as long as they return True, then `end`. Every rank makes each call."""

    def __init__(self, write: Writer) -> None:
        self._session = current_session()
        self._write = write
        self.objective = self._session.job.metric
        self.resumed_from: Path | None = None

    def begin(self, load: Callable[[Path], object] = lambda folder: None) -> bool:
        """Fetch the trial's checkpoint, if it has one. Returns whether an epoch is left to run."""
        if self._session.has_loop:
            raise TunekitError(
                "a trial has one loop of epochs, and this one has had it; "
                "give the callback to one training run, outside any trial.epochs()"
            )

        def remember_and_load(folder: Path) -> None:
            self.resumed_from = folder
            load(folder)

        self._epochs = self._session.loop(self._write, remember_and_load)
        return next(self._epochs, None) is not None

    def end_epoch(self, metrics: Mapping[str, Any], trained_since_score: bool = False) -> bool:
        """Report, and save if that is due. Returns whether to run another epoch."""
        self._session.report(metrics)
        if trained_since_score:
            self._session.score = None
        return next(self._epochs, None) is not None

    def end(self) -> None:
        """From here on, reports are summary metrics."""
        self._session.leave_loop(can_save=True)

    def restore_random_state(self) -> None:
        """Again, for a framework that seeds or draws between `begin` and its first epoch."""
        if self.resumed_from:
            self._session.checkpointer.restore_random_state(self.resumed_from)

    def warn_if_shorter(self, setting: str, epochs: float) -> None:
        allowed = self._session.job.epochs
        if 0 < epochs < allowed:
            message = f"its Trainer ends after epoch {epochs:g}, though the search allows {allowed}"
            self._session.link.notice("short_trainer", f"{message}; raise `{setting}`, or lower `epochs`")
