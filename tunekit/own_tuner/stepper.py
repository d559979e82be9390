"""In a user's own Tuner it is Tune that decides, and it asks for one epoch in each step."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from tunekit.model.events import Decision, Reported
from tunekit.system.clock import Deadline
from tunekit.system.wire import WireClosed

_PATIENCE_WITH_TUNE = 3600.0
_HEARTBEAT_SECONDS = 1.0

Judge = Callable[[Reported], Decision]


class Stepper:
    """This runs `supervise` on a thread, and holds it before its start and after each epoch until Tune's next step."""

    def __init__(self, supervise: Callable[[Judge], None], heartbeat: Callable[[], None]) -> None:
        self.has_begun = self._is_over = False
        self._heartbeat = heartbeat
        self._verdicts: queue.Queue[bool] = queue.Queue()
        self._outcomes: queue.Queue[Reported | BaseException | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, args=(supervise,), name="tunekit-supervisor", daemon=True)
        self._thread.start()

    def step(self, may_go_on: bool = True) -> Reported | None:
        """Return the next epoch's report, or `None` once the trial is over. The watchdog bounds this wait."""
        if self._is_over:
            return None
        self.has_begun = True
        self._verdicts.put(may_go_on)
        outcome = self._outcomes.get()
        self._is_over = not isinstance(outcome, Reported)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self, may_go_on: bool) -> None:
        """Let the trial come to its end, with this verdict on any further epoch, as Tune will take no more steps."""
        with suppress(WireClosed):  # The Monitor has moved on, and the attempt was killed.
            while self.step(may_go_on):
                pass
        self._verdicts.put(False)
        self._thread.join(timeout=30)

    def _run(self, supervise: Callable[[Judge], None]) -> None:
        """Supervise once Tune takes its first step, and hand the trial's end or error to `step`, on Tune's thread."""
        try:
            if self._await_verdict():
                supervise(self._judge)
            self._outcomes.put(None)
        except BaseException as error:  # noqa: BLE001 - `step` raises it
            self._outcomes.put(error)
        self._await_verdict()  # Tune may still be moving the last checkpoint.

    def _judge(self, report: Reported) -> Decision:
        self._outcomes.put(report)
        return Decision.GO if self._await_verdict() else Decision.PRUNE

    def _await_verdict(self) -> bool:
        """Wait for Tune's next step, and return whether the trial may go on.

        Tune may be busy with other trials. If it stays away, the heartbeats end, and a Monitor kills this actor.
        """
        patience = Deadline(_PATIENCE_WITH_TUNE)
        while True:
            with suppress(queue.Empty):
                return self._verdicts.get(timeout=_HEARTBEAT_SECONDS)
            if not patience.passed:
                with suppress(WireClosed):  # The supervisor meets it again with its next message.
                    self._heartbeat()
