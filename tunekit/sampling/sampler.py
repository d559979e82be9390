"""Choose each new trial's draws.

A choice depends only on the seed, the trial's number and the results so far. So a resumed search needs no
saved sampler, and a serial one makes the choices that it would have made without the break.
"""

import random
from collections import Counter
from collections.abc import Iterator

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from tunekit.sampling.encoding import decode, distribution, encode
from tunekit.spec.events import Draws
from tunekit.spec.experiment import Experiment
from tunekit.spec.space import Normal, Param, Range
from tunekit.spec.values import derive_seed
from tunekit.store.records import TrialRecord

_RANDOM_TRIES = 50

_Key = frozenset[tuple[str, int | float | str]]


class Sampler:
    def __init__(self, experiment: Experiment) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._experiment = experiment
        self._space = experiment.search_space
        self._params = {param.name: param for param in self._space.params}
        self._distributions = {name: distribution(param.domain) for name, param in self._params.items()}
        self._storage = optuna.storages.InMemoryStorage()
        direction = StudyDirection.MINIMIZE if experiment.mode == "min" else StudyDirection.MAXIMIZE
        self._study = optuna.create_study(storage=self._storage, direction=direction)
        self._study_id = self._storage.get_study_id_from_name(self._study.study_name)
        self._running: dict[int, int] = {}
        self._starts = list(experiment.starts)
        self._seen: set[_Key] = set()
        self._grid = [param for param in self._space.params if param.is_grid or experiment.sampler.type == "grid"]
        self._cells = list(self._space.combinations(self._grid))
        self._visits: Counter[_Key] = Counter()

    def ask(self, trial: int) -> Draws | None:
        """`None` once a finite space is used up."""
        seed = derive_seed(self._experiment.seed, "sampler", trial)
        for fixed in self._candidates():
            draws = self._sample(fixed, seed)
            if self._space.is_finite and _key(draws) in self._seen:
                if (unseen := self._unseen(fixed, random.Random(seed))) is None:
                    continue
                draws = unseen
            self.add(trial, draws)
            return draws
        return None

    def add(self, trial: int, draws: Draws) -> None:
        """Make a trial known as running, which keeps concurrent suggestions apart."""
        self._seen.add(_key(draws))
        self._visits[_key({param.name: draws[param.name] for param in self._grid if param.name in draws})] += 1
        self._starts = [start for start in self._starts if draws | start != draws | start | draws]
        if all(name in self._params and self._params[name].domain.admits(draw) for name, draw in draws.items()):
            template = optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params={name: encode(self._params[name].domain, draw) for name, draw in draws.items()},
                distributions={name: self._distributions[name] for name in draws},
            )
            self._running[trial] = self._storage.create_new_trial(self._study_id, template)

    def tell(self, trial: TrialRecord) -> None:
        key = self._running.pop(trial.id, None)
        if key is None:
            return  # Its config is outside the space as that now stands.
        if trial.status == "completed" and trial.score is not None:
            self._storage.set_trial_state_values(key, TrialState.COMPLETE, [trial.score])
            return
        if trial.status == "pruned" and trial.score is not None:
            self._storage.set_trial_intermediate_value(key, trial.epochs, trial.score)
        # TPE ranks a pruned trial without values last, and ignores a failed one.
        says_something = trial.status == "pruned" or trial.cause in ("diverged", "oom")
        self._storage.set_trial_state_values(key, TrialState.PRUNED if says_something else TrialState.FAIL)

    def _candidates(self) -> Iterator[Draws]:
        """What to hold fixed: a `start_with` entry while there is one, and the least visited grid cell."""
        cells = self._cells
        if len(cells) > 1:
            cells = sorted(cells, key=lambda cell: self._visits[_key(cell)])
        while self._starts:
            start = self._starts.pop(0)
            yield next((cell for cell in cells if cell | start == start | cell), {}) | start
        yield from cells

    def _sample(self, fixed: Draws, seed: int) -> Draws:
        self._study.sampler = self._optuna_sampler(seed)
        scratch = self._study.ask()
        draws: Draws = {}
        for param in self._space.params:
            if param.is_active(draws):
                draws[param.name] = fixed[param.name] if param.name in fixed else self._suggest(scratch, param)
        # `add` enters the trial the way that a resume will, so that both give the model the same numbers.
        self._study.tell(scratch, state=TrialState.FAIL)
        return draws

    def _suggest(self, trial: optuna.Trial, param: Param) -> int | float | str:
        name, known = param.name, self._distributions[param.name]
        sampled: object
        if isinstance(known, optuna.distributions.CategoricalDistribution):
            sampled = trial.suggest_categorical(name, known.choices)
        elif isinstance(known, optuna.distributions.IntDistribution):
            sampled = trial.suggest_int(name, known.low, known.high, log=known.log)
        else:
            assert isinstance(known, optuna.distributions.FloatDistribution)
            sampled = trial.suggest_float(name, known.low, known.high, log=known.log)
        return decode(param.domain, sampled)

    def _optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        settings = self._experiment.sampler
        if settings.type in ("random", "grid"):
            return optuna.samplers.RandomSampler(seed)
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=settings.startup_trials)

    def _unseen(self, fixed: Draws, generator: random.Random) -> Draws | None:
        for _ in range(_RANDOM_TRIES):
            draws: Draws = {}
            for param in self._space.params:
                if param.is_active(draws):
                    draws[param.name] = fixed.get(param.name, _any_draw(param, generator))
            if _key(draws) not in self._seen:
                return draws
        every = self._space.combinations(self._space.params, fixed)
        return next((draws for draws in every if _key(draws) not in self._seen), None)


def _any_draw(param: Param, generator: random.Random) -> int | float | str:
    domain = param.domain
    assert not isinstance(domain, Normal)
    if isinstance(domain, Range):
        return domain.nth(generator.randrange(int(domain.size)))
    return generator.choices(list(domain.by_label), domain.weights)[0]


def _key(draws: Draws) -> _Key:
    return frozenset(draws.items())
