"""How far one attempt has come. It records the reports that the adapters have placed, and tells when the trial is over.

The history is always that of one training. An earlier attempt's reports count only while this one repeats their scores.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tunekit.model.events import Event, Position, Reported, Rewound, Summarized, Warned
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import Report
from tunekit.protocol.plan import Rules
from tunekit.reports.epoch import Epoch
from tunekit.reports.mistakes import mistakes_in
from tunekit.watchdog.finding import Finding

_POINTS_OF_A_THINNED_METRIC = 1000

Advance = Literal["interval", "position", "none", "summary"]
"""What a report has completed. An interval ends at a score or at a whole epoch, and sets the watchdog's pace."""


class Placed(NamedTuple):
    """A report of the training's progress."""

    position: Position
    metrics: dict[str, float]
    others: dict[str, Any]
    """Its values that are not numbers."""
    source: str
    is_the_last: bool
    is_further: bool
    """Whether its objective counts beside the one that this position has already. Otherwise the first stands."""


class Progress:
    def __init__(self, rules: Rules, record: TrialRecord, emit: Callable[[Event], None], now: float) -> None:
        self.rules, self.record = rules, record
        self.position: Position = 0
        """The furthest that this attempt has done or restored."""
        self.began_at: Position = 0
        self.checked_in_at: Position = 0
        self.value: float | None = None
        """The objective as this attempt has reported it at this position."""
        self.epoch = Epoch.first(rules.objective, record)
        """What a loop of the code's own has given at this position. Any other loop says when its turn is over."""
        self.others: dict[str, Any] = {}
        """The values at this position that are not numbers."""
        self.sources: dict[Position, str] = {}
        """Where the objective came from at each position."""
        self.can_resume = False
        """Whether the code asks for checkpoints, so that a restart would not start over."""
        self.has_unchecked_progress = False
        """Whether it has moved or reported since it last asked to go on."""
        self.has_news = False
        """Whether it has recorded anything that the driver has not been asked about."""
        self.score_may_follow = False
        """Whether the code may report other metrics at a position first, and only then its score."""
        self.has_an_unplaced_checkpoint = False
        """Whether the code has just given a checkpoint that is of no epoch, such as one from after its loop."""
        self.awaits_result = False
        """Whether the code ends only by returning its score, or by giving up."""
        self.misreading: Finding | None = None
        """This is set once the reports' positions cannot be right."""
        self.final_divergence: float | None = None
        """A score from after the loop that is not finite."""
        self._axis, self._send = rules.axis, emit
        self._is_done = False
        self._further_values = 0
        self._windows: dict[str, int] = {}
        self._interval_began = now
        self._last_scored: Position = 0
        """Up to here, the recorded scores are this training's."""
        self._overlap = record.position
        """Up to here, earlier attempts have reported."""

    @property
    def is_at_the_end(self) -> bool:
        return self.position >= self._axis.end and not self._is_done

    @property
    def is_at_a_boundary(self) -> bool:
        """Whether its use of memory can be compared with that of the time before."""
        return self._axis.is_whole_epoch(self.position) if self._axis.unit == "epoch" else self.value is not None

    @property
    def intervals_left(self) -> float:
        interval = 1 if self._axis.unit == "epoch" else self.position / max(len(self.record.scores), 1)
        return (self._axis.end - self.position) / interval

    @property
    def diverged(self) -> float | None:
        """The objective, if it is not finite and the grace is over."""
        is_past_the_grace = self.position > self.rules.watchdog.nan_grace and not self.awaits_result
        return self.value if is_past_the_grace and self.value is not None and not math.isfinite(self.value) else None

    @property
    def is_complete(self) -> bool:
        """Whether the code has said that it is done, or has reached its length and given its score there."""
        return self._is_done or self.has_reached(self._axis.end)

    def has_reached(self, position: Position) -> bool:
        """Tell whether the attempt is past this position, or is at it and cannot be about to give its score there."""
        if self.position != position:
            return self.position > position
        awaits_the_score = self.score_may_follow and self.value is None and self.rules.objective.metric is not None
        return not awaits_the_score

    def resumed(self, position: Position) -> None:
        """Go on from the checkpoint that the code has restored at this position, or from the start at 0.

        A score that has come before this was a baseline, but has been taken for an epoch's, so the trial is refused.
        """
        if self.sources:
            self.refuse("a score before its loop was counted as a part of the training", "add step=0 to that report")
        self.resumed_by_itself(position)
        self.can_resume, self.value = True, None
        self.score_may_follow = False  # The restored epoch is whole, and the code will not report it again.

    def resumed_by_itself(self, position: Position) -> None:
        """Take note that the attempt goes on from this position, whoever has restored it."""
        self.position = self.began_at = self._last_scored = position

    def arrive(self, position: Position) -> None:
        """Move on to the position that the attempt has trained to, if further, and clear the last one's values."""
        if position > self.position:
            self._move_to(position)

    def go_back(self, position: Position) -> None:
        """Drop what lies beyond this position, as reports that were taken for epochs have turned out to be none."""
        self._rewind(position)
        self._move_to(position)
        self.value = self.record.score_at(position)

    def finish(self) -> None:
        """Take note that the training is complete, whatever its position."""
        self._is_done = self.has_unchecked_progress = True

    def take_a_baseline(self, metrics: dict[str, float]) -> None:
        """Record metrics from before the training at position 0.

        This is done only while the trial has not trained, so that the baseline of a restart does not replace the first.
        """
        record = self.record
        known = record.history[0].metrics if 0 in record.history else {}
        added = {name: value for name, value in metrics.items() if name not in known}
        if added and not record.position:
            self._emit(Reported(record.id, record.attempts, 0, added))

    def take(self, report: Placed, now: float) -> Advance:
        """Record a report of the training's progress, and return what it has completed."""
        is_new = report.position > self.position
        self.arrive(report.position)
        self.others |= report.others
        value = self.rules.objective.value(report.metrics)
        is_the_score = value is not None and self.value is None
        self._drop_another_trainings_reports(value if is_the_score else None)
        if is_the_score:
            self.value, self._further_values, self.sources[self.position] = value, 0, report.source
        elif value is not None and report.is_further:
            self.add_a_further_value(value)
        ends_an_interval = self._ends_an_interval(is_new, is_the_score)
        seconds = round(now - self._interval_began, 4) if ends_an_interval else 0.0
        self.add_metrics(report.metrics, report.others, seconds)
        if report.is_the_last:
            self.finish()
        if ends_an_interval:
            self._interval_began = now
            return "interval"
        return "position" if is_new else "none"

    def add_to_the_epoch(self, report: Report) -> None:
        """Take note of the parts that a loop of the code's own has given at this position."""
        self.epoch.add(report)
        self.has_an_unplaced_checkpoint = False
        self.has_unchecked_progress |= report.has_a_checkpoint

    def add_metrics(self, metrics: dict[str, float], others: dict[str, Any], seconds: float = 0.0) -> None:
        """Record them at the present position, where the first value of each name stands.

        Nothing is added while a restart repeats what an earlier attempt has recorded, or once the reports have been
        refused.
        """
        record, position = self.record, self.position
        if position < record.position or self.misreading:
            return
        added = self._thinned(metrics)
        if first := record.history.get(position):
            added = {name: value for name, value in added.items() if name not in first.metrics}
            if not added:
                return
            seconds = 0.0 if first.seconds else seconds
        elif metrics and not added and not self._axis.is_whole_epoch(position):
            return  # All of it was thinned out.
        self._emit(Reported(record.id, record.attempts, position, added, seconds))
        self.has_unchecked_progress = True
        for kind, message in mistakes_in(metrics, others, record, self.rules):
            self.warn_once(kind, message)

    def add_a_further_value(self, value: float) -> None:
        """Record one more value of the objective at this position, unless an earlier attempt has done so.

        One that is not finite takes the place of `value` instead, so that it shows as divergence.
        """
        record = self.record
        self._further_values += 1
        is_open = self.position == record.position and record.score_at(self.position) is not None
        if not math.isfinite(value):
            self.value = value
        elif is_open and self._further_values > len(record.history[self.position].further):
            self._emit(Reported(record.id, record.attempts, self.position, {}, further=(value,)))

    def take_a_summary(self, metrics: dict[str, float], source: str) -> None:
        self._emit(Summarized(self.record.id, metrics))
        self.check_final_value(metrics, source)

    def check_final_value(self, metrics: dict[str, float], source: str) -> None:
        """Warn of a value of the objective from after the loop that is not the score, as it may be meant as that."""
        objective, score = self.rules.objective, self.record.score
        value = objective.value(metrics)
        if value is not None and score is not None and not math.isclose(value, score, rel_tol=1e-6):
            message = f"{objective.metric} is {value:.6g} after the loop ({source}), but the score is {score:.6g}"
            fix = "set `score: last` to use the final value"
            self.warn_once("final_value", f"{message}, the {objective.rule} of its reports; {fix}")

    def make_the_first_report_a_baseline(self) -> None:
        """Move each report back by one position, as the first has turned out to come before the training.

        A program's epoch 0 may be either, and only its later reports show which.
        """
        reports = [report for position, report in self.record.history.items() if 0 < position <= self.position]
        self._rewind(0)
        for report in reports:
            self._emit(replace(report, position=report.position - 1))
        self.position -= 1
        self.sources = {position - 1: source for position, source in self.sources.items()}

    def drop_later_reports(self) -> None:
        """Call this when the training has ended. What an earlier attempt reported beyond that end is not its own."""
        if self.record.position > self.position and (self.position or self.can_resume):
            self._rewind(self.position)

    def refuse(self, problem: str, fix: str) -> None:
        """Stop the search, and drop the trial's reports, as its score would be wrong."""
        self.misreading = Finding(
            "bad_report", problem, _as_a_sentence(fix), action="stop_search", ends_search="misread"
        )
        self._rewind(0)

    def start_over(self, problem: str, fix: str) -> None:
        """End the attempt and train from the start, as the code does not go on from where its checkpoint was filed.

        The code would do so again, so no later restart of this trial uses a checkpoint either. A member of a population
        has its state from other configs, and so cannot start over. It is refused instead.
        """
        if self.rules.interval:
            self.refuse(problem, fix)
        else:
            self.misreading = Finding("bad_report", problem, _as_a_sentence(fix), need="unbroken_training")

    def warn_once(self, kind: str, message: str) -> None:
        if not any(warning.kind == kind for warning in self.record.warnings):
            self._emit(Warned(self.record.id, kind, message))

    def _move_to(self, position: Position) -> None:
        self.epoch.close()
        self.position, self.value, self.others, self.epoch = position, None, {}, self.epoch.next()
        self.has_unchecked_progress = True

    def _emit(self, event: Event) -> None:
        self.has_news = True
        self._send(event)

    def _ends_an_interval(self, is_new: bool, is_the_score: bool) -> bool:
        """Tell whether this report completes an epoch or gives a score, whose timing sets the watchdog's pace."""
        if self._axis.is_whole_epoch(self.position):
            return is_new
        return is_the_score or self.rules.objective.metric is None

    def _drop_another_trainings_reports(self, score: float | None) -> None:
        """Rewind the history to where this attempt's scores first differ from an earlier attempt's.

        From there on, the recorded scores are of a training whose state is lost, so none of them may win.
        """
        if self._last_scored >= self._overlap:
            return
        has_started_over = not self.began_at and (self.can_resume or not self.record.restart_points)
        if has_started_over:
            self._rewind(0)
        elif score is not None:
            if (differs_at := self._first_difference(score)) is not None:
                known = [*self.record.history, *(saved.position for saved in self.record.checkpoints)]
                self._rewind(max((at for at in known if at < differs_at), default=0))
            self._last_scored = self.position

    def _first_difference(self, score: float) -> Position | None:
        """Return from where this attempt's scores differ from the recorded ones, or `None` while they agree.

        They agree if the only recorded score since this attempt's last one is this same score at this same position.
        """
        record, position = self.record, self.position
        recorded = [
            (each.position, each.value) for each in record.scores if self._last_scored < each.position <= position
        ]
        if recorded:
            first_position, _ = recorded[0]
            return None if recorded == [(position, score)] else first_position
        # The earlier attempt has no score here. That is a difference only if it came further without one.
        return position if position < record.position and math.isfinite(score) else None

    def _rewind(self, position: Position) -> None:
        self._overlap = 0
        self._emit(Rewound(self.record.id, position))

    def _thinned(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the metrics to record. Between scores and whole epochs, each is kept 1,000 times at most.

        Code that reports at every step would otherwise flood the journal. What is kept also keeps the code's own count.
        """
        objective, position = self.rules.objective.metric, self.position
        is_a_landmark = position == self._axis.end or self._axis.is_whole_epoch(position)
        if objective is None or objective in metrics or is_a_landmark:
            return metrics
        window = math.ceil(position * _POINTS_OF_A_THINNED_METRIC / self._axis.end)
        kept = {name: value for name, value in metrics.items() if self._windows.get(name) != window}
        self._windows |= dict.fromkeys(kept, window)
        if not kept:
            return {}
        return kept | {name: metrics[name] for name in ("epoch", "step") if name in metrics}


def _as_a_sentence(fix: str) -> str:
    return f"{fix[0].upper()}{fix[1:]}."
