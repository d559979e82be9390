"""Choose each new trial's draws.

A choice depends only on the seed, the trial's number and the results so far. So a resumed search needs no
saved sampler, and a serial one makes the choices that it would have made without the break. (A sampler object of
the user's has state of its own, and is the exception.)
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.objects import SamplerObject
from tunekit.experiment.space.quantiles import random_draws
from tunekit.model.events import Draws
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.auto import Auto
from tunekit.sampling.proposer import Outcome, Proposer
from tunekit.sampling.simple import CmaEs, Random, Sobol

_RANDOM_TRIES, _RANDOM_TRIES_UNDER_A_RULE = 50, 10_000
WARM_START_TRIALS = 5
_FAULTS_OF_A_CONFIG = ("diverged", "oom", "timeout", "exception")  # Left unsaid, these would draw trial after trial.

_Key = frozenset[tuple[str, int | float | str]]


class Sampler:
    def __init__(
        self, experiment: Experiment, can_run_out: bool = True, warm_start_configs: Sequence[Draws] = ()
    ) -> None:
        """`warm_start_configs` are the best configs of earlier searches, best first."""
        self._is_finite = can_run_out and experiment.search_space.is_finite
        self._experiment = experiment
        self._space = experiment.search_space
        self._domains = {param.name: param.domain for param in self._space.params}
        warm_start_configs = [
            {name: draw for name, draw in each.items() if self._admits(name, draw)} for each in warm_start_configs
        ]
        self._proposer = _proposer(experiment, [guess for guess in (self._space.guess, *warm_start_configs) if guess])
        self._milestones = _milestones(experiment)
        self._running: set[int] = set()
        self._starts = [*experiment.starts, *filter(None, warm_start_configs[:WARM_START_TRIALS])]
        self._seen: set[_Key] = set()
        is_a_grid = experiment.sampler.type == "grid"
        self._grid = [param for param in self._space.params if param.is_grid or (is_a_grid and can_run_out)]
        self._cells = list(self._space.combinations(self._grid))
        self._ruled_out: set[_Key] = set()
        self._visits: Counter[_Key] = Counter()

    def ask(self, trial: int, running: Iterable[TrialRecord] = (), wanted: Draws | None = None) -> Draws | None:
        """`None` once a finite space is used up. `wanted` has the values of a config that was added by hand."""
        others = [Outcome.of(other, self._milestones) for other in running if other.id in self._running]
        for fixed in self._candidates() if wanted is None else [wanted]:
            draws = self._proposer.propose(trial, fixed, others)
            if draws is not None and not self._is_worth_a_trial(draws, trial):
                draws = self._unseen(fixed, trial) or (None if wanted is None else draws)
            if draws is not None:
                self.add(trial, draws)
                return draws
        return None

    def add(self, trial: int, draws: Draws) -> None:
        """Make a trial known. `ask` does so for a new one."""
        self._seen.add(_key(draws))
        self._visits[_key({param.name: draws[param.name] for param in self._grid if param.name in draws})] += 1
        self._starts = [start for start in self._starts if conflicts(start, draws)]
        if all(self._admits(name, draw) for name, draw in draws.items()):
            self._running.add(trial)
            self._proposer.start(trial, draws)
        else:
            self._running.discard(trial)

    def tell(self, trial: TrialRecord) -> None:
        if trial.id not in self._running:
            return  # Its config is outside the space as that now stands.
        self._running.remove(trial.id)
        is_to_blame = trial.cause in _FAULTS_OF_A_CONFIG and not any(incident.need for incident in trial.incidents[-1:])
        if is_to_blame or trial.status == "pruned" or (trial.status != "failed" and trial.score is not None):
            self._proposer.learn(Outcome.of(trial, self._milestones, seeds=1))
        else:
            self._proposer.forget(trial.id)

    def revise(self, trial: TrialRecord, seeds: int) -> None:
        if all(self._admits(name, draw) for name, draw in trial.draws.items()):
            self._proposer.revise(Outcome.of(trial, self._milestones, seeds))

    def _candidates(self) -> Iterator[Draws]:
        """What to hold fixed: a `start_with` entry while there is one, and the least visited grid cell."""
        cells = self._cells
        if len(cells) > 1:
            cells = sorted(cells, key=lambda cell: self._visits[_key(cell)])
        while self._starts:
            start = self._starts.pop(0)
            yield next((cell for cell in cells if not conflicts(cell, start)), {}) | start
        yield from cells

    def _admits(self, name: str, draw: object) -> bool:
        return name in self._domains and self._domains[name].admits(draw)

    def _is_worth_a_trial(self, draws: Draws, trial: int) -> bool:
        return not (self._is_finite and _key(draws) in self._seen) and self._experiment.allows(draws, trial)

    def _unseen(self, fixed: Draws, trial: int) -> Draws | None:
        """A config that is new and meets `require`."""
        space, generator = self._space, random.Random(derive_seed(self._experiment.seed, "unseen", trial))
        if _key(fixed) in self._ruled_out:
            return None
        tries = _RANDOM_TRIES if self._is_finite else _RANDOM_TRIES_UNDER_A_RULE
        sampled = (random_draws(space, fixed, generator) for _ in range(tries))
        every = space.combinations(space.params, fixed) if self._is_finite else ()
        found = next((draws for draws in chain(sampled, every) if self._is_worth_a_trial(draws, trial)), None)
        if found is None and fixed:
            self._ruled_out.add(_key(fixed))
        return found


def _proposer(experiment: Experiment, guesses: Sequence[Draws]) -> Proposer:
    kind = experiment.sampler.type if experiment.search_space.params else "random"
    if kind == "auto":
        return Auto(experiment, guesses)
    if own := {"random": Random, "grid": Random, "qmc": Sobol, "cmaes": CmaEs}.get(kind):
        return own(experiment)
    from tunekit.sampling import studies  # Only these need Optuna.

    if isinstance(experiment.sampler, SamplerObject):
        return studies.Given(experiment, experiment.sampler.fresh_copy())
    return studies.Named(experiment)


def _milestones(experiment: Experiment) -> list[float]:
    """The positions at which trials are compared."""
    end, first = experiment.axis.end, experiment.grace if experiment.steps else 1
    doublings = [first * 2**power for power in range(end.bit_length()) if first * 2**power <= end]
    return sorted({*(math.ceil(at) if at > 1 else at for at in experiment.rungs or doublings), end})


def _key(draws: Draws) -> _Key:
    return frozenset(draws.items())


def conflicts(one: Draws, other: Draws) -> bool:
    return any(other.get(name, draw) != draw for name, draw in one.items())
