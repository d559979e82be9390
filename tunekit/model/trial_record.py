"""What is known of one trial. A record starts empty, and `apply` folds each of the trial's events into it.

The driver, each supervisor and every view hold their own record of a trial. They agree, as they apply the same events.
"""

import copy
import math
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from tunekit.basics.values import as_literal, from_literal
from tunekit.model import events
from tunekit.model.attempt_log import AttemptLog
from tunekit.model.curve import Curve, Score
from tunekit.model.events import (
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
from tunekit.model.objective import Objective
from tunekit.model.origin import Kind, Origin


@dataclass
class TrialRecord:
    # What it is to train. These come from `TrialCreated`, which explains them.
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
    origin: Origin = field(default_factory=Origin)
    created: float = 0.0

    # What it has produced.
    curve: Curve = field(init=False)
    attempt_log: AttemptLog = field(default_factory=AttemptLog)
    checkpoints: list[CheckpointSaved] = field(default_factory=list)
    """Those that have not been removed, oldest first."""
    incidents: list[Incident] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    repeats: list["TrialRecord"] = field(default_factory=list)
    """The trials that run its config on other seeds, and count towards its score."""

    # How it stands.
    status: Status = "pending"
    cause: Cause | None = None
    ended: float | None = None
    has_completed: bool = False
    """This stays true while a completed trial is retried for the work after its loop."""
    is_forbidden: bool = False
    """Whether a rule in `require` excludes its config."""
    is_told_to_stop: bool = False
    decided_at: Position = 0
    """The latest position at which the scheduler has judged it."""
    pruned_at: Position | None = None
    is_pausing: bool = False
    """Whether it is to wait at its next checkpoint."""

    # What a restart or a fork must know.
    rewinds: int = 0
    """How often a restart has gone back and another way, so that any later reports stopped counting."""
    has_stale_files: bool = False
    """Whether its files are those of a training that no longer counts."""
    has_unsaved_state: bool = False
    """Whether its loop carries something from turn to turn that its checkpoints lack."""
    depends_on_length: bool | None = None
    """Whether a longer training might have gone differently so far. It is `None` until a checkpoint tells."""

    def __post_init__(self) -> None:
        self.curve = Curve(self.objective)

    @property
    def history(self) -> dict[Position, Reported]:
        return self.curve.history

    @property
    def position(self) -> Position:
        return self.curve.position

    @property
    def scores(self) -> list[Score]:
        return self.curve.scores

    @property
    def summary(self) -> dict[str, float]:
        return self.curve.summary

    @property
    def best_position(self) -> Position | None:
        return self.curve.score_position

    @property
    def attempts(self) -> int:
        return self.attempt_log.count

    @property
    def seconds(self) -> float:
        return self.attempt_log.seconds

    @property
    def parent(self) -> int | None:
        return self.origin.parent

    @property
    def start(self) -> Position:
        return self.origin.start

    @property
    def lineage(self) -> int:
        """The id of the trial for which its config was chosen. It is the same for all that train that config."""
        first = self.origin.first_with_this_config
        return self.id if first is None else first

    @property
    def is_repeat(self) -> bool:
        """Whether it runs another trial's config on another seed. It is in no ranking or rung, nor among `trials`."""
        return self.origin.kind in (Kind.REPEAT, Kind.CONFIRMATION)

    @property
    def exact_config(self) -> dict[str, Any]:
        """The config with the types that JSON loses, such as tuples, as far as they were recorded."""
        return dict(from_literal(self.literal)) if self.literal else copy.deepcopy(self.config)

    @property
    def score(self) -> float | None:
        """Its own score, or under `repeats` the mean over the seeds that it has had."""
        if self.repeats and self.curve.score is not None:
            return fmean(self.repeat_scores)
        return self.curve.score

    @property
    def repeat_scores(self) -> list[float]:
        """Its own score, and those of its completed repeats."""
        trainings = [self, *(repeat for repeat in self.repeats if repeat.status == "completed")]
        return [each.curve.score for each in trainings if each.curve.score is not None]

    @property
    def final_score(self) -> float | None:
        """The score, unless training on could still make it worse, or the trial breaks a constraint."""
        can_get_worse = self.objective.rule != "best" and self.status != "completed"
        return None if can_get_worse or self.violation else self.score

    @property
    def has_a_partial_score(self) -> bool:
        """Whether its score is a mean over only its first reports, such as two folds of five."""
        return self.objective.rule == "mean" and self.score is not None and not self.has_completed

    @property
    def settled_score(self) -> float | None:
        """The final score, once the trial has had all its repeats."""
        return self.final_score if len(self.repeat_scores) >= self.objective.repeats else None

    @property
    def violation(self) -> float:
        """How far it is outside the constraints, relative to their bounds. That is infinite if a metric is missing."""
        excesses = self._excesses()
        if self.is_forbidden or None in excesses:
            return math.inf
        return sum(filter(None, excesses))

    @property
    def is_infeasible(self) -> bool:
        """Whether it is known to break a constraint. Until it is complete, a missing metric may still come."""
        return bool(self.violation) if self.status == "completed" else any(self._excesses())

    @property
    def other_losses(self) -> list[float] | None:
        """The metrics of the `tradeoff`, turned so that lower is better. It is `None` unless the trial has them all."""
        losses = []
        for name, mode in self.objective.tradeoff:
            if (value := self.metric(name)) is None:
                return None
            losses.append(value if mode == "min" else -value)
        return losses

    @property
    def is_final(self) -> bool:
        return self.status in ("completed", "pruned", "failed")

    @property
    def can_be_retried(self) -> bool:
        """Whether it has failed, or the work after its loop was cut short."""
        if self.status == "completed" and (incident := self.incident_of_the_last_attempt):
            return incident.phase == "finishing"
        return self.status == "failed"

    @property
    def is_failure_of_the_code(self) -> bool:
        """Divergence and running out of memory are faults of a config, and `hardware` is one of the machine."""
        return self.status == "failed" and self.cause not in ("diverged", "oom", "hardware")

    @property
    def incident_of_the_last_attempt(self) -> Incident | None:
        if self.incidents and self.incidents[-1].attempt == self.attempts:
            return self.incidents[-1]
        return None

    def has_needed(self, need: events.Need) -> bool:
        return any(incident.need == need for incident in self.incidents)

    @property
    def decision(self) -> Decision:
        """The scheduler's decision that holds now."""
        if self.pruned_at is not None:
            return Decision.PRUNE
        return Decision.PAUSE if self.is_pausing else Decision.GO

    @property
    def may_begin_with_a_baseline(self) -> bool:
        """Whether its first report has no count but epoch 0, so that it may have come before any training."""
        first = self.history.get(1)
        return bool(first and not first.metrics.get("epoch") and "step" not in first.metrics)

    @property
    def epochs(self) -> int:
        return self.epoch_at(self.position)

    @property
    def best_epoch(self) -> int | None:
        return None if self.best_position is None else self.epoch_at(self.best_position)

    def epoch_at(self, position: Position) -> int:
        """Return the epoch that the position is in, or under `steps` how many reports came up to it."""
        return math.ceil(position) if self.unit == "epoch" else self.curve.reports_up_to(position)

    def score_at(self, position: Position) -> float | None:
        return self.curve.score_at(position)

    def metric(self, name: str) -> float | None:
        """Return the value that goes with the score. While that may still come, an older one does not stand for it."""
        has_ended_at_a_whole_epoch = self.has_completed or (self.status == "pruned" and self.pruned_at is not None)
        if self.curve.awaits(name) and not has_ended_at_a_whole_epoch:
            return None
        return self.curve.metric(name)

    @property
    def restart_points(self) -> list[CheckpointSaved]:
        """The checkpoints from which training can go on, oldest first."""
        return [saved for saved in self.checkpoints if saved.resumable]

    @property
    def best_checkpoint(self) -> CheckpointSaved | None:
        """The checkpoint that holds the state behind the score, if one was saved."""
        saved = self.best_saved()
        return saved if saved and saved.position == self.best_position else None

    def best_saved(self, until: Position = math.inf) -> CheckpointSaved | None:
        """Return the checkpoint that would give the score, if only those up to this position had been reached."""
        if self.objective.rule == "best":
            return self.best_saved_by_value(until)
        # At one position, a checkpoint from after the loop is listed last, and has the final score's state.
        return max(reversed(self._scored_checkpoints(until)), key=lambda saved: saved.position, default=None)

    def best_saved_by_value(self, until: Position = math.inf) -> CheckpointSaved | None:
        """Return the checkpoint with the best value of the objective. Of equal ones, the earliest is taken."""

        def loss_and_position(saved: CheckpointSaved) -> tuple[float, Position]:
            values = [self.score_at(saved.position), *self.history[saved.position].further]
            return min(self.objective.loss(value) for value in values if value is not None), saved.position

        return min(self._scored_checkpoints(until), key=loss_and_position, default=None)

    def inherit(self, parent: "TrialRecord") -> None:
        """Take the parent's reports and checkpoints up to the start. The two are one training up to there."""
        self.curve = parent.curve.up_to(self.start)
        self.checkpoints = [
            replace(saved, trial=self.id) for saved in parent.checkpoints if saved.position <= self.start
        ]
        self.depends_on_length = parent.depends_on_length
        self.attempt_log.code[0] = parent.attempt_log.last_code

    def apply(self, event: Event) -> None:
        match event:
            case Reported():
                self.curve.add_report(event)
                self.attempt_log.seconds += event.seconds
                self.attempt_log.last_report = event.time
            case events.Summarized():
                self.curve.add_summary(event.metrics)
                self.attempt_log.summary |= event.metrics
            case events.Suggested():
                self._add_a_suggestion(event)
            case events.UserAttrSet():
                self.user_attrs[event.name] = event.value
            case events.Measured():
                self.attempt_log.gpu_memory = event.gpu_memory
            case events.StopRequested():
                self.is_told_to_stop = True
            case events.Decided():
                self.decided_at = event.position
                self.pruned_at = event.position if event.verdict == Decision.PRUNE else None
                self.is_pausing = event.verdict == Decision.PAUSE
            case CheckpointSaved():
                self.checkpoints.append(event)
                if event.resumable:
                    self.depends_on_length = self.depends_on_length or not event.extendable
            case events.CheckpointRemoved():
                self.checkpoints = [saved for saved in self.checkpoints if saved.path != event.path]
            case events.UnsavedStateFound():
                self.has_unsaved_state = True
            case events.AttemptStarted():
                self.status, self.ended, self.has_stale_files = "running", None, False
                self.attempt_log.start(event)
            case events.AttemptEnded():
                self.attempt_log.end(event)
            case Incident():
                self._add_an_incident(event)
            case Warned():
                self.warnings.append(event)
            case events.TrialEnded():
                self.status, self.cause, self.ended = event.status, event.cause, event.time
                if self.is_final:
                    self.has_completed = event.status == "completed"
            case events.TrialReopened():
                self._reopen(event.from_scratch)
            case events.Rewound():
                self._rewind(event.position)
        self.attempt_log.last_heard = event.time

    def _excesses(self) -> list[float | None]:
        """Return how far each constraint is exceeded, relative to its bound, or `None` where the metric is missing."""
        return [_excess(self.metric(name), low, high) for name, low, high in self.objective.constraints]

    def _scored_checkpoints(self, until: Position) -> list[CheckpointSaved]:
        in_range = (saved for saved in self.checkpoints if saved.position <= until)
        return [saved for saved in in_range if saved.scored and self.score_at(saved.position) is not None]

    def _add_a_suggestion(self, event: events.Suggested) -> None:
        """The dicts are replaced and not changed, as another thread may be reading them."""
        exact = from_literal(event.literal) if event.literal else event.value
        self.literal = as_literal(self.exact_config | {event.name: exact})
        self.draws = self.draws | {event.name: event.draw}
        self.config = self.config | {event.name: event.value}

    def _add_an_incident(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if incident.action == "retry":
            self.attempt_log.retries_used += 1
        elif incident.action == "fail":
            self.cause = incident.cause

    def _reopen(self, from_scratch: bool) -> None:
        self.status, self.cause, self.is_told_to_stop = "pending", None, False
        self.attempt_log.retries_used, self.attempt_log.seconds = 0, 0.0
        if from_scratch:
            self.curve, self.attempt_log.summary = Curve(self.objective), {}
            self.has_completed, self.has_stale_files, self.depends_on_length = False, True, None
            self.pruned_at, self.is_pausing = None, False
            self._rewind(0)

    def _rewind(self, position: Position) -> None:
        """Forget what came after this position, as a restart has gone another way from there."""
        curve = self.curve.up_to(position)
        curve.summary = dict(self.attempt_log.summary)
        self.curve = curve
        self.checkpoints = [saved for saved in self.checkpoints if saved.position <= position]
        self.origin = replace(self.origin, start=min(self.start, position))
        if position < self.decided_at:
            self.decided_at, self.is_pausing = position, False
        self.rewinds += 1


def _excess(value: float | None, low: float | None, high: float | None) -> float | None:
    if value is None:
        return None
    if low is not None and value < low:
        return (low - value) / (abs(low) or 1)
    if high is not None and value > high:
        return (value - high) / (abs(high) or 1)
    return 0.0
