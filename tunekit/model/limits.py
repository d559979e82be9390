"""The limits that concern one trial alone: its patience, the target and its retries.

In a search the coordinator applies them. `check`, `rerun` and a user's own Tuner have none, and apply them directly.
"""

from dataclasses import dataclass
from typing import Protocol

from tunekit.model.axis import as_position
from tunekit.model.events import Decision
from tunekit.model.trial_record import TrialRecord


class Decider(Protocol):
    """Answers a supervisor's two questions."""

    def decide(self, trial: TrialRecord) -> Decision:
        """Return what the trial does after its latest report."""

    def retries_left(self, trial: TrialRecord) -> int:
        """Return how many more times the trial may be retried after a fault."""


@dataclass(frozen=True)
class TrialLimits:
    patience: int | None = None
    target: float | None = None
    retries: int = 0

    def decide(self, trial: TrialRecord) -> Decision:
        if self._is_out_of_patience(trial):
            return Decision.COMPLETE
        if not trial.is_repeat and trial.objective.reaches(trial.settled_score, self.target):
            return Decision.INTERRUPT
        return Decision.GO

    def retries_left(self, trial: TrialRecord) -> int:
        return self.retries - trial.attempt_log.retries_used

    def _is_out_of_patience(self, trial: TrialRecord) -> bool:
        """Patience counts the epochs since the best value, or under `steps` the scores."""
        if not (self.patience and trial.scores):
            return False
        if trial.unit == "step":
            return trial.curve.scores_since_the_peak >= self.patience
        return as_position(trial.scores[-1].position - trial.curve.peak.position) >= self.patience
