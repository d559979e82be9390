"""`repeats`: give further seeds to the configs that can still win. A pure function of the journal's record."""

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
from tunekit.scheduling.forks import Fork

_DEVIATIONS = 1.0
"""How far behind the leader a config can still win."""
_SHARE_WHILE_SEARCHING = 0.15
"""Of the training so far. Most seeds wait for the end, as an early leader is soon overtaken."""
_SHARE_FOR_NEW_CONFIGS = 0.6
"""Of a time budget. After that, seeds come first."""
_FEWEST_FOR_PAIRS = 3


def further_seeds(experiment: Experiment, record: SearchRecord, spent: float, has_new_configs: bool) -> list[Fork]:
    """Most needed first. Until the search is closing, they only measure the noise or settle a close race."""
    most, budget = experiment.repeats, experiment.time_budget or math.inf
    completed = [trial for trial in record.trials.values() if trial.status == "completed"]  # Few, so this is quick.
    trials = [each for each in Standing(completed, record.confirmations).contenders if not _has_lost_a_seed(each)]
    if not trials:
        return []
    leader, *others = trials
    noise = _noise([_losses(trial) for trial in completed if trial.repeats])
    # Without noise there is no race, so the leader's seeds wait until their time is just enough.
    is_late = spent > (budget - (most + 0.5) * leader.seconds if noise == 0 else _SHARE_FOR_NEW_CONFIGS * budget)
    is_near = any(experiment.objective.reaches(trial.score, experiment.target) for trial in trials)
    if not ((is_closing := is_late or is_near or not has_new_configs) or _can_afford_one(record, leader.length)):
        return []
    rivals = [each for each in others if len(each.repeats) + 1 < most and _can_win(each, leader, noise or 0.0)]
    if is_closing and not rivals and (noise is not None or not others):
        return [_repeat(leader, number) for number in range(len(leader.repeats) + 1, most)]
    racing = [leader, *rivals] if rivals or noise is None else []
    idle = [each for each in racing if len(each.repeat_scores) == len(each.repeats) + 1 < most]
    forks = [_repeat(each, len(each.repeats) + 1) for each in sorted(idle, key=lambda each: len(each.repeats))]
    return forks if is_closing else forks[:1]


def _repeat(trial: TrialRecord, number: int) -> Fork:
    return Fork(trial, Kind.REPEAT, derive_seed(trial.seed, number), number)


def _has_lost_a_seed(trial: TrialRecord) -> bool:
    return any(repeat.is_final and repeat.status != "completed" for repeat in trial.repeats)


def _can_afford_one(record: SearchRecord, length: int) -> bool:
    trained = sum(trial.position for trial in record.own_trials if trial.is_final)
    return (
        sum(fork.length for fork in record.forks if fork.origin.kind is Kind.REPEAT) + length
        <= _SHARE_WHILE_SEARCHING * trained
    )


def _losses(trial: TrialRecord) -> list[float]:
    return [trial.objective.loss(score) for score in trial.repeat_scores]


def _can_win(trial: TrialRecord, leader: TrialRecord, noise: float) -> bool:
    """By the seeds that both have had, and by how much the remaining ones can change their means."""
    gaps = [own - other for own, other in zip(_losses(trial), _losses(leader), strict=False)]
    is_longer = trial.length > leader.length and trial.objective.rule != "best"
    spread = noise * math.sqrt(2 * (1 / len(gaps) - 1 / trial.objective.repeats))
    return is_longer or sum(gaps) / len(gaps) < _DEVIATIONS * spread


def _noise(losses: Sequence[Sequence[float]]) -> float | None:
    """The deviation of one training. Once pairs of configs can tell, it leaves out what a seed does to all alike."""
    gaps = [[(a - b) / math.sqrt(2) for a, b in zip(*pair, strict=False)] for pair in combinations(losses, 2)]
    for samples, fewest in (gaps, _FEWEST_FOR_PAIRS), (losses, 1):
        finite = [each for each in samples if all(map(math.isfinite, each))]
        if (freedom := sum(len(each) - 1 for each in finite)) >= fewest:
            return math.sqrt(sum((value - fmean(each)) ** 2 for each in finite for value in each) / freedom)
    return None
