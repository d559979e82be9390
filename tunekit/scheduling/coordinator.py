"""The coordinator makes every decision of a search: which trial starts, which goes on, and when the search ends.

It reads the journal's record and writes each decision to the journal, so a resume reads what was decided and never
decides it again. It knows nothing of Ray, sockets or threads, and the time is passed in.

Its caller asks `next_trial` for each free slot, `decide` after each report, and gives each trial back through
`returned` or `lost`. Once no trial runs and `has_work` is false, it calls `begin_next_phase`.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any

from tunekit.basics.errors import refusal
from tunekit.basics.values import label, value_at
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import (
    Cause,
    Decided,
    Decision,
    Queued,
    SettingsChanged,
    StopRequested,
    Tick,
)
from tunekit.model.origin import Kind
from tunekit.model.search_record import Journal
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling import forks, population, racing, recovering, steering
from tunekit.scheduling.breaker import Breaker
from tunekit.scheduling.budget import Budget, tightest_budget
from tunekit.scheduling.endings import (
    Ending,
    cutting_short,
    failure_cap_ending,
    incident_ending,
    is_on_a_plateau,
    natural_ending,
)
from tunekit.scheduling.lost_supervisors import LostSupervisors
from tunekit.scheduling.new_configs import NewConfigs
from tunekit.scheduling.open_trials import OpenTrials
from tunekit.scheduling.pruning import Pruner
from tunekit.scheduling.twins import Twins

_TICK_SECONDS = 10.0


class Phase(Enum):
    SEARCHING = auto()
    """New configs are tried, within the budget."""
    CONFIRMING = auto()
    """The finalists run on fresh seeds. This comes on top of the budget."""
    CATCHING_UP = auto()
    """After `tunekit confirm` has ruled leaders out, a trial that was pruned behind them is trained to its end."""


class Coordinator:
    def __init__(
        self, experiment: Experiment, journal: Journal, retry_failed: bool = False, only_confirms: Ending | None = None
    ) -> None:
        """With `only_confirms`, no new config is tried, and the search ends that way again after the confirmation."""
        self.experiment = experiment
        self.early_ending: Ending | None = None
        """This is set once the phase is to end before its trials have, as for an interrupt or a spent budget."""
        self.spent = self._spent_before = self._last_tick = journal.record.spent
        self._journal, self._record = journal, journal.record
        self._phase = Phase.CONFIRMING if only_confirms else Phase.SEARCHING
        self._phase_after_a_confirmation = Phase.CATCHING_UP if only_confirms else Phase.SEARCHING
        self._ending_of_the_search = only_confirms
        """How the searching phase has ended. Later phases leave that as it is, unless they are cut short."""
        self._pruner, self._new_configs = Pruner(experiment), NewConfigs(experiment, journal)
        self._breaker, self._losses, self._twins = Breaker(self._record), LostSupervisors(journal), Twins()
        self._open = OpenTrials(journal)
        """The trials of this phase that have not ended."""
        self._lets_a_new_config_go_first = False
        self._best_ended_score: float | None = None

        recovering.warn_of_objects_that_cannot_resume(experiment, journal)
        for trial in self._record.trials.values():
            recovering.reopen_or_end(trial, journal, retry_failed)
            if self._phase is Phase.SEARCHING:
                self._replay(trial)
        self._best_ended_score = self._best_score(trial for trial in self._record.standing.eligible if trial.is_final)
        if self._phase is Phase.SEARCHING:
            self._begin_searching()
        else:
            self._begin_confirming()

    @property
    def has_work(self) -> bool:
        """Whether there may be a trial to start."""
        return not self.early_ending and bool(self._open.waiting or self._open.paused or self._wants_new_configs)

    @property
    def trials_left(self) -> float:
        """An estimate of how many trials are still to end, including the open ones."""
        used, experiment = self._record.trials_used, self.experiment
        new = (experiment.planned_trials or math.inf) - used
        if experiment.time_budget:
            new = min(new, used * (experiment.time_budget / max(self.spent, 1.0) - 1))
        if experiment.trainings:
            new = min(new, used * (1 / max(self._budget.share_spent, 1 / experiment.trainings) - 1))
        return len(self._open) + max(new, 0)

    @property
    def ending(self) -> Ending:
        """How the search ends if nothing more runs."""
        if not self.early_ending:
            return self._ending_of_the_search or natural_ending(
                self.experiment, self._record, self._key_of_the_spent_budget
            )
        if self.early_ending.reason == "target" and not self._is_at_the_target:
            return Ending("aborted", "target", "the trial that reached the target then failed")
        return self.early_ending

    def next_trial(self) -> TrialRecord | None:
        """Return the trial for a free slot. Waiting trials and forks come first, then new configs, then paused ones."""
        self._check_budgets()
        if not self.has_work:
            return None
        is_a_new_configs_turn = self._lets_a_new_config_go_first or not self._open.waiting
        self._lets_a_new_config_go_first = False
        trial = self._try_a_new_config() if self._wants_new_configs and is_a_new_configs_turn else None
        if self.experiment.interval and self._open.have_all_paused:
            for replaced in self._open.select(self.experiment):
                self.returned(replaced)
        trial = trial or self._take_an_open_trial()
        if trial and not trial.is_repeat:
            self._breaker.started(trial)
        return trial

    def config_of(self, trial: TrialRecord) -> dict[str, Any]:
        return self._new_configs.config_of(trial)

    def decide(self, trial: TrialRecord) -> Decision:
        """Return what a running trial does after its latest report."""
        self._ask_the_scheduler(trial)
        by_its_limits = self.experiment.limits.decide(trial)
        if trial.decision is Decision.PRUNE or by_its_limits is Decision.GO:
            return trial.decision
        return by_its_limits

    def retries_left(self, trial: TrialRecord) -> int:
        return self.experiment.limits.retries_left(trial)

    def returned(self, trial: TrialRecord) -> None:
        """Take a trial back from its supervisor, which is done with it."""
        recovering.end_if_due(trial, self._journal)
        incident = trial.incident_of_the_last_attempt
        if trial.status == "paused":
            self._open.paused.append(trial)
        elif trial.is_final:
            self._close(trial)
        elif incident:
            self.end_early(incident_ending(incident))
        self._check_budgets()
        if trial.is_final or trial.status == "paused" or self.early_ending:
            return
        if incident and incident.need == "gpu":
            self._open.waiting.appendleft(trial)
        else:
            self.lost(trial, "node_lost", "its supervisor gave it up before its end")

    def moved(self, trial: TrialRecord) -> None:
        """Take back a trial that is to run on other hardware.

        After two faults in a row it lets another trial go first, which shows whether the hardware fails that one too.
        """
        recovering.end_if_due(trial, self._journal)
        if trial.is_final:
            self.returned(trial)
            return
        self._open.waiting.append(trial)
        causes = [incident.cause for incident in trial.incidents[-2:]]
        self._lets_a_new_config_go_first = causes == ["hardware", "hardware"]

    def lost(self, trial: TrialRecord, cause: Cause, message: str, stack: str = "") -> None:
        """Take back a trial whose supervisor is gone. It waits for another, unless that keeps happening."""
        recovering.end_if_due(trial, self._journal)
        if not trial.is_final and not self.early_ending:
            self.end_early(self._losses.record(self.experiment, trial, cause, message, stack))
        if trial.is_final:
            self.returned(trial)
        else:
            self._open.waiting.append(trial)

    def unschedulable(self, trials: list[TrialRecord], message: str) -> None:
        """Fail these trials, which have waited in vain for their resources, and end the search."""
        for trial in trials:
            self.lost(trial, "unschedulable", message)
            self.early_ending = None  # So many failures must not be blamed on the code.
        self.end_early(Ending("aborted", "unschedulable", f"{message}; free some, ask for less, or raise ray.wait"))

    def begin_next_phase(self) -> bool:
        """Call this once no trial runs. Return whether there is more to run."""
        if self._phase is Phase.CONFIRMING:
            self._take_up_wrongly_pruned_trials()
        elif self.ending.state == "finished":
            self._ending_of_the_search, self.early_ending = self.ending, None
            self._begin_confirming()
        else:
            return False
        return self.has_work

    def add(self, values: Mapping[str, Any]) -> str:
        """Queue a config. Like `stop` and `change`, this returns what has happened, or raises `InputError`."""
        if self._phase is not Phase.SEARCHING or self.early_ending:
            raise refusal("the search is ending", "add the config once it has ended, and resume it")
        self._journal.append(Queued(steering.wanted_draws(self.experiment, self._record, values)))
        return f"The config is queued, as number {len(self._record.queue)} in line."

    def stop(self, number: int) -> str:
        """Stop a trial for good. If it is running, its supervisor learns of that with its next heartbeat."""
        trial = self._open.get(number)
        if trial is None or trial.is_final:
            message = steering.why_it_cannot_be_stopped(self._record, number)
            numbers = ", ".join(str(each.id) for each in self._open)
            raise refusal(message, f"the open trials are {numbers or 'none'}")
        self._journal.append(StopRequested(number))
        if self._open.withdraw(trial):
            self.returned(trial)
        return f"Trial {number} is told to stop, and counts as pruned."

    def change(self, values: Mapping[str, Any]) -> str:
        """Change settings of the experiment, by their dotted keys."""
        if self.early_ending:
            raise refusal("the search is ending", "resume it with the new settings")
        self.experiment = steering.changed(self.experiment, values)
        described = self.experiment.describe()
        settings = {key: value_at(described, key) for key in values}
        self._journal.append(SettingsChanged(settings))
        if self._phase is not Phase.CONFIRMING:
            self.end_early(failure_cap_ending(self.experiment, self._record))
        return f"Now {', '.join(f'{key} is {label(value)}' for key, value in settings.items())}."

    def end_early(self, ending: Ending | None) -> None:
        """Start no more trials, and have the loop stop the running ones. `None` changes nothing.

        The first ending stands. But an interrupt replaces it, so that Ctrl-C waits for no slow end or confirmation.
        """
        if ending and (self.early_ending is None or ending.state == "interrupted"):
            self.early_ending = ending

    def advance(self, seconds: float) -> None:
        """Take note that so many seconds have passed since this start or resume."""
        self.spent = self._spent_before + seconds
        self._check_budgets()
        if self.experiment.time_budget and self._phase is Phase.SEARCHING and not self._open:
            self._plan_forks()  # Time alone can bring the search to its close, and then no trial's end will say so.
        if self.spent - self._last_tick > _TICK_SECONDS:
            self._last_tick = self.spent
            self._journal.append(Tick())

    # Phases

    def _replay(self, trial: TrialRecord) -> None:
        """Show the sampler and the scheduler what they knew of a trial before this start."""
        self._new_configs.remember(trial)
        if trial.is_final:
            self._learn_from(trial)
        elif not trial.is_repeat:
            # A latest score without a decision is judged when the trial's next supervisor asks.
            is_undecided = bool(trial.scores) and trial.scores[-1].position == trial.position > trial.decided_at
            self._pruner.judge(trial, len(trial.scores) - is_undecided)

    def _begin_searching(self) -> None:
        for trial in self._record.trials.values():
            if not (trial.origin.kind is Kind.CONFIRMATION or trial.is_final or trial.is_forbidden):
                self._open.add(trial, recovering.is_paused(trial, self.experiment))
        self.end_early(failure_cap_ending(self.experiment, self._record))
        self._check_budgets()
        self._plan_forks()

    def _begin_confirming(self) -> None:
        self._phase = Phase.CONFIRMING
        if event := forks.confirmation_due(self.experiment, self._record):
            self._journal.append(event)
        self._open = OpenTrials(self._journal, forks.missing_confirmations(self._record))

    def _take_up_wrongly_pruned_trials(self) -> None:
        """Leaders can break a constraint on the fresh seeds, after other trials were pruned behind them."""
        assert self._ending_of_the_search
        if self.early_ending or self._ending_of_the_search.reason not in ("trials", "space", "plateau"):
            return
        phase = self._phase_after_a_confirmation
        # `tunekit confirm` has only the journal, which cannot hold a config with objects in it.
        if phase is Phase.CATCHING_UP and any(trial.literal is None for trial in self._record.own_trials):
            return
        if pruned := forks.wrongly_pruned(self._record):
            self._phase, self._open.waiting = phase, deque(pruned)
            if phase is Phase.SEARCHING:
                self._ending_of_the_search = None

    # Starting trials

    @property
    def _wants_new_configs(self) -> bool:
        if self._phase is not Phase.SEARCHING:
            return False
        if self._record.queue or self._new_configs.are_the_defaults_due:
            return True  # The user has asked for these, so they run whatever the budget is.
        if self._record.trials_used >= (self.experiment.trials or math.inf) or self._new_configs.are_used_up:
            return False
        return not self._key_of_the_spent_budget and not is_on_a_plateau(self.experiment, self._record)

    @property
    def _budget(self) -> Budget:
        return tightest_budget(self.experiment, self._record, self.spent)

    @property
    def _key_of_the_spent_budget(self) -> str | None:
        """The key of the budget that cannot pay for a new config to its end and on all its seeds, if there is one.

        A space that is used up has no new config to pay for, and is then the reason for the end.
        """
        budget = self._budget
        if self._new_configs.are_used_up or budget.pays_for(racing.cost_of_a_new_config(self._record)):
            return None
        return budget.key

    def _try_a_new_config(self) -> TrialRecord | None:
        if self._breaker.ending(has_work=True) or any(map(_waits_for_memory, self._open)):
            return None
        self._new_configs.withdraw_forbidden_requests()
        if not self._wants_new_configs:
            return None
        if event := self._new_configs.propose(running=list(self._open)):
            return self._open.create(event)
        self._plan_forks()  # The space is used up, so the search is closing.
        return None

    def _take_an_open_trial(self) -> TrialRecord | None:
        """Only the searching phase keeps to the budget. The members of a population go on only after a selection."""
        if self._open.waiting:
            budget = self._budget if self._phase is Phase.SEARCHING else Budget()
            if trial := self._open.take_a_waiting_trial(budget):
                return trial
        return None if self.experiment.interval else self._open.take_a_paused_trial()

    def _plan_forks(self) -> None:
        keeps_to_the_budget = self._phase is Phase.SEARCHING
        self._open.plan_forks(self.experiment, self._budget, self._wants_new_configs, keeps_to_the_budget)

    # Judging and ending trials

    def _ask_the_scheduler(self, trial: TrialRecord) -> None:
        """Write its decision to the journal, if it has one."""
        decision = None if trial.is_repeat else self._pruner.judge(trial)
        if self.experiment.interval and population.is_due_to_pause(trial, self.experiment.interval):
            decision = Decision.PAUSE
        if decision is None or trial.is_final or trial.decision is Decision.PRUNE:
            return
        # A trial that is on its way to a pause still pauses, whatever its later scores are.
        if not (trial.decision is Decision.PAUSE and decision is Decision.GO):
            self._journal.append(Decided(trial.id, trial.position, decision))

    def _close(self, trial: TrialRecord) -> None:
        """Draw the consequences of a trial's end."""
        self._open.close(trial)
        if trial.origin.kind is Kind.CONFIRMATION:
            return
        self._learn_from(trial)
        if trial.origin.kind is Kind.REPEAT:
            assert trial.parent is not None
            self._best_ended_score = self._best_score([self._record.trials[trial.parent]])
            self._plan_forks()
            return
        self._best_ended_score = self._best_score([trial])
        if warning := self._twins.warning_for(trial):
            self._journal.append(warning)
        self._breaker.ended(trial)
        self._plan_forks()
        if not self._open:  # The breaker lets running trials finish, since they may be healthy.
            self.end_early(self._breaker.ending(self.has_work))
        if trial.status == "failed":
            self.end_early(failure_cap_ending(self.experiment, self._record))

    def _learn_from(self, trial: TrialRecord) -> None:
        self._new_configs.learn_from(trial)
        if not trial.is_repeat:
            self._pruner.finish(trial)

    def _check_budgets(self) -> None:
        if self._phase is not Phase.CONFIRMING:
            self.end_early(cutting_short(self.experiment, self._best_score(self._open), self.spent))

    @property
    def _is_at_the_target(self) -> bool:
        return self.experiment.objective.reaches(self._best_score(self._open), self.experiment.target)

    def _best_score(self, trials: Iterable[TrialRecord]) -> float | None:
        """Return the best settled score of these trials and of all that have ended."""
        scores = [self._best_ended_score, *(trial.settled_score for trial in trials if trial.status != "failed")]
        return min((score for score in scores if score is not None), key=self.experiment.objective.loss, default=None)


def _waits_for_memory(trial: TrialRecord) -> bool:
    """Its neighbours' memory has ended its last attempt, so it gets no new neighbours."""
    return not trial.is_final and bool(trial.incidents) and trial.incidents[-1].need in ("memory", "gpu_memory")
