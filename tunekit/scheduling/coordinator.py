"""The coordinator makes every decision of a search: which trial starts, which goes on, and when the search ends.

It reads the journal's record and writes each decision to the journal, so a resume reads what was decided and never
decides it again. It knows nothing of Ray, sockets or threads, and the time is passed in.
"""

from collections import Counter, deque

from tunekit.sampling.growing import GrowingSampler
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling.breaker import Breaker
from tunekit.scheduling.endings import Ending, budget_ending, count_ending, failure_cap_ending, storage_ending
from tunekit.scheduling.losses import record_loss
from tunekit.scheduling.pruning import Pruner
from tunekit.spec.events import Cause, Decided, Position, Tick, TrialCreated, TrialEnded, TrialReopened, Warned
from tunekit.spec.experiment import Experiment
from tunekit.spec.objects import resume_caveats
from tunekit.store.records import Journal, TrialRecord
from tunekit.store.retention import CAUSES_THAT_START_OVER

_MOST_LOSSES_WITHOUT_PROGRESS = 3
_VALUES_OF_A_TELLING_CURVE = 3  # Fewer can agree by chance, as accuracies do.
_TICK_SECONDS = 10.0


class Coordinator:
    def __init__(self, experiment: Experiment, journal: Journal, retry_failed: bool = False) -> None:
        self._experiment = experiment
        self._journal = journal
        self._record = record = journal.record
        self.spent = self._spent_before = self._last_tick = record.spent
        self._pruner = Pruner(experiment)
        self._sampler = Sampler(experiment) if experiment.space else GrowingSampler(experiment, record)
        for kind, message in resume_caveats(experiment.sampler, experiment.scheduler):
            if all(warning.message != message for warning in record.warnings):
                journal.append(Warned(None, kind, message))
        for trial in record.trials.values():
            self._take_up(trial, retry_failed)
        self._open = {trial.id: trial for trial in record.trials.values() if not trial.is_final}
        self._waiting = deque(self._open.values())
        self._best_ended = next((trial.final_score for trial in record.ranking() if trial.is_final), None)
        self._losses: Counter[tuple[int, Position]] = Counter()
        self._breaker = Breaker(record)
        self._is_space_used_up = False
        self._curves: dict[tuple[float, ...], TrialRecord] = {}
        self.early_ending = failure_cap_ending(experiment, record)
        """Set once the search is to end before its trials have."""
        self._check_budgets()

    @property
    def has_work(self) -> bool:
        trials = self._experiment.trials
        has_budget = not self._is_space_used_up and not (trials and len(self._record.trials) >= trials)
        return not self.early_ending and (bool(self._waiting) or has_budget)

    @property
    def ending(self) -> Ending:
        if self.early_ending and self.early_ending.reason == "target" and not self._has_reached_the_target():
            return Ending("aborted", "target", "the trial that reached the target then failed")
        return self.early_ending or count_ending(self._experiment, self._record)

    def next_trial(self) -> TrialRecord | None:
        """The trial to run in a free slot: one that was interrupted or lost, or else a new one."""
        self._check_budgets()
        if not self.has_work:
            return None
        trial = self._waiting.popleft() if self._waiting else self._create_trial()
        if trial:
            self._breaker.started(trial)
        return trial

    def may_go_on(self, trial: TrialRecord) -> bool:
        """Whether a running trial continues after its latest report."""
        verdict = self._pruner.judge(trial)
        if verdict and not trial.is_final and trial.pruned_at is None:
            self._journal.append(Decided(trial.id, trial.position, verdict))
        return trial.pruned_at is None

    def returned(self, trial: TrialRecord) -> None:
        """The trial's supervisor is done with it."""
        if trial.is_final:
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
        self._end_if_failed(trial)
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

    def _create_trial(self) -> TrialRecord | None:
        if self._breaker.ending(has_work=True) or any(map(_waits_for_room, self._open.values())):
            return None
        number = self._record.next_trial
        if (draws := self._sampler.ask(number, self._open.values())) is None:
            self._is_space_used_up = True
            return None
        config, seed = self._experiment.config_and_seed(number, draws)
        draws, proposal = (draws, {}) if self._experiment.space else ({}, draws)
        self._journal.append(TrialCreated(number, config, draws, seed, proposal))
        if trial := self._record.trials.get(number):  # Unless the disk is full.
            self._open[number] = trial
        return trial

    def _take_up(self, trial: TrialRecord, retry_failed: bool) -> None:
        """Rebuild what the sampler and the scheduler knew of a trial from before this start."""
        self._end_if_failed(trial)
        if retry_failed and trial.can_be_retried:
            self._journal.append(TrialReopened(trial.id, trial.cause in CAUSES_THAT_START_OVER))
        self._sampler.add(trial.id, trial.draws)
        if trial.is_final:
            self._learn_from(trial)
        else:
            # A latest score without a decision is judged when the trial's next supervisor asks.
            is_undecided = bool(trial.scores) and trial.scores[-1].position == trial.position > trial.decided_at
            self._pruner.judge(trial, len(trial.scores) - is_undecided)

    def _end_if_failed(self, trial: TrialRecord) -> None:
        """A kill can come between the incident that fails a trial and the line that ends it."""
        if trial.cause and not trial.is_final:
            self._journal.append(TrialEnded(trial.id, "failed", trial.cause))

    def _learn_from(self, trial: TrialRecord) -> None:
        self._sampler.tell(trial)
        self._pruner.finish(trial)

    def _check_budgets(self) -> None:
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
