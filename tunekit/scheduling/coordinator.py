"""Which trial runs next, and when the search is over. Knows nothing of Tune."""

import time
from collections import Counter, deque

import cloudpickle

from tunekit.sampling.sampler import Sampler
from tunekit.scheduling.endings import Ending, FailureCount, budget_ending, count_ending
from tunekit.scheduling.pruning import Pruner
from tunekit.spec.events import Cause, Incident, Tick, TrialCreated, TrialEnded, TrialReopened, Warned
from tunekit.spec.experiment import Experiment
from tunekit.spec.objects import resume_caveats
from tunekit.store.recorder import Recorder
from tunekit.store.records import TrialRecord
from tunekit.store.remote import StorageOutage
from tunekit.store.retention import CAUSES_THAT_START_OVER
from tunekit.supervision.plan import Assignment
from tunekit.system.clock import WatchClock
from tunekit.watchdog.diagnoses import diagnose

_MOST_LOSSES_WITHOUT_PROGRESS = 3
_VALUES_OF_A_TELLING_CURVE = 3  # Fewer can agree by chance, as accuracies do.
_TICK_SECONDS = 10.0


class Coordinator:
    def __init__(self, experiment: Experiment, recorder: Recorder, retry_failed: bool) -> None:
        self._experiment = experiment
        self._recorder = recorder
        self._record = record = recorder.record
        self._clock = WatchClock(longest_gap=30.0)
        self._spent_before = record.spent
        for trial in record.trials.values():
            if retry_failed and trial.status == "failed":
                recorder.append(TrialReopened(trial.id, trial.cause in CAUSES_THAT_START_OVER))
        for kind, message in resume_caveats(experiment.sampler, experiment.scheduler):
            if all(warning.message != message for warning in record.warnings):
                recorder.append(Warned(None, kind, message))
        self.pruner = Pruner(experiment)
        self._sampler = Sampler(experiment)
        for trial in record.trials.values():
            self._sampler.add(trial.id, trial.draws)
            if trial.is_final:
                self._sampler.tell(trial)
                self.pruner.judge(trial)
        self._waiting = deque(trial for trial in record.trials.values() if not trial.is_final)
        for trial in self._waiting:
            self.pruner.judge(trial)
        self._open = {trial.id: trial for trial in self._waiting}
        self._best_ended = next((trial.score for trial in record.ranking() if trial.is_final), None)
        self._losses: Counter[tuple[int, int]] = Counter()
        self._failures = FailureCount(experiment.max_failed_trials, record)
        self._used_up = False
        self._curves: dict[tuple[float | None, ...], TrialRecord] = {}
        self.cut_short: Ending | None = self._failures.over_the_cap()
        self.review()

    @property
    def spent(self) -> float:
        return self._spent_before + self._clock.now()

    @property
    def has_work(self) -> bool:
        trials = self._experiment.trials
        has_budget = not self._used_up and not (trials and len(self._record.trials) >= trials)
        return not self.cut_short and (bool(self._waiting) or has_budget)

    @property
    def ending(self) -> Ending:
        if self.cut_short and self.cut_short.reason == "target" and self._best_is_lost():
            return Ending("aborted", "target", "the trial that reached the target then failed")
        return self.cut_short or count_ending(self._experiment, self._record)

    def next_trial(self) -> TrialRecord | None:
        self.review()
        if not self.has_work:
            return None
        if self._waiting:
            return self._waiting.popleft()
        number = self._record.next_trial
        if (draws := self._sampler.ask(number, self._open.values())) is None:
            self._used_up = True
            return None
        config, seed = self._experiment.config_and_seed(number, draws)
        self._recorder.append(TrialCreated(number, config, draws, seed))
        if trial := self._record.trials.get(number):
            self._open[number] = trial
        return trial

    def assignment(self, trial: TrialRecord) -> Assignment:
        config = self._experiment.search_space.config(trial.draws, trial.config, trial.seed)
        return Assignment(trial, cloudpickle.dumps(config), self.pruner.judge(trial))

    def returned(self, trial: TrialRecord) -> None:
        """The trial's supervisor is done with it."""
        if trial.is_final:
            del self._open[trial.id]
            self._sampler.tell(trial)
            self.pruner.judge(trial)
            self._best_ended = self._best([trial])
            self._warn_of_twins(trial)
            self.cut(self._failures.add(trial))
        elif trial.incidents and trial.incidents[-1].action == "stop_search":
            message = trial.incidents[-1].message
            if message.startswith(StorageOutage.__name__):
                self.cut(Ending("aborted", "storage_failed", message.partition(": ")[2]))
            else:
                self.cut(Ending("aborted", "disk_full", f"the disk is full ({message})"))
        self.review()

    def lost(self, trial: TrialRecord, cause: Cause, message: str, stack: str = "") -> None:
        """The supervisor is gone. That is not the trial's fault, unless it keeps happening at one place."""
        if trial.status in ("pending", "running", "interrupted") and not self.cut_short:
            self._losses[trial.id, trial.epochs] += 1
            gives_up = cause == "unschedulable" or self._losses[trial.id, trial.epochs] >= _MOST_LOSSES_WITHOUT_PROGRESS
            saved = f"from epoch {trial.checkpoints[-1].epoch}" if trial.checkpoints else "to start over"
            incident = Incident(
                trial.id,
                trial.attempts,
                cause,
                trial.epochs + 1,
                "epoch" if trial.epochs else "startup",
                message,
                "fail" if gives_up else "restart",
                "failed" if gives_up else f"requeued {saved}, which uses up no retry",
                stack=stack,
                signature=cause,
            )
            if (known := diagnose("exception", message)) and known.action == "stop_search":
                incident.action, incident.outcome, incident.fix = (
                    known.action,
                    "stopping the search",
                    known.fix,
                )
            self._recorder.append(incident)
            if incident.action == "fail":
                self._recorder.append(TrialEnded(trial.id, "failed", cause))
            else:
                self._waiting.append(trial)
        self.returned(trial)

    def unschedulable(self, trials: list[TrialRecord], message: str) -> None:
        for trial in trials:
            self.lost(trial, "unschedulable", message)
            self.cut_short = None  # So many failures must not be blamed on the code.
        self.cut(Ending("aborted", "unschedulable", f"{message}; free some, ask for less, or raise ray.wait"))

    def cut(self, ending: Ending | None) -> None:
        """End the search before its trials have. An interrupt overrules an ending that is still under way."""
        if ending and (self.cut_short is None or ending.state == "interrupted"):
            self.cut_short = ending

    def review(self) -> None:
        if failure := self._recorder.failure:
            is_full = diagnose("exception", str(failure))
            reason = "disk_full" if is_full and is_full.action == "stop_search" else "disk_error"
            self.cut(Ending("aborted", reason, f"cannot write to the search folder: {failure.strerror}"))
        self.cut(budget_ending(self._experiment, self._best(list(self._open.values())), self.spent))
        if time.time() - self._record.updated > _TICK_SECONDS:
            self._recorder.append(Tick())

    def _warn_of_twins(self, trial: TrialRecord) -> None:
        curve = tuple(trial.score_at(epoch) for epoch in trial.history)
        if len(set(curve) - {None}) < _VALUES_OF_A_TELLING_CURVE:
            return
        twin = self._curves.setdefault(curve, trial)
        if names := [name for name in twin.draws | trial.draws if twin.draws.get(name) != trial.draws.get(name)]:
            message = f"its curve is exactly that of trial {twin.id}, although {', '.join(names)} differs"
            self._recorder.append(Warned(trial.id, "same_curve", f"{message}; check that the config reaches the model"))

    def _best(self, trials: list[TrialRecord]) -> float | None:
        scores = [self._best_ended, *(trial.score for trial in trials if trial.status != "failed")]
        return min(
            (score for score in scores if score is not None),
            key=self._experiment.objective.loss,
            default=None,
        )

    def _best_is_lost(self) -> bool:
        best = self._best(list(self._open.values()))
        return not self._experiment.objective.reaches(best, self._experiment.target)
