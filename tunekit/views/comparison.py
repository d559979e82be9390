"""Several searches side by side."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.confirmation import interval_of
from tunekit.basics.secrets import masked, masked_source
from tunekit.basics.values import label
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView

_MEANING_OF_A_SCORE = ("metric", "mode", "score", "repeats", "constraints")


def comparison(views: Sequence[SearchView]) -> dict[str, Any]:
    """Each list in `differences` has a value for each search."""
    records = [view.record for view in views]
    meanings = _differences([{key: record.experiment.get(key) for key in _MEANING_OF_A_SCORE} for record in records])
    differences = {
        "settings": meanings | _differences(list(map(_settings, records))),
        "space": _differences(list(map(_space, records))),
        "code": _differences(list(map(_code, records))),
    }
    notes = list(_notes(views, list(meanings), differences))
    return {
        "searches": list(map(_search, views)),
        "comparable": not meanings,
        "differences": differences,
        "notes": notes,
    }


def _search(view: SearchView) -> dict[str, Any]:
    record, best = view.record, view.record.best
    scores = _confirmed_scores(record)
    return {
        "name": record.name,
        "folder": str(view.folder.path),
        "state": record.state,
        "metric": record.objective.metric,
        "mode": record.objective.mode,
        "best": best and {"id": best.id, "score": best.score, "config": masked(best.config)},
        "confirmed": {"mean": sum(scores) / len(scores), "interval": interval_of(scores)} if scores else None,
        "trials": record.trials_used,
        "unit": record.axis.unit,
        "trained": wording.run_and_saved(record)[0],
        "seconds": round(record.spent, 3),
    }


def _differences(sides: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    rows = {key: [side.get(key) for side in sides] for side in sides for key in side}
    return {key: values for key, values in rows.items() if len(set(map(label, values))) > 1}


def _settings(record: SearchRecord) -> dict[str, Any]:
    return {key: masked(record.experiment.get(key)) for key in ("epochs", "steps", "require", "sampler", "scheduler")}


def _space(record: SearchRecord) -> dict[str, Any]:
    values = record.experiment.get("space", {}).get("constants", {}) | record.searched
    return {name: masked(value, name) for name, value in values.items()}


def _code(record: SearchRecord) -> dict[str, Any]:
    """Each file's digest, but the experiment's own."""
    source = record.experiment.get("source", {})
    named = record.experiment.get("trainable") or masked_source(
        label(masked(record.experiment.get("command"))), record.secrets
    )
    files = {name: digest for name, digest in source.get("files", {}).items() if name != source.get("file")}
    return {"runs": named, **files} | ({"function": source["code"]} if source.get("is_object") else {})


def _confirmed_scores(record: SearchRecord) -> list[float]:
    best = record.best
    return next((scores for trial, scores in record.standing.confirmed if best and trial.lineage == best.lineage), [])


def _notes(views: Sequence[SearchView], meanings: list[str], differences: Mapping[str, Any]) -> Iterator[str]:
    if meanings:
        yield f"The scores are not comparable, as these differ: {', '.join(meanings)}."
        return
    if differences["code"]:
        yield "The code differs, so the scores are comparable only if it measures them in the same way."
    if differences["settings"].keys() & {"epochs", "steps"}:
        yield "The trials' lengths differ, which may be all that the scores show."
    confirmed = [view for view in views if len(_confirmed_scores(view.record)) > 1]
    for first, second in combinations(confirmed, 2):
        if not _are_told_apart(first.record, second.record):
            names = " and ".join(wording.shown_path(view.folder.path) for view in (first, second))
            yield f"The confirmed winners of {names} cannot be told apart."
    if len(confirmed) < len(views) and views[1:]:
        yield "A winner's own score is flattered by its choice; `tunekit confirm` gives one from fresh seeds."


def _are_told_apart(*records: SearchRecord) -> bool:
    """At 5%: paired if they have run on the same seeds, and else by Welch's test."""
    from scipy.stats import ttest_ind  # type: ignore[import-untyped]

    first, second = map(_confirmed_scores, records)
    seeds = [record.standing.confirmation.seeds for record in records if record.standing.confirmation]
    if seeds[0] == seeds[1] and len(first) == len(second) == len(seeds[0]):
        gap = interval_of([own - theirs for own, theirs in zip(first, second, strict=True)])
        return bool(gap and not gap[0] <= 0 <= gap[1])
    chance = float(ttest_ind(first, second, equal_var=False).pvalue)
    return not math.isnan(chance) and chance < 0.05
