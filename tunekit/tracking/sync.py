"""Keep a sync process alive beside a search, and restart it if it dies or falls silent.

Nothing here imports MLflow, and no wait for it is unbounded. So an outage costs a warning, and never the search.
"""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tunekit.basics.secrets import masked_uri
from tunekit.store.folder import SearchFolder
from tunekit.store.live import TRACKING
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
EXIT_UP_TO_DATE = 0
EXIT_BEHIND = 1
_SECONDS_BETWEEN_REMARKS = 5.0
_LONGEST_FINISH = 24 * 3600
_MOST_RESTARTS = 5


@dataclass(frozen=True)
class SyncProgress:
    """The sync process sends this before each request and after each push, which also shows that it is alive."""

    error: str | None = None
    """Why the last push has failed."""
    extra_seconds: float = 0.0
    """How much longer than usual the next request may take, for a large file or a new database."""
    warning: str = ""
    unsent: int = 0
    """How many values still have to be sent."""
    cache: dict[str, Any] | None = None
    """What it has worked out from the journal, such as the importances. Only its last message has this."""


class _Health(Enum):
    """What the latest message of the sync process has shown."""

    STARTING = auto()
    WORKING = auto()
    FAILING = auto()


class _Outcome(Enum):
    OPEN = auto()
    UP_TO_DATE = auto()
    BEHIND = auto()


_SILENCE_WHILE_RUNNING = 120.0
_SILENCE_AT_THE_END = {_Health.STARTING: 60.0, _Health.WORKING: 20.0, _Health.FAILING: 3.0}
"""Once the search has ended, the user is waiting, so the sync process gets less time."""


class Sync:
    """Call `follow` once the journal exists, `tend` often while the search runs, and `finish` at its end."""

    def __init__(
        self, folder: SearchFolder, target: Target, warn: Callable[[str], None], say: Callable[[str], None] = print
    ) -> None:
        self.cache: dict[str, Any] = {}
        """What the sync process has worked out, for `SearchRecord.cache`, so that the summary need not repeat that."""
        self._folder = folder
        self._target = target
        self._warn = warn
        self._say = say
        self._clock = WatchClock()
        self._helper: Helper | None = None
        self._health = _Health.STARTING
        self._silent_since = 0.0
        """The time of the last message. It lies in the future while a request has been given extra seconds."""
        self._unsent = 0
        self._restarts = 0
        self._has_had_an_outage = False
        self._kinds_warned_of: set[str] = set()
        self._is_finishing = False
        self._outcome = _Outcome.OPEN

    def start(self) -> None:
        """Start the sync process, so that it can import MLflow early. It does not touch the folder before `follow`."""
        self._helper = Helper("tunekit.tracking.worker", env=ENVIRONMENT, log=subprocess.DEVNULL)
        self._suspension = SuspensionWatch(self._helper.process)
        self._silent_since = self._clock.now()
        self._health = _Health.STARTING

    def follow(self) -> None:
        """Tell the sync process to follow the journal, and start it first if there is none."""
        if self._helper is None:
            self.start()
        assert self._helper
        self._helper.wire.try_send((str(self._folder.path), self._target))
        self._silent_since = self._clock.now()
        if self._is_finishing:
            self._helper.wire.try_send("finish")

    def tend(self) -> None:
        """Read the sync process's messages, and replace it if it has crashed, was suspended or has fallen silent.

        If it has exited after its last push, that sets the outcome.
        """
        if self._helper is None:
            return
        exit_code = self._helper.exit_code  # This is read first, so that no message from before an exit is missed.
        for progress in self._helper.wire.drain():
            self._on_progress(progress)
        if exit_code is not None:
            self._on_exit(exit_code)
        elif self._suspension.is_overdue(self._clock.now()):
            self._restart("was stopped by a signal")
        elif self._clock.now() - self._silent_since > self._allowed_silence:
            self._on_silence()

    def begin_to_finish(self) -> None:
        """Tell the sync process that the journal is complete, so that it makes one last push. This does not wait."""
        self._is_finishing = True
        if self._helper:
            self._silent_since = max(self._silent_since, self._clock.now())  # A request keeps its extra seconds.
            self._helper.wire.try_send("finish")
        else:
            self.follow()

    def finish(self, keep_waiting: Callable[[], bool] = lambda: True) -> bool:
        """Wait for as long as MLflow makes progress, and tell whether it now has everything."""
        self.begin_to_finish()
        next_remark_at = self._clock.now() + _SECONDS_BETWEEN_REMARKS

        def is_over() -> bool:
            nonlocal next_remark_at
            self.tend()
            if self._clock.now() >= next_remark_at:
                next_remark_at += _SECONDS_BETWEEN_REMARKS
                self._say_that_it_waits()
            return self._outcome is not _Outcome.OPEN or self._helper is None or not keep_waiting()

        wait_until(is_over, _LONGEST_FINISH)
        self.close()
        return self._outcome is _Outcome.UP_TO_DATE

    def close(self) -> None:
        """Kill the sync process. That is safe at any moment, as a later sync sends whatever is missing."""
        if self._helper:
            self._helper.kill()
            self._helper = None

    @property
    def _allowed_silence(self) -> float:
        """How long the sync process may say nothing before it counts as stuck. It is less once the user is waiting."""
        if self._is_finishing:
            return _SILENCE_AT_THE_END[self._health]
        return _SILENCE_WHILE_RUNNING

    def _on_progress(self, progress: SyncProgress) -> None:
        """Restart the count of the sync process's silence, and warn of what its message says has gone wrong."""
        self._silent_since = self._clock.now() + progress.extra_seconds
        self._health = _Health.FAILING if progress.error else _Health.WORKING
        if progress.error:
            self._warn_of_an_outage(progress.error)
        if progress.warning:
            self._warn_once("refused", progress.warning)
        self._unsent = progress.unsent
        self.cache |= progress.cache or {}

    def _on_exit(self, exit_code: int) -> None:
        """Set the outcome that `finish` waits for, if the sync process has exited after its last push.

        Any other exit is a crash, and the process is restarted.
        """
        if self._is_finishing and exit_code == EXIT_UP_TO_DATE:
            self._outcome = _Outcome.UP_TO_DATE
        elif self._is_finishing and exit_code == EXIT_BEHIND and self._health is _Health.FAILING:
            self._outcome = _Outcome.BEHIND
        else:
            self._restart(describe_exit(exit_code))

    def _on_silence(self) -> None:
        """Kill a sync process that is stuck in a request. While the search runs, a new one tries again."""
        error = f"timed out, with no answer for {self._allowed_silence:.0f} s"
        self._warn_of_an_outage(error)
        self.close()
        self._record_for_status(error)
        if self._is_finishing:
            self._outcome = _Outcome.BEHIND
        else:
            self._restart("got no answer")

    def _restart(self, what_happened: str) -> None:
        """Replace the sync process with a new one, or do without one after too many restarts."""
        self.close()
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            self._warn_once("given up", f"the MLflow sync process {what_happened} again, and was dropped")
            return
        if not self._has_had_an_outage:  # During an outage, the user has already been told what matters.
            self._warn_once("restart", f"the MLflow sync process {what_happened}, and was restarted")
        self.follow()

    def _record_for_status(self, error: str) -> None:
        """Write the error where `tunekit status` finds it. A sync process that is stuck cannot do that itself."""
        tracking = self._target.tracking_from(TRACKING.read(self._folder.tracking))
        tracking.error = tracking.error or error
        with suppress(OSError):  # The file is only a hint, and the warning has said the same.
            TRACKING.write(self._folder.tracking, tracking)

    def _say_that_it_waits(self) -> None:
        """Tell the user why the command has not ended yet, so that a slow MLflow does not look like a hang."""
        if self._unsent:
            self._say(f"Waiting for MLflow: {self._unsent:,} values to go.")
        else:
            self._say("Waiting for MLflow.")

    def _warn_of_an_outage(self, error: str) -> None:
        """Warn once that MLflow fails, and that this loses nothing, as the journal has all that it lacks."""
        self._has_had_an_outage = True
        message = f"MLflow at {masked_uri(self._target.uri)} does not take data ({error})"
        self._warn_once("outage", f"{message}. Nothing is lost: `tunekit sync` catches it up later.")

    def _warn_once(self, kind: str, message: str) -> None:
        """Give only the first warning of each kind, as an outage fails again every few seconds."""
        if kind not in self._kinds_warned_of:
            self._kinds_warned_of.add(kind)
            self._warn(message)
