"""How jagged a search's curves are, and whether that has decided its winner."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median

from tunekit.analysis.wording import number
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord


def noise_of(trial: TrialRecord) -> float:
    """The deviation of its later scores from a smooth curve. None is seen in a curve that turns at most once."""
    values = [score.value for score in trial.scores[len(trial.scores) // 3 :]]
    changes = [after - before for before, after in pairwise(values)]
    if sum(before * after < 0 for before, after in pairwise(changes)) < 2:
        return 0.0
    return median(abs(after - before) for before, after in pairwise(changes)) / (0.6745 * math.sqrt(6))


def luck_notes(record: SearchRecord, best: TrialRecord) -> Iterator[str]:
    """For a rule under which one report is the score."""
    objective = record.objective
    if objective.is_a_mean or record.suggested or len(_recent_values(best)) < 2 or not (noise := noise_of(best)):
        return
    completed = [trial for trial in record.standing.eligible if trial.status == "completed" and trial.scores]
    rival = next((trial for trial in completed if trial.lineage != best.lineage), None)
    if rival and abs((rival.score or 0.0) - (best.score or 0.0)) < 2 * noise:
        winner = min(completed, key=lambda trial: objective.loss(fmean(_recent_values(trial))))
        if winner is not best or objective.rule == "last":
            yield (
                f"one report decides under `score: {objective.rule}`, and its curve's noise is {noise:.2g}; under "
                f"`score: recent` trial {winner.id} wins, with {number(fmean(_recent_values(winner)))}"
            )


def _recent_values(trial: TrialRecord) -> list[float]:
    latest = [score.position for score in trial.scores if 10 * score.position > 9 * trial.scores[-1].position]
    return [value for at in latest for value in (trial.score_at(at) or 0.0, *trial.history[at].further)]
