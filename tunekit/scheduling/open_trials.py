"""The trials that have not ended, and the order in which they get a free slot.

An open trial runs, waits or is paused. Planned forks wait in the same line, and become trials only when their turn
comes, as the budget or the leaders may have changed by then.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Decided, Decision, TrialCreated
from tunekit.model.origin import Kind
from tunekit.model.search_record import Journal
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling import forks, population, racing
from tunekit.scheduling.budget import Budget, is_down_to_its_last_training
from tunekit.scheduling.forks import Fork


class OpenTrials:
    def __init__(self, journal: Journal, waiting: Iterable[TrialRecord | Fork] = ()) -> None:
        self.waiting: deque[TrialRecord | Fork] = deque(waiting)
        self.paused: list[TrialRecord] = []
        self._journal, self._record = journal, journal.record
        self._by_number = {each.id: each for each in self.waiting if isinstance(each, TrialRecord)}

    def __iter__(self) -> Iterator[TrialRecord]:
        return iter(self._by_number.values())

    def __len__(self) -> int:
        """Planned forks do not count, as they are no trials yet."""
        return len(self._by_number)

    def get(self, number: int) -> TrialRecord | None:
        return self._by_number.get(number)

    def add(self, trial: TrialRecord, is_paused: bool) -> None:
        """Have a trial that the journal knows wait for a slot, or for the end of its pause."""
        self._by_number[trial.id] = trial
        queue = self.paused if is_paused else self.waiting
        queue.append(trial)

    def create(self, event: TrialCreated) -> TrialRecord | None:
        """Open a new trial. Return `None` if the disk is full, so that the journal has not taken it."""
        self._journal.append(event)
        if trial := self._record.trials.get(event.trial):
            self._by_number[trial.id] = trial
        return trial

    def close(self, trial: TrialRecord) -> None:
        self._by_number.pop(trial.id, None)

    def withdraw(self, trial: TrialRecord) -> bool:
        """Take a trial out of its line, and return whether it was in one. Otherwise it runs."""
        for queue in (self.waiting, self.paused):
            if trial in queue:
                queue.remove(trial)
                return True
        return False

    def take_a_waiting_trial(self, budget: Budget) -> TrialRecord | None:
        """Return the first waiting trial, or create the first planned fork. One that `budget` cannot pay is dropped."""
        while self.waiting:
            waiting = self.waiting.popleft()
            if not isinstance(waiting, Fork):
                return waiting
            if self._can_afford(waiting, budget):
                return self.create(waiting.creation(self._record))
        return None

    def take_a_paused_trial(self) -> TrialRecord | None:
        if not self.paused:
            return None
        trial = self.paused.pop(0)
        self._journal.append(Decided(trial.id, trial.position, Decision.GO))
        return trial

    def plan_forks(
        self, experiment: Experiment, budget: Budget, wants_new_configs: bool, keeps_to_the_budget: bool
    ) -> None:
        """Queue the forks that the journal calls for. Repeats are planned anew each time, as the leaders change.

        The budget always shapes the plan. Only with `keeps_to_the_budget` is a fork dropped because it costs too much.
        """
        self.waiting = deque(each for each in self.waiting if not _is_a_planned_repeat(each))
        if any(isinstance(each, Fork) for each in self.waiting):
            return
        record, limit = self._record, budget if keeps_to_the_budget else Budget()
        if record.first_at_length:
            self._queue(forks.longer_trainings(experiment, record), limit)
        if not self.waiting and is_down_to_its_last_training(budget, record):
            self._queue(forks.wrongly_pruned(record) or forks.best_unfinished(record), limit)
        if not (self._by_number or self.waiting or wants_new_configs):
            self._queue(forks.wrongly_pruned(record), limit)
        if experiment.repeats > 1:
            self._queue(racing.further_seeds(experiment, record, budget, wants_new_configs), limit)

    @property
    def have_all_paused(self) -> bool:
        return 0 < len(self.paused) == len(self) and not self.waiting

    def select(self, experiment: Experiment) -> list[TrialRecord]:
        """Replace the worst members of a paused population by forks of the best, and let the others go on.

        Return the members that have been replaced.
        """
        for event in population.select(experiment, self._record, self.paused):
            if not isinstance(event, TrialCreated):
                self._journal.append(event)
            elif fork := self.create(event):
                self.waiting.append(fork)
        members, self.paused = self.paused, []
        for trial in members:
            if not trial.is_final:
                self.add(trial, is_paused=trial.is_pausing)
        return [trial for trial in members if trial.is_final]

    def _queue(self, planned: list[Fork], budget: Budget) -> None:
        self.waiting += [fork for fork in planned if self._can_afford(fork, budget)]

    def _can_afford(self, fork: Fork, budget: Budget) -> bool:
        cost = fork.cost(self._record)
        return cost == 0 or budget.pays_for(cost)


def _is_a_planned_repeat(waiting: TrialRecord | Fork) -> bool:
    return isinstance(waiting, Fork) and waiting.kind is Kind.REPEAT
