"""Ask Ray's scheduler about trials as the journal knows them, so that its rungs outlive Tune's trials."""

from dataclasses import dataclass
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler

from tunekit.spec.experiment import Experiment
from tunekit.store.records import TrialRecord


@dataclass(frozen=True)
class _StandIn:
    """All that a stopping scheduler needs of a Tune trial."""

    trial_id: str


class _NoController:
    def get_live_trials(self) -> list[Any]:
        return []  # So the median rule never pauses a trial to let another run.


class Pruner:
    def __init__(self, experiment: Experiment) -> None:
        settings = experiment.scheduler
        common = {"time_attr": "epoch", "metric": "score", "mode": experiment.mode}
        grace = min(settings.grace, experiment.epochs)
        if settings.type == "asha":
            self._scheduler = ASHAScheduler(
                max_t=experiment.epochs,
                grace_period=grace,
                reduction_factor=settings.reduction,
                stop_last_trials=False,  # A trial ends itself at `epochs`, as completed.
                **common,
            )
        elif settings.type == "median":
            self._scheduler = MedianStoppingRule(grace_period=grace, **common)
        else:
            self._scheduler = FIFOScheduler()
        self._epochs = experiment.epochs
        self._seen: dict[_StandIn, int] = {}
        self._pruned_at: dict[_StandIn, int] = {}

    def judge(self, trial: TrialRecord) -> int | None:
        """Show the scheduler each epoch that it has not seen. Returns the epoch at which the trial is pruned."""
        stand_in, controller = _StandIn(f"{trial.id}.{trial.generation}"), _NoController()
        if stand_in not in self._seen:
            self._scheduler.on_trial_add(controller, stand_in)
        for epoch in range(self._seen.setdefault(stand_in, 0) + 1, trial.epochs + 1):
            if (score := trial.score_at(epoch)) is None or stand_in in self._pruned_at:
                continue
            self._seen[stand_in] = epoch
            decision = self._scheduler.on_trial_result(controller, stand_in, {"epoch": epoch, "score": score})
            # In a replay, an earlier epoch was already let through.
            if decision == TrialScheduler.STOP and epoch == trial.epochs < self._epochs:
                self._pruned_at[stand_in] = epoch
        return self._pruned_at.get(stand_in)
