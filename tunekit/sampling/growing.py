"""Sample a space that an Optuna objective defines as it runs.

A new trial gets a proposal for every hyperparameter that is known so far, and takes those that it asks for. Whenever
the space has grown, the sampler is built anew and told every result again.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.sampler import WARM_START_TRIALS, Sampler


class _Lesson(NamedTuple):
    """A trial has ended, or has had a further seed."""

    trial: TrialRecord
    seeds: int


class GrowingSampler:
    """This has the methods of `Sampler`, and stands in for it."""

    def __init__(self, experiment: Experiment, record: SearchRecord) -> None:
        self._experiment, self._record = experiment, record
        self._forms: dict[str, Any] = {}
        """The space for which the present sampler was built."""
        self._sampler = Sampler(experiment.with_space({}))
        self._warm_start_configs = record.experiment.get("warm_start_configs", [])
        self._starts: list[Draws] = [*experiment.starts, *self._warm_start_configs[:WARM_START_TRIALS]]
        self._lessons: list[_Lesson] = []

    def ask(self, trial: int, running: Iterable[TrialRecord] = (), wanted: Draws | None = None) -> Draws | None:
        """Return a proposal for all known hyperparameters. A wanted config, or else the next start, is laid over it."""
        self._rebuild_if_the_space_has_grown()
        running = list(running)
        for other in running:  # Each may have asked for more hyperparameters since the last time.
            self._sampler.add(other.id, other.draws)
        proposal = self._sampler.ask(trial, running) or {}
        if wanted is not None:
            return proposal | wanted
        sampled = self._record.trials_used - (self._record.defaults is not None)
        if sampled < len(self._starts):
            return proposal | self._starts[sampled]
        return proposal

    def add(self, trial: int, draws: Draws) -> None:
        """Do nothing, since an objective's draws are only complete once it has ended. `tell` adds them then."""

    def tell(self, trial: TrialRecord) -> None:
        """Learn how an ended trial did on its first seed."""
        self.revise(trial, seeds=1)

    def revise(self, trial: TrialRecord, seeds: int) -> None:
        """Learn the trial's score over so many seeds, and keep that lesson for the samplers of larger spaces."""
        self._rebuild_if_the_space_has_grown()
        lesson = _Lesson(trial, seeds)
        self._lessons.append(lesson)
        self._teach(lesson)

    def _rebuild_if_the_space_has_grown(self) -> None:
        """Build a sampler for the space that the objective has defined by now, and teach it all the earlier results."""
        forms = self._record.suggested
        if forms == self._forms:
            return
        self._forms = forms
        experiment = self._experiment.with_space(forms)
        self._sampler = Sampler(experiment, can_run_out=False, warm_start_configs=self._warm_start_configs)
        for lesson in self._lessons:
            self._teach(lesson)

    def _teach(self, lesson: _Lesson) -> None:
        """Tell the present sampler of a trial's draws and first score, or of its new mean after a further seed."""
        if lesson.seeds > 1:
            self._sampler.revise(lesson.trial, lesson.seeds)
        else:
            self._sampler.add(lesson.trial.id, lesson.trial.draws)
            self._sampler.tell(lesson.trial)
