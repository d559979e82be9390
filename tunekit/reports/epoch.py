"""Tell when an epoch is whole, for code with a loop of its own that gives one epoch in several reports.

    trial.report(loss=0.1)
    trial.report(latency=50)  # A trial that was ended before this line would be ranked without its latency.

Such code never says that an epoch is over, but it keeps to one order. So if a metric that ranks the trial, or a
checkpoint, has followed the score in the last epoch, it is expected to follow again. Until it has, the epoch is *open*:
the trial is neither judged nor ended there, and no restart goes on from the epoch's checkpoint. A wrong expectation
costs the time until the next epoch's report. Under `steps`, each position counts as an epoch here.
"""

from dataclasses import dataclass, field

from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import Report

_CHECKPOINT = "<checkpoint>"


@dataclass
class Epoch:
    """The *parts* that the code has given at one position, which are the names of its metrics and its checkpoint."""

    objective: Objective
    expected_after_the_score: set[str]
    expected_after_the_checkpoint: set[str]
    sources: set[str] = field(default_factory=set)
    """The lines of code that have reported in it."""
    has_placed_its_checkpoint: bool = False
    """Whether its latest checkpoint came in a report with the score or with the code's count."""
    _arrivals: dict[str, int] = field(default_factory=dict)
    """For each part, how many reports of this epoch came before the first that had it."""
    _reports: int = 0
    _is_closed: bool = False

    @classmethod
    def first(cls, objective: Objective, record: TrialRecord) -> "Epoch":
        """Return an attempt's first epoch. The order is unknown, so it expects all metrics that rank a trial.

        One that the trial's earlier scores came without is not expected.
        """
        expected = set(objective.ranked_metrics)
        if len(record.scores) > 1:
            expected &= record.history[record.scores[-2].position].metrics.keys()
        return cls(objective, expected - {objective.metric}, expected)

    @property
    def is_open(self) -> bool:
        expected: set[str] = set()
        if self.has_a_score:
            expected |= self.expected_after_the_score
        if self.has_a_checkpoint:
            expected |= self.expected_after_the_checkpoint
        return not (self._is_closed or expected <= self._arrivals.keys())

    @property
    def has_a_score(self) -> bool:
        return self.objective.metric in self._arrivals

    @property
    def has_a_checkpoint(self) -> bool:
        return _CHECKPOINT in self._arrivals

    def is_repeated_by(self, report: Report) -> bool:
        """Tell whether the report has a name that this epoch has already, or is the very first.

        A report of nothing but a checkpoint repeats that. One of nothing at all can only mean that an epoch has passed.
        """
        if not self._arrivals:
            return True
        if report.metrics:
            return not self._arrivals.keys().isdisjoint(report.metrics)
        return self.has_a_checkpoint or not report.has_a_checkpoint

    def add(self, report: Report) -> None:
        parts = [*report.metrics, _CHECKPOINT] if report.has_a_checkpoint else report.metrics
        self._arrivals = dict.fromkeys(parts, self._reports) | self._arrivals
        self._reports += 1
        self.sources.add(report.source)

    def close(self) -> None:
        """Take note that the code has moved on, so that nothing more can come."""
        self._is_closed = True

    def next(self) -> "Epoch":
        """Return the next epoch, which expects the order of this one. Only an epoch with a score shows that order."""
        if self.objective.metric is None or not self.has_a_score:
            return Epoch(self.objective, self.expected_after_the_score, self.expected_after_the_checkpoint)
        after_the_score = self._parts_after(self._arrivals[self.objective.metric])
        if not self.expected_after_the_score <= self._arrivals.keys():
            # Parts that come by turns must not keep every epoch open.
            after_the_score &= self.expected_after_the_score
        # If this epoch has no checkpoint, a later one may give it even before its first metric.
        after_the_checkpoint = self._parts_after(self._arrivals.get(_CHECKPOINT, -1))
        return Epoch(self.objective, after_the_score, after_the_checkpoint)

    def _parts_after(self, report: int) -> set[str]:
        """Return the parts worth waiting for that came after the report with this number."""
        return {part for part in (*self.objective.ranked_metrics, _CHECKPOINT) if self._arrivals.get(part, 0) > report}
