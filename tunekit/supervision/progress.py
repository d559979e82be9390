"""The bookkeeping of one attempt: which report is which epoch, when to save, and when the trial is over."""

import math
from collections.abc import Callable
from typing import Any, Literal

from tunekit.spec.errors import nearest
from tunekit.spec.events import CheckpointSaved, Event, Reported, Warned
from tunekit.spec.units import parse_duration
from tunekit.store.folder import SearchFolder
from tunekit.store.records import TrialRecord
from tunekit.supervision.plan import Rules
from tunekit.training.protocol import AskToSave, Report, Saved

# With `every: auto`, saving is costly once it takes longer than this, and over a tenth of the time.
_CHEAP_SAVE_SECONDS = 0.5
_SAVING_SHARE = 0.1
_EPOCHS_OF_A_FLAT_CURVE = 5


class Progress:
    def __init__(self, rules: Rules, record: TrialRecord, emit: Callable[[Event], None], now: float) -> None:
        self.epoch = 0
        """The last epoch that this attempt has done or restored."""
        self.began_at = 0
        self.saved_epoch = 0
        self.can_resume = False
        """Whether the code asks for checkpoints, so that a restart would not start over."""
        self.unsettled = False
        """Something was recorded, and the trial has not yet asked to go on."""
        self.others: dict[str, Any] = {}
        self._rules = rules
        self._record = record
        self._emit = emit
        self._value: float | None = None
        self._own_counter: tuple[float, float] | None = None
        self._epoch_began = self._last_saved = self._save_began = now
        self._save_cost = 0.0
        self._done = False

    def resumed(self, epoch: int) -> None:
        self.can_resume = True
        self.epoch = self.began_at = self.saved_epoch = epoch

    def count(self, report: Report, now: float) -> bool:
        """Record a report. False for a repeat, of which only names that are new to the epoch are kept."""
        is_new = self._advances(report)
        if is_new and self.epoch >= self._rules.epochs:
            return False
        seconds = 0.0
        if is_new:
            self.epoch += 1
            seconds, self._epoch_began = round(now - self._epoch_began, 4), now
            self._value, self.others = None, {}
        self.others |= report.others
        value = self._rules.objective.value(report.metrics)
        if self._value is None:
            self._value = value
        elif value is not None and report.epoch is not None:
            self.warn_once("second_report", "it reported the objective twice in one epoch; the first value stands")
        first = self._record.history.get(self.epoch)
        added = {name: number for name, number in report.metrics.items() if not first or name not in first.metrics}
        if added or not first:
            self._emit(Reported(self._record.id, self._record.attempts, self.epoch, added, 0.0 if first else seconds))
            self._check_names(report)
            self._check_movement()
        self._done |= report.done
        self.unsettled |= is_new or bool(added) or report.done
        return is_new

    @property
    def diverged(self) -> float | None:
        """The objective, if it is not finite and the grace is over."""
        past_grace = self.epoch > self._rules.watchdog.nan_grace
        return self._value if self._value is not None and not math.isfinite(self._value) and past_grace else None

    def outcome(self) -> Literal["completed", "pruned"] | None:
        record, patience = self._record, self._rules.patience
        if self._done or self.epoch >= self._rules.epochs:
            return "completed"
        if record.pruned_at is not None and self.epoch >= record.pruned_at:
            return "pruned"
        is_scored = self.epoch == record.epochs and record.score_at(self.epoch) is not None
        if patience and is_scored and self.epoch - (record.best_epoch or 0) >= patience:
            return "completed"
        return None

    def should_save(self, question: AskToSave, now: float, last_chance: bool) -> bool:
        if not (question.possible and self.unsettled and self._rules.checkpoints):
            return False
        self._save_began = now
        every, since = self._rules.checkpoints.every, now - self._last_saved
        if question.offered or last_chance:
            return True
        if isinstance(every, int):
            return self.epoch % every == 0
        if every is not None:
            return since >= parse_duration(every)
        is_cheap = self._save_cost <= max(_CHEAP_SAVE_SECONDS, _SAVING_SHARE * since)
        return is_cheap or self.epoch == self._record.best_epoch

    def saved(self, saved: Saved, folder: SearchFolder, now: float) -> None:
        self._save_cost, self._last_saved, self.saved_epoch = (
            now - self._save_began + saved.draft_seconds,
            now,
            self.epoch,
        )
        path = folder.as_recorded(saved.folder)
        scored = saved.score is not None and saved.score == self._record.score_at(self.epoch)
        self._emit(CheckpointSaved(self._record.id, self.epoch, path, saved.size, round(self._save_cost, 4), scored))

    def warn_once(self, kind: str, message: str) -> None:
        if not any(warning.kind == kind for warning in self._record.warnings):
            self._emit(Warned(self._record.id, kind, message))

    def _advances(self, report: Report) -> bool:
        if report.epoch is not None:
            return report.epoch > self.epoch
        if "epoch" not in report.metrics:
            return True
        before = self._own_counter
        if before is None and not self.epoch:
            self._follow_own_resume(report.metrics["epoch"])
        epoch, step = report.metrics["epoch"], report.metrics.get("step", -math.inf)
        if before and epoch <= before[0]:
            if step <= before[1]:
                return False
            message = "only `step` advanced between two reports, and each report uses up an epoch"
            self.warn_once("step_only", f"{message}; report once per epoch, or raise `epochs`")
            epoch = before[0]
        self._own_counter = (epoch, step)
        return True

    def _follow_own_resume(self, own_epoch: float) -> None:
        """Code that resumed from files of its own shows it by its counter."""
        earlier = (
            report for report in self._record.history.values() if report.metrics.get("epoch", math.inf) < own_epoch
        )
        self.epoch = self.began_at = max((report.epoch for report in earlier), default=0)

    def _check_movement(self) -> None:
        if self.epoch == min(_EPOCHS_OF_A_FLAT_CURVE, self._rules.epochs) > 2:
            scores = [
                score for epoch in range(1, self.epoch + 1) if (score := self._record.score_at(epoch)) is not None
            ]
            if len(scores) > 2 and len(set(scores)) == 1:
                message = f"{self._rules.objective.metric} has been {scores[0]:.6g} in every epoch"
                self.warn_once("flat", f"{message}; check that the optimizer steps, and holds this model's parameters")

    def _check_names(self, report: Report) -> None:
        metric = self._rules.objective.metric
        if report.others and self._rules.warns_of_text:
            names = ", ".join(list(report.others)[:5])
            self.warn_once("not_a_number", f"only numbers are recorded, so these are left out: {names}")
        if metric and self.epoch == 1 and metric not in report.metrics:
            near = nearest(metric, report.metrics)
            if near and abs(len(near) - len(metric)) <= 1:
                self.warn_once("misspelt", f"it reported `{near}`, but the objective is `{metric}`")
