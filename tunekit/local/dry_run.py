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
        """Change the plan for a check, which must show a fault at once and see a checkpoint early.

        So nothing is retried, the first epoch is saved, and reaching the `target` does not end the trial.
        """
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
        """The line or row that gave each score, by position."""
        return self._single.supervisor.loop.running.progress.sources

    def train(self) -> Timing | None:
        """Train, usually up to the first score. Return the timing, or `None` if the trial has reported nothing."""
        self._run()
        return self._timing() if self._trial.position else None

    def bytes_made(self) -> int:
        return sum(file.stat().st_size for file in self._single.folder.made_by(self._trial.id))

    def restore(self) -> Position:
        """Start the code again, as a retry would. Return the position that it took up, or 0 if it started over."""
        again = copy.deepcopy(self._trial)  # If it starts over, the first attempt's reports are dropped.
        # A trial that is pruned at its checkpoint restores it, and then ends without training any further.
        again.pruned_at, again.incidents = again.checkpoints[-1].position, self._trial.incidents
        self._single.assignment = replace(self._single.assignment, record=again)
        self._run()
        return self._single.supervisor.loop.running.progress.began_at

    def close(self) -> None:
        self._single.close()

    def _run(self) -> None:
        """Run the trial, and prune it once the check has seen enough. If the user has interrupted that, raise."""
        self._single.run(judge=lambda report: Decision.PRUNE if self._has_seen_enough() else Decision.GO)
        if self._uplink.interrupt:
            raise KeyboardInterrupt

    def _has_seen_enough(self) -> bool:
        """Tell whether the trial has shown a score, and enough to tell its start-up from its epochs."""
        trial = self._trial
        is_long = trial.seconds > _SECONDS_FOR_MORE_EPOCHS
        if self.command_line:  # Only several reports show whether a program is read rightly.
            return trial.seconds > _SECONDS_FOR_A_PROGRAM and (len(trial.scores) > 1 or is_long)
        if (trial.unit == "epoch" and trial.position >= _MOST_EPOCHS) or is_long:
            return True
        progress = self._single.supervisor.loop.running.progress
        has_a_checkpoint = trial.checkpoints or progress.epoch.has_a_checkpoint
        if progress.can_resume and progress.score_may_follow and not has_a_checkpoint:
            return len(trial.scores) > 1  # A loop of the code's own may give its checkpoint after its score.
        may_be_mostly_startup = self._timing().overhead is None and trial.seconds > _NEGLIGIBLE_STARTUP
        return trial.score is not None and not may_be_mostly_startup

    def _timing(self) -> Timing:
        """Split the trial's seconds into training and overhead, from which `check` forecasts the search's time."""
        trial, imported = self._trial, self._single.supervisor.loop.imported
        unit = self._seconds_per_unit()
        # An import that has left a server is paid once, and not by each trial.
        loading = imported.seconds if imported and imported.server else 0.0
        overhead = None
        if self._known_startup() or len(self._intervals()) > 1:
            saving = sum(saved.seconds for saved in trial.checkpoints)
            overhead = max(trial.seconds - unit * trial.position - saving - loading, 0.0)
        interval = trial.scores[-1].position / len(trial.scores) if trial.scores else 1
        import_seconds = trial.attempt_log.import_seconds
        return Timing(unit, overhead, interval, loading, import_seconds - loading if import_seconds else 0.0)

    def _intervals(self) -> list[tuple[Position, float]]:
        """Return where each timed stretch ended, and its seconds. Without a score, only the whole attempt is one."""
        trial = self._trial
        timed = [(report.position, report.seconds) for report in trial.history.values() if report.seconds]
        return timed or [(trial.position, trial.seconds)]

    def _seconds_per_unit(self) -> float:
        """Return how long one epoch or step takes.

        The first stretch includes the start-up, so it is used only if there is no other.
        """
        (first_position, first_seconds), *later = self._intervals()
        if later:
            last_position = later[-1][0]
            return sum(seconds for _, seconds in later) / (last_position - first_position)
        return max(first_seconds - self._known_startup(), 0.0) / first_position

    def _known_startup(self) -> float:
        """Return the seconds that are known to have passed before the first epoch began.

        They are taken off the first epoch's time, or the forecast would count the start-up in every epoch.
        """
        loop, first_seconds = self._single.supervisor.loop, self._intervals()[0][1]
        known = [loop.resumed_at or 0.0, loop.imported.seconds if loop.imported else 0.0]
        watched = loop.running.watch.spans.get("startup", 0.0)
        if first_seconds - watched > _SHORTEST_SEEN_EPOCH:
            known.append(watched)
        return max(known)
