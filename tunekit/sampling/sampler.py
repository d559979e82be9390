"""Choose each new trial's draws.

A choice depends only on the seed, the trial's number and the results so far. So a resumed search needs no saved
sampler, and a serial one makes the choices that it would have made without the break. A sampler object of the user's
has state of its own, and is the exception.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.objects import SamplerObject
from tunekit.experiment.space.domains import Draw
from tunekit.experiment.space.quantiles import random_draws
from tunekit.model.events import Draws
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.auto import AutoProposer
from tunekit.sampling.proposer import Outcome, Proposer
from tunekit.sampling.simple import CmaEsProposer, RandomProposer, SobolProposer

WARM_START_TRIALS = 5
_RANDOM_TRIES_BEFORE_LISTING = 50
_RANDOM_TRIES_WITHOUT_A_LIST = 10_000
_FAULTS_OF_A_CONFIG = ("diverged", "oom", "timeout", "exception")
"""The proposer must learn of these failures, or it would send trial after trial to the same place."""

_FrozenDraws = frozenset[tuple[str, Draw]]


class Sampler:
    def __init__(
        self, experiment: Experiment, can_run_out: bool = True, warm_start_configs: Sequence[Draws] = ()
    ) -> None:
        """Prepare to sample the experiment's space. `warm_start_configs` are the best of earlier searches, best first.

        `can_run_out` is false for a space that may still grow. That is never used up, nor covered as a whole by a grid.
        """
        self._experiment = experiment
        self._space = experiment.search_space
        self._domains = {param.name: param.domain for param in self._space.params}
        self._is_finite = can_run_out and self._space.is_finite
        self._milestones = _milestones(experiment)

        warm_starts = [self._part_in_the_space(draws) for draws in warm_start_configs]
        guesses = [*experiment.guesses, *filter(None, warm_starts)]
        self._proposer = _new_proposer(experiment, guesses, may_skip_some=not can_run_out)
        self._starts = [*experiment.starts, *filter(None, warm_starts[:WARM_START_TRIALS])]
        """The configs to try first that no trial has had yet. They may leave hyperparameters open."""

        is_all_a_grid = can_run_out and experiment.sampler.type == "grid"
        self._grid = [param for param in self._space.params if param.is_grid or is_all_a_grid]
        self._cells = list(self._space.combinations(self._grid))
        """Every combination of the grid's values. Without a grid, there is one empty cell."""
        self._trials_by_cell: Counter[_FrozenDraws] = Counter()
        self._exhausted: set[_FrozenDraws] = set()
        """The cells and starts for which no further config could be found."""
        self._tried: set[_FrozenDraws] = set()
        self._running: set[int] = set()
        """The trials that the proposer knows of, and whose end it is still to be told."""

    def ask(self, trial: int, running: Iterable[TrialRecord] = (), wanted: Draws | None = None) -> Draws | None:
        """Return the draws of a new trial, or `None` once there is no config left to try.

        `wanted` has the values of a config that was added by hand. The sampler then only fills in the others.
        """
        others = [Outcome.of(other, self._milestones) for other in running if other.id in self._running]
        draws = self._choose(trial, others) if wanted is None else self._complete(trial, wanted, others)
        if draws is not None:
            self.add(trial, draws)
        return draws

    def add(self, trial: int, draws: Draws) -> None:
        """Note that a trial has these draws. `ask` does that for a new trial, and a resume for each earlier one."""
        self._tried.add(_frozen(draws))
        cell = {param.name: draws[param.name] for param in self._grid if param.name in draws}
        self._trials_by_cell[_frozen(cell)] += 1
        self._starts = [start for start in self._starts if not _agree(start, draws)]
        if self._is_in_the_space(draws):
            self._running.add(trial)
            self._proposer.start(trial, draws)
        else:  # The space has been narrowed since this trial, so the proposer cannot use it.
            self._running.discard(trial)

    def tell(self, trial: TrialRecord) -> None:
        """Teach the proposer how an ended trial did on its first seed, if that says anything about its config."""
        if trial.id not in self._running:
            return  # Its config is outside the space as that now stands.
        self._running.remove(trial.id)
        if _says_something_of_its_config(trial):
            self._proposer.learn(Outcome.of(trial, self._milestones, seeds=1))
        else:
            self._proposer.forget(trial.id)

    def revise(self, trial: TrialRecord, seeds: int) -> None:
        """Teach the proposer the trial's mean score over so many seeds, now that another repeat has ended."""
        if self._is_in_the_space(trial.draws):
            self._proposer.revise(Outcome.of(trial, self._milestones, seeds))

    def _choose(self, trial: int, others: list[Outcome]) -> Draws | None:
        """Return a config worth a trial, for the first start or grid cell that still has one."""
        for fixed in self._starts_and_cells():
            draws = self._proposer.propose(trial, fixed, others)
            if draws is None:
                continue
            if self._is_worth_a_trial(draws, trial):
                return draws
            if replacement := self._find_a_replacement(fixed, trial):
                return replacement
        return None

    def _complete(self, trial: int, wanted: Draws, others: list[Outcome]) -> Draws | None:
        """Fill in what a config that was added by hand leaves open. It runs even if it has been tried before."""
        draws = self._proposer.propose(trial, wanted, others)
        if draws is None or self._is_worth_a_trial(draws, trial):
            return draws
        return self._find_a_replacement(wanted, trial) or draws

    def _starts_and_cells(self) -> Iterator[Draws]:
        """Yield the values to hold fixed, in order of preference: each start, and then the grid's least tried cells.

        A start is used up once it has been yielded. It takes the grid's values that it lacks from a cell that suits it.
        """
        cells = sorted(self._cells, key=lambda cell: self._trials_by_cell[_frozen(cell)])
        while self._starts:
            start = self._starts.pop(0)
            suitable_cell = next((cell for cell in cells if _agree(cell, start)), {})
            yield suitable_cell | start
        yield from cells

    def _is_worth_a_trial(self, draws: Draws, trial: int) -> bool:
        """Tell whether the config meets `require`, and in a finite space has not been tried yet."""
        if self._is_finite and _frozen(draws) in self._tried:
            return False
        return self._experiment.allows(draws, trial)

    def _find_a_replacement(self, fixed: Draws, trial: int) -> Draws | None:
        """Look for any config with these fixed values that is worth a trial, since the proposer's was not."""
        if _frozen(fixed) in self._exhausted:
            return None
        for draws in self._possible_replacements(fixed, trial):
            if self._is_worth_a_trial(draws, trial):
                return draws
        if fixed:  # The look is slow, so it is not made again for this cell.
            self._exhausted.add(_frozen(fixed))
        return None

    def _possible_replacements(self, fixed: Draws, trial: int) -> Iterator[Draws]:
        """Yield random configs with these fixed values. A finite space is then listed, so that none is overlooked."""
        generator = random.Random(derive_seed(self._experiment.seed, "unseen", trial))
        tries = _RANDOM_TRIES_BEFORE_LISTING if self._is_finite else _RANDOM_TRIES_WITHOUT_A_LIST
        for _ in range(tries):
            yield random_draws(self._space, fixed, generator)
        if self._is_finite:
            yield from self._space.combinations(self._space.params, fixed)

    def _is_in_the_space(self, draws: Draws) -> bool:
        return len(self._part_in_the_space(draws)) == len(draws)

    def _part_in_the_space(self, draws: Draws) -> Draws:
        """Return those of the draws that the space has now. Others come from before an edit, or from another search."""
        domains = self._domains
        return {name: draw for name, draw in draws.items() if name in domains and domains[name].admits(draw)}


def _says_something_of_its_config(trial: TrialRecord) -> bool:
    """Tell whether an ended trial has a score, was pruned, or has failed in a way that its config is to blame for."""
    has_lacked_resources = bool(trial.incidents and trial.incidents[-1].need)
    if trial.cause in _FAULTS_OF_A_CONFIG and not has_lacked_resources:
        return True
    return trial.status == "pruned" or (trial.status != "failed" and trial.score is not None)


def _new_proposer(experiment: Experiment, guesses: Sequence[Draws], may_skip_some: bool) -> Proposer:
    """Return the proposer for the experiment's `sampler`. Only `auto` makes use of the guesses."""
    if not experiment.search_space.params:
        return RandomProposer(experiment)  # There is nothing to model.
    match experiment.sampler.type:
        case "auto":
            return AutoProposer(experiment, guesses, may_skip_some)
        case "random" | "grid":  # A grid fixes every value, so nothing is left to chance.
            return RandomProposer(experiment)
        case "qmc":
            return SobolProposer(experiment)
        case "cmaes":
            return CmaEsProposer(experiment)
    from tunekit.sampling import studies  # Optuna is slow to import, and only the remaining samplers need it.

    if isinstance(experiment.sampler, SamplerObject):
        return studies.GivenSamplerProposer(experiment, experiment.sampler.fresh_copy())
    return studies.NamedSamplerProposer(experiment)


def _milestones(experiment: Experiment) -> list[float]:
    """Return the positions at which the sampler compares trials: the rungs, or else each doubling, and the end."""
    end, positions = experiment.axis.end, experiment.rungs
    if not positions:
        first = experiment.grace if experiment.steps else 1
        positions = [first * 2**power for power in range(end.bit_length()) if first * 2**power <= end]
    # Trials usually report at whole positions. Only a milestone within the first epoch stays a fraction.
    rounded_up = (math.ceil(position) if position > 1 else position for position in positions)
    return sorted({*rounded_up, end})


def _frozen(draws: Draws) -> _FrozenDraws:
    """Return the draws in a form that a set can hold."""
    return frozenset(draws.items())


def _agree(one: Draws, other: Draws) -> bool:
    """Tell whether the two have the same draw for every hyperparameter that both have."""
    return all(other[name] == draw for name, draw in one.items() if name in other)
