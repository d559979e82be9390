"""What is known of a search: the journal's events, folded."""

import copy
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
from tunekit.spec.rules import meets
from tunekit.spec.secrets import secrets_in
from tunekit.spec.values import config_seed, value_at
from tunekit.store.standing import Confirmation, Standing
from tunekit.store.trial_record import TrialRecord

# Ticks are written far more often, so a longer gap is a suspended machine.
_LONGEST_CHARGED_GAP = 60.0
JOURNAL_LOSS, JOURNAL_FLAW = "journal_loss", "journal_flaw"
"""Kinds of the warnings that a reader adds for a damaged journal. With a flaw, nothing is lost."""


@dataclass
class LearnedTimings:
    """What the trials of a search have taught the watchdog."""

    longest: dict[Phase, float] = field(default_factory=dict)
    """The longest that any trial has needed for each phase."""
    silences: dict[tuple[str, bool], float] = field(default_factory=dict)
    """The longest healthy silence, by its line and by whether it showed signs of life."""
    fatal_hangs: set[str] = field(default_factory=set)
    """The lines at which trials have failed as hung, since the last start or resume."""
    furthest: float = 0
    """The greatest position that any trial has reported."""
    has_epoch_0_baseline: bool = False
    """Whether the program's `epoch 0` has proved to come before its training."""

    def copy(self) -> "LearnedTimings":
        return replace(self, longest=dict(self.longest), silences=dict(self.silences), fatal_hangs={*self.fatal_hangs})

    def learn(self, event: Event, trial: TrialRecord) -> None:
        match event:
            case Reported(position=0, metrics=metrics):
                self.has_epoch_0_baseline |= metrics.get("epoch") == 0 and "step" not in metrics
            case Reported():
                self.furthest = max(self.furthest, event.position)
                if trial.warm_up and trial.warm_up > self.longest.get("first_epoch", 0.0):
                    self.longest["first_epoch"] = trial.warm_up
            case CheckpointSaved():
                _keep_longest(self.longest, {"checkpoint": event.seconds})
            case events.AttemptEnded():
                _keep_longest(self.longest, event.phases)
            case events.SilenceEnded():
                _keep_longest(self.silences, {(line, event.is_active): event.seconds for line in event.locations})
            case Incident(cause="hung", action="fail"):
                self.fatal_hangs.add(event.location)


def _keep_longest(longest: dict[Any, float], spans: dict[Any, float]) -> None:
    longest |= {key: max(seconds, longest.get(key, 0.0)) for key, seconds in spans.items()}


@dataclass
class SearchRecord:
    uid: str = ""
    experiment: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    first_seed: int | None = None
    """The experiment's `seed` when its first trial was created."""
    objective: Objective = field(default_factory=Objective)
    state: State = "interrupted"
    reason: str = ""
    message: str = ""
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    warnings: list[Warned] = field(default_factory=list)
    spent: float = 0.0
    """Running time over all resumes."""
    timings: LearnedTimings = field(default_factory=LearnedTimings)
    queue: list[Draws] = field(default_factory=list)
    """Configs that were added by hand, and have no trial yet."""
    overrides: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """By dotted key: what the experiment had, and what `tunekit set` has made of it."""
    forks: list[TrialRecord] = field(default_factory=list)
    """Repeats too."""
    confirmations: list[Confirmation] = field(default_factory=list)
    first_at_length: int = 0
    """The number of the first trial since the length was last raised."""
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
    _standing: tuple[int, Standing] | None = field(default=None, compare=False, repr=False)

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
        """Without repeats."""
        return [trial for trial in self.trials.values() if trial.confirms is None]

    @property
    def trials_used(self) -> int:
        """Forks are on top of the budget."""
        return len(self.trials) - len(self.forks)

    @property
    def code(self) -> str | None:
        """The digest of the code that trials now run."""
        digest: str | None = self.experiment.get("source", {}).get("snapshot")
        return digest

    @property
    def standing(self) -> Standing:
        known, lines = self._standing, self.lines  # Read first, as in the driver other threads apply events.
        if known is None or known[0] != lines:
            known = self._standing = lines, Standing(self.trials.values(), self.confirmations)
        return known[1]

    @property
    def best(self) -> TrialRecord | None:
        return self.standing.winner

    @property
    def has_a_population(self) -> bool:
        return bool(self.experiment.get("scheduler", {}).get("type") == "pbt")

    def config_seed(self, trial: TrialRecord) -> int:
        """That of the trial for which its config was first drawn."""
        first = self.trials[trial.lineage]
        if first.parent is not None:
            return self.config_seed(self.trials[first.parent])
        return config_seed(first.seed, first.id, self.objective.repeats)

    def ancestry(self, trial: TrialRecord) -> list[tuple[Position, TrialRecord]]:
        """Where each config of its training took over, and in which trial."""
        if not (earlier := [(at, self.trials[number]) for at, number in trial.inherited if at < trial.start]):
            return [(0, trial)]
        return earlier if earlier[-1][1].config == trial.config else [*earlier, (trial.start, trial)]

    def running_time(self, moment: float) -> float:
        """The time that had been spent by this moment, without the breaks."""
        start, spent = next((start for start in reversed(self._starts) if start[0] <= moment), (moment, 0.0))
        return spent + moment - start

    def apply(self, event: Event) -> None:
        match event:
            case Reported():  # First, as most events are.
                (trial := self.trials[event.trial]).apply(event)
                self.timings.learn(event, trial)
            case events.SearchCreated():
                self.uid, self.created = event.uid, self.created or event.time
            case events.SearchStarted():
                self.interrupt_trials()
                self._adopt(event.experiment)
                if not self.trials:
                    self.first_seed = event.experiment.get("seed")
                self.versions = event.versions
                self.state, self.reason, self.message, self.updated = "running", "", "", event.time
                self._starts.append((event.time, self.spent))
                self._adopt_storage_options()
                self.timings.fatal_hangs.clear()
            case events.SearchEnded():
                self.state, self.reason, self.message = event.state, event.reason, event.message
                self.spent = self.spent if event.spent is None else event.spent
                self.interrupt_trials()
            case events.TrialCreated():
                self._create(event)
            case events.Queued():
                self.queue = self.queue[1:] if event.is_withdrawn else [*self.queue, event.draws]
            case events.SettingsChanged():
                self._change(event.values)
            case events.ConfirmationStarted():
                self._begin_confirmation(event)
            case Warned(trial=None):
                self.warnings.append(event)
            case events.Tick():
                pass
            case _:
                assert event.trial is not None
                self.trials[event.trial].apply(event)
                self.timings.learn(event, self.trials[event.trial])
                if isinstance(event, events.Suggested):
                    self.suggested = self.suggested | {event.name: widened(self.suggested.get(event.name), event.form)}
                elif isinstance(event, events.AttemptStarted):
                    self.trials[event.trial].code[event.attempt] = self.code
        if self.state == "running" and (gap := event.time - self.updated) > 0:
            self.spent += gap if gap < _LONGEST_CHARGED_GAP else _LONGEST_CHARGED_GAP
        self.updated = event.time
        self.lines += 1

    def _adopt(self, experiment: dict[str, Any]) -> None:
        """From now on, the trials are judged by this experiment's rules and constraints."""
        if self.experiment and Axis.of(experiment).end > self.axis.end:
            self.first_at_length = self.next_trial
        self.experiment, self.objective = experiment, Objective.of(experiment)
        self.secrets.update(secrets_in(experiment.get("command")))
        self.overrides = {key: both for key, both in self.overrides.items() if value_at(experiment, key) == both[1]}
        for trial in self.trials.values():
            own = trial.objective
            trial.objective = replace(self.objective, metric=own.metric, mode=own.mode, rule=own.rule)
            trial.is_forbidden = not meets(experiment.get("require", []), trial.config)

    def _create(self, event: events.TrialCreated) -> None:
        trial = TrialRecord(event.trial, self.objective, event.config, event.draws, event.seed, self.axis.unit)
        trial.proposal, trial.fixed, trial.literal = event.proposal, event.fixed, event.literal
        trial.length, trial.created = event.length or self.axis.end, event.time
        trial.parent, trial.start, trial.confirms = event.parent, event.start, event.confirms
        trial.repeat, trial.is_raced, trial.replaces = event.repeat, event.is_raced, event.replaces
        if event.parent is not None:
            trial.ancestor = self.trials[event.parent].lineage if event.replaces is None else None
            if event.is_raced:
                self.trials[event.parent].repeats.append(trial)
            self.forks.append(trial)
            if event.start:
                trial.inherit(self.trials[event.parent])
                trial.inherited = [(at, each.id) for at, each in self.ancestry(self.trials[event.parent])]
        if event.confirms is not None and self.confirmations and not event.is_raced:
            self.confirmations[-1].repeats[trial.lineage, trial.seed] = trial
        self.trials[trial.id], self.next_trial = trial, max(self.next_trial, trial.id + 1)
        self.secrets.update(secrets_in(event.config))
        if event.is_added:
            self.queue = self.queue[1:]

    def _begin_confirmation(self, event: events.ConfirmationStarted) -> None:
        finalists = [self.trials[number] for number in event.finalists if number in self.trials]
        confirmation = Confirmation(finalists, event.seeds, self.axis.end, self.code, event.time)
        for earlier in self.confirmations:
            if (earlier.length, earlier.code) == (confirmation.length, confirmation.code):
                confirmation.repeats |= earlier.repeats
        self.confirmations.append(confirmation)

    def _change(self, values: dict[str, Any]) -> None:
        self.experiment = copy.deepcopy(self.experiment)  # The first is an event's own.
        for key, value in values.items():
            self.overrides[key] = self.overrides.get(key, (value_at(self.experiment, key),))[0], value
            section, _, name = key.rpartition(".")
            (self.experiment[section] if section else self.experiment)[name] = value
        if "trials" in values:
            self.experiment["planned_trials"] = values["trials"]

    def _adopt_storage_options(self) -> None:
        """After an edit of the endpoint or region in `storage`, earlier checkpoints are reached the new way too."""
        base, mark, options = (self.experiment.get("storage") or "").partition("?")
        for trial in self.trials.values() if "://" in base else ():
            for saved in trial.checkpoints:
                if saved.path.startswith(base):
                    saved.path = saved.path.partition("?")[0] + mark + options

    def interrupt_trials(self) -> None:
        self._standing = None
        for trial in self.trials.values():
            if trial.status in ("pending", "running", "paused"):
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
