"""These proposers ask one of Optuna's samplers, which the user has given by name or as an object.

Pruned and failed trials are told to Optuna as complete, since most of its samplers ignore any other. A pruned one has
its score so far, and a failed one is worse than all.
"""

import copy
import math
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Draws
from tunekit.sampling.encoding import decode, distribution, encode
from tunekit.sampling.proposer import Outcome, OutcomeWindow, Proposer, finite, ranked_losses, scalarised

_STARTUP_TRIALS = 10
_TRIALS_REMEMBERED = 150


class _InMemoryStudy(optuna.Study):
    def __init__(self, sampler: BaseSampler) -> None:
        storage = optuna.storages.InMemoryStorage()
        super().__init__(optuna.create_study(storage=storage, sampler=sampler).study_name, storage, sampler)
        self.is_used_up = False

    def stop(self) -> None:
        """Note that an exhaustive sampler has had its last trial. Optuna's own `stop` raises outside `optimize`."""
        self.is_used_up = True


class _ShallowTrial(FrozenTrial):
    def __deepcopy__(self, memo: object) -> "_ShallowTrial":
        """Return a shallow copy.

        A study copies each trial that it is given, which in depth is slower than TPE itself.
        """
        return copy.copy(self)


class _OptunaProposer(Proposer):
    def __init__(self, experiment: Experiment) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._experiment = experiment
        self._params = {param.name: param for param in experiment.search_space.params}
        self._distributions = {name: distribution(param.domain) for name, param in self._params.items()}

    def _as_optuna_trial(self, draws: Draws, loss: float | None) -> FrozenTrial:
        """Return a trial that can be added to a study. It is complete with this loss, or without one still running."""
        now = datetime.now()
        state, ended = TrialState.RUNNING, None
        if loss is not None:
            state, ended = TrialState.COMPLETE, now
        return _ShallowTrial(
            number=-1,
            trial_id=-1,
            datetime_start=now,
            datetime_complete=ended,
            user_attrs={},
            system_attrs={},
            intermediate_values={},
            state=state,
            value=loss,
            params={name: encode(self._params[name].domain, draw) for name, draw in draws.items()},
            distributions={name: self._distributions[name] for name in draws},
        )

    def _suggest_all(self, trial: optuna.Trial, fixed: Draws) -> Draws:
        """Return draws for a whole config. Optuna is asked for each active hyperparameter that is not fixed."""
        draws: Draws = {}
        for name, param in self._params.items():
            if not param.is_active(draws):
                continue
            if name in fixed:
                draws[name] = fixed[name]
            else:
                draws[name] = decode(param.domain, self._suggest(trial, name))
        return draws

    def _suggest(self, trial: optuna.Trial, name: str) -> object:
        """Ask Optuna for one hyperparameter, through the `suggest_` method that suits its distribution."""
        known = self._distributions[name]
        if isinstance(known, CategoricalDistribution):
            return trial.suggest_categorical(name, known.choices)
        if isinstance(known, IntDistribution):
            return trial.suggest_int(name, known.low, known.high, step=known.step, log=known.log)
        assert isinstance(known, FloatDistribution)
        return trial.suggest_float(name, known.low, known.high, step=known.step, log=known.log)


class NamedSamplerProposer(_OptunaProposer):
    """This serves `sampler: tpe` and `sampler: gp`."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._window = OutcomeWindow(_TRIALS_REMEMBERED)

    def learn(self, outcome: Outcome) -> None:
        self._window.add(outcome)

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws:
        """Ask a new study that is given the remembered trials and a seed of its own.

        So a resume has no state to lose.
        """
        seed, ended = derive_seed(self._experiment.seed, "sampler", trial), self._window.outcomes
        study = _InMemoryStudy(self._new_sampler(seed))
        losses = scalarised(ended, ranked_losses(ended), seed)
        study.add_trials(self._as_optuna_trial(each.draws, loss) for each, loss in zip(ended, losses, strict=True))
        study.add_trials(self._as_optuna_trial(each.draws, None) for each in running)
        return self._suggest_all(study.ask(), fixed)

    def _new_sampler(self, seed: int) -> BaseSampler:
        """Return Optuna's GP or TPE. With `constant_liar`, TPE keeps away from the configs of running trials."""
        settings = self._experiment.sampler
        # A study never has more trials than are remembered, so a longer start-up would never end.
        startup_trials = min(settings.startup_trials or _STARTUP_TRIALS, _TRIALS_REMEMBERED)
        if settings.type == "gp":
            return GPSampler(seed=seed, n_startup_trials=startup_trials)
        return TPESampler(seed=seed, n_startup_trials=startup_trials, constant_liar=True)


class _Proposal(NamedTuple):
    optuna_trial: optuna.Trial
    draws: Draws


class GivenSamplerProposer(_OptunaProposer):
    """This serves the user's own sampler object. It has one study throughout, since it may keep state there."""

    def __init__(self, experiment: Experiment, sampler: BaseSampler) -> None:
        super().__init__(experiment)
        self._study = _InMemoryStudy(sampler)
        self._proposal: _Proposal | None = None
        """The latest proposal, until a trial takes it."""
        self._optuna_trials: dict[int, optuna.Trial] = {}
        """For each running trial that has taken a proposal as it was, its counterpart in the study."""
        self._tried: set[frozenset[object]] = set()
        self._extremes: list[float] = []
        """The lowest and the highest finite loss so far, once there is one."""
        self._worst_completed = -math.inf

    def propose(self, trial: int, fixed: Draws, running: Iterable[Outcome]) -> Draws | None:
        """Ask the sampler until it gives a new config. After a resume, a seeded one first repeats all its old ones."""
        for _ in range(len(self._tried) + 1):
            self._withdraw_the_proposal()
            if self._study.is_used_up:
                return None
            optuna_trial = self._study.ask()
            draws = self._suggest_all(optuna_trial, fixed)
            self._proposal = _Proposal(optuna_trial, draws)
            is_all_fixed = draws.keys() <= fixed.keys()
            if is_all_fixed or frozenset(draws.items()) not in self._tried:
                break
        return draws

    def start(self, trial: int, draws: Draws) -> None:
        """Tie the trial to the latest proposal, if it has exactly those draws and the sampler has chosen them all."""
        self._tried.add(frozenset(draws.items()))
        proposal = self._proposal
        if proposal and proposal.draws == draws and proposal.optuna_trial.params.keys() == draws.keys():
            self._optuna_trials[trial] = proposal.optuna_trial
            self._proposal = None

    def learn(self, outcome: Outcome) -> None:
        """Complete the trial's counterpart in the study, or add it as a new one if it has none with the same draws."""
        loss = self._loss_for_the_study(outcome)
        counterpart = self._optuna_trials.get(outcome.trial)
        if counterpart and counterpart.params.keys() == outcome.draws.keys():
            self._study.tell(self._optuna_trials.pop(outcome.trial), loss)
            return
        self.forget(outcome.trial)  # An Optuna objective may have taken only a part of its proposal.
        self._study.add_trial(self._as_optuna_trial(outcome.draws, loss))

    def forget(self, trial: int) -> None:
        """End the trial's counterpart in the study as failed, which samplers ignore."""
        if counterpart := self._optuna_trials.pop(trial, None):
            self._study.tell(counterpart, state=TrialState.FAIL)

    def _loss_for_the_study(self, outcome: Outcome) -> float:
        """Return the loss as `ranked_losses` would, but going only by the trials so far, since a told one is final.

        An infinite loss becomes a little worse than all others, and a partial one no better than any completed one.
        """
        loss = outcome.loss
        if loss < math.inf:
            known = [*self._extremes, loss]
            self._extremes = [min(known), max(known)]
        elif self._extremes:
            *_, loss = finite([*self._extremes, loss])
        if outcome.is_completed:
            self._worst_completed = max(self._worst_completed, loss)
        if outcome.is_partial:
            return max(loss, self._worst_completed)
        return loss

    def _withdraw_the_proposal(self) -> None:
        """End a proposal that no trial has taken as it was, so that the sampler does not think it is still running."""
        if self._proposal:
            self._study.tell(self._proposal.optuna_trial, state=TrialState.FAIL)
            self._proposal = None
