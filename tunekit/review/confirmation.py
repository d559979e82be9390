"""What a confirmation has shown. The score by which a finalist was chosen is never part of it."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from tunekit.review.wording import number
from tunekit.spec.secrets import masked
from tunekit.store.records import SearchRecord


def confirmed_json(record: SearchRecord) -> list[dict[str, Any]]:
    return [
        {
            "trial": trial,
            "config": masked(record.trials[trial].config),
            "scores": scores,
            "mean": fmean(scores) if scores else None,
            "interval": _interval(scores),
        }
        for trial, scores in record.confirmed().items()
    ]


def confirmation_lines(record: SearchRecord) -> Iterator[str]:
    if not record.confirmation:
        return
    seeds, entries = len(record.confirmation.seeds), confirmed_json(record)
    if not entries:
        ended = sum(run.is_final for each in record.confirmation.finalists for run in record.runs_of(each).values())
        yield f"{ended} of {seeds * len(record.confirmation.finalists)} runs have ended"
        return
    for entry in entries:
        interval = " (95%: {} to {})".format(*map(number, entry["interval"])) if entry["interval"] else ""
        lost = f"; {seeds - len(entry['scores'])} did not complete" * (len(entry["scores"]) < seeds)
        yield f"trial {entry['trial']}: mean {number(entry['mean'])}{interval} over {len(entry['scores'])} seeds{lost}"
    best, *others = whole = [entry for entry in entries if len(entry["scores"]) == seeds] or entries[:1]
    if all(len(set(entry["scores"])) == 1 for entry in whole):
        yield "the seed made no difference, so the code fixes its own or uses none; let it use `trial.seed` or {seed}"
        return
    for other in others:  # Paired, as all have run on the same seeds.
        gap = _interval([own - theirs for own, theirs in zip(best["scores"], other["scores"], strict=True)])
        if gap and gap[0] <= 0 <= gap[1]:
            yield f"trials {best['trial']} and {other['trial']} cannot be told apart on {seeds} seeds"


def _interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # type: ignore[import-untyped]

    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]
