"""What is known of one trial: its events, folded."""

import bisect
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from tunekit.spec import events
from tunekit.spec.axis import as_position
from tunekit.spec.events import (
    Cause,
    CheckpointSaved,
    Decision,
    Draws,
    Event,
    Incident,
    Position,
    Reported,
    Status,
    Unit,
    Warned,
)
from tunekit.spec.objective import Objective
from tunekit.spec.values import as_literal, from_literal
from tunekit.store.running_mean import RunningMean


class Score(NamedTuple):
    """A finite value of the objective, from a report that is no baseline."""

    position: Position
    value: float
    standing: float
    """The trial's score if it ended here."""
    current: float
    """What a scheduler compares here: the value, or under `score: mean` and `recent` the score so far."""


@dataclass
class TrialRecord:
    id: int
    objective: Objective
    config: dict[str, Any] = field(default_factory=dict)
    draws: Draws = field(default_factory=dict)
    seed: int = 0
    unit: Unit = "epoch"
    proposal: Draws = field(default_factory=dict)
    fixed: list[str] = field(default_factory=list)
    literal: str | None = ""
    length: int = 0
    parent: int | None = None
    ancestor: int | None = None
    """The trial for which its config was chosen, if it is a fork."""
    start: Position = 0
    inherited: list[tuple[Position, int]] = field(default_factory=list)
    """Its parent's ancestry at the fork. The parent may start over later."""
    confirms: int | None = None
    """The trial that it repeats. A repeat is in no ranking, rung or budget."""
    repeat: int = 0
    is_raced: bool = False
    repeats: list["TrialRecord"] = field(default_factory=list)
    """Those that count towards its score."""
    replaces: int | None = None
    has_completed: bool = False
    """Still so while it is retried for the work after its loop."""
    is_told_to_stop: bool = False
    has_stale_files: bool = False
    """Whether its files are those of a training that no longer counts."""
    is_forbidden: bool = False
    """Whether a rule in `require` excludes its config."""
    depends_on_length: bool | None = None
    """Whether a longer training might have gone differently so far. `None` until a checkpoint tells."""
    user_attrs: dict[str, Any] = field(default_factory=dict)
    status: Status = "pending"
    cause: Cause | None = None
    attempts: int = 0
    retries_used: int = 0
    seconds: float = 0.0
    """Running time of all attempts."""
    import_seconds: float = 0.0
    """The part of that which went into imports that `import_once` could have spared."""
    spans: dict[int, tuple[float, float | None]] = field(default_factory=dict)
    """When each attempt began and ended."""
    history: dict[Position, Reported] = field(default_factory=dict)
    """By position, in order. In the driver, another thread adds to it as the trial runs: copy it before iterating."""
    position: Position = 0
    """The last in `history`."""
    scores: list[Score] = field(default_factory=list)
    summary: dict[str, float] = field(default_factory=dict)
    own_score: float | None = None
    """Of this one training."""
    best_position: Position | None = None
    """Where the score was reached. Under any rule but `best`, that of the last value."""
    warm_up: float | None = None
    """The seconds from its launch to its first score or whole epoch."""
    decided_at: Position = 0
    """The latest position that has a verdict."""
    pruned_at: Position | None = None
    is_pausing: bool = False
    """Whether it is to wait at its next checkpoint."""
    checkpoints: list[CheckpointSaved] = field(default_factory=list)
    """Those not yet removed, oldest first."""
    incidents: list[Incident] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    code: dict[int, str | None] = field(default_factory=dict)
    """By attempt, the digest of the code that it ran, if that was recorded."""
    command: list[str] = field(default_factory=list)
    """A program's words in its latest attempt."""
    gpu_memory: int | None = None
    """The most that its latest attempt has held, if that is known."""
    generation: int = 0
    """How often reports of it have stopped counting."""
    created: float = 0.0
    ended: float | None = None
    last_report: float | None = None
    _seconds_before_attempt: float = 0.0
    _last_heard: float = 0.0
    _peak: int = 0
    """The index of the best in `scores`."""
    _mean: RunningMean = field(default_factory=RunningMean, compare=False)
    _positions: list[Position] = field(default_factory=list)
    """Those in `history`, without a baseline's."""
    _summary_of_attempt: dict[str, float] = field(default_factory=dict)

    @property
    def score(self) -> float | None:
        return fmean(self.repeat_scores) if self.repeats and self.own_score is not None else self.own_score

    @property
    def repeat_scores(self) -> list[float]:
        """Its own, and those of its completed repeats."""
        scores = [self.own_score, *(each.own_score for each in self.repeats if each.status == "completed")]
        return [score for score in scores if score is not None]

    @property
    def settled_score(self) -> float | None:
        """The final score, once it has had all its repeats."""
        return self.final_score if len(self.repeat_scores) >= self.objective.repeats else None

    @property
    def is_final(self) -> bool:
        return self.status in ("completed", "pruned", "failed")

    @property
    def can_be_retried(self) -> bool:
        """It failed, or the work after its loop was cut short."""
        last = self.incidents[-1] if self.incidents and self.status == "completed" else None
        return self.status == "failed" or bool(last and (last.attempt, last.phase) == (self.attempts, "finishing"))

    @property
    def is_failure_of_the_code(self) -> bool:
        """Divergence and running out of memory say something about a config, not about the code."""
        return self.status == "failed" and self.cause not in ("diverged", "oom")

    @property
    def has_unsaved_state(self) -> bool:
        """Whether its loop carries something from turn to turn that its checkpoints lack."""
        return any(warning.kind == events.UNSAVED_STATE for warning in self.warnings)

    @property
    def has_missed_a_gpu(self) -> bool:
        return any("needs_gpu" in incident.evidence for incident in self.incidents)

    @property
    def needs_a_whole_gpu(self) -> bool:
        return any("needs_whole_gpu" in incident.evidence for incident in self.incidents)

    @property
    def lineage(self) -> int:
        """The same for a trial and all its forks."""
        return self.id if self.ancestor is None else self.ancestor

    @property
    def exact_config(self) -> dict[str, Any]:
        """With its types, unless `literal` is `None`."""
        return dict(from_literal(self.literal)) if self.literal else copy.deepcopy(self.config)

    @property
    def last_code(self) -> str | None:
        return self.code.get(self.attempts)

    @property
    def decision(self) -> Decision:
        return "stop" if self.pruned_at is not None else "pause" if self.is_pausing else "go"

    @property
    def epochs(self) -> int:
        return self.epoch_at(self.position)

    @property
    def best_epoch(self) -> int | None:
        return None if self.best_position is None else self.epoch_at(self.best_position)

    @property
    def violation(self) -> float:
        """How far it is outside the constraints, relative to their bounds. Infinite if a metric has not come."""
        if self.is_forbidden:
            return math.inf
        return sum(math.inf if excess is None else excess for excess in self._excesses())

    @property
    def is_infeasible(self) -> bool:
        """Whether it is known to break a constraint. Until it is complete, a metric may still come."""
        return bool(self.violation) if self.status == "completed" else any(self._excesses())

    @property
    def other_losses(self) -> list[float] | None:
        """Of the `tradeoff`'s metrics. `None` unless it has them all."""
        found = [(self.metric(name), mode) for name, mode in self.objective.tradeoff]
        losses = [value if mode == "min" else -value for value, mode in found if value is not None]
        return losses if len(losses) == len(found) else None

    def metric(self, name: str) -> float | None:
        """The value that goes with the score: from after the loop, at the score's position, or else the latest."""
        at_the_score = self.history.get(self.best_position or -1)
        value = self.summary.get(name, at_the_score.metrics.get(name) if at_the_score else None)
        if value is None:
            value = next((r.metrics[name] for r in reversed(list(self.history.values())) if name in r.metrics), None)
        return value if value is not None and math.isfinite(value) else None

    def _excesses(self) -> Iterator[float | None]:
        for name, low, high in self.objective.constraints:
            if (value := self.metric(name)) is None:
                yield None
            else:
                bound = low if low is not None and value < low else high if high is not None and value > high else value
                yield abs(value - bound) / (abs(bound) or 1)

    @property
    def may_begin_with_a_baseline(self) -> bool:
        """Whether its first report has no count but epoch 0, so that it may have come before any training."""
        first = self.history.get(1)
        return bool(first and not first.metrics.get("epoch") and "step" not in first.metrics)

    @property
    def final_score(self) -> float | None:
        """The score, unless training on could still make it worse, or it breaks a constraint."""
        is_whole = self.objective.rule == "best" or self.status == "completed"
        return self.score if is_whole and not self.violation else None

    @property
    def since_the_peak(self) -> float:
        """What `patience` counts since the best value: epochs, or under `steps` scores."""
        if self.unit == "step":
            return len(self.scores) - 1 - self._peak
        return as_position(self.scores[-1].position - self.scores[self._peak].position)

    @property
    def best_checkpoint(self) -> CheckpointSaved | None:
        """The checkpoint at the score's position, if one was saved there."""
        saved = self.best_saved()
        return saved if saved and saved.position == self.best_position else None

    def best_saved(self, until: Position = math.inf, by_value: bool = False) -> CheckpointSaved | None:
        """Of the checkpoints that have a score, the best, or under the other rules the latest."""
        by_value |= self.objective.rule == "best"
        ranked = [
            (
                self.objective.loss(self._best_value(saved.position, score)) if by_value else -saved.position,
                saved.position,
                index if by_value else -index,  # One from after the loop comes later.
            )
            for index, saved in enumerate(self.checkpoints)
            if saved.scored and saved.position <= until and (score := self.score_at(saved.position)) is not None
        ]
        return self.checkpoints[abs(min(ranked)[2])] if ranked else None

    def _best_value(self, position: Position, first: float) -> float:
        return min((first, *self.history[position].further), key=self.objective.loss)

    @property
    def restart_points(self) -> list[CheckpointSaved]:
        """The checkpoints from which training can go on, oldest first."""
        return [saved for saved in self.checkpoints if saved.resumable]

    def score_at(self, position: Position) -> float | None:
        """A baseline has none."""
        report = self.history.get(position)
        score = self.objective.score(report.metrics) if report and position else None
        return report.further[-1] if report and report.further and self.objective.rule == "last" else score

    def epoch_at(self, position: Position) -> int:
        """As a whole number: the epoch that the position is in, or under `steps` how many reports came up to it."""
        return math.ceil(position) if self.unit == "epoch" else bisect.bisect(self._positions, position)

    def inherit(self, parent: "TrialRecord") -> None:
        """A fork that goes on from a checkpoint is one training with its parent up to there."""
        self.history = parent.history
        self.checkpoints = [replace(saved, trial=self.id) for saved in parent.checkpoints]
        self.depends_on_length, self.code[0] = parent.depends_on_length, parent.last_code
        self._rewind(self.start)

    def apply(self, event: Event) -> None:
        match event:
            case Reported():
                self._add_report(event)
                self.seconds, self.last_report = self.seconds + event.seconds, event.time
            case events.Suggested():  # Replaced, not changed, as another thread may be reading them.
                value = from_literal(event.literal) if event.literal else event.value
                self.literal = as_literal(self.exact_config | {event.name: value})
                self.draws, self.config = self.draws | {event.name: event.draw}, self.config | {event.name: event.value}
            case events.Measured():
                self.gpu_memory = event.gpu_memory
            case events.StopRequested():
                self.is_told_to_stop = True
            case events.UserAttrSet():
                self.user_attrs[event.name] = event.value
            case events.Decided():
                self.decided_at, self.pruned_at = event.position, event.position if event.verdict == "stop" else None
                self.is_pausing = event.verdict == "pause"
            case CheckpointSaved():
                self.checkpoints.append(event)
                if event.resumable:
                    self.depends_on_length = self.depends_on_length or not event.extendable
            case events.CheckpointRemoved():
                self.checkpoints = [saved for saved in self.checkpoints if saved.path != event.path]
            case events.AttemptStarted():
                self.status, self.attempts, self.ended = "running", event.attempt, None
                self._seconds_before_attempt, self._summary_of_attempt = self.seconds, {}
                self.has_stale_files, self.command = False, event.command
                self._end_span(event.attempt - 1, self._last_heard)
                self.spans[event.attempt] = (event.time, None)
            case events.AttemptEnded():
                self.seconds = self._seconds_before_attempt + event.seconds
                self.import_seconds += event.import_seconds
                self._end_span(event.attempt, event.time)
            case events.Summarized():
                self.summary |= event.metrics
                self._summary_of_attempt |= event.metrics
                value = self.objective.value(event.metrics)
                if self.objective.rule == "last" and value is not None and not math.isnan(value):
                    self.own_score, self.best_position = value, self.best_position or self.position
            case Incident():
                self.incidents.append(event)
                self.retries_used += event.action == "retry"
                self.cause = event.cause if event.action == "fail" else self.cause
            case Warned():
                self.warnings.append(event)
            case events.TrialEnded():
                self.status, self.cause, self.ended = event.status, event.cause, event.time
                self.has_completed = event.status == "completed" or (self.has_completed and not self.is_final)
            case events.TrialReopened():
                self.status, self.cause, self.retries_used, self.seconds = "pending", None, 0, 0.0
                self.is_told_to_stop = False
                if event.from_scratch:
                    self.history, self._summary_of_attempt = {}, {}
                    self.has_completed, self.has_stale_files = False, True
                    self.pruned_at, self.depends_on_length, self.is_pausing = None, None, False
                    self.apply(events.Rewound(self.id, 0))
            case events.Rewound():
                self._rewind(event.position)
                self.generation += 1
        self._last_heard = event.time

    def _rewind(self, position: Position) -> None:
        reports = [report for at, report in self.history.items() if at <= position]
        self.checkpoints = [saved for saved in self.checkpoints if saved.position <= position]
        self.history, self.scores, self._positions, self.summary = {}, [], [], dict(self._summary_of_attempt)
        self.own_score = self.best_position = self.warm_up = None
        self.position, self._peak, self._mean = 0, 0, RunningMean()
        self.is_pausing &= position >= self.decided_at
        self.start, self.decided_at = min(self.start, position), min(self.decided_at, position)
        for report in reports:
            self._add_report(report)

    def _end_span(self, attempt: int, time: float) -> None:
        if attempt in self.spans and self.spans[attempt][1] is None:
            self.spans[attempt] = (self.spans[attempt][0], time)

    def _add_report(self, event: Reported) -> None:
        position, had_a_score = event.position, False
        if first := self.history.get(position):
            had_a_score = self.score_at(position) is not None
            self.history[position] = replace(
                first,
                metrics=event.metrics | first.metrics,
                seconds=first.seconds + event.seconds,
                further=first.further + event.further,
            )
        else:
            self.history[position] = event
            self.position = position
            if position:
                self._positions.append(position)
        self.warm_up = self.warm_up or event.seconds or None
        if not had_a_score and position and (value := self.objective.score(event.metrics)) is not None:
            self._add_score(position, value)
        for value in event.further:
            self._add_score(position, value)

    def _add_score(self, position: Position, value: float) -> None:
        """A position has one entry in `scores`, however many values it has."""
        scores, objective = self.scores, self.objective
        peak = objective.loss(scores[self._peak].value) if scores else math.inf
        standing = self._mean.add(position, value, objective.rule == "recent") if objective.is_a_mean else value
        if scores and scores[-1].position == position:
            before = scores.pop().value
            value = min(value, before, key=objective.loss) if objective.rule == "best" else value
        if objective.loss(value) < peak:
            self._peak = len(scores)
        if objective.rule != "best" or self._peak == len(scores):
            self.own_score, self.best_position = standing if objective.is_a_mean else value, position
        assert self.own_score is not None
        scores.append(Score(position, value, self.own_score, self.own_score if objective.is_a_mean else value))
