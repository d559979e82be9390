"""What is known of a search. A record starts empty, and `apply` folds each event of the journal into it."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tunekit.basics.secrets import secrets_in
from tunekit.basics.values import config_seed, value_at
from tunekit.model import events
from tunekit.model.axis import Axis
from tunekit.model.confirmation import Confirmation
from tunekit.model.events import Draws, Event, Position, Reported, State, Warned
from tunekit.model.objective import Objective
from tunekit.model.origin import Kind, Origin
from tunekit.model.require import meets
from tunekit.model.standing import Standing
from tunekit.model.suggested_space import widened
from tunekit.model.timings import LearnedTimings
from tunekit.model.trial_record import TrialRecord

_LONGEST_CHARGED_GAP = 60.0
"""Ticks are written far more often than this, so a longer gap between two events is a suspended machine."""
JOURNAL_LOSS, JOURNAL_FLAW = "journal_loss", "journal_flaw"
"""The reader of a damaged journal adds warnings of these kinds. With a flaw, nothing is lost."""


@dataclass
class SearchRecord:
    uid: str = ""
    experiment: dict[str, Any] = field(default_factory=dict)
    """The experiment of the latest start or resume, as plain values, with what `tunekit set` has changed."""
    versions: dict[str, str] = field(default_factory=dict)
    first_seed: int | None = None
    """The experiment's `seed` when its first trial was created."""
    objective: Objective = field(default_factory=Objective)
    state: State = "interrupted"
    reason: str = ""
    message: str = ""
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    warnings: list[Warned] = field(default_factory=list)
    damage: list[Warned] = field(default_factory=list)
    """The warnings that tell of damage to the journal."""
    has_lost_lines: bool = False
    spent: float = 0.0
    """The running time over all resumes."""
    timings: LearnedTimings = field(default_factory=LearnedTimings)
    queue: list[Draws] = field(default_factory=list)
    """The configs that were added by hand, and have no trial yet."""
    overrides: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """For each dotted key that `tunekit set` has changed, the experiment's own value and the new one."""
    forks: list[TrialRecord] = field(default_factory=list)
    """The trials that have a parent, including repeats."""
    confirmations: list[Confirmation] = field(default_factory=list)
    defaults: TrialRecord | None = None
    """The trial that was created for the experiment's present `defaults`."""
    first_at_length: int = 0
    """The id of the first trial since the length was last raised, or 0 if it never was."""
    suggested: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The space that an Optuna objective has defined so far."""
    created: float = 0.0
    updated: float = 0.0
    lines: int = 0
    next_trial: int = 0
    """The id for a new trial. The ids of trials that a damaged journal has lost are not used again."""
    secrets: set[str] = field(default_factory=set)
    """The values of hyperparameters that are named like secrets."""
    cache: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """Views keep here what is slow to work out."""
    _starts: list[tuple[float, float]] = field(default_factory=list)
    """When each start or resume was, and the time that had been spent before it."""
    _standing: tuple[int, Standing] | None = field(default=None, compare=False, repr=False)
    """The last standing, with the number of lines for which it was worked out."""

    @property
    def name(self) -> str:
        return str(self.experiment.get("name", ""))

    @property
    def axis(self) -> Axis:
        return Axis.of(self.experiment)

    @property
    def searched(self) -> dict[str, dict[str, Any]]:
        """Each hyperparameter's range or choices, by its dotted name."""
        return {**self.experiment.get("space", {}).get("searched", {}), **self.suggested}

    @property
    def own_trials(self) -> list[TrialRecord]:
        """All trials but the repeats."""
        return [trial for trial in self.trials.values() if not trial.is_repeat]

    @property
    def trials_used(self) -> int:
        """How much of the budget of `trials` is used. Forks come on top of it."""
        return len(self.trials) - len(self.forks)

    @property
    def code(self) -> str | None:
        """The digest of the code that trials now run."""
        digest: str | None = self.experiment.get("source", {}).get("snapshot")
        return digest

    @property
    def standing(self) -> Standing:
        # In the driver, other threads apply events meanwhile. So the count is read before the trials are.
        known, lines = self._standing, self.lines
        if known is None or known[0] != lines:
            known = self._standing = lines, Standing(self.trials.values(), self.confirmations)
        return known[1]

    @property
    def best(self) -> TrialRecord | None:
        return self.standing.winner

    @property
    def ranked_defaults(self) -> TrialRecord | None:
        """The best-ranked trial with the defaults' config, which may be a longer training of the first."""
        if self.defaults is None:
            return None
        return next((trial for trial in self.standing.ranking if trial.lineage == self.defaults.id), None)

    @property
    def trials_ended(self) -> int:
        """How many of the trials that use up the budget of `trials` have ended. Forks are not among those."""
        return sum(trial.is_final and trial.parent is None for trial in self.trials.values())

    @property
    def has_a_population(self) -> bool:
        return bool(self.experiment.get("scheduler", {}).get("type") == "pbt")

    def config_seed(self, trial: TrialRecord) -> int:
        """Return the seed for `sample_from`. A fork has that of its earliest ancestor, so that it gets equal values."""
        while trial.parent is not None:
            trial = self.trials[trial.parent]
        return config_seed(trial.seed, trial.id, self.objective.repeats)

    def ancestry(self, trial: TrialRecord) -> list[tuple[Position, TrialRecord]]:
        """Return each config under which this trial's state was trained: where it took over, and in which trial."""
        earlier = [(at, self.trials[number]) for at, number in trial.origin.ancestry if at < trial.start]
        if not earlier:
            return [(0, trial)]
        _, latest = earlier[-1]
        return earlier if latest.config == trial.config else [*earlier, (trial.start, trial)]

    def running_time(self, moment: float) -> float:
        """Return the time that had been spent by this moment, without the breaks."""
        for started, spent_before in reversed(self._starts):
            if started <= moment:
                return spent_before + moment - started
        return 0.0

    def apply(self, event: Event) -> None:
        match event:
            case Reported():  # This case comes first, as most events are reports.
                self._apply_to_its_trial(event, self.trials[event.trial])
            case events.SearchCreated():
                self.uid, self.created = event.uid, self.created or event.time
            case events.SearchStarted():
                self._start(event)
            case events.SearchEnded():
                self.state, self.reason, self.message = event.state, event.reason, event.message
                if event.spent is not None:
                    self.spent = event.spent
                self.interrupt_trials()
            case events.TrialCreated():
                self._create(event)
            case events.Queued():
                self.queue = self.queue[1:] if event.is_withdrawn else [*self.queue, event.draws]
            case events.SettingsChanged():
                self._change_settings(event.values)
            case events.ConfirmationStarted():
                self._begin_confirmation(event)
            case Warned(trial=None):
                self._add_a_warning(event)
            case events.Tick():
                pass
            case _:
                assert event.trial is not None
                self._apply_to_its_trial(event, self.trials[event.trial])
        if self.state == "running" and event.time > self.updated:
            self.spent += min(event.time - self.updated, _LONGEST_CHARGED_GAP)
        self.updated = event.time
        self.lines += 1

    def interrupt_trials(self) -> None:
        self._standing = None
        for trial in self.trials.values():
            if trial.status in ("pending", "running", "paused"):
                trial.status, trial.ended = "interrupted", self.updated

    def note_driver_death(self) -> None:
        """Call this if the journal says that the search is running, but nobody holds its folder."""
        self.state, self.reason = "interrupted", "driver_died"
        self.message = "the driver is dead: it was killed before it could end the search"
        self.interrupt_trials()

    def _apply_to_its_trial(self, event: Event, trial: TrialRecord) -> None:
        trial.apply(event)
        self.timings.learn(event, trial)
        if isinstance(event, events.Suggested):
            self.suggested = self.suggested | {event.name: widened(self.suggested.get(event.name), event.form)}
        elif isinstance(event, events.AttemptStarted):
            trial.attempt_log.code[event.attempt] = self.code

    def _add_a_warning(self, warning: Warned) -> None:
        self.warnings.append(warning)
        if warning.kind in (JOURNAL_LOSS, JOURNAL_FLAW):
            self.damage.append(warning)
            self.has_lost_lines |= warning.kind == JOURNAL_LOSS

    def _start(self, event: events.SearchStarted) -> None:
        self.interrupt_trials()
        self._adopt(event.experiment)
        if not self.trials:
            self.first_seed = event.experiment.get("seed")
        self.versions = event.versions
        self.state, self.reason, self.message, self.updated = "running", "", "", event.time
        self._starts.append((event.time, self.spent))
        self._adopt_storage_options()
        self.timings.fatal_hangs.clear()

    def _adopt(self, experiment: dict[str, Any]) -> None:
        """From now on, all trials are judged by this experiment's `require` and `constraints`."""
        if self.experiment and Axis.of(experiment).end > self.axis.end:
            self.first_at_length = self.next_trial
        if experiment.get("defaults") != self.experiment.get("defaults"):
            self.defaults = None
        self.experiment, self.objective = experiment, Objective.of(experiment)
        self.secrets.update(secrets_in(experiment.get("command")))
        for key, (_, value) in list(self.overrides.items()):
            if value_at(experiment, key) != value:  # The user has edited it since.
                del self.overrides[key]
        for trial in self.trials.values():
            own = trial.objective
            trial.objective = replace(self.objective, metric=own.metric, mode=own.mode, rule=own.rule)
            trial.is_forbidden = not meets(experiment.get("require", []), trial.config)

    def _adopt_storage_options(self) -> None:
        """After an edit of the endpoint or region in `storage`, earlier checkpoints are reached the new way too."""
        base, mark, options = (self.experiment.get("storage") or "").partition("?")
        if "://" not in base:
            return
        for trial in self.trials.values():
            for saved in trial.checkpoints:
                if saved.path.startswith(base):
                    saved.path = saved.path.partition("?")[0] + mark + options

    def _create(self, event: events.TrialCreated) -> None:
        trial = TrialRecord(
            id=event.trial,
            objective=self.objective,
            config=event.config,
            draws=event.draws,
            seed=event.seed,
            unit=self.axis.unit,
            proposal=event.proposal,
            fixed=event.fixed,
            literal=event.literal,
            length=event.length or self.axis.end,
            origin=self._origin_of(event),
            created=event.time,
        )
        if event.parent is not None:
            self._add_a_fork(trial, self.trials[event.parent])
        self.trials[trial.id] = trial
        self.next_trial = max(self.next_trial, trial.id + 1)
        self.secrets.update(secrets_in(event.config))
        if event.is_defaults:
            self.defaults = trial
        if event.is_added:
            self.queue = self.queue[1:]

    def _origin_of(self, event: events.TrialCreated) -> Origin:
        origin = Origin(Kind.of(event), event.parent, start=event.start, replaces=event.replaces, repeat=event.repeat)
        if event.parent is None:
            return replace(origin, is_defaults=event.is_defaults)
        parent = self.trials[event.parent]
        if origin.kind is not Kind.MUTATION:
            origin = replace(origin, first_with_this_config=parent.lineage)
        if event.start:
            origin = replace(origin, ancestry=tuple((at, each.id) for at, each in self.ancestry(parent)))
        return origin

    def _add_a_fork(self, fork: TrialRecord, parent: TrialRecord) -> None:
        self.forks.append(fork)
        if fork.start:
            fork.inherit(parent)
        if fork.origin.kind is Kind.REPEAT:
            parent.repeats.append(fork)
        elif fork.origin.kind is Kind.CONFIRMATION and self.confirmations:
            self.confirmations[-1].repeats[fork.lineage, fork.seed] = fork

    def _begin_confirmation(self, event: events.ConfirmationStarted) -> None:
        finalists = [self.trials[number] for number in event.finalists if number in self.trials]
        confirmation = Confirmation(finalists, event.seeds, self.axis.end, self.code, event.time)
        for earlier in self.confirmations:
            if (earlier.length, earlier.code) == (confirmation.length, confirmation.code):
                confirmation.repeats |= earlier.repeats
        self.confirmations.append(confirmation)

    def _change_settings(self, values: dict[str, Any]) -> None:
        self.experiment = copy.deepcopy(self.experiment)  # The original belongs to the event of the start.
        for key, value in values.items():
            written = self.overrides[key][0] if key in self.overrides else value_at(self.experiment, key)
            self.overrides[key] = written, value
            section, _, name = key.rpartition(".")
            owner = self.experiment[section] if section else self.experiment
            owner[name] = value
        if "trials" in values:
            self.experiment["planned_trials"] = values["trials"]


class Journal(Protocol):
    """Where decisions are written. `record` has an event once `append` returns, unless the disk has failed."""

    record: SearchRecord

    def append(self, event: Event) -> None: ...
