"""Say what a confirmation has shown.

Only the scores on fresh seeds count. The score by which a finalist was chosen is partly luck, so it is left out.
"""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from tunekit.analysis.intervals import (
    includes_zero,
    interval_of,
    interval_of_the_difference,
    interval_text,
    seed_made_no_difference,
)
from tunekit.analysis.wording import number
from tunekit.basics import spelling
from tunekit.basics.secrets import masked
from tunekit.basics.units import count
from tunekit.model.confirmation import Confirmed
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord


def confirmed_json(record: SearchRecord) -> list[dict[str, Any]]:
    """Return the finalists of the latest complete confirmation, best first, as `status --json` gives them."""
    return [
        {
            "trial": finalist.id,
            "config": masked(finalist.config),
            "scores": scores,
            "mean": _mean(scores),
            "interval": interval_of(scores),
            "feasible": _is_feasible(record, finalist),
        }
        for finalist, scores in record.standing.confirmed
    ]


def has_failed_repeats(record: SearchRecord) -> bool:
    """Tell whether a seed of the latest confirmation has failed for a reason that says nothing about its config."""
    if not record.confirmations:
        return False
    latest = record.confirmations[-1]
    return any(repeat.is_failure_of_the_code for each in latest.finalists for repeat in latest.repeats_of(each))


def confirmation_lines(record: SearchRecord) -> Iterator[str]:
    """Yield what the latest complete confirmation found, and then any reason why that may not be the last word."""
    standing = record.standing
    if standing.confirmation and standing.confirmed:
        yield from _findings(record, seeds=len(standing.confirmation.seeds))
    if record.confirmations and record.confirmations[-1] is not standing.confirmation:
        unfinished = record.confirmations[-1]
        yield f"{unfinished.ended} of {unfinished.size} repeats have ended"
    elif standing.challengers:
        yield _challengers_line(standing.challengers)


def _findings(record: SearchRecord, seeds: int) -> Iterator[str]:
    """Yield a line for each finalist, and then what limits the comparison between them."""
    for result in record.standing.confirmed:
        yield _finalist_line(record, result, seeds)
    if has_failed_repeats(record):
        retry = spelling.option("retry_failed")
        yield f"search again with {retry}, once the cause is mended, to run the seeds that failed"
    comparable = _comparable_results(record, seeds)
    if all(seed_made_no_difference(result.scores) for result in comparable):
        yield "the seed made no difference, so the code fixes its own or uses none; let it use `trial.seed` or {seed}"
        return
    best, *others = comparable
    for other in others:
        difference = interval_of_the_difference(best.scores, other.scores)
        if difference and includes_zero(difference):
            yield f"trials {best.finalist.id} and {other.finalist.id} cannot be told apart on {seeds} seeds"


def _finalist_line(record: SearchRecord, result: Confirmed, seeds: int) -> str:
    finalist, scores = result
    line = f"trial {finalist.id}: mean {number(_mean(scores))}"
    if interval := interval_of(scores):
        line += f" (95%: {interval_text(interval)})"
    line += f" over {count(len(scores), 'seed')}"
    if len(scores) < seeds:
        line += f"; {seeds - len(scores)} did not complete"
    if not _is_feasible(record, finalist):
        line += "; it breaks a constraint or rule"
    return line


def _comparable_results(record: SearchRecord, seeds: int) -> list[Confirmed]:
    """Return the finalists that can be compared seed by seed, best first. There is always at least one.

    They are those that completed every seed. Infeasible ones count only if no finalist is feasible.
    """
    results = record.standing.confirmed
    feasible = [result for result in results if _is_feasible(record, result.finalist)]
    candidates = feasible or results
    complete = [result for result in candidates if len(result.scores) == seeds]
    return complete or candidates[:1]


def _challengers_line(challengers: list[TrialRecord]) -> str:
    best, *others = challengers
    line = f"trial {best.id} came later and, with {number(best.score)}, might beat the winner"
    if others:
        line += f", as might {count(len(others), 'other')}"
    return line


def _is_feasible(record: SearchRecord, finalist: TrialRecord) -> bool:
    """Tell whether it meets both the `constraints` and the rules of `require`."""
    return record.standing.rows[finalist.id].role not in ("infeasible", "forbidden")


def _mean(scores: list[float]) -> float | None:
    return fmean(scores) if scores else None
