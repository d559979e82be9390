"""Say how well a search's early scores predicted its later ones, which tells the user whether pruning was safe."""

import math

from tunekit.analysis.wording import Fact
from tunekit.basics.units import count
from tunekit.model.events import Position
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.auto import LONG_RUN, age_at, count_pairs, loss_at

_MOST_COMPARED = 100
_FEWEST_PAIRS = 10


def early_score_facts(record: SearchRecord) -> list[Fact]:
    """Return what the scores were worth where the scheduler first judged them, once enough trials have run long."""
    grace = record.experiment.get("scheduler", {}).get("grace")
    if not grace or not record.best:
        return []
    judged = _judged_trials(record, grace)
    long_runs = _long_runs(judged, grace)
    kept, swapped = count_pairs(long_runs, grace)
    best = record.trials[record.best.lineage]  # If the winner is a fork, it was its ancestor that was judged.
    if kept + swapped < _FEWEST_PAIRS or best not in judged:
        return []

    early = next(score.position for score in best.scores if score.position >= grace)
    share_kept = kept / (kept + swapped)
    verdict = (
        f"were {_kind_of_guide(share_kept)}: among {count(len(long_runs), 'trial')} that ran longer, "
        f"{share_kept:.0%} of the pairs kept their order, where chance gives 50%"
    )
    return [
        Fact(f"Scores at {record.axis.name(early)}", verdict),
        Fact("The best trial", f"was then {_place_at(early, best, judged)}"),
    ]


def _judged_trials(record: SearchRecord, grace: float) -> list[TrialRecord]:
    """Return the ranked trials that came far enough for the scheduler to judge them, oldest first and without forks.

    A fork is left out because its early scores are those of its parent.
    """
    scored = [trial for trial in record.standing.ranking if trial.parent is None and trial.scores]
    judged = [trial for trial in scored if trial.scores[-1].position >= grace]
    return sorted(judged, key=lambda trial: trial.id)


def _long_runs(trials: list[TrialRecord], grace: float) -> list[tuple[TrialRecord, Position]]:
    """Return the latest trials that ran long enough to test their early scores, each with its last position."""
    runs = []
    for trial in trials:
        end = trial.scores[-1].position
        if age_at(trial, end, grace) >= LONG_RUN:
            runs.append((trial, end))
    return runs[-_MOST_COMPARED:]


def _kind_of_guide(share_of_pairs_kept: float) -> str:
    """Put into words how well early scores have predicted later ones. Chance alone keeps half of the pairs."""
    if share_of_pairs_kept >= 0.75:
        return "a good guide"
    if share_of_pairs_kept > 0.55:
        return "a weak guide"
    return "no guide"


def _place_at(position: Position, best: TrialRecord, trials: list[TrialRecord]) -> str:
    """Return the best trial's place among those that had a score by this position, such as "number 3 of 40".

    That shows the user how close pruning came to stopping the winner.
    """
    losses = [loss_at(trial, position) for trial in trials]
    scored = sum(loss < math.inf for loss in losses)
    ahead = sum(loss < loss_at(best, position) for loss in losses)
    return f"number {ahead + 1:,} of {scored:,}"
