"""The request to interrupt a search, and the time since it was made."""

from tunekit.scheduling.endings import Ending
from tunekit.system.clock import WatchClock


class StopRequest:
    def __init__(self) -> None:
        self.ending: Ending | None = None
        """This is `None` until the search is told to stop."""
        self._clock = WatchClock()
        self._noticed_at: float | None = None

    def make(self, reason: str, message: str, seconds_to_save: float) -> None:
        """Ask the search to stop. A signal handler or another thread may call this.

        A second request takes back the trials' time to save, so that a second signal ends them at once.
        """
        if self.ending is None:
            self.ending = Ending("interrupted", reason, message, seconds_to_save)
        elif self.ending.seconds_to_save:
            self.ending, self._noticed_at = self.ending._replace(seconds_to_save=0.0), None

    def is_older_than(self, seconds: float) -> bool:
        """Tell whether a stop was requested at least so long ago. The waits of a stopping search end by this.

        The time counts from the first call after the request, since a signal handler must not touch the clock.
        """
        now = self._clock.now()
        if self.ending is None:
            return False
        if self._noticed_at is None:
            self._noticed_at = now
        return now - self._noticed_at >= seconds

    def count_from_now(self) -> None:
        self._noticed_at = self._clock.now()
