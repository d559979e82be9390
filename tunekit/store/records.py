"""What is known of a search and its trials: the journal's events, folded."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from tunekit.spec import events
from tunekit.spec.axis import Axis, as_position
from tunekit.spec.events import (
    Cause,
    CheckpointSaved,
    Draws,
    Event,
    Incident,
    Phase,
    Position,
    Reported,
    State,
    Status,
    Unit,
    Warned,
)
from tunekit.spec.objective import Objective
from tunekit.spec.optuna_objective import widened
from tunekit.spec.secrets import secrets_in

# Ticks are written far more often, so a longer gap is a suspended machine.
_LONGEST_CHARGED_GAP = 60.0
JOURNAL_LOSS, JOURNAL_FLAW = "journal_loss", "journal_flaw"
"""Kinds of the warnings that a reader adds for a damaged journal. With a flaw, nothing is lost."""


class Score(NamedTuple):
    """A finite value of the objective, from a report that is no baseline."""

    position: Position
    value: float
    standing: float
    """The trial's score if it ended here."""
    current: float
    """What a scheduler compares here: the value, or under `score: mean` the mean so far."""


@dataclass
class TrialRecord:
    id: int
    objective: Objective
    config: dict[str, Any] = field(default_factory=dict)
    draws: Draws = field(default_factory=dict)
    seed: int = 0
    unit: Unit = "epoch"
    proposal: Draws = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    status: Status = "pending"
    cause: Cause | None = None
    attempts: int = 0
    retries_used: int = 0
    seconds: float = 0.0
    """Running time of all attempts."""
    spans: dict[int, tuple[float, float | None]] = field(default_factory=dict)
    """When each attempt began and ended."""
    history: dict[Position, Reported] = field(default_factory=dict)
    """By position, in order. In the driver, another thread adds to it as the trial runs: copy it before iterating."""
    position: Position = 0
    """The last in `history`."""
    epochs: int = 0
    """That report's whole `epoch`."""
    scores: list[Score] = field(default_factory=list)
    summary: dict[str, float] = field(default_factory=dict)
    score: float | None = None
    best_position: Position | None = None
    """Where the score was reached. Under `score: last` and `mean`, that of the last value."""
    warm_up: float | None = None
    """The seconds from its launch to its first score or whole epoch."""
    decided_at: Position = 0
    """The latest position that has a verdict."""
    pruned_at: Position | None = None
    checkpoints: list[CheckpointSaved] = field(default_factory=list)
    """Those not yet removed, oldest first."""
    incidents: list[Incident] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    code: dict[int, str | None] = field(default_factory=dict)
    """By attempt, the digest of the code that it ran, if that was recorded."""
    generation: int = 0
    """How often the trial was started over with its history cleared."""
    created: float = 0.0
    ended: float | None = None
    last_report: float | None = None
    _seconds_before_attempt: float = 0.0
    _last_heard: float = 0.0
    _peak: int = 0
    """The index of the best in `scores`."""
    _total: float = 0.0

    @property
    def is_final(self) -> bool:
        return self.status in ("completed", "pruned", "failed")

    @property
    def can_be_retried(self) -> bool:
        """It failed, or the work after its loop was cut short."""
        last = self.incidents[-1] if self.incidents and self.status == "completed" else None
        return self.status == "failed" or bool(last and (last.attempt, last.phase) == (self.attempts, "finishing"))

    @property
    def key(self) -> tuple[int, int]:
        """To a scheduler, a trial that was started over is another trial."""
        return self.id, self.generation

    @property
    def best_epoch(self) -> int | None:
        return None if self.best_position is None else self.epoch_at(self.best_position)

    @property
    def rank_key(self) -> tuple[bool, float, int]:
        """Lower is better. Under `score: last` and `mean`, a trial that ran to its end outranks any that did not."""
        return self.final_score is None, math.inf if self.score is None else self.objective.loss(self.score), self.id

    @property
    def final_score(self) -> float | None:
        """The score, unless training on could still make it worse."""
        return self.score if self.objective.rule == "best" or self.status == "completed" else None

    @property
    def since_the_peak(self) -> float:
        """What `patience` counts since the best value: epochs, or under `steps` scores."""
        if self.unit == "step":
            return len(self.scores) - 1 - self._peak
        return as_position(self.scores[-1].position - self.scores[self._peak].position)

    @property
    def best_checkpoint(self) -> CheckpointSaved | None:
        """The checkpoint at the score's position, if one was saved there."""
        saved = self.best_saved
        return saved if saved and saved.position == self.best_position else None

    @property
    def best_saved(self) -> CheckpointSaved | None:
        """Of the checkpoints that have a score, the best, or under `score: last` and `mean` the latest."""
        ranked = [
            (self.objective.loss(score) if self.objective.rule == "best" else -saved.position, saved.position, index)
            for index, saved in enumerate(self.checkpoints)
            if saved.scored and (score := self.score_at(saved.position)) is not None
        ]
        return self.checkpoints[min(ranked)[2]] if ranked else None

    @property
    def restart_points(self) -> list[CheckpointSaved]:
        """The checkpoints from which training can go on, oldest first."""
        return [saved for saved in self.checkpoints if saved.resumable]

    def score_at(self, position: Position) -> float | None:
        """A baseline has none."""
        report = self.history.get(position)
        return self.objective.score(report.metrics) if report and position else None

    def epoch_at(self, position: Position) -> int:
        """As a whole number: the epoch that the position is in, or under `steps` how many reports came up to it."""
        if self.unit == "epoch":
            return math.ceil(position)
        if report := self.history.get(position):
            return report.epoch
        return next((report.epoch for at, report in reversed(self.history.items()) if at < position), 0)

    def apply(self, event: Event) -> None:
        match event:
            case Reported():
                self._report(event)
            case events.Suggested():  # Replaced, not changed, as another thread may be reading them.
                self.draws, self.config = self.draws | {event.name: event.draw}, self.config | {event.name: event.value}
            case events.UserAttrSet():
                self.user_attrs[event.name] = event.value
            case events.Decided():
                self.decided_at, self.pruned_at = event.position, event.position if event.verdict == "stop" else None
            case CheckpointSaved():
                self.checkpoints.append(event)
            case events.CheckpointRemoved():
                self.checkpoints = [saved for saved in self.checkpoints if saved.path != event.path]
            case events.AttemptStarted():
                self.status, self.attempts, self.ended = "running", event.attempt, None
                self._seconds_before_attempt = self.seconds
                self._end_span(event.attempt - 1, self._last_heard)
                self.spans[event.attempt] = (event.time, None)
            case events.AttemptEnded():
                self.seconds = self._seconds_before_attempt + event.seconds
                self._end_span(event.attempt, event.time)
            case events.Summarized():
                self.summary |= event.metrics
                if self.objective.rule == "last" and (value := self.objective.score(event.metrics)) is not None:
                    self.score, self.best_position = value, self.best_position or self.position
            case Incident():
                self.incidents.append(event)
                self.retries_used += event.action == "retry"
                self.cause = event.cause if event.action == "fail" else self.cause
            case Warned():
                self.warnings.append(event)
            case events.TrialEnded():
                self.status, self.cause, self.ended = event.status, event.cause, event.time
            case events.TrialReopened():
                self.status, self.cause, self.retries_used, self.seconds = "pending", None, 0, 0.0
                if event.from_scratch:
                    self.history, self.scores, self.summary, self.checkpoints = {}, [], {}, []
                    self.score = self.best_position = self.pruned_at = self.warm_up = None
                    self.position = self.decided_at = self._total = self.epochs = self._peak = 0
                    self.generation += 1
        self._last_heard = event.time

    def _end_span(self, attempt: int, time: float) -> None:
        if attempt in self.spans and self.spans[attempt][1] is None:
            self.spans[attempt] = (self.spans[attempt][0], time)

    def _report(self, event: Reported) -> None:
        position, had_a_score = event.position, False
        if first := self.history.get(position):
            had_a_score = self.score_at(position) is not None
            self.history[position] = replace(
                first, metrics=event.metrics | first.metrics, seconds=first.seconds + event.seconds
            )
        else:
            self.history[position] = event
            self.position, self.epochs = position, event.epoch
        self.seconds += event.seconds
        self.warm_up = self.warm_up or event.seconds or None
        self.last_report = event.time
        if not had_a_score and (value := self.score_at(position)) is not None:
            self._add_score(position, value)

    def _add_score(self, position: Position, value: float) -> None:
        scores, rule, loss = self.scores, self.objective.rule, self.objective.loss
        self._total += value
        if not scores or loss(value) < loss(scores[self._peak].value):
            self._peak = len(scores)
        if rule != "best" or self._peak == len(scores):
            self.score, self.best_position = self._total / (len(scores) + 1) if rule == "mean" else value, position
        assert self.score is not None
        scores.append(Score(position, value, self.score, self.score if rule == "mean" else value))


@dataclass
class Norms:
    """What the trials of a search have taught the watchdog."""

    longest: dict[Phase, float] = field(default_factory=dict)
    """The longest that any trial has needed for each phase."""
    pauses: dict[tuple[str, bool], float] = field(default_factory=dict)
    """The longest healthy silence, by its line and by whether it showed signs of life."""
    fatal_hangs: set[str] = field(default_factory=set)
    """The lines at which trials have failed as hung, since the last start or resume."""

    def copy(self) -> "Norms":
        return Norms(dict(self.longest), dict(self.pauses), set(self.fatal_hangs))

    def learn(self, event: Event, trial: TrialRecord) -> None:
        match event:
            case Reported() if trial.warm_up:
                _keep_longest(self.longest, {"first_epoch": trial.warm_up})
            case CheckpointSaved():
                _keep_longest(self.longest, {"checkpoint": event.seconds})
            case events.AttemptEnded():
                _keep_longest(self.longest, event.phases)
            case events.Paused():
                _keep_longest(self.pauses, {(line, event.is_active): event.seconds for line in event.locations})
            case Incident(cause="hung", action="fail"):
                self.fatal_hangs.add(event.location)


def _keep_longest(longest: dict[Any, float], spans: dict[Any, float]) -> None:
    longest |= {key: max(seconds, longest.get(key, 0.0)) for key, seconds in spans.items()}


@dataclass
class SearchRecord:
    uid: str = ""
    format: int = 0
    experiment: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    objective: Objective = field(default_factory=Objective)
    state: State = "interrupted"
    reason: str = ""
    message: str = ""
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    warnings: list[Warned] = field(default_factory=list)
    spent: float = 0.0
    """Running time over all resumes."""
    norms: Norms = field(default_factory=Norms)
    suggested: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The space that an Optuna objective has defined so far."""
    created: float = 0.0
    updated: float = 0.0
    lines: int = 0
    next_trial: int = 0
    """The number for a new trial. Those of trials that a damaged journal has lost are not used again."""
    secrets: set[str] = field(default_factory=set)
    """The values of params that are named like secrets."""
    cache: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For views, of what is slow to work out."""
    _starts: list[tuple[float, float]] = field(default_factory=list)
    """When each start or resume was, and the time spent before it."""

    @property
    def name(self) -> str:
        return str(self.experiment.get("name", ""))

    @property
    def axis(self) -> Axis:
        return Axis.of(self.experiment)

    @property
    def searched(self) -> dict[str, dict[str, Any]]:
        """Each hyperparameter's range, by its dotted name."""
        return {**self.experiment.get("space", {}).get("searched", {}), **self.suggested}

    @property
    def damage(self) -> list[Warned]:
        return [warning for warning in self.warnings if warning.kind in (JOURNAL_LOSS, JOURNAL_FLAW)]

    @property
    def has_lost_lines(self) -> bool:
        return any(warning.kind == JOURNAL_LOSS for warning in self.warnings)

    def ranking(self) -> list[TrialRecord]:
        """Trials that have a score and did not fail, best first."""
        scored = (trial for trial in self.trials.values() if trial.score is not None and trial.status != "failed")
        return sorted(scored, key=lambda trial: trial.rank_key)

    @property
    def best(self) -> TrialRecord | None:
        return next(iter(self.ranking()), None)

    def running_time(self, moment: float) -> float:
        """The time that had been spent by this moment, without the breaks."""
        start, spent = next((start for start in reversed(self._starts) if start[0] <= moment), (moment, 0.0))
        return spent + moment - start

    def apply(self, event: Event) -> None:
        match event:
            case events.SearchCreated():
                self.uid, self.format, self.created = event.uid, event.format, self.created or event.time
            case events.SearchStarted():
                self.interrupt_trials()
                self.experiment, self.versions = event.experiment, event.versions
                self.objective = Objective.of(event.experiment)
                self.state, self.reason, self.message, self.updated = "running", "", "", event.time
                self._starts.append((event.time, self.spent))
                self._adopt_storage_options()
                self.norms.fatal_hangs.clear()
            case events.SearchEnded():
                self.state, self.reason, self.message = event.state, event.reason, event.message
                self.spent = self.spent if event.spent is None else event.spent
                self.interrupt_trials()
            case events.TrialCreated():
                self.next_trial = max(self.next_trial, event.trial + 1)
                self.secrets.update(secrets_in(event.config))
                self.trials[event.trial] = TrialRecord(
                    event.trial,
                    self.objective,
                    event.config,
                    event.draws,
                    event.seed,
                    self.axis.unit,
                    event.proposal,
                    created=event.time,
                )
            case Warned(trial=None):
                self.warnings.append(event)
            case events.Tick():
                pass
            case _:
                assert event.trial is not None
                self.trials[event.trial].apply(event)
                self.norms.learn(event, self.trials[event.trial])
                if isinstance(event, events.Suggested):
                    self.suggested = self.suggested | {event.name: widened(self.suggested.get(event.name), event.form)}
                elif isinstance(event, events.AttemptStarted):
                    self.trials[event.trial].code[event.attempt] = self.experiment.get("source", {}).get("snapshot")
        if self.state == "running":
            self.spent += min(max(event.time - self.updated, 0.0), _LONGEST_CHARGED_GAP)
        self.updated = event.time
        self.lines += 1

    def _adopt_storage_options(self) -> None:
        """After an edit of the endpoint or region in `storage`, earlier checkpoints are reached the new way too."""
        base, mark, options = (self.experiment.get("storage") or "").partition("?")
        for trial in self.trials.values() if "://" in base else ():
            for saved in trial.checkpoints:
                if saved.path.startswith(base):
                    saved.path = saved.path.partition("?")[0] + mark + options

    def interrupt_trials(self) -> None:
        for trial in self.trials.values():
            if trial.status in ("pending", "running"):
                trial.status, trial.ended = "interrupted", self.updated

    def note_driver_death(self) -> None:
        """The journal says running, but nobody holds the folder."""
        self.state, self.reason = "interrupted", "driver_died"
        self.message = "the driver is dead: it was killed before it could end the search"
        self.interrupt_trials()


class Journal(Protocol):
    """Where decisions are written. `record` has an event once `append` returns, unless the disk has failed."""

    record: SearchRecord

    def append(self, event: Event) -> None: ...
