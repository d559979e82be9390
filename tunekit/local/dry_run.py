"""Run the start of one trial under the watchdog, in a folder that is thrown away, and then restore it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tunekit.experiment.settings import Checkpoints
from tunekit.local.single_trial import SingleTrial
from tunekit.model.events import Decision, Position
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Assignment, Plan
from tunekit.protocol.uplink import Uplink

# Validation need not come in every epoch, but a wrong name must not cost a whole trial.
_MOST_EPOCHS, _SECONDS_FOR_MORE_EPOCHS = 10, 60.0
_SECONDS_FOR_A_PROGRAM = 20.0
_NEGLIGIBLE_STARTUP = 1.0
_SECONDS_FOR_RAY = 60.0
_SHORTEST_SEEN_EPOCH = 0.25  # The supervisor looks for progress about this often.


@dataclass(frozen=True)
class Timing:
    unit: float
    """The seconds of one epoch or step."""
    overhead: float | None
    """A trial's seconds outside its epochs. `None` if start-up could not be told from the first epoch."""
    interval: float = 1
    """The epochs or steps from one score to the next."""
    loading: float = 0.0
    """The seconds of an import that later trials are spared."""
    shareable_import: float = 0.0
    """The seconds of an import that `import_once` would spare them."""


class DryRun:
    """`trial` takes the first attempt's events, and the incidents of both."""

    def __init__(self, plan: Plan, trial: TrialRecord, config: bytes, uplink: Uplink) -> None:
        watchdog = plan.rules.watchdog
        startup = watchdog.startup and watchdog.startup + _SECONDS_FOR_RAY * plan.placement.nested
        plan = plan.with_rules(
            watchdog=watchdog.model_copy(update={"retries": 0, "startup": startup}),
            checkpoints=plan.rules.checkpoints and Checkpoints(every=1 if plan.rules.axis.unit == "epoch" else None),
            target=None,
        )
        self._single = SingleTrial(plan, Assignment(trial, config), uplink)
        self._trial = trial
        self._uplink = uplink

    @property
    def command_line(self) -> Sequence[str]:
        return self._single.supervisor.loop.running.attempt.command_line

    @property
    def sources(self) -> dict[Position, str]:
        """The line or row that gave each score."""
        return self._single.supervisor.loop.running.progress.sources

    def train(self) -> Timing | None:
        """Usually up to its first score. `None` if it reported nothing."""
        self._run()
        return self._timing() if self._trial.position else None

    def bytes_made(self) -> int:
        return sum(file.stat().st_size for file in self._single.folder.made_by(self._trial.id))

    def restore(self) -> Position:
        """Start the code again, as a retry would. Returns the position that it took up, or 0 if it started over."""
        again = copy.deepcopy(self._trial)  # If it starts over, the first attempt's reports are dropped.
        again.pruned_at, again.incidents = again.checkpoints[-1].position, self._trial.incidents
        self._single.assignment = replace(self._single.assignment, record=again)
        self._run()
        return self._single.supervisor.loop.running.progress.began_at

    def close(self) -> None:
        self._single.close()

    def _run(self) -> None:
        self._single.run(judge=lambda report: Decision.PRUNE if self._has_seen_enough() else Decision.GO)
        if self._uplink.interrupt:
            raise KeyboardInterrupt

    def _has_seen_enough(self) -> bool:
        trial = self._trial
        is_long = trial.seconds > _SECONDS_FOR_MORE_EPOCHS
        if self.command_line:  # Only several reports show whether a program is read rightly.
            return trial.seconds > _SECONDS_FOR_A_PROGRAM and (len(trial.scores) > 1 or is_long)
        if (trial.unit == "epoch" and trial.position >= _MOST_EPOCHS) or is_long:
            return True
        may_be_mostly_startup = self._timing().overhead is None and trial.seconds > _NEGLIGIBLE_STARTUP
        return trial.score is not None and not may_be_mostly_startup

    def _timing(self) -> Timing:
        trial, loop = self._trial, self._single.supervisor.loop
        # With no score, the time of the whole attempt is all that is known.
        ends = [(report.position, report.seconds) for report in trial.history.values() if report.seconds]
        (first_at, first), *later = ends or [(trial.position, trial.seconds)]
        startup = loop.running.watch.spans.get("startup", 0.0)
        loading = loop.imported.seconds if loop.imported and loop.imported.server else 0.0
        imported = loop.imported.seconds if loop.imported else 0.0
        before = max(loop.resumed_at or 0.0, imported, startup if first - startup > _SHORTEST_SEEN_EPOCH else 0.0)
        since_the_first = sum(seconds for _, seconds in later)
        unit = since_the_first / (later[-1][0] - first_at) if later else max(first - before, 0.0) / first_at
        saving = sum(saved.seconds for saved in trial.checkpoints)
        overhead = max(trial.seconds - unit * trial.position - saving, 0.0)
        interval = trial.scores[-1].position / len(trial.scores) if trial.scores else 1
        own = max(overhead - loading, 0.0) if before or later else None
        import_seconds = trial.attempt_log.import_seconds
        shareable = import_seconds - loading if import_seconds else 0.0
        return Timing(unit, own, interval, loading, shareable)
