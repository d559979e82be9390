"""What is known of a search: the journal's events, folded."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tunekit.spec import events
from tunekit.spec.axis import Axis
from tunekit.spec.events import (
    CheckpointSaved,
    Draws,
    Event,
    Incident,
    Phase,
    Position,
    Reported,
    State,
    Warned,
)
from tunekit.spec.objective import Objective
from tunekit.spec.optuna_objective import widened
from tunekit.spec.secrets import secrets_in
from tunekit.spec.values import value_at
from tunekit.store.trial_record import TrialRecord

# Ticks are written far more often, so a longer gap is a suspended machine.
_LONGEST_CHARGED_GAP = 60.0
JOURNAL_LOSS, JOURNAL_FLAW = "journal_loss", "journal_flaw"
"""Kinds of the warnings that a reader adds for a damaged journal. With a flaw, nothing is lost."""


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
            case Reported():
                if trial.warm_up and trial.warm_up > self.longest.get("first_epoch", 0.0):
                    self.longest["first_epoch"] = trial.warm_up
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
    queue: list[Draws] = field(default_factory=list)
    """Configs that were added by hand, and have no trial yet."""
    overrides: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """By dotted key: what the experiment had, and what `tunekit set` has made of it."""
    to_go_on: list[int] = field(default_factory=list)
    """The leaders that are still to be reopened, after the search was made longer."""
    confirmation: events.ConfirmationStarted | None = None
    """Until the search itself goes on."""
    confirmation_runs: list[TrialRecord] = field(default_factory=list)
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

    @property
    def own_trials(self) -> list[TrialRecord]:
        """Without the runs of a confirmation."""
        return [trial for trial in self.trials.values() if trial.confirms is None]

    @property
    def trials_used(self) -> int:
        return len(self.trials) - len(self.confirmation_runs)

    def ranking(self) -> list[TrialRecord]:
        """Trials that have a score and did not fail, best first. A confirmation puts its finalists in its own order."""
        scored = (trial for trial in self.own_trials if trial.score is not None and trial.status != "failed")
        places = {number: place for place, number in enumerate(self.confirmed())}
        return sorted(scored, key=lambda trial: (places.get(trial.id, math.inf), trial.rank_key))

    @property
    def best(self) -> TrialRecord | None:
        return next((trial for trial in self.ranking()[:1] if not trial.violation), None)

    def runs_of(self, finalist: int) -> dict[int, TrialRecord]:
        """By seed: its runs to the present end, for the present confirmation."""
        seeds, runs = self.confirmation.seeds if self.confirmation else [], self.confirmation_runs
        found = {run.seed: run for run in runs if run.confirms == finalist and not run.is_outgrown}
        return {seed: found[seed] for seed in seeds if seed in found}

    def confirmed(self) -> dict[int, list[float]]:
        """Each finalist's fresh scores, best mean first, once all have run. One with a run that failed comes last."""
        if not self.confirmation:
            return {}
        runs = {number: self.runs_of(number).values() for number in self.confirmation.finalists}
        if any(sum(run.is_final for run in own) < len(self.confirmation.seeds) for own in runs.values()):
            return {}
        scores = {
            number: [run.score for run in own if run.status == "completed" and run.score is not None]
            for number, own in runs.items()
        }
        keys = {number: (-len(own), self.objective.loss(math.fsum(own))) for number, own in scores.items()}
        return {number: scores[number] for number in sorted(scores, key=keys.__getitem__)}

    def running_time(self, moment: float) -> float:
        """The time that had been spent by this moment, without the breaks."""
        start, spent = next((start for start in reversed(self._starts) if start[0] <= moment), (moment, 0.0))
        return spent + moment - start

    def apply(self, event: Event) -> None:
        match event:
            case Reported():  # First, as most events are.
                (trial := self.trials[event.trial]).apply(event)
                self.norms.learn(event, trial)
            case events.SearchCreated():
                self.uid, self.format, self.created = event.uid, event.format, self.created or event.time
            case events.SearchStarted():
                self.interrupt_trials()
                self._adopt(event.experiment)
                self.versions = event.versions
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
                    event.confirms,
                    created=event.time,
                )
                if event.confirms is None:
                    self.confirmation, self.queue = None, self.queue[event.is_added :]
                else:
                    self.confirmation_runs.append(self.trials[event.trial])
            case events.Queued():
                self.queue.append(event.draws)
            case events.SettingsChanged():
                self._change(event.values)
            case events.ConfirmationStarted():
                self.confirmation = event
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
                elif isinstance(event, events.TrialReopened) and event.trial in self.to_go_on:
                    self.to_go_on.remove(event.trial)
                elif isinstance(event, events.AttemptStarted):
                    self.trials[event.trial].code[event.attempt] = self.experiment.get("source", {}).get("snapshot")
        if self.state == "running" and (gap := event.time - self.updated) > 0:
            self.spent += gap if gap < _LONGEST_CHARGED_GAP else _LONGEST_CHARGED_GAP
        self.updated = event.time
        self.lines += 1

    def _adopt(self, experiment: dict[str, Any]) -> None:
        before, self.experiment = self.experiment, experiment
        self.objective = Objective.of(experiment)
        self.overrides = {key: both for key, both in self.overrides.items() if value_at(experiment, key) == both[1]}
        for trial in self.trials.values():
            trial.objective = replace(
                trial.objective, constraints=self.objective.constraints, tradeoff=self.objective.tradeoff
            )
        if before and "space" in experiment and (end := Axis.of(before).end) < self.axis.end:
            whole = [trial.id for trial in self.ranking() if trial.status == "completed" and self._is_at(trial, end)]
            self.to_go_on = whole[: max((experiment.get("checkpoints") or {}).get("keep", 3), 1)]
            self.confirmation = None
            for trial in self.trials.values():
                trial.is_outgrown = trial.status == "completed" and (trial.confirms is not None or trial.id in whole)

    @staticmethod
    def _is_at(trial: TrialRecord, end: Position) -> bool:
        """Under `steps`, its last score may come less than one interval before the end."""
        return trial.position * (1 + (trial.unit == "step") / max(len(trial.scores), 1)) >= end + (trial.unit == "step")

    def _change(self, values: dict[str, Any]) -> None:
        self.experiment = copy.deepcopy(self.experiment)  # The first is an event's own.
        for key, value in values.items():
            self.overrides[key] = self.overrides.get(key, (value_at(self.experiment, key),))[0], value
            section, _, name = key.rpartition(".")
            (self.experiment[section] if section else self.experiment)[name] = value
        self.experiment["planned_trials"] = values.get("trials", self.experiment.get("planned_trials"))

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
