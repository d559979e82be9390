"""The coordinator makes every decision of a search: which trial starts, which goes on, and when the search ends.

It reads the journal's record and writes each decision to the journal, so a resume reads what was decided and never
decides it again. It knows nothing of Ray, sockets or threads, and the time is passed in.
"""

import math
import random
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from tunekit.sampling.growing import GrowingSampler
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling import forks, population, racing, steering
from tunekit.scheduling.breaker import Breaker
from tunekit.scheduling.endings import Ending, budget_ending, count_ending, failure_cap_ending, storage_ending
from tunekit.scheduling.forks import Fork
from tunekit.scheduling.losses import record_loss
from tunekit.scheduling.pruning import Pruner
from tunekit.spec.errors import refusal
from tunekit.spec.events import (
    Cause,
    Decided,
    Decision,
    Draws,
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
from tunekit.spec.secrets import from_the_environment
from tunekit.spec.values import as_literal, config_seed, label, value_at
from tunekit.store.records import Journal
from tunekit.store.retention import CAUSES_THAT_START_OVER
from tunekit.store.trial_record import TrialRecord

_MOST_LOSSES_WITHOUT_PROGRESS = 3
_WEIGHT_OF_A_ROUTINE_LOSS = 0.02
_VALUES_OF_A_TELLING_CURVE = 3  # Fewer can agree by chance, as accuracies do.
_TICK_SECONDS = 10.0


class Coordinator:
    def __init__(
        self, experiment: Experiment, journal: Journal, retry_failed: bool = False, only_confirms: Ending | None = None
    ) -> None:
        """With `only_confirms`, the search tries no new config, and that is how it ends again."""
        self._experiment = experiment
        self._ending_before_confirmation = self._only_confirms = only_confirms
        self._journal = journal
        self._record = record = journal.record
        self.spent = self._spent_before = self._last_tick = record.spent
        self._pruner = Pruner(experiment)
        earlier = record.experiment.get("warm_start_configs", [])
        self._sampler = Sampler(experiment, True, earlier) if experiment.space else GrowingSampler(experiment, record)
        for kind, message in resume_caveats(experiment.sampler, experiment.scheduler):
            if all(warning.message != message for warning in record.warnings):
                journal.append(Warned(None, kind, message))
        for trial in record.trials.values():
            self._take_up(trial, retry_failed)
        own = (
            [] if only_confirms else [each for each in record.trials.values() if each.confirms is None or each.is_raced]
        )
        self._open = {trial.id: trial for trial in own if not (trial.is_final or trial.is_forbidden)}
        self._waiting: deque[TrialRecord | Fork] = deque(
            each for each in self._open.values() if not self._is_paused(each)
        )
        self._paused = [trial for trial in self._open.values() if self._is_paused(trial)]
        self._best_ended: float | None = None
        self._best_ended = self._best([trial for trial in record.standing.eligible if trial.is_final])
        self._losses: defaultdict[tuple[int, Position], float] = defaultdict(float)
        self._breaker = Breaker(record)
        self._is_space_used_up = False
        self._curves: dict[tuple[float, ...], TrialRecord] = {}
        self.early_ending = None if only_confirms else failure_cap_ending(experiment, record)
        """Set once the search is to end before its trials have."""
        self._check_budgets()
        if only_confirms:
            self._confirm()
        else:
            self._plan_forks()

    @property
    def experiment(self) -> Experiment:
        return self._experiment

    @property
    def has_work(self) -> bool:
        return not self.early_ending and bool(self._waiting or self._paused or self._wants_new_configs)

    @property
    def trials_left(self) -> float:
        """A guess, with the open ones."""
        used, budget = self._record.trials_used, self._experiment.time_budget
        by_time = used * (budget / max(self.spent, 1.0) - 1) if budget else math.inf
        return len(self._open) + max(min((self._experiment.planned_trials or math.inf) - used, by_time), 0)

    @property
    def ending(self) -> Ending:
        if self._ending_before_confirmation:
            return self.early_ending or self._ending_before_confirmation
        if self.early_ending and self.early_ending.reason == "target" and not self._has_reached_the_target():
            return Ending("aborted", "target", "the trial that reached the target then failed")
        return self.early_ending or self._only_confirms or count_ending(self._experiment, self._record)

    def next_trial(self) -> TrialRecord | None:
        """For a free slot: a trial that was interrupted or lost, a fork, a new config, or else a paused trial."""
        self._check_budgets()
        if not self.has_work:
            return None
        trial = self._create(self._propose()) if self._wants_new_configs and not self._waiting else None
        if self._experiment.interval and not self._waiting and 0 < len(self._paused) == len(self._open):
            self._select()
        if not trial and self._waiting:
            waiting = self._waiting.popleft()
            trial = self._create(waiting.creation(self._record)) if isinstance(waiting, Fork) else waiting
        elif not trial and self._paused and not self._experiment.interval:
            trial = self._paused.pop(0)
            self._journal.append(Decided(trial.id, trial.position, "go"))
        if trial and trial.confirms is None:
            self._breaker.started(trial)
        return trial

    def config_of(self, trial: TrialRecord) -> dict[str, Any]:
        """With its objects. A fork has its ancestor's, which `sample_from` must not draw anew."""
        # It is an Optuna objective, or the config is known only from the journal.
        if not self._experiment.space or self._experiment.scheduler.replay:
            return {} if self._record.suggested else from_the_environment(trial.exact_config)
        return self._experiment.search_space.config(trial.draws, trial.exact_config, self._record.config_seed(trial))

    def decide(self, trial: TrialRecord) -> Decision:
        """What a running trial does after its latest report."""
        decision = self._pruner.judge(trial) if trial.confirms is None else None
        if (interval := self._experiment.interval) and population.is_due_to_pause(trial, interval):
            decision = "pause"
        is_settled = trial.is_final or trial.decision == "stop" or (trial.decision, decision) == ("pause", "go")
        if decision and not is_settled:
            self._journal.append(Decided(trial.id, trial.position, decision))
        return trial.decision

    def returned(self, trial: TrialRecord) -> None:
        """The trial's supervisor is done with it."""
        self._end_if_due(trial)
        if trial.status == "paused":
            self._paused.append(trial)
        elif trial.is_final and trial.confirms is not None:
            self._open.pop(trial.id, None)
            if trial.is_raced:
                self._best_ended = self._best([self._learn_from_repeat(trial)])
                self._plan_forks()
        elif trial.is_final:
            del self._open[trial.id]
            self._learn_from(trial)
            self._best_ended = self._best([trial])
            self._warn_of_twins(trial)
            self._breaker.ended(trial)
            self._plan_forks()
            if not self._open:  # The breaker lets running trials finish, since they may be healthy.
                self.end_early(self._breaker.ending(self.has_work))
            if trial.status == "failed":
                self.end_early(failure_cap_ending(self._experiment, self._record))
        elif trial.incidents and trial.incidents[-1].attempt == trial.attempts:
            self.end_early(storage_ending(trial.incidents[-1]))
        self._check_budgets()
        if trial.is_final or trial.status == "paused" or self.early_ending:
            return
        if any("needs_gpu" in each.evidence and each.attempt == trial.attempts for each in trial.incidents):
            self._waiting.appendleft(trial)
        else:
            self.lost(trial, "node_lost", "its supervisor gave it up before its end")

    def lost(self, trial: TrialRecord, cause: Cause, message: str, stack: str = "") -> None:
        """The supervisor is gone. That is not the trial's fault, unless it keeps happening at one place."""
        self._end_if_due(trial)
        if not trial.is_final and not self.early_ending:
            # Workers come and go. One that leaves in good order, or before the trial began, is hardly a sign.
            is_routine = self._experiment.ray.workers and cause == "node_lost" and trial.status != "running"
            self._losses[trial.id, trial.position] += _WEIGHT_OF_A_ROUTINE_LOSS if is_routine else 1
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

    def begin_next_phase(self) -> bool:
        """Call it once no trial runs. Returns whether there is more to run: a confirmation, or what that has caused."""
        if not (before := self._ending_before_confirmation):
            if self.ending.state != "finished":
                return False
            self._ending_before_confirmation, self.early_ending = self.ending, None
            self._confirm()
            return self.has_work
        # Leaders can break a constraint on the fresh seeds, after others were pruned behind them.
        has_the_configs = not self._only_confirms or all(each.literal is not None for each in self._record.own_trials)
        can_go_on = before.reason in ("trials", "space") and has_the_configs and not self.early_ending
        if can_go_on and (pruned := forks.wrongly_pruned(self._record)):
            self._ending_before_confirmation, self._waiting = None, deque(pruned)
        return self.has_work

    def add(self, values: Mapping[str, Any]) -> str:
        """Like `stop` and `change`, it returns what has happened, or raises `InputError`."""
        if self._ending_before_confirmation or self._only_confirms or self.early_ending:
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
        for queue in (self._waiting, self._paused):
            if trial in queue:
                queue.remove(trial)
                self.returned(trial)
        return f"Trial {number} is told to stop, and counts as pruned."

    def change(self, values: Mapping[str, Any]) -> str:
        if self.early_ending:
            raise refusal("the search is ending", "resume it with --set")
        self._experiment = steering.changed(self._experiment, values)
        described = self._experiment.describe()
        self._journal.append(SettingsChanged(settings := {key: value_at(described, key) for key in values}))
        if not self._ending_before_confirmation:
            self.end_early(failure_cap_ending(self._experiment, self._record))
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

    @property
    def _wants_new_configs(self) -> bool:
        trials = self._experiment.trials
        has_budget = not self._is_space_used_up and not (trials and self._record.trials_used >= trials)
        return not (self._ending_before_confirmation or self._only_confirms) and bool(has_budget or self._record.queue)

    def _plan_forks(self) -> None:
        record = self._record
        self._waiting = deque(each for each in self._waiting if not (isinstance(each, Fork) and each.is_raced))
        if any(isinstance(each, Fork) for each in self._waiting):
            return
        if record.first_at_length:
            self._waiting += forks.longer_trainings(self._experiment, record)
        if not (self._open or self._waiting or self._wants_new_configs):
            self._waiting += forks.wrongly_pruned(record)
        if self._experiment.repeats > 1:
            self._waiting += racing.further_seeds(self._experiment, record, self.spent, self._wants_new_configs)

    def _is_paused(self, trial: TrialRecord) -> bool:
        """A kill can come between the decision and the checkpoint, which a selection needs."""
        is_saved = any(saved.position >= trial.position for saved in trial.restart_points)
        return trial.is_pausing and (is_saved or not self._experiment.interval)

    def _select(self) -> None:
        for event in population.select(self._experiment, self._record, self._paused):
            if not isinstance(event, TrialCreated):
                self._journal.append(event)
            elif fork := self._create(event):
                self._waiting.append(fork)
        paused, self._paused = (
            self._paused,
            [trial for trial in self._paused if trial.is_pausing and not trial.is_final],
        )
        self._waiting += [trial for trial in paused if not (trial.is_pausing or trial.is_final)]
        for trial in paused:
            if trial.is_final:
                self.returned(trial)

    def _confirm(self) -> None:
        if event := forks.confirmation_due(self._experiment, self._record):
            self._journal.append(event)
        self._waiting, self._paused = deque(forks.repeats(self._record)), []
        self._open = {each.id: each for each in self._waiting if isinstance(each, TrialRecord)}

    def _create(self, event: TrialCreated | None) -> TrialRecord | None:
        if event is None:
            return None
        self._journal.append(event)
        if trial := self._record.trials.get(event.trial):  # Unless the disk is full.
            self._open[trial.id] = trial
        return trial

    def _propose(self) -> TrialCreated | None:
        experiment, number = self._experiment, self._record.next_trial
        if self._breaker.ending(has_work=True) or any(map(_waits_for_room, self._open.values())):
            return None
        wanted = next(iter(self._record.queue), None)
        if wanted is not None and not steering.can_be_allowed(experiment, wanted):
            self._journal.append(Queued(wanted, is_withdrawn=True))
            self._journal.append(Warned(None, "withdrawn", "a queued config is not run, as `require` now forbids it"))
            return self._propose() if self._wants_new_configs else None
        if (draws := self._sampler.ask(number, self._open.values(), wanted)) is None and wanted is None:
            self._is_space_used_up = True
            self._plan_forks()
            return None
        draws = draws or random_draws(experiment.search_space, wanted or {}, random.Random(number))
        config, seed = experiment.config_and_seed(number, draws)
        event = TrialCreated(number, config, draws, seed, is_added=wanted is not None, length=experiment.axis.end)
        event.literal = as_literal(
            experiment.search_space.config(draws, config, config_seed(seed, number, experiment.repeats))
        )
        if not experiment.space:
            event.draws, event.proposal = {}, draws
            event.fixed = _given_by_hand(draws, [wanted or {}, *experiment.starts])
        return event

    def _take_up(self, trial: TrialRecord, retry_failed: bool) -> None:
        """Rebuild what the sampler and the scheduler knew of a trial from before this start."""
        self._end_if_due(trial)
        if retry_failed and trial.can_be_retried and not trial.is_forbidden:
            self._journal.append(TrialReopened(trial.id, trial.cause in CAUSES_THAT_START_OVER))
        elif trial.status == "interrupted" and trial.last_code not in (None, self._record.code):
            self._journal.append(TrialReopened(trial.id, from_scratch=True))
        if trial.is_raced and trial.is_final and not self._ending_before_confirmation:
            self._learn_from_repeat(trial)
        if trial.confirms is not None or self._ending_before_confirmation:
            return
        if trial.parent is None:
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
        if trial.parent is None:
            self._sampler.tell(trial)
        self._pruner.finish(trial)

    def _learn_from_repeat(self, repeat: TrialRecord) -> TrialRecord:
        """Returns the trial that it repeats."""
        assert repeat.confirms is not None
        trial = self._record.trials[repeat.confirms]
        if trial.parent is None:
            self._sampler.revise(trial, repeat.repeat + 1)
        return trial

    def _check_budgets(self) -> None:
        if not self._ending_before_confirmation:  # A confirmation is on top of the budget.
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
        scores = [self._best_ended, *(trial.settled_score for trial in trials if trial.status != "failed")]
        return min((score for score in scores if score is not None), key=self._experiment.objective.loss, default=None)

    def _has_reached_the_target(self) -> bool:
        return self._experiment.objective.reaches(self._best(list(self._open.values())), self._experiment.target)


def _waits_for_room(trial: TrialRecord) -> bool:
    """Its neighbours' memory has ended it once, so it gets no new ones."""
    return not trial.is_final and any("room" in incident.evidence for incident in trial.incidents[-1:])


def _given_by_hand(draws: Draws, given: list[Draws]) -> list[str]:
    return [name for name, draw in draws.items() if any(each.get(name) == draw for each in given)]
