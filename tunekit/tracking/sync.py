"""Keep a sync process alive beside a search. Nothing here imports MLflow or waits for it unboundedly."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunekit.basics.secrets import masked_uri
from tunekit.store.folder import SearchFolder
from tunekit.store.live import TRACKING, Tracking
from tunekit.system.clock import WatchClock, wait_until
from tunekit.system.processes import Helper, SuspensionWatch, describe_exit
from tunekit.tracking.target import Target

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own defaults, 7 retries of 120 s, would hide an outage for a quarter of an hour.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    # These wait only as long as a `Retry-After` asks. With more, a timeout would come after the worker is given up.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_SILENCE_WHILE_RUNNING = 120.0
_SILENCE_AT_THE_END = 20.0
_SILENCE_WHILE_STARTING = 60.0
_SILENCE_WHILE_FAILING = 3.0
_SECONDS_BETWEEN_WORDS = 5.0
_MOST_RESTARTS = 5


@dataclass(frozen=True)
class Progress:
    error: str | None = None
    needs: float = 0.0
    """Further seconds that the next request may take, for a large file or a new database."""
    warning: str = ""
    unsent: int = 0
    """How many values still have to be sent."""
    cache: dict[str, Any] | None = None
    """At the end: what it has worked out from the journal, such as the importances."""


class Sync:
    def __init__(
        self, folder: SearchFolder, target: Target, warn: Callable[[str], None], say: Callable[[str], None] = print
    ) -> None:
        self.cache: dict[str, Any] = {}
        """For `SearchRecord.cache`."""
        self._say = say
        self._unsent = 0
        self._folder = folder
        self._target = target
        self._warn = warn
        self._clock = WatchClock()
        self._warned: set[str] = set()
        self._restarts = 0
        self._finishing = False
        self._helper: Helper | None = None
        self._outcome: bool | None = None

    def start(self) -> None:
        """Begin importing MLflow. The folder is not touched before `follow`."""
        self._helper = Helper("tunekit.tracking.worker", env=ENVIRONMENT, log=subprocess.DEVNULL)
        self._suspension = SuspensionWatch(self._helper.process)
        self._heard = self._clock.now()
        self._has_spoken = self._failing = False

    def follow(self) -> None:
        if self._helper is None:
            self.start()
        assert self._helper
        self._helper.wire.try_send((str(self._folder.path), self._target))
        self._heard = self._clock.now()
        if self._finishing:
            self._helper.wire.try_send("finish")

    def tend(self) -> None:
        """Call this often."""
        if (helper := self._helper) is None:
            return
        code = helper.exit_code
        for progress in helper.wire.drain():
            self._heard, self._has_spoken, self._failing = (
                self._clock.now() + progress.needs,
                True,
                bool(progress.error),
            )
            if progress.error:
                self._warn_of_outage(progress.error)
            if progress.warning:
                self._warn_once("refused", progress.warning)
            self._unsent = progress.unsent
            self.cache |= progress.cache or {}
        if self._finishing and (code == 0 or (code == 1 and self._failing)):
            self._outcome = code == 0
        elif code is not None:
            self._restart(describe_exit(code))
        elif self._suspension.is_overdue(self._clock.now()):
            self._restart("was stopped by a signal")
        elif self._clock.now() - self._heard > self._patience:
            silence = f"timed out, with no answer for {self._patience:.0f} s"
            self._warn_of_outage(silence)
            self.close()
            self._note_for_status(silence)
            if self._finishing:
                self._outcome = False
            else:
                self._restart("got no answer")

    def begin_to_finish(self) -> None:
        """The journal is complete."""
        self._finishing = True
        if self._helper:
            self._heard = max(self._heard, self._clock.now())  # A request may have been given longer.
            self._helper.wire.try_send("finish")
        else:
            self.follow()

    def finish(self, keep_waiting: Callable[[], bool] = lambda: True) -> bool:
        """Wait as long as MLflow makes progress. True if it now has everything."""
        self.begin_to_finish()
        next_word = self._clock.now() + _SECONDS_BETWEEN_WORDS

        def is_over() -> bool:
            nonlocal next_word
            self.tend()
            if self._clock.now() >= next_word:
                next_word += _SECONDS_BETWEEN_WORDS
                self._say("Waiting for MLflow" + (f": {self._unsent:,} values to go" if self._unsent else "") + ".")
            return self._outcome is not None or self._helper is None or not keep_waiting()

        wait_until(is_over, 24 * 3600)
        self.close()
        return bool(self._outcome)

    def close(self) -> None:
        if self._helper:
            self._helper.kill()
            self._helper = None

    @property
    def _patience(self) -> float:
        if not self._finishing:
            return _SILENCE_WHILE_RUNNING
        if self._failing:
            return _SILENCE_WHILE_FAILING
        return _SILENCE_AT_THE_END if self._has_spoken else _SILENCE_WHILE_STARTING

    def _restart(self, what_happened: str) -> None:
        self.close()
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            self._warn_once("given up", f"the MLflow sync process {what_happened} again, and was dropped")
            return
        if "outage" not in self._warned:
            self._warn_once("restart", f"the MLflow sync process {what_happened}, and was restarted")
        self.follow()

    def _note_for_status(self, error: str) -> None:
        """A sync process that is stuck in a call cannot say so itself."""
        uri, known = masked_uri(self._target.uri), TRACKING.read(self._folder.tracking)
        tracking = known if known.uri == uri else Tracking(uri)
        tracking.error = tracking.error or error
        with suppress(OSError):  # Only a hint, and the warning has said the same.
            TRACKING.write(self._folder.tracking, tracking)

    def _warn_of_outage(self, error: str) -> None:
        message = f"MLflow at {masked_uri(self._target.uri)} does not take data ({error})"
        self._warn_once("outage", f"{message}. Nothing is lost: `tunekit sync` catches it up later.")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._warn(message)
