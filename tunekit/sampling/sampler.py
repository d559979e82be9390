"""Choose each new trial's draws.

A choice depends only on the seed, the trial's number and the results so far. So a resumed search needs no
saved sampler, and a serial one makes the choices that it would have made without the break. (A sampler object of
the user's has state of its own, and is the exception.)
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator

from tunekit.sampling.auto import Auto
from tunekit.sampling.proposer import Outcome, Proposer
from tunekit.sampling.simple import CmaEs, Random, Sobol
from tunekit.spec.events import Draws
from tunekit.spec.experiment import Experiment
from tunekit.spec.objects import SamplerObject
from tunekit.spec.quantiles import draw_at
from tunekit.spec.values import derive_seed
from tunekit.store.records import TrialRecord

_RANDOM_TRIES = 50
_FAULTS_OF_A_CONFIG = ("diverged", "oom", "timeout", "exception")  # Left unsaid, these would draw trial after trial.

_Key = frozenset[tuple[str, int | float | str]]


class Sampler:
    def __init__(self, experiment: Experiment, can_run_out: bool = True) -> None:
        self._is_finite = can_run_out and experiment.search_space.is_finite
        self._experiment = experiment
        self._space = experiment.search_space
        self._domains = {param.name: param.domain for param in self._space.params}
        self._proposer = _proposer(experiment)
        self._milestones = _milestones(experiment)
        self._running: set[int] = set()
        self._starts = list(experiment.starts)
        self._seen: set[_Key] = set()
        is_a_grid = experiment.sampler.type == "grid"
        self._grid = [param for param in self._space.params if param.is_grid or (is_a_grid and can_run_out)]
        self._cells = list(self._space.combinations(self._grid))
        self._visits: Counter[_Key] = Counter()

    def ask(self, trial: int, running: Iterable[TrialRecord] = ()) -> Draws | None:
        """`None` once a finite space is used up."""
        others = [Outcome.of(other, self._milestones) for other in running if other.id in self._running]
        for fixed in self._candidates():
            draws = self._proposer.propose(trial, fixed, others)
            if draws is not None and self._is_finite and _key(draws) in self._seen:
                draws = self._unseen(fixed, random.Random(derive_seed(self._experiment.seed, "unseen", trial)))
            if draws is not None:
                self.add(trial, draws)
                return draws
        return None

    def add(self, trial: int, draws: Draws) -> None:
        """Make a trial known. `ask` does so for a new one."""
        self._seen.add(_key(draws))
        self._visits[_key({param.name: draws[param.name] for param in self._grid if param.name in draws})] += 1
        self._starts = [start for start in self._starts if draws | start != draws | start | draws]
        if all(name in self._domains and self._domains[name].admits(draw) for name, draw in draws.items()):
            self._running.add(trial)
            self._proposer.start(trial, draws)
        else:
            self._running.discard(trial)

    def tell(self, trial: TrialRecord) -> None:
        if trial.id not in self._running:
            return  # Its config is outside the space as that now stands.
        self._running.remove(trial.id)
        is_to_blame = trial.cause in _FAULTS_OF_A_CONFIG and not any(i.is_crowded_out for i in trial.incidents[-1:])
        if is_to_blame or trial.status == "pruned" or (trial.status != "failed" and trial.score is not None):
            self._proposer.learn(Outcome.of(trial, self._milestones))
        else:
            self._proposer.forget(trial.id)

    def _candidates(self) -> Iterator[Draws]:
        """What to hold fixed: a `start_with` entry while there is one, and the least visited grid cell."""
        cells = self._cells
        if len(cells) > 1:
            cells = sorted(cells, key=lambda cell: self._visits[_key(cell)])
        while self._starts:
            start = self._starts.pop(0)
            yield next((cell for cell in cells if cell | start == start | cell), {}) | start
        yield from cells

    def _unseen(self, fixed: Draws, generator: random.Random) -> Draws | None:
        for _ in range(_RANDOM_TRIES):
            draws: Draws = {}
            for param in self._space.params:
                if param.is_active(draws):
                    draws[param.name] = fixed.get(param.name, draw_at(param.domain, generator.random()))
            if _key(draws) not in self._seen:
                return draws
        every = self._space.combinations(self._space.params, fixed)
        return next((draws for draws in every if _key(draws) not in self._seen), None)


def _proposer(experiment: Experiment) -> Proposer:
    kind = experiment.sampler.type if experiment.search_space.params else "random"
    if own := {"auto": Auto, "random": Random, "grid": Random, "qmc": Sobol, "cmaes": CmaEs}.get(kind):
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
