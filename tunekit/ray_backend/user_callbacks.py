"""Give the user's Tune callbacks a result for each report, where they cannot freeze or abort the search."""

import math
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from tunekit.model.events import Position, Reported
from tunekit.model.trial_record import TrialRecord
from tunekit.system.background import BackgroundCalls
from tunekit.system.clock import wait_until

# Tune would act on these, or choke on them, if a user's metric had the name.
_RESERVED = ("done", "should_checkpoint", "timestamp", "time_this_iter_s", "config")
_SECONDS_TO_CATCH_UP = 5.0


def tune_result(report: Reported) -> dict[str, Any]:
    metrics = {name: value for name, value in report.metrics.items() if name not in _RESERVED}
    return {**metrics, "training_iteration": report.position}


class UserCallbacks:
    """Each callback gets its calls in order, on a thread of its own. Step hooks are not passed on."""

    def __init__(self, callbacks: list[Any], warn: Callable[[str], None]) -> None:
        self._queues = [(each, BackgroundCalls(f"the callback {type(each).__name__}", warn)) for each in callbacks]

    def call(self, hook: str, **arguments: Any) -> None:
        for callback, queue in self._queues:
            queue.submit(partial(getattr(callback, hook), **arguments))

    def give_results(
        self, record: TrialRecord, after: Position, through: Position, trial: Any, **arguments: Any
    ) -> None:
        """Make a result for each report between these positions, since Tune itself gets only one for a whole trial."""
        if not self._queues:
            return
        reports = list(record.history.values())
        for report in (report for report in reports if after < report.position <= through):
            result = tune_result(report) | {"training_iteration": math.ceil(report.position)}  # Loggers need an int.
            result |= {"trial_id": trial.trial_id, "config": trial.config, "done": False}
            result |= {"time_this_iter_s": report.seconds, "time_total_s": record.seconds}
            result |= {"timestamp": int(report.time), "date": f"{datetime.fromtimestamp(report.time):%F_%H-%M-%S}"}
            trial.update_last_result(dict(result))
            self.call("on_trial_result", trial=trial, result=result, **arguments)

    def close(self, trials: list[Any]) -> None:
        """Tell the callbacks of the end, and give them a few seconds to work off their queues, as a logger may lag."""
        self.call("on_experiment_end", trials=trials)
        wait_until(lambda: all(queue.is_done for _, queue in self._queues), _SECONDS_TO_CATCH_UP)
        for _, queue in self._queues:
            queue.close(0.0)
