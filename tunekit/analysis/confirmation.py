"""What a confirmation has shown. The score by which a finalist was chosen is never part of it."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from tunekit.analysis.wording import number
from tunekit.basics.secrets import masked
from tunekit.basics.units import count
from tunekit.model.search_record import SearchRecord


def confirmed_json(record: SearchRecord) -> list[dict[str, Any]]:
    return [
        {
            "trial": trial.id,
            "config": masked(trial.config),
            "scores": scores,
            "mean": fmean(scores) if scores else None,
            "interval": interval_of(scores),
            "feasible": record.standing.rows[trial.id].role not in ("infeasible", "forbidden"),
        }
        for trial, scores in record.standing.confirmed
    ]


def has_failed_repeats(record: SearchRecord) -> bool:
    """Whether the latest confirmation lacks a seed for another reason than its config."""
    repeats = (repeat for confirmation in record.confirmations[-1:] for repeat in confirmation.repeats.values())
    return any(repeat.is_failure_of_the_code for repeat in repeats)


def confirmation_lines(record: SearchRecord) -> Iterator[str]:
    standing = record.standing
    if standing.confirmation and standing.confirmed:
        yield from _findings(record, len(standing.confirmation.seeds))
    if record.confirmations and (latest := record.confirmations[-1]) is not standing.confirmation:
        yield f"{latest.ended} of {latest.size} repeats have ended"
    elif newer := standing.challengers:
        others = f", as might {count(len(newer) - 1, 'other')}" if newer[1:] else ""
        yield f"trial {newer[0].id} came later and, with {number(newer[0].score)}, might beat the winner{others}"


def _findings(record: SearchRecord, seeds: int) -> Iterator[str]:
    entries = confirmed_json(record)
    for entry in entries:
        line = f"trial {entry['trial']}: mean {number(entry['mean'])}"
        if entry["interval"]:
            line += " (95%: {} to {})".format(*map(number, entry["interval"]))
        line += f" over {count(len(entry['scores']), 'seed')}"
        if len(entry["scores"]) < seeds:
            line += f"; {seeds - len(entry['scores'])} did not complete"
        yield line if entry["feasible"] else f"{line}; it breaks a constraint or rule"
    entries = [entry for entry in entries if entry["feasible"]] or entries
    best, *others = whole = [entry for entry in entries if len(entry["scores"]) == seeds] or entries[:1]
    if has_failed_repeats(record):
        yield "search again with --retry-failed, once the cause is mended, to run the seeds that failed"
    if all(len(entry["scores"]) > 1 and len(set(entry["scores"])) == 1 for entry in whole):
        yield "the seed made no difference, so the code fixes its own or uses none; let it use `trial.seed` or {seed}"
        return
    for other in others:  # Paired, as all have run on the same seeds.
        gap = interval_of([own - theirs for own, theirs in zip(best["scores"], other["scores"], strict=True)])
        if gap and gap[0] <= 0 <= gap[1]:
            yield f"trials {best['trial']} and {other['trial']} cannot be told apart on {seeds} seeds"


def interval_of(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    from scipy.special import stdtrit  # type: ignore[import-untyped]

    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]
