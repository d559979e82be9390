"""How far one attempt has come: which reports are recorded and where, and when the trial is over."""

import math
from collections.abc import Callable
from typing import Any, Literal

from tunekit.spec.axis import ends_an_interval
from tunekit.spec.errors import nearest
from tunekit.spec.events import CheckpointSaved, Event, Position, Reported, Rewound, Summarized, Warned
from tunekit.store.records import LearnedTimings
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.counter import OwnCounter
from tunekit.supervision.findings import Finding
from tunekit.supervision.plan import Rules
from tunekit.supervision.saving import SavePolicy
from tunekit.training.protocol import AskToSave, Report, Saved

_SCORES_OF_A_FLAT_CURVE = 5
_POINTS_OF_A_THINNED_METRIC = 1000
_LONGEST_OVERRUN = 1.25
_MOST_FOLDS = 1000  # An Optuna objective that reports more than this many lengths goes stale.
_FOR_FOLDS = "if these are folds, set `score: mean` or `score: last`"

Advance = Literal["interval", "position", "none"]
"""What a report has completed. An interval ends at a score or at a whole epoch, and sets the watchdog's pace."""


class Progress:
    def __init__(
        self,
        rules: Rules,
        record: TrialRecord,
        emit: Callable[[Event], None],
        now: float,
        learned: Callable[[], LearnedTimings] = LearnedTimings,
    ) -> None:
        self.misreading: Finding | None = None
        """Set once the reports' positions cannot be right."""
        self.position: Position = 0
        """The furthest that this attempt has done or restored."""
        self.began_at: Position = 0
        self.checked_in_at: Position = 0
        self.can_resume = False
        """Whether the code asks for checkpoints, so that a restart would not start over."""
        self.has_unchecked_progress = False
        """Whether it has moved or reported since it last asked to go on."""
        self.others: dict[str, Any] = {}
        """The values at this position that are not numbers."""
        self.sources: dict[Position, str] = {}
        """Of the objective at each position."""
        self.saves = SavePolicy(rules.checkpoints, rules.axis, now)
        self.rules = rules
        self.has_news = False
        """Whether it has recorded anything that the driver has not been asked about."""
        self._axis, self._record, self._send, self._learned = rules.axis, record, emit, learned
        self._counter = OwnCounter(rules.axis, record, self.warn_once, self._refuse)
        self._value: float | None = None
        """The objective as this attempt has reported it at this position."""
        self._last_source: str | None = None
        self._training_sources: set[str] = set()
        self._names: set[str] = set()
        """Those that this attempt has reported at this position."""
        self.final_divergence: float | None = None
        """A score from after the loop that is not finite."""
        self._windows: dict[str, int] = {}
        self._interval_began = self._save_began = now
        self._is_done = self._saves_final = False
        self._held_refusal: tuple[str, str] | None = None
        """For values at one count of the code's own. If that never moves on, the trial is only stale."""
        self._told_to_pause_at: Position = math.inf
        self._reports_past_the_end = self._dropped_values = self._further = 0
        self.awaits_result = False
        """Whether it is an Optuna objective, which only ends by returning its score or by giving up."""
        self._last_scored: Position = 0
        """Up to here, the recorded scores are this training's."""
        self._overlap = record.position
        """Up to here, earlier attempts have reported."""

    @property
    def next_stop(self) -> Position:
        """Where a loop must check in, even if it reports nothing."""
        return (
            math.floor(self.position) + 1
            if self._axis.unit == "epoch"
            else min(self._axis.end, self.saves.next_position)
        )

    @property
    def is_at_the_end(self) -> bool:
        return self.position >= self._axis.end and not self._is_done

    @property
    def is_at_a_boundary(self) -> bool:
        """Where memory use can be compared with that of the time before."""
        return self._axis.is_whole_epoch(self.position) if self._axis.unit == "epoch" else self._value is not None

    @property
    def intervals_left(self) -> float:
        interval = 1 if self._axis.unit == "epoch" else self.position / max(len(self._record.scores), 1)
        return (self._axis.end - self.position) / interval

    def resumed(self, position: Position) -> None:
        if self.sources:
            self._refuse("a score before its loop was counted as a part of the training", "add step=0 to that report")
        self.can_resume = True
        self.position = self.began_at = self.saves.position = self._last_scored = position
        self._value = None

    def arrive(self, position: Position) -> None:
        """The attempt has trained up to here."""
        if position > self.position:
            self._refuse_if_held()
            self.position, self._value, self.others, self.has_unchecked_progress = position, None, {}, True
            self._names = set()

    def count(self, report: Report, now: float) -> Advance:
        value, self.awaits_result = self.rules.objective.value(report.metrics), report.is_optunas
        position = None if report.is_optunas and value is None else self._place(report)
        if report.is_optunas and (position is None or position > self._axis.end):
            self._reports_past_the_end += 1
            return "position" if self._reports_past_the_end < _MOST_FOLDS * self._axis.end else "none"
        if value is not None and (position != self.position or self._value is None):
            self._last_source = report.origin or report.source
        has_gone_back = any(warning.kind == "restarted_count" for warning in self._record.warnings)
        if position is None or (has_gone_back and position == self.position and self._value is not None):
            self._drop(report, "restarted_count", "its count has gone back", _FOR_FOLDS)
            return "none"
        if position > self._axis.end:
            self._drop_past_the_end(report)
            self._is_done = self.has_unchecked_progress = True
            return "none"
        if position == 0:
            self._record_baseline(report)
            return "position"
        is_new = position > self.position
        self.arrive(position)
        self.others |= report.others
        self._names.update(report.metrics)
        self._training_sources.add(report.origin or report.source)
        self._is_done |= report.done
        is_first_value = value is not None and self._value is None
        self._drop_another_trainings_reports(value if is_first_value else None)
        if is_first_value:
            self._value, self._further, self.sources[position] = value, 0, report.source
        elif value is not None and self._takes_further_values(report):
            self._record_further_value(value)
        elif value is not None and value != self._value:
            fix = f"report once per {self._axis.unit}, or " + self._way_to_count_more(report)
            self._drop(report, "second_report", f"it is a second value in one {self._axis.unit}", fix)
        ends_interval = is_new if self._axis.is_whole_epoch(position) else is_first_value or self._is_unscored_result
        self._record_report(report, round(now - self._interval_began, 4) if ends_interval else 0.0)
        self._interval_began = now if ends_interval else self._interval_began
        self.has_unchecked_progress |= report.done
        return "interval" if ends_interval else "position" if is_new else "none"

    def reveals_a_baseline(self, report: Report) -> bool:
        """Whether it shows that the first report, which was taken for an epoch's, came before the training."""
        return False

    def ended(self, is_by_itself: bool, now: float) -> None:
        """No more reports will come."""
        if is_by_itself:
            self._refuse_if_held()

    def drop_later_reports(self) -> None:
        """For a training that has ended: what an earlier attempt reported beyond that end is not its own."""
        if self._record.position > self.position and (self.position or self.can_resume):
            self._rewind(self.position)

    def is_after_the_loop(self, report: Report) -> bool:
        """Whether a value that the code has returned sums up its reports, instead of being one more."""
        is_one_more = self._axis.unit == "epoch" and self.rules.objective.rule == "best"
        return report.is_returned and not is_one_more and bool(self._record.scores)

    def summarize(self, report: Report) -> None:
        objective = self.rules.objective
        value = objective.value(report.metrics)
        if objective.rule == "last" and value is not None and not math.isfinite(value) and not report.is_optunas:
            self.final_divergence = value
            return
        self._emit(Summarized(self._record.id, report.metrics))
        self.check_final_value(report)

    def check_final_value(self, report: Report) -> None:
        """A value of the objective from after the loop is probably meant to be the score."""
        objective, score = self.rules.objective, self._record.score
        value = objective.value(report.metrics)
        if value is not None and score is not None and not math.isclose(value, score, rel_tol=1e-6):
            message = (
                f"{objective.metric} is {value:.6g} after the loop ({report.source}), but the score is {score:.6g}"
            )
            fix = "set `score: last` to use the final value"
            self.warn_once("final_value", f"{message}, the {objective.rule} of its reports; {fix}")

    def goes_past_the_end(self, report: Report) -> bool:
        """For a report of code that was left to finish its own loop: whether it has in fact trained on."""
        is_from_elsewhere = (report.origin or report.source) not in self._training_sources
        if report.is_returned or (is_from_elsewhere and not self._counter.is_counted(report.metrics)):
            self.summarize(report)
            return False
        value, is_at_the_end = self.rules.objective.value(report.metrics), self._counter.is_unchanged(report.metrics)
        is_counted = self._counter.is_counted(report.metrics)
        if value is None and (is_at_the_end if is_counted else not self._begins_an_epoch(report)):
            self._names.update(report.metrics)
            self._record_report(report, 0.0)
            return False
        if value is not None and is_at_the_end and self._takes_further_values(report):
            self._record_further_value(value)
            return False
        if report.origin or self._counter.has_restarted(report.metrics):  # A function may simply loop for ever.
            self._drop_past_the_end(report)
        self._reports_past_the_end += 1
        if report.origin and self._reports_past_the_end == 1:
            return False  # A program that counts from 0 to the end itself is about to save.
        return self.rules.objective.rule != "last" or not self._counter.has_restarted(report.metrics)

    @property
    def diverged(self) -> float | None:
        """The objective, if it is not finite and the grace is over."""
        past_grace = self.position > self.rules.watchdog.nan_grace and not self.awaits_result
        return self._value if self._value is not None and not math.isfinite(self._value) and past_grace else None

    @property
    def is_pruned(self) -> bool:
        pruned_at = self._record.pruned_at
        return (pruned_at is not None and self.position >= pruned_at) or (self.awaits_result and self._lacks_patience)

    @property
    def _lacks_patience(self) -> bool:
        record, patience = self._record, self.rules.patience
        is_at_latest_score = record.scores and record.scores[-1].position == self.position
        return bool(patience and is_at_latest_score and record.since_the_peak >= patience)

    def outcome(self) -> Literal["completed", "pruned"] | None:
        if self.awaits_result:
            return None
        # Code with a loop of its own may report its training loss first, and then the last score.
        awaits_score = self._counter.has_placed and self._value is None and self.rules.objective.metric
        if self._is_done or (self.position >= self._axis.end and not awaits_score):
            return "completed"
        return "pruned" if self.is_pruned else "completed" if self._lacks_patience else None

    @property
    def _ends_an_interval(self) -> bool:
        """Whether its population selects on this score."""
        before, last = [0, 0, *(score.position for score in self._record.scores[-2:])][-2:]
        return bool(
            self.rules.interval and last == self.position and ends_an_interval(before, last, self.rules.interval)
        )

    def lacks_checkpoints_for_pbt(self) -> bool:
        """At each verdict. A pause may wait one more interval for a state that can be saved."""
        interval = self.rules.interval
        if not (interval and self._record.is_pausing):
            return False
        self._told_to_pause_at = min(self._told_to_pause_at, self.position)
        is_overdue = self.saves.position < self.position > self._told_to_pause_at + interval
        return is_overdue or not self.can_resume

    def should_save(self, question: AskToSave, now: float, last_chance: bool, is_saving: bool = False) -> bool:
        if not (question.possible and self.has_unchecked_progress and self.rules.checkpoints):
            return False
        self._save_began = now
        is_best = self._value is not None and self._gives_the_score()
        is_optional = is_saving and self.rules.checkpoints.every is None  # It would wait for the one in flight.
        if question.only_for_the_score and not is_best:
            return False
        if (
            question.offered
            or last_chance
            or self._ends_an_interval
            or (self.saves.is_due(self.position, now, self._value is not None) and not is_optional)
        ):
            return True
        if is_best and self.saves.takes_most_of_the_time(now):
            fix = "evaluate less often, or set `checkpoints.every`"
            self.warn_once("slow_saving", f"saving each new best takes most of its time; {fix}")
        return is_best and self.rules.checkpoints.every is None

    def should_save_final(self, now: float) -> bool:
        """If the score from after the loop is the last report's, so is the state."""
        self._save_began, record = now, self._record
        self._saves_final = bool(record.best_position) and record.own_score != record.score_at(
            record.best_position or 0
        )
        return self._saves_final

    def saved(self, saved: Saved, path: str, now: float) -> CheckpointSaved:
        """Returns the event, which may be recorded only once the checkpoint is sealed."""
        record, position, seconds = self._record, self.position, now - self._save_began + saved.draft_seconds
        if self._saves_final:
            return CheckpointSaved(
                record.id, record.best_position or 0, path, saved.size, round(seconds, 4), True, False
            )
        self.saves.saved(position if saved.resumable else None, seconds, now)
        scored = saved.score is not None and saved.score == record.score_at(position)
        self.has_news = True
        return CheckpointSaved(
            record.id, position, path, saved.size, round(seconds, 4), scored, saved.resumable, saved.extendable
        )

    def warn_once(self, kind: str, message: str) -> None:
        if not any(warning.kind == kind for warning in self._record.warnings):
            self._emit(Warned(self._record.id, kind, message))

    def _emit(self, event: Event) -> None:
        self.has_news = True
        self._send(event)

    def _place(self, report: Report) -> Position | None:
        if report.position is not None:
            return report.position if report.position >= self.position or report.position == 0 else None
        if not self.position and not self._counter.is_in_use:
            self.position = self.began_at = self._last_scored = self._counter.resumed_at(report.metrics)
        position, end = (
            self._counter.place(report.metrics, self.position, self._begins_an_epoch(report)),
            self._axis.end,
        )
        ends_a_rollout = self._axis.unit == "step" and self.position < end < (position or 0) <= end * _LONGEST_OVERRUN
        return end if ends_a_rollout else position

    def _begins_an_epoch(self, report: Report) -> bool:
        """For a report without a count."""
        is_the_first = not self._names
        return (
            is_the_first or self._is_unscored_result or not report.metrics or not self._names.isdisjoint(report.metrics)
        )

    @property
    def _is_unscored_result(self) -> bool:
        """In a user's own Tuner that names no objective, any report may be what its scheduler wants."""
        return self.rules.objective.metric is None

    def _record_baseline(self, report: Report) -> None:
        record = self._record
        known = record.history[0].metrics if 0 in record.history else {}
        if not record.position and (added := {k: v for k, v in report.metrics.items() if k not in known}):
            self._emit(Reported(record.id, record.attempts, 0, added))

    def _drop_another_trainings_reports(self, value: float | None) -> None:
        """An earlier attempt's reports count only while this one, from a checkpoint, repeats their scores."""
        record, position = self._record, self.position
        if self._last_scored >= self._overlap:
            return
        if not self.began_at and (self.can_resume or not record.restart_points):
            self._rewind(0)
        elif value is not None:
            recorded = [each[:2] for each in record.scores if self._last_scored < each.position <= position]
            is_new = not recorded and (position >= record.position or not math.isfinite(value))
            if not is_new and recorded != [(position, value)]:
                known = [*record.history, *(saved.position for saved in record.checkpoints)]
                differs_at = recorded[0][0] if recorded else position
                self._rewind(max((at for at in known if at < differs_at), default=0))
            self._last_scored = position

    def _rewind(self, position: Position) -> None:
        self._overlap = 0
        self._emit(Rewound(self._record.id, position))

    def _record_report(self, report: Report, seconds: float) -> None:
        """The first values at a position stand."""
        record, position = self._record, self.position
        first = record.history.get(position)
        if position < record.position or self.misreading:
            return
        added = {name: value for name, value in self._thinned(report).items() if not first or name not in first.metrics}
        if added or (not first and (self._axis.is_whole_epoch(position) or not report.metrics)):
            seconds = 0.0 if first and first.seconds else seconds
            self._emit(Reported(record.id, record.attempts, position, added, seconds))
            self.has_unchecked_progress = True
            self._check_names(report)
            self._check_movement()

    def _takes_further_values(self, report: Report) -> bool:
        """All count in a mean, and the last one under `last`.

        Under `best`, so do those from one place in the code at one step of its own count, as of parallel episodes.
        """
        is_an_episode = self._axis.unit == "step" and report.position is None and self._counter.is_in_use
        is_alike = (report.origin or report.source) == self._last_source
        return not report.is_returned and (self.rules.objective.rule != "best" or (is_an_episode and is_alike))

    def _record_further_value(self, value: float) -> None:
        """An earlier attempt may have recorded it."""
        record, self._further = self._record, self._further + 1
        is_open = self.position == record.position and record.score_at(self.position) is not None
        if not math.isfinite(value):
            self._value = value
        elif is_open and self._further > len(record.history[self.position].further):
            self._emit(Reported(record.id, record.attempts, self.position, {}, further=(value,)))

    def _thinned(self, report: Report) -> dict[str, float]:
        """Between scores and whole epochs, a metric is kept once in each thousandth of the axis."""
        metric, position = self.rules.objective.metric, self.position
        if (
            metric is None
            or metric in report.metrics
            or position == self._axis.end
            or self._axis.is_whole_epoch(position)
        ):
            return report.metrics
        window = math.ceil(position * _POINTS_OF_A_THINNED_METRIC / self._axis.end)
        kept = {name: value for name, value in report.metrics.items() if self._windows.get(name) != window}
        self._windows |= dict.fromkeys(kept, window)
        return kept and kept | {name: report.metrics[name] for name in ("epoch", "step") if name in report.metrics}

    def _gives_the_score(self) -> bool:
        """Whether the score at this position is the trial's, unless a later one replaces it."""
        record = self._record
        if self.rules.objective.rule == "best" or self.position != record.best_position:
            return self.position == record.best_position
        before = record.scores[-2].position if record.scores[1:] else 0
        return 2 * self.position - before > self._axis.end  # At this pace, no later one will come.

    def _way_to_count_more(self, report: Report) -> str:
        if report.position is None:
            return f"let the reported `{self._axis.unit}` advance, or set `score: recent` if these are episodes"
        if self._axis.unit == "step":
            return "give the second value another name"
        return "count in `steps`, or give each evaluation its place, like trial.report(..., epoch=2.5)"

    def _drop_past_the_end(self, report: Report) -> None:
        reason, fix = f"it is past the end, {self._axis.name(self._axis.end)}", f"raise `{self._axis.key}`"
        if self._counter.has_restarted(report.metrics) and self.rules.objective.rule != "last":
            self._drop(report, "later_fold", reason, f"{fix} to the length of all folds together; {_FOR_FOLDS}")
        else:
            self._drop(report, "past_the_end", reason, fix)

    def _drop(self, report: Report, kind: str, reason: str, fix: str) -> None:
        """A value of the objective has no place. That ends the search once it surely bears on the score."""
        if (value := self.rules.objective.value(report.metrics)) is None or self.awaits_result:
            return
        where = f" ({report.source})" if report.source else ""
        dropped = f"{self.rules.objective.metric} {value:.6g}{where}"
        if math.isfinite(value) and not any(
            math.isclose(each.value, value, rel_tol=1e-6) for each in self._record.scores
        ):
            self._dropped_values += self._weight_of_dropping(report, kind)
        if self._dropped_values < 2:
            self.warn_once(kind, f"{dropped} is ignored, as {reason}; {fix}")
        elif kind == "second_report" and report.position is None and self._counter.is_in_use:
            self._held_refusal = self._held_refusal or (f"{dropped} has no place, as {reason}", fix)
        else:
            self._refuse(f"{dropped} has no place, as {reason}", fix)

    def _refuse_if_held(self) -> None:
        if self._held_refusal and not self.misreading:
            self._refuse(*self._held_refusal)

    def _weight_of_dropping(self, report: Report, kind: str) -> int:
        """Outside a loop of tunekit's, one stray value may be a final test's. What is past the end is not asked for."""
        return 0 if kind == "past_the_end" else 2 if kind == "later_fold" or report.position is not None else 1

    def _refuse(self, problem: str, fix: str) -> None:
        fix = f"{fix[0].upper()}{fix[1:]}."
        self.misreading = Finding("bad_report", problem, fix, action="stop_search", ends_search="misread")
        self._rewind(0)

    def _check_movement(self) -> None:
        scores = self._record.scores
        is_time = len(scores) == _SCORES_OF_A_FLAT_CURVE or (self.position == self._axis.end and len(scores) > 2)
        if is_time and all(score.value == scores[0].value for score in scores):
            every = "epoch" if self._axis.unit == "epoch" else "report"
            message = f"{self.rules.objective.metric} has been {scores[0].value:.6g} in every {every}"
            self.warn_once("flat", f"{message}; check that the optimizer steps, and holds this model's parameters")

    def _check_names(self, report: Report) -> None:
        metric = self.rules.objective.metric
        if report.others and self.rules.warns_of_text:
            names = ", ".join(list(report.others)[:5])
            self.warn_once("not_a_number", f"only numbers are recorded, so these are left out: {names}")
        if metric and self._record.epochs == 1 and metric not in report.metrics:
            near = nearest(metric, report.metrics)
            if near and abs(len(near) - len(metric)) <= 1:
                self.warn_once("misspelt", f"it reported `{near}`, but the objective is `{metric}`")
