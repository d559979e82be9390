"""Tell when an epoch is whole, for code with a loop of its own that gives one epoch in several reports.

Such code never says that an epoch is over, but it keeps to one order. So what has followed the score in the last epoch
is expected to follow it again. Until that has come, the epoch is *open*: the trial is neither judged nor ended there,
and no restart goes on from the epoch's checkpoint. A wrong expectation costs the time until the next epoch's report.
"""

from dataclasses import dataclass, field

from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import Report

_CHECKPOINT = "<checkpoint>"
_COUNTS = {"epoch", "step", "global_step"}


@dataclass
class Epoch:
    """The *parts* that the code has given at one position, which are the names of its metrics and its checkpoint."""

    objective: Objective
    expected_after_the_score: set[str]
    expected_after_the_checkpoint: set[str]
    is_over: bool = False
    """Whether the code has moved on, so that nothing more can come."""
    score: float | None = None
    _arrivals: dict[str, int] = field(default_factory=dict)
    """The number of the report that has first brought each part."""
    _reports: int = 0
    _has_trained_on: bool = False
    """Whether a part has come again after the score or the checkpoint, so that the two may be of different states."""

    @classmethod
    def first(cls, objective: Objective, record: TrialRecord) -> "Epoch":
        """Return an attempt's first epoch. The order is unknown, so its checkpoint waits for all that ranks a trial.

        A metric that the trial's earlier scores came without is not waited for.
        """
        expected = set(objective.ranked_metrics)
        if len(record.scores) > 1:
            expected &= record.history[record.scores[-2].position].metrics.keys()
        return cls(objective, set(), expected)

    @property
    def is_open(self) -> bool:
        return bool(self._missing) and not self.is_over

    @property
    def has_a_checkpoint(self) -> bool:
        return _CHECKPOINT in self._arrivals

    @property
    def score_of_its_checkpoint(self) -> float | None:
        """The score that the state in its checkpoint gave, if that is known."""
        return self.score if self.has_a_checkpoint and not self._has_trained_on else None

    def is_ended_by(self, report: Report) -> bool:
        """Tell whether a report without a count is of the next epoch, which it shows by repeating a name.

        A report of nothing but a checkpoint repeats that. One of nothing at all can only mean that an epoch has passed.
        """
        if not self._arrivals:
            return True
        if report.metrics:
            return not self._arrivals.keys().isdisjoint(report.metrics)
        return self.has_a_checkpoint or not report.has_a_checkpoint

    def add(self, report: Report) -> None:
        parts = {*report.metrics, _CHECKPOINT} if report.has_a_checkpoint else {*report.metrics}
        if self.score is not None or self.has_a_checkpoint:
            self._has_trained_on |= not self._arrivals.keys().isdisjoint(parts - _COUNTS)
        if self.score is None:
            self.score = self.objective.value(report.metrics)
        self._arrivals = dict.fromkeys(parts, self._reports) | self._arrivals
        self._reports += 1

    def next(self) -> "Epoch":
        """End this epoch and return the next. Only an epoch with a score shows the order."""
        self.is_over = True
        if self.score is None or self.objective.metric is None:
            return Epoch(self.objective, self.expected_after_the_score, self.expected_after_the_checkpoint)
        after_the_score = self._parts_after(self.objective.metric)
        if not self.expected_after_the_score <= after_the_score:
            # Parts that change from epoch to epoch must not keep every epoch open.
            after_the_score &= self.expected_after_the_score
        after_the_checkpoint = self._parts_after(_CHECKPOINT) & set(self.objective.ranked_metrics)
        return Epoch(self.objective, after_the_score, after_the_checkpoint)

    @property
    def _missing(self) -> set[str]:
        expected: set[str] = set()
        if self.score is not None:
            expected |= self.expected_after_the_score
        if self.has_a_checkpoint:
            expected |= self.expected_after_the_checkpoint
        return expected - self._arrivals.keys()

    def _parts_after(self, part: str) -> set[str]:
        """Return the parts that came in a later report. If the epoch lacks this part, it might come with the first."""
        its_report = self._arrivals.get(part, 0)
        return {name for name, report in self._arrivals.items() if report > its_report} - _COUNTS
