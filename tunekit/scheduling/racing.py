"""Under `repeats`, give further seeds to the configs that can still win, and spare the others.

The leader and its close rivals get one seed after another until the noise can no longer change their order. The leader
then gets all that it lacks, and so do the defaults. Enough of the budget is always kept back for those two. This is
a pure function of the journal's record, so a resume plans the same repeats.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Standing
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.budget import Budget
from tunekit.scheduling.forks import Fork

_DEVIATIONS_BEHIND = 1.5
"""A config can still win if it is less than so many standard deviations behind the leader."""
_SHARE_FOR_NEW_CONFIGS = 0.65
"""Once this share of the budget is spent, seeds come before new configs."""
_FEWEST_DEGREES_FOR_PAIRS = 3


def cost_of_a_new_config(record: SearchRecord) -> int:
    """Return the trainings that a budget must have left for a new config to win: its seeds, and the defaults'."""
    return record.objective.repeats + len(_missing_seeds_of_the_defaults(record))


def further_seeds(experiment: Experiment, record: SearchRecord, budget: Budget, has_new_configs: bool) -> list[Fork]:
    """Return the repeats to start now, most needed first.

    There are none until the search is closing, since an early leader is soon overtaken.
    """
    of_the_defaults = [fork for fork in _missing_seeds_of_the_defaults(record) if fork.parent.status == "completed"]
    spare = budget.free - len(_missing_seeds_of_the_defaults(record))
    # Only completed trials can contend. They are few, so a standing of their own is quick.
    completed = [trial for trial in record.trials.values() if trial.status == "completed"]
    contenders = Standing(completed, record.confirmations).contenders
    contenders = _worth_further_seeds(contenders, spare, record.defaults)
    noise = _noise([_losses(trial) for trial in completed if trial.repeats])
    if has_new_configs and not _is_closing_early(experiment, contenders, budget, noise):
        return []
    planned = _seeds_to_decide_the_winner(contenders, noise, spare)
    # The defaults come last. With all their seeds they would outrank a better config whose own were cut off.
    is_decided = not planned and all(repeat.is_final for trial in contenders for repeat in trial.repeats)
    return of_the_defaults if is_decided else planned


def _missing_seeds_of_the_defaults(record: SearchRecord) -> list[Fork]:
    """Return the repeats that the defaults still lack. They get none once a training of theirs has not completed."""
    if record.defaults is None or record.objective.repeats == 1:
        return []
    longer_trainings = (fork for fork in record.forks if fork.lineage == record.defaults.id and not fork.is_repeat)
    trial = max([record.defaults, *longer_trainings], key=lambda trial: trial.length)
    if (trial.is_final and trial.status != "completed") or _has_lost_a_seed(trial):
        return []
    return _missing_seeds(trial)


def _worth_further_seeds(
    contenders: list[TrialRecord], spare: float, defaults: TrialRecord | None
) -> list[TrialRecord]:
    """Return the contenders for all of whose seeds `spare` trainings can pay, or else the one with the best score.

    The defaults are left out unless theirs is the best score, since they get their seeds at the end anyway.
    """
    unbroken = [trial for trial in contenders if not _has_lost_a_seed(trial)]
    best = sorted(unbroken, key=lambda trial: trial.objective.loss(trial.score or 0.0))[:1]
    racing = [trial for trial in unbroken if trial in best or not defaults or trial.lineage != defaults.id]
    return [trial for trial in racing if len(_missing_seeds(trial)) <= max(spare, 0)] or best


def _is_closing_early(
    experiment: Experiment, contenders: list[TrialRecord], budget: Budget, noise: float | None
) -> bool:
    """Tell whether seeds now come before new configs, since a contender is at the target or the budget is short."""
    if any(experiment.objective.reaches(trial.score, experiment.target) for trial in contenders):
        return True
    # Without noise there is no race, so the leader's seeds can wait until no new config is affordable.
    return noise != 0 and budget.share_spent > _SHARE_FOR_NEW_CONFIGS


def _seeds_to_decide_the_winner(contenders: list[TrialRecord], noise: float | None, spare: float) -> list[Fork]:
    """Return the race's next seeds, as far as `spare` trainings pay for them beside all that the leader lacks.

    Once the race is decided, or nothing is left for it, return all that the leader lacks.
    """
    if not contenders:
        return []
    leader, *others = contenders
    most_seeds = leader.objective.repeats
    for_the_race = spare - len(_missing_seeds(leader))
    must_measure_the_noise = noise is None and bool(others)
    if for_the_race < 1 or not (must_measure_the_noise or _rivals(contenders, noise, most_seeds)):
        return _missing_seeds(leader)
    planned = _next_seeds_of_the_race(contenders, noise, most_seeds)
    return planned[: math.floor(min(for_the_race, len(planned)))]


def _missing_seeds(trial: TrialRecord) -> list[Fork]:
    return [_repeat(trial, number) for number in range(_seeds_started(trial), trial.objective.repeats)]


def _next_seeds_of_the_race(contenders: list[TrialRecord], noise: float | None, most_seeds: int) -> list[Fork]:
    """Return one more seed for the leader and for each rival that has none running, those with the fewest first.

    A leader without rivals only gets one while the noise is unknown, in order to measure it.
    """
    rivals = _rivals(contenders, noise, most_seeds)
    if not rivals and noise is not None:
        return []
    ready = []
    for trial in [contenders[0], *rivals]:
        have_all_completed = len(trial.repeat_scores) == _seeds_started(trial)
        if have_all_completed and _seeds_started(trial) < most_seeds:
            ready.append(trial)
    return [_repeat(trial, _seeds_started(trial)) for trial in sorted(ready, key=_seeds_started)]


def _rivals(contenders: list[TrialRecord], noise: float | None, most_seeds: int) -> list[TrialRecord]:
    """Return the contenders that have seeds left, with which they could still overtake the leader, who is the first."""
    leader, *others = contenders
    with_seeds_left = (trial for trial in others if _seeds_started(trial) < most_seeds)
    return [trial for trial in with_seeds_left if _can_overtake(trial, leader, noise or 0.0)]


def _can_overtake(trial: TrialRecord, leader: TrialRecord, noise: float) -> bool:
    """Tell whether the trial's lag on the seeds that both have had is less than the remaining seeds could change."""
    if trial.length > leader.length and trial.objective.rule != "best":
        return True  # Once it has all its seeds, its greater length outranks any score.
    lags = [own - other for own, other in zip(_losses(trial), _losses(leader), strict=False)]
    deviation_to_come = noise * math.sqrt(2 * (1 / len(lags) - 1 / trial.objective.repeats))
    return sum(lags) / len(lags) < _DEVIATIONS_BEHIND * deviation_to_come


def _seeds_started(trial: TrialRecord) -> int:
    """Return on how many seeds the config has been started: the trial's own, and one for each repeat."""
    return 1 + len(trial.repeats)


def _repeat(trial: TrialRecord, number: int) -> Fork:
    """Plan the trial's repeat with this number. Its seed is the same for every config, since their own seeds are."""
    return Fork(trial, Kind.REPEAT, derive_seed(trial.seed, number), number)


def _has_lost_a_seed(trial: TrialRecord) -> bool:
    """Tell whether one of its repeats has ended without completing, so that it can never have all its seeds."""
    return any(repeat.is_final and repeat.status != "completed" for repeat in trial.repeats)


def _losses(trial: TrialRecord) -> list[float]:
    """Return the config's loss on each seed that it has completed."""
    return [trial.objective.loss(score) for score in trial.repeat_scores]


def _noise(losses_by_config: Sequence[Sequence[float]]) -> float | None:
    """Estimate the standard deviation of one training's loss from seed to seed. `None` means that it is still unknown.

    What a seed does to all configs alike cannot change their order. So as soon as there are enough of them, the
    differences between configs on the same seed are used, in which that part cancels out.
    """
    differences = []
    for one, other in combinations(losses_by_config, 2):
        # A difference of two trainings has twice the variance of one.
        differences.append([(left - right) / math.sqrt(2) for left, right in zip(one, other, strict=False)])
    by_pairs = _pooled_deviation(differences, _FEWEST_DEGREES_FOR_PAIRS)
    if by_pairs is not None:
        return by_pairs
    return _pooled_deviation(losses_by_config, fewest_degrees=1)


def _pooled_deviation(samples: Sequence[Sequence[float]], fewest_degrees: int) -> float | None:
    """Return the standard deviation within the samples, pooled, or `None` if they have too few degrees of freedom."""
    finite = [sample for sample in samples if all(map(math.isfinite, sample))]
    degrees = sum(len(sample) - 1 for sample in finite)
    if degrees < fewest_degrees:
        return None
    squares = sum((value - fmean(sample)) ** 2 for sample in finite for value in sample)
    return math.sqrt(squares / degrees)
