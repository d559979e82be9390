"""What a search has shown of how far its early scores can be trusted."""

import math

from tunekit.basics.units import count
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.auto import LONG_RUN, age_at, count_pairs, loss_at

_MOST_COMPARED = 100
_FEWEST_PAIRS = 10


def early_score_facts(record: SearchRecord) -> list[tuple[str, str]]:
    """Empty until enough trials have run long."""
    axis, grace = record.axis, record.experiment.get("scheduler", {}).get("grace")
    chosen = (trial for trial in record.standing.ranking if trial.parent is None)
    judged = [trial for trial in chosen if grace and trial.scores and trial.scores[-1].position >= grace]
    runs = [(trial, trial.scores[-1].position) for trial in sorted(judged, key=lambda trial: trial.id)]
    runs = [run for run in runs if age_at(*run, grace) >= LONG_RUN][-_MOST_COMPARED:]
    kept, swapped = count_pairs(runs, grace)
    if kept + swapped < _FEWEST_PAIRS or not record.best or (best := record.trials[record.best.lineage]) not in judged:
        return []
    share, first = kept / (kept + swapped), next(score for score in best.scores if score.position >= grace)
    guide = "a good guide" if share >= 0.75 else "a weak guide" if share > 0.55 else "no guide"
    there = [loss for trial in judged if (loss := loss_at(trial, first.position)) < math.inf]
    place = 1 + sum(loss < loss_at(best, first.position) for loss in there)
    return [
        (
            f"Scores at {axis.name(first.position)}",
            f"were {guide}: among {count(len(runs), 'trial')} that ran longer, {share:.0%} of the pairs kept their "
            "order, where chance gives 50%",
        ),
        ("The best trial", f"was then number {place:,} of {len(there):,}"),
    ]
