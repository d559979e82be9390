"""The coordinator makes every decision of a search: which trial starts, which goes on, and when the search ends.

It reads the journal's record and writes each decision to the journal, so a resume reads what was decided and never
decides it again. It knows nothing of Ray, sockets or threads, and the time is passed in.
"""

import random
from collections import Counter, deque
from collections.abc import Mapping
from itertools import product
from typing import Any

from tunekit.sampling.growing import GrowingSampler
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling import steering
from tunekit.scheduling.breaker import Breaker
from tunekit.scheduling.endings import Ending, budget_ending, count_ending, failure_cap_ending, storage_ending
from tunekit.scheduling.losses import record_loss
from tunekit.scheduling.pruning import Pruner
from tunekit.spec.errors import refusal
from tunekit.spec.events import (
    Cause,
    ConfirmationStarted,
    Decided,
    Position,
    Queued,
    SettingsChanged,
    StopRequested,
    Tick,
    TrialCreated,
    TrialEnded,
    TrialReopened,
    Warned,
)
from tunekit.spec.experiment import Experiment
from tunekit.spec.objects import resume_caveats
from tunekit.spec.quantiles import random_draws
from tunekit.spec.values import derive_seed, label, value_at
from tunekit.store.records import Journal
from tunekit.store.retention import CAUSES_THAT_START_OVER
from tunekit.store.trial_record import TrialRecord

_MOST_LOSSES_WITHOUT_PROGRESS = 3
_VALUES_OF_A_TELLING_CURVE = 3  # Fewer can agree by chance, as accuracies do.
_TICK_SECONDS = 10.0


class Coordinator:
    def __init__(
        self, experiment: Experiment, journal: Journal, retry_failed: bool = False, only_confirms: Ending | None = None
    ) -> None:
        """With `only_confirms`, the search itself stays as it is, and that is how it ends again."""
        self._experiment = experiment
        self._searched = only_confirms
        """How the search itself has ended, once its confirmation has begun."""
        self._journal = journal
        self._record = record = journal.record
        self.spent = self._spent_before = self._last_tick = record.spent
        self._pruner = Pruner(experiment)
        lessons = record.experiment.get("lessons", [])
        self._sampler = Sampler(experiment, lessons=lessons) if experiment.space else GrowingSampler(experiment, record)
        for kind, message in resume_caveats(experiment.sampler, experiment.scheduler):
            if all(warning.message != message for warning in record.warnings):
                journal.append(Warned(None, kind, message))
        for number in [] if only_confirms else list(record.to_go_on):
            journal.append(Decided(number, record.trials[number].position, "go"))
            journal.append(TrialReopened(number, from_scratch=False))
        own = [] if only_confirms else record.own_trials
        for trial in own:
            self._take_up(trial, retry_failed)
        self._open = {trial.id: trial for trial in own if not trial.is_final}
        self._waiting = deque(self._open.values())
        self._best_ended = next((trial.final_score for trial in record.ranking() if trial.is_final), None)
        self._losses: Counter[tuple[int, Position]] = Counter()
        self._breaker = Breaker(record)
        self._is_space_used_up = False
        self._curves: dict[tuple[float, ...], TrialRecord] = {}
        self._unconfirmed: deque[tuple[TrialRecord, int]] = deque()
        self.early_ending = None if only_confirms else failure_cap_ending(experiment, record)
        """Set once the search is to end before its trials have."""
        self._check_budgets()
        if only_confirms:
            self._confirm()

    @property
    def experiment(self) -> Experiment:
        return self._experiment

    @property
    def has_work(self) -> bool:
        trials = self._experiment.trials
        has_budget = not self._is_space_used_up and not (trials and self._record.trials_used >= trials)
        has_more = self._unconfirmed if self._searched else has_budget or self._record.queue
        return not self.early_ending and bool(self._waiting or has_more)

    @property
    def ending(self) -> Ending:
        if self._searched:
            return self.early_ending or self._searched
        if self.early_ending and self.early_ending.reason == "target" and not self._has_reached_the_target():
            return Ending("aborted", "target", "the trial that reached the target then failed")
        return self.early_ending or count_ending(self._experiment, self._record)

    def next_trial(self) -> TrialRecord | None:
        """The trial to run in a free slot: one that was interrupted or lost, or else a new one."""
        self._check_budgets()
        if not self.has_work:
            return None
        trial = self._waiting.popleft() if self._waiting else self._create_trial()
        if trial and not self._searched:
            self._breaker.started(trial)
        return trial

    def may_go_on(self, trial: TrialRecord) -> bool:
        """Whether a running trial continues after its latest report."""
        verdict = self._pruner.judge(trial) if trial.confirms is None else None
        if verdict and not trial.is_final and trial.pruned_at is None:
            self._journal.append(Decided(trial.id, trial.position, verdict))
        return trial.pruned_at is None

    def returned(self, trial: TrialRecord) -> None:
        """The trial's supervisor is done with it."""
        self._end_if_due(trial)
        if trial.is_final and trial.confirms is not None:
            del self._open[trial.id]
        elif trial.is_final:
            del self._open[trial.id]
            self._learn_from(trial)
            self._best_ended = self._best([trial])
            self._warn_of_twins(trial)
            self._breaker.ended(trial)
            if not self._open:  # The breaker lets running trials finish, since they may be healthy.
                self.end_early(self._breaker.ending(self.has_work))
            if trial.status == "failed":
                self.end_early(failure_cap_ending(self._experiment, self._record))
        elif trial.incidents and trial.incidents[-1].attempt == trial.attempts:
            self.end_early(storage_ending(trial.incidents[-1]))
        self._check_budgets()
        if not trial.is_final and not self.early_ending:
            self.lost(trial, "node_lost", "its supervisor gave it up before its end")

    def lost(self, trial: TrialRecord, cause: Cause, message: str, stack: str = "") -> None:
        """The supervisor is gone. That is not the trial's fault, unless it keeps happening at one place."""
        self._end_if_due(trial)
        if not trial.is_final and not self.early_ending:
            self._losses[trial.id, trial.position] += 1
            gives_up = (
                cause == "unschedulable" or self._losses[trial.id, trial.position] >= _MOST_LOSSES_WITHOUT_PROGRESS
            )
            points = trial.restart_points
            saved = f"from {self._experiment.axis.name(points[-1].position)}" if points else "to start over"
            outcome = "failed" if gives_up else f"requeued {saved}, which uses up no retry"
            self.end_early(record_loss(self._journal, trial, cause, message, gives_up, outcome, stack))
        if trial.is_final:
            self.returned(trial)
        else:
            self._waiting.append(trial)

    def unschedulable(self, trials: list[TrialRecord], message: str) -> None:
        for trial in trials:
            self.lost(trial, "unschedulable", message)
            self.early_ending = None  # So many failures must not be blamed on the code.
        self.end_early(Ending("aborted", "unschedulable", f"{message}; free some, ask for less, or raise ray.wait"))

    def begin_confirmation(self) -> bool:
        """Call it once no trial runs. Returns whether there is more to run."""
        is_wanted = self._experiment.confirm or self._record.confirmation
        if is_wanted and not self._searched and self.ending.state == "finished":
            self._searched, self.early_ending = self.ending, None
            self._confirm()
            return self.has_work
        return False

    def add(self, values: Mapping[str, Any]) -> str:
        """Like `stop` and `change`, it returns what has happened, or raises `InputError`."""
        if self._searched or self.early_ending:
            raise refusal("the search is ending", "add the config once it has ended, and resume it")
        self._journal.append(Queued(steering.wanted_draws(self._experiment, self._record, values)))
        return f"The config is queued, as number {len(self._record.queue)} in line."

    def stop(self, number: int) -> str:
        """A trial that runs is ended by its supervisor, which the caller tells."""
        if (trial := self._open.get(number)) is None or trial.is_final:
            known = self._record.trials.get(number)
            message = f"trial {number} has ended, as {known.status}" if known else f"there is no trial {number}"
            raise refusal(message, f"the open trials are {', '.join(map(str, self._open)) or 'none'}")
        self._journal.append(StopRequested(number))
        if trial in self._waiting:
            self._waiting.remove(trial)
            self.returned(trial)
        return f"Trial {number} is told to stop, and counts as pruned."

    def change(self, values: Mapping[str, Any]) -> str:
        if self.early_ending:
            raise refusal("the search is ending", "resume it with --set")
        self._experiment = steering.changed(self._experiment, values)
        described = self._experiment.describe()
        self._journal.append(SettingsChanged(settings := {key: value_at(described, key) for key in values}))
        return f"Now {', '.join(f'{key} is {label(value)}' for key, value in settings.items())}."

    def end_early(self, ending: Ending | None) -> None:
        """The first ending stands, except that an interrupt overrules one that is still under way."""
        if ending and (self.early_ending is None or ending.state == "interrupted"):
            self.early_ending = ending

    def advance(self, seconds: float) -> None:
        """So many seconds have passed since this start or resume."""
        self.spent = self._spent_before + seconds
        self._check_budgets()
        if self.spent - self._last_tick > _TICK_SECONDS:
            self._last_tick = self.spent
            self._journal.append(Tick())

    def _confirm(self) -> None:
        record, wanted = self._record, self._experiment.confirm
        if wanted:
            finalists = [trial.id for trial in record.ranking() if not trial.violation][: wanted.top]
            seeds = [derive_seed(self._experiment.seed, "confirm", index) for index in range(wanted.seeds)]
            known = record.confirmation
            if finalists and not (known and (set(known.finalists), known.seeds) == (set(finalists), seeds)):
                self._journal.append(ConfirmationStarted(finalists, seeds))
        self._open, self._waiting = {}, deque()
        for seed, number in product(plan.seeds, plan.finalists) if (plan := record.confirmation) else ():
            if (run := record.runs_of(number).get(seed)) is None:
                self._unconfirmed.append((record.trials[number], seed))
                continue
            self._end_if_due(run)
            if not run.is_final:
                self._open[run.id] = run
                self._waiting.append(run)

    def _create_trial(self) -> TrialRecord | None:
        number = self._record.next_trial
        if not (event := self._next_run(number) if self._searched else self._propose(number)):
            return None
        self._journal.append(event)
        if trial := self._record.trials.get(number):  # Unless the disk is full.
            self._open[number] = trial
        return trial

    def _next_run(self, number: int) -> TrialCreated:
        finalist, seed = self._unconfirmed.popleft()
        return TrialCreated(number, finalist.config, finalist.draws, seed, confirms=finalist.id)

    def _propose(self, number: int) -> TrialCreated | None:
        if self._breaker.ending(has_work=True) or any(map(_waits_for_room, self._open.values())):
            return None
        wanted = next(iter(self._record.queue), None)
        if (draws := self._sampler.ask(number, self._open.values(), wanted)) is None and wanted is None:
            self._is_space_used_up = True
            return None
        draws = draws or random_draws(self._experiment.search_space, wanted or {}, random.Random(number))
        config, seed = self._experiment.config_and_seed(number, draws)
        draws, proposal = (draws, {}) if self._experiment.space else ({}, draws)
        return TrialCreated(number, config, draws, seed, proposal, is_added=wanted is not None)

    def _take_up(self, trial: TrialRecord, retry_failed: bool) -> None:
        """Rebuild what the sampler and the scheduler knew of a trial from before this start."""
        self._end_if_due(trial)
        if retry_failed and trial.can_be_retried:
            self._journal.append(TrialReopened(trial.id, trial.cause in CAUSES_THAT_START_OVER))
        self._sampler.add(trial.id, trial.draws)
        if trial.is_final:
            self._learn_from(trial)
        else:
            # A latest score without a decision is judged when the trial's next supervisor asks.
            is_undecided = bool(trial.scores) and trial.scores[-1].position == trial.position > trial.decided_at
            self._pruner.judge(trial, len(trial.scores) - is_undecided)

    def _end_if_due(self, trial: TrialRecord) -> None:
        """A kill can come between the incident that fails a trial and the line that ends it, and so for a stop."""
        if (trial.cause or trial.is_told_to_stop) and not trial.is_final:
            self._journal.append(TrialEnded(trial.id, "failed" if trial.cause else "pruned", trial.cause))

    def _learn_from(self, trial: TrialRecord) -> None:
        self._sampler.tell(trial)
        self._pruner.finish(trial)

    def _check_budgets(self) -> None:
        if not self._searched:  # A confirmation is on top of the budget.
            self.end_early(budget_ending(self._experiment, self._best(list(self._open.values())), self.spent))

    def _warn_of_twins(self, trial: TrialRecord) -> None:
        curve = tuple(score.value for score in trial.scores)
        if len(set(curve)) < _VALUES_OF_A_TELLING_CURVE:
            return
        twin = self._curves.setdefault(curve, trial)
        if names := [name for name in twin.draws | trial.draws if twin.draws.get(name) != trial.draws.get(name)]:
            message = f"its curve is exactly that of trial {twin.id}, although {', '.join(names)} differs"
            self._journal.append(Warned(trial.id, "same_curve", f"{message}; check that the config reaches the model"))

    def _best(self, trials: list[TrialRecord]) -> float | None:
        """The best score of these trials and of all that have ended."""
        scores = [self._best_ended, *(trial.final_score for trial in trials if trial.status != "failed")]
        return min((score for score in scores if score is not None), key=self._experiment.objective.loss, default=None)

    def _has_reached_the_target(self) -> bool:
        return self._experiment.objective.reaches(self._best(list(self._open.values())), self._experiment.target)


def _waits_for_room(trial: TrialRecord) -> bool:
    """Its neighbours' memory has ended it once, so it gets no new ones."""
    return not trial.is_final and any(incident.is_crowded_out for incident in trial.incidents[-1:])
