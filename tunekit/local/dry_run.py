"""Run the start of one trial under the watchdog, in a folder that is thrown away, and then restore it."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tunekit.local import rerun
from tunekit.ray_backend.environment import ray_environment
from tunekit.spec.settings import Checkpoints
from tunekit.store.folder import SearchFolder
from tunekit.store.records import TrialRecord
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.plan import Assignment, Plan, Uplink
from tunekit.supervision.process.foreground import Foreground
from tunekit.supervision.process.forking import Launch
from tunekit.supervision.process.launcher import Hosts, Launcher
from tunekit.supervision.supervisor import Supervisor
from tunekit.system.processes import python_command

# Validation need not come in every epoch, but a wrong name must not cost a whole trial.
_MOST_EPOCHS, _SECONDS_FOR_MORE_EPOCHS = 10, 60.0
_NEGLIGIBLE_STARTUP = 1.0
_SECONDS_FOR_RAY = 60.0
_SHORTEST_SEEN_EPOCH = 0.25  # The supervisor looks for progress about this often.


@dataclass(frozen=True)
class Timing:
    epoch: float
    overhead: float | None
    """A trial's seconds outside its epochs. `None` if start-up could not be told from the first epoch."""


class DryRun:
    """`trial` takes the events of both attempts."""

    def __init__(self, plan: Plan, trial: TrialRecord, config: bytes, uplink: Uplink) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tunekit-check-")
        startup = plan.rules.watchdog.startup and plan.rules.watchdog.startup + _SECONDS_FOR_RAY * plan.placement.nested
        self._plan = plan.with_rules(
            watchdog=plan.rules.watchdog.model_copy(update={"retries": 0, "startup": startup}),
            checkpoints=plan.rules.checkpoints and Checkpoints(every=1),
            target=None,
            rungs=None,
        ).with_placement(
            folder=SearchFolder(Path(self._folder.name)), spawn=plan.placement.spawn and not plan.placement.nested
        )
        self._trial = trial
        self._config = config
        self._uplink = uplink

    def train(self) -> Timing | None:
        """Usually for one epoch. `None` if there was none."""
        loop = self._supervise(None, self._has_seen_enough)
        return self._timing(loop) if self._trial.history else None

    def restore(self) -> int:
        """Start the code again, as a retry would. Returns the epoch that it took up, or 0 if it started over."""
        return self._supervise(self._trial.checkpoints[-1].epoch, lambda loop: True).progress.began_at

    def close(self) -> None:
        self._folder.cleanup()

    def _has_seen_enough(self, loop: AttemptLoop) -> bool:
        trial = self._trial
        if trial.epochs >= _MOST_EPOCHS or trial.seconds > _SECONDS_FOR_MORE_EPOCHS:
            return True
        may_be_mostly_startup = self._timing(loop).overhead is None and trial.seconds > _NEGLIGIBLE_STARTUP
        return trial.score is not None and not may_be_mostly_startup

    def _timing(self, loop: AttemptLoop) -> Timing:
        trial = self._trial
        first, *later = (report.seconds for report in trial.history.values())
        startup = loop.observer.watch.spans.get("startup", 0.0)
        before = max(loop.resumed_at or 0.0, startup if first - startup > _SHORTEST_SEEN_EPOCH else 0.0)
        epoch = sum(later) / len(later) if later else max(first - before, 0.0)
        saving = sum(saved.seconds for saved in trial.checkpoints)
        overhead = max(trial.seconds - epoch * len(trial.history) - saving, 0.0)
        return Timing(epoch, overhead if before or later else None)

    def _supervise(self, last_epoch: int | None, is_enough: Callable[[AttemptLoop], bool]) -> AttemptLoop:
        plan = self._plan
        hosts: Hosts = _BesideRay(plan) if plan.placement.nested else Launcher.of(plan.placement)
        with closing(hosts):
            supervisor = Supervisor(plan, Assignment(self._trial, self._config, last_epoch), hosts, self._uplink)
            for _ in supervisor.run():
                if is_enough(supervisor.loop):
                    supervisor.prune()
        if self._uplink.interrupt:
            raise KeyboardInterrupt
        return supervisor.loop


class _BesideRay(Foreground):
    """For code that uses Ray itself: the attempt starts a private one."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, python_command(rerun.__name__), ray_environment(None))

    def launch(self, launch: Launch) -> None:
        super().launch(replace(launch, command=self._command))  # As a program, whose output goes to the log.
