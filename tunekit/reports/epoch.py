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

_STEPS = ("step", "global_step")
"""A program's log has `global_step` for a step that is not in the search's unit."""
COUNTS = ("epoch", *_STEPS)
_CHECKPOINT = "<checkpoint>"


@dataclass
class Epoch:
    """The *parts* that the code has given at one position, which are the names of its metrics and its checkpoint."""

    objective: Objective
    expected_after_the_score: set[str]
    expected_after_the_checkpoint: set[str]
    usual_first_parts: set[str] = field(default_factory=set)
    """The parts of the first report of the last epoch with a score."""
    sources: set[str] = field(default_factory=set)
    """The lines of code that have reported in it."""
    names_beside_the_checkpoint: frozenset[str] = frozenset()
    """The metrics of the report that has given its latest checkpoint."""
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

    @property
    def saves_where_it_usually_scores(self) -> bool:
        """Whether its only report has the checkpoint, and is like the one that had the score in an earlier epoch.

        Code that validates now and then leaves the score out of that report in between, and it still follows the
        epoch's training. Where no objective is named, every report counts as the score's.
        """
        if self.objective.metric is None:
            return True
        with_the_score = self.names_beside_the_checkpoint | {self.objective.metric}
        return self._reports == 1 and with_the_score <= self.usual_first_parts

    def is_repeated_by(self, report: Report) -> bool:
        """Tell whether the report has a name that this epoch has already, or is the very first.

        A report of nothing but a checkpoint repeats that. One of nothing at all can only mean that an epoch has passed.
        A step may stand in every report of an epoch, and so says nothing.
        """
        if not self._arrivals:
            return True
        if names := report.metrics.keys() - _STEPS:
            return not self._arrivals.keys().isdisjoint(names)
        return self.has_a_checkpoint or not report.has_a_checkpoint

    def add(self, report: Report) -> None:
        parts = [*report.metrics, _CHECKPOINT] if report.has_a_checkpoint else report.metrics
        self._arrivals = dict.fromkeys(parts, self._reports) | self._arrivals
        self._reports += 1
        self.sources.add(report.source)
        if report.has_a_checkpoint:
            self.names_beside_the_checkpoint = frozenset(report.metrics)
            if self.objective.metric and not self.names_beside_the_checkpoint <= self.usual_first_parts:
                # The last epoch says nothing about a report that it did not have, so the score may still follow.
                self.expected_after_the_checkpoint = self.expected_after_the_checkpoint | {self.objective.metric}

    def close(self) -> None:
        """Take note that the code has moved on, so that nothing more can come."""
        self._is_closed = True

    def next(self) -> "Epoch":
        """Return the next epoch, which expects the order of this one. Only an epoch with a score shows that order."""
        if self.objective.metric is None or not self.has_a_score:
            return Epoch(
                self.objective,
                self.expected_after_the_score,
                self.expected_after_the_checkpoint,
                self.usual_first_parts,
            )
        after_the_score = self._parts_after(self._arrivals[self.objective.metric])
        if not self.expected_after_the_score <= self._arrivals.keys():
            # Parts that come by turns must not keep every epoch open.
            after_the_score &= self.expected_after_the_score
        # If this epoch has no checkpoint, a later one may give it as early as with its first report.
        after_the_checkpoint = self._parts_after(self._arrivals.get(_CHECKPOINT, 0))
        first_parts = {part for part, report in self._arrivals.items() if report == 0}
        return Epoch(self.objective, after_the_score, after_the_checkpoint, first_parts)

    def _parts_after(self, report: int) -> set[str]:
        """Return the parts worth waiting for that came after the report with this number."""
        return {part for part in (*self.objective.ranked_metrics, _CHECKPOINT) if self._arrivals.get(part, 0) > report}
