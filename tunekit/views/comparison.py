"""Set several searches side by side, and say whether their scores can be compared at all."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.cost import training_cost
from tunekit.analysis.intervals import includes_zero, interval_of, interval_of_the_difference
from tunekit.basics.secrets import masked, masked_source
from tunekit.basics.values import label
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView

_KEYS_THAT_DEFINE_A_SCORE = ("metric", "mode", "score", "repeats", "constraints")
_OTHER_KEYS = ("epochs", "steps", "require", "sampler", "scheduler")


def comparison(views: Sequence[SearchView]) -> dict[str, Any]:
    """Return what `tunekit compare --json` prints. Each list in `differences` has a value for each search."""
    records = [view.record for view in views]
    score_differences = _differences(list(map(_definition_of_the_score, records)))
    differences = {
        "settings": score_differences | _differences(list(map(_other_settings, records))),
        "space": _differences(list(map(_space, records))),
        "code": _differences(list(map(_code, records))),
    }
    if score_differences:
        notes = [f"The scores are not comparable, as these differ: {', '.join(score_differences)}."]
    else:
        notes = list(_caveats(views, differences))
    return {
        "searches": list(map(_search_json, views)),
        "comparable": not score_differences,
        "differences": differences,
        "notes": notes,
    }


def _search_json(view: SearchView) -> dict[str, Any]:
    """Return one search's winner and cost."""
    record = view.record
    best = confirmed = None
    if winner := record.best:
        best = {"id": winner.id, "score": winner.score, "config": masked(winner.config)}
    if scores := _confirmed_scores(record):
        confirmed = {"mean": sum(scores) / len(scores), "interval": interval_of(scores)}
    return {
        "name": record.name,
        "folder": str(view.folder.path),
        "state": record.state,
        "metric": record.objective.metric,
        "mode": record.objective.mode,
        "best": best,
        "confirmed": confirmed,
        "trials": record.trials_used,
        "unit": record.axis.unit,
        "trained": training_cost(record).run,
        "seconds": round(record.spent, 3),
    }


def _differences(searches: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Given a mapping for each search, return the keys on which they disagree, each with every search's value."""
    keys = dict.fromkeys(key for search in searches for key in search)
    differences = {}
    for key in keys:
        values = [search.get(key) for search in searches]
        if len(set(map(label, values))) > 1:
            differences[key] = values
    return differences


def _definition_of_the_score(record: SearchRecord) -> dict[str, Any]:
    return {key: record.experiment.get(key) for key in _KEYS_THAT_DEFINE_A_SCORE}


def _other_settings(record: SearchRecord) -> dict[str, Any]:
    return {key: masked(record.experiment.get(key)) for key in _OTHER_KEYS}


def _space(record: SearchRecord) -> dict[str, Any]:
    """Return each constant's value and each hyperparameter's range, by dotted name."""
    entries = record.experiment.get("space", {}).get("constants", {}) | record.searched
    return {name: masked(entry, name) for name, entry in entries.items()}


def _code(record: SearchRecord) -> dict[str, Any]:
    """Return what the trials run, and the digest of each source file. The experiment file is compared by its keys."""
    experiment = record.experiment
    source = experiment.get("source", {})
    code = {"runs": experiment.get("trainable")}
    if not code["runs"]:
        code["runs"] = masked_source(label(masked(experiment.get("command"))), record.secrets)
    code |= {name: digest for name, digest in source.get("files", {}).items() if name != source.get("file")}
    if source.get("is_object"):
        code["function"] = source["code"]
    return code


def _confirmed_scores(record: SearchRecord) -> list[float]:
    """Return the scores of the winner's config on fresh seeds. There are none unless it was confirmed."""
    for finalist, scores in record.standing.confirmed:
        if record.best and finalist.lineage == record.best.lineage:
            return scores
    return []


def _caveats(views: Sequence[SearchView], differences: Mapping[str, Any]) -> Iterator[str]:
    """Yield the reasons for caution with scores that are, on the face of it, comparable."""
    if differences["code"]:
        yield "The code differs, so the scores are comparable only if it measures them in the same way."
    if differences["settings"].keys() & {"epochs", "steps"}:
        yield "The trials' lengths differ, which may be all that the scores show."
    confirmed = [view for view in views if len(_confirmed_scores(view.record)) > 1]
    for first, second in combinations(confirmed, 2):
        if not _winners_differ(first.record, second.record):
            names = f"{wording.shown_path(first.folder.path)} and {wording.shown_path(second.folder.path)}"
            yield f"The confirmed winners of {names} cannot be told apart."
    if len(views) > 1 and len(confirmed) < len(views):
        yield "A winner's own score is flattered by its choice; `tunekit confirm` gives one from fresh seeds."


def _winners_differ(first: SearchRecord, second: SearchRecord) -> bool:
    """Tell whether two confirmed winners differ at 5%. The test is paired on the same seeds, and else it is Welch's."""
    from scipy.stats import ttest_ind  # type: ignore[import-untyped]

    assert first.standing.confirmation
    assert second.standing.confirmation
    first_scores, second_scores = _confirmed_scores(first), _confirmed_scores(second)
    seeds = first.standing.confirmation.seeds
    if seeds == second.standing.confirmation.seeds and len(first_scores) == len(second_scores) == len(seeds):
        difference = interval_of_the_difference(first_scores, second_scores)
        return difference is not None and not includes_zero(difference)
    return bool(ttest_ind(first_scores, second_scores, equal_var=False).pvalue < 0.05)
