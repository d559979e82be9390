"""Optuna's samplers, by name or as objects.

Pruned and diverged trials are told as complete, since most samplers ignore any other: a pruned one with its best
score so far, and a diverged one as worse than all.
"""

import copy
import math
from collections.abc import Iterable
from datetime import datetime
from functools import partial

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.sampling.encoding import decode, distribution, encode
from tunekit.sampling.proposer import Outcome, OutcomeWindow, Proposer, finite, ranked_losses, scalarised

_REMEMBERED = 150


class _Study(optuna.Study):
    is_used_up = False

    def stop(self) -> None:
        """Exhaustive samplers call this after their last trial. Optuna's own raises outside `optimize`."""
        self.is_used_up = True


class _Template(FrozenTrial):
    def __deepcopy__(self, memo: object) -> "_Template":
        """A study copies each trial that it is given. In depth, that would take longer than TPE itself."""
        return copy.copy(self)


class _OptunaProposer(Proposer):
    def __init__(self, experiment: Experiment) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._experiment = experiment
        self._params = {param.name: param for param in experiment.search_space.params}
        self._distributions = {name: distribution(param.domain) for name, param in self._params.items()}

    def _new_study(self, sampler: BaseSampler) -> _Study:
        storage = optuna.storages.InMemoryStorage()
        return _Study(optuna.create_study(storage=storage, sampler=sampler).study_name, storage, sampler)

    def _frozen(self, draws: Draws, loss: float | None) -> FrozenTrial:
        now = datetime.now()
        return _Template(
            number=-1,
            trial_id=-1,
            datetime_start=now,
            datetime_complete=None if loss is None else now,
            user_attrs={},
            system_attrs={},
            intermediate_values={},
            state=TrialState.RUNNING if loss is None else TrialState.COMPLETE,
            value=loss,
            params={name: encode(self._params[name].domain, draw) for name, draw in draws.items()},
            distributions={name: self._distributions[name] for name in draws},
        )

    def _suggest(self, trial: optuna.Trial, fixed: Draws) -> Draws:
        draws: Draws = {}
        for name, param in self._params.items():
            if param.is_active(draws):
                draws[name] = fixed[name] if name in fixed else decode(param.domain, self._sample(trial, name))
        return draws

    def _sample(self, trial: optuna.Trial, name: str) -> object:
        known = self._distributions[name]
        if isinstance(known, CategoricalDistribution):
            return trial.suggest_categorical(name, known.choices)
        if isinstance(known, IntDistribution):
            return trial.suggest_int(name, known.low, known.high, step=known.step, log=known.log)
        assert isinstance(known, FloatDistribution)
        return trial.suggest_float(name, known.low, known.high, step=known.step, log=known.log)


class Named(_OptunaProposer):
    """TPE or GP. Each proposal has a study and a seed of its own, so there is no state to lose."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._window = OutcomeWindow(_REMEMBERED)

    def learn(self, outcome: Outcome) -> None:
        self._window.add(outcome)

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        settings, ended = self._experiment.sampler, self._window.outcomes
        kind = GPSampler if settings.type == "gp" else partial(TPESampler, constant_liar=True)
        seed = derive_seed(self._experiment.seed, "sampler", trial)
        study = self._new_study(kind(seed=seed, n_startup_trials=min(settings.startup_trials, _REMEMBERED)))
        losses = scalarised(ended, ranked_losses(ended), seed)
        study.add_trials(self._frozen(outcome.draws, loss) for outcome, loss in zip(ended, losses, strict=True))
        study.add_trials(self._frozen(outcome.draws, None) for outcome in running)
        return self._suggest(study.ask(), fixed)


class Given(_OptunaProposer):
    """The user's sampler object, with one study for the whole run, as it may keep state there."""

    def __init__(self, experiment: Experiment, sampler: BaseSampler) -> None:
        super().__init__(experiment)
        self._study = self._new_study(sampler)
        self._proposed: tuple[optuna.Trial, Draws] | None = None
        self._running: dict[int, optuna.Trial] = {}
        self._known: set[frozenset[object]] = set()
        self._extremes: list[float] = []
        self._worst_completed = -math.inf

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws | None:
        # After a resume, a seeded sampler starts its sequence again.
        for _ in range(len(self._known) + 1):
            self._withdraw()
            if self._study.is_used_up:
                return None
            asked = self._study.ask()
            draws = self._suggest(asked, fixed)
            self._proposed = asked, draws
            if frozenset(draws.items()) not in self._known or draws.keys() <= fixed.keys():
                break
        return draws

    def start(self, trial: int, draws: Draws) -> None:
        self._known.add(frozenset(draws.items()))
        if self._proposed and self._proposed[1] == draws and self._proposed[0].params.keys() == draws.keys():
            self._running[trial], self._proposed = self._proposed[0], None

    def learn(self, outcome: Outcome) -> None:
        if outcome.loss < math.inf:
            losses = [*self._extremes, outcome.loss]
            self._extremes = [min(losses), max(losses)]
        loss = finite([*self._extremes, outcome.loss])[-1] if self._extremes else math.inf
        self._worst_completed = max(self._worst_completed, loss) if outcome.is_completed else self._worst_completed
        loss = max(loss, self._worst_completed) if outcome.is_partial else loss
        asked = self._running.pop(outcome.trial, None)
        if asked and asked.params.keys() == outcome.draws.keys():
            self._study.tell(asked, loss)
        else:
            if asked:  # An Optuna objective has only taken a part of the proposal.
                self._study.tell(asked, state=TrialState.FAIL)
            self._study.add_trial(self._frozen(outcome.draws, loss))

    def forget(self, trial: int) -> None:
        if asked := self._running.pop(trial, None):
            self._study.tell(asked, state=TrialState.FAIL)

    def _withdraw(self) -> None:
        """End a proposal that no trial took as it was."""
        if self._proposed:
            self._study.tell(self._proposed[0], state=TrialState.FAIL)
            self._proposed = None
