"""Sample a space that an Optuna objective defines as it runs.

A new trial gets a proposal for every hyperparameter that is known so far, and takes those that it asks for. Whenever
the space has grown, the sampler is built anew and told every result again.
"""

from collections.abc import Iterable
from typing import Any

from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.sampler import WARM_START_TRIALS, Sampler


class GrowingSampler:
    def __init__(self, experiment: Experiment, record: SearchRecord) -> None:
        self._experiment, self._record = experiment, record
        self._forms: dict[str, Any] = {}
        self._sampler = Sampler(experiment.with_space({}))
        self._earlier = record.experiment.get("warm_start_configs", [])
        self._starts = [*experiment.starts, *self._earlier[:WARM_START_TRIALS]]
        self._told: list[tuple[TrialRecord, int]] = []
        """With how many seeds each had had."""

    def ask(self, trial: int, running: Iterable[TrialRecord] = (), wanted: Draws | None = None) -> Draws | None:
        self._follow_the_space()
        running = list(running)
        for other in running:
            self._sampler.add(other.id, other.draws)
        start = next(iter(self._starts[self._record.trials_used :]), {}) if wanted is None else wanted
        return (self._sampler.ask(trial, running) or {}) | start

    def add(self, trial: int, draws: Draws) -> None:
        """Its draws are only known once it has ended."""

    def tell(self, trial: TrialRecord) -> None:
        self.revise(trial, 1)

    def revise(self, trial: TrialRecord, seeds: int) -> None:
        self._follow_the_space()
        self._told.append((trial, seeds))
        self._teach(trial, seeds)

    def _follow_the_space(self) -> None:
        if self._forms != (forms := self._record.suggested):
            self._forms, self._sampler = forms, Sampler(self._experiment.with_space(forms), False, self._earlier)
            for told in self._told:
                self._teach(*told)

    def _teach(self, trial: TrialRecord, seeds: int) -> None:
        if seeds > 1:
            self._sampler.revise(trial, seeds)
        else:
            self._sampler.add(trial.id, trial.draws)
            self._sampler.tell(trial)
