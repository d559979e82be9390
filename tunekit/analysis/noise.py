"""Measure how jagged a trial's curve is, and say so if that noise may have decided the winner."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median

from tunekit.analysis.wording import number
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord

_MEDIAN_BEND_OF_UNIT_NOISE = 0.6745 * math.sqrt(6)
"""This is the median size of the second differences of Gaussian noise whose standard deviation is 1."""


def noise_of(trial: TrialRecord) -> float:
    """Estimate the standard deviation of the trial's later scores around a smooth curve.

    It goes by second differences, in which a steady trend cancels out. A curve that turns at most once has no noise.
    """
    values = [score.value for score in trial.scores[len(trial.scores) // 3 :]]
    changes = [after - before for before, after in pairwise(values)]
    turns = sum(before * after < 0 for before, after in pairwise(changes))
    if turns < 2:
        return 0.0
    bends = [abs(after - before) for before, after in pairwise(changes)]
    return median(bends) / _MEDIAN_BEND_OF_UNIT_NOISE


def luck_notes(record: SearchRecord, best: TrialRecord) -> Iterator[str]:
    """Yield a note if one lucky report may have decided the winner. It says who wins under `score: recent`."""
    objective = record.objective
    # There is nothing to advise if the score is a mean already, is what an Optuna objective returns, or would be the
    # mean of a single value.
    if objective.is_a_mean or record.suggested or len(_recent_values(best)) < 2:
        return
    noise = noise_of(best)
    completed = [trial for trial in record.standing.eligible if trial.status == "completed" and trial.scores]
    if not _has_a_close_rival(best, completed, margin=2 * noise):
        return
    recent_winner = min(completed, key=lambda trial: objective.loss(fmean(_recent_values(trial))))
    if recent_winner is not best or objective.rule == "last":
        yield (
            f"one report decides under `score: {objective.rule}`, and its curve's noise is {noise:.2g}; under "
            f"`score: recent` trial {recent_winner.id} wins, with {number(fmean(_recent_values(recent_winner)))}"
        )


def score_gap(one: TrialRecord, other: TrialRecord) -> float:
    """Return how far apart the scores of two ranked trials are, to be set against the noise of their curves."""
    assert one.score is not None
    assert other.score is not None
    return abs(one.score - other.score)


def _has_a_close_rival(best: TrialRecord, ranked: list[TrialRecord], margin: float) -> bool:
    """Tell whether the first trial with another config than the winner's scored within `margin` of it.

    Noise can have decided the winner only if it has. The winner's own forks and repeats are no rivals.
    """
    rival = next((trial for trial in ranked if trial.lineage != best.lineage), None)
    return rival is not None and score_gap(rival, best) < margin


def _recent_values(trial: TrialRecord) -> list[float]:
    """Return the objective's values in the last tenth of the training, which `score: recent` would average."""
    values = []
    for score in trial.scores:
        if 10 * score.position > 9 * trial.scores[-1].position:
            values.append(trial.score_at(score.position) or 0.0)
            values += trial.history[score.position].further
    return values
