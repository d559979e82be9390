"""Run the user's Tune callbacks where they cannot freeze or abort the search."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray import tune

from tunekit.system.background import BackgroundCalls
from tunekit.system.clock import wait_until

_SECONDS_TO_CATCH_UP = 5.0


class GuardedCallbacks(tune.Callback):
    """Each callback gets its calls in order, on a thread of its own. Step hooks are not passed on."""

    def __init__(self, callbacks: list[Any], warn: Callable[[str], None]) -> None:
        self._lanes = [
            (callback, BackgroundCalls(f"the callback {type(callback).__name__}", warn)) for callback in callbacks
        ]
        self._trials: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def setup(self, **info: Any) -> None:
        self._forward("setup", info)

    def on_trial_start(self, **info: Any) -> None:
        self._trials = info["trials"]
        self._forward("on_trial_start", info)

    def on_trial_result(self, **info: Any) -> None:
        if not info["result"]["done"]:
            self._forward("on_trial_result", info | {"result": dict(info["result"])})

    def on_trial_complete(self, **info: Any) -> None:
        self._forward("on_trial_complete", info)

    def on_trial_error(self, **info: Any) -> None:
        self._forward("on_trial_error", info)

    def close(self) -> None:
        self._forward("on_experiment_end", {"trials": self._trials})
        wait_until(lambda: all(lane.is_done for _, lane in self._lanes), _SECONDS_TO_CATCH_UP)
        for _, lane in self._lanes:
            lane.close(0.0)

    def _forward(self, hook: str, info: dict[str, Any]) -> None:
        for callback, lane in self._lanes:
            lane.submit(partial(getattr(callback, hook), **info))
