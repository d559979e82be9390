"""The few lines that say how a search stands or ended."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from tunekit.analysis import wording
from tunekit.analysis.confirmation import confirmation_lines, interval_of
from tunekit.analysis.noise import luck_notes
from tunekit.analysis.wording import number, shown_path
from tunekit.basics.units import count, format_duration
from tunekit.model.axis import format_position
from tunekit.model.retention import better_than_the_winner
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.remote import Remote
from tunekit.store.view import SearchView


def summary_text(view: SearchView) -> str:
    rows = [f"  {label:<11}{text}" for label, text in summary_rows(view)]
    return wording.harmless("\n".join([state_line(view), *rows]))


def state_line(view: SearchView) -> str:
    record = view.record
    if record.state == "running":
        return f"search {record.name} is running, for {format_duration(record.spent)} so far"
    verb = "finished" if record.state == "finished" else f"was {record.state}"
    return f"search {record.name} {verb} after {format_duration(record.spent)}: {record.message}"


def summary_rows(view: SearchView) -> Iterator[tuple[str, str]]:
    record, best = view.record, view.record.best
    folder = shown_path(view.folder.path)
    if best:
        yield from _best_rows(view, best)
    elif nearest := next(iter(record.standing.ranking), None):
        yield "best", "none: no trial meets the constraints"
        values = {
            name: "unreported" if nearest.curve.metric(name) is None else nearest.curve.metric(name)
            for name, _, _ in record.objective.constraints
        }
        yield "nearest", f"trial {nearest.id}, {wording.pairs(values)} · {wording.config_line(record, nearest)}"
    else:
        yield "best", "none yet" if record.state == "running" else "none: no trial has a usable score"
    yield from (("confirmed", line) for line in confirmation_lines(record))
    yield from steering_rows(record)
    yield from _better_scores(view)
    yield from (("warning", warning.message) for warning in record.damage)
    yield "trials", wording.status_counts(record)
    run, saved = wording.run_and_saved(record)
    scheduler = record.experiment.get("scheduler", {}).get("type")
    saving = (
        f"; {'ASHA' if scheduler == 'asha' else 'pruning'} saved {format_position(saved)} ({saved / (run + saved):.0%})"
        if saved
        else ""
    )
    yield record.axis.key, f"{format_position(run)} run{saving}"
    if incidents := sum(len(trial.incidents) for trial in record.trials.values()):
        yield "incidents", f"{incidents} · tunekit explain {folder}"
    if record.state in ("finished", "aborted"):
        from tunekit.analysis.advice import advice_for  # Its libraries take a second to import.

        yield from (("advice", sentence) for sentence in advice_for(view))
    if view.uses_mlflow:
        yield "MLflow", _mlflow_line(view)
    if record.state in ("interrupted", "aborted"):
        failed = any(trial.status == "failed" for trial in record.own_trials)
        yield "resume", "run the same command again" + (", with --retry-failed after a fix" if failed else "")


def _best_rows(view: SearchView, best: TrialRecord) -> Iterator[tuple[str, str]]:
    record = view.record
    yield (
        "best",
        f"trial {best.id}, {record.objective.metric} {number(best.score)} {wording.score_place(record, best)}",
    )
    yield from (("note", text) for text in luck_notes(record, best))
    yield from repeat_and_schedule_rows(record, best)
    if best.parent is not None and best.origin.replaces is None:
        yield "origin", f"forked from trial {best.parent}, to train {record.axis.amount(best.length)}"
    if best.final_score is None:
        yield "note", f"it has not run to its end, so this {record.objective.rule} value is from a part of a training"
    if config := wording.config_line(record, best):
        yield "config", config
    if baseline := wording.baseline(best):
        yield "baseline", baseline
    if best.summary:
        yield "summary", wording.pairs(best.summary)
    if best.best_checkpoint:
        yield "checkpoint", _shown_checkpoint(view, best.best_checkpoint.path)
    elif best.checkpoints:
        saved = ", ".join(record.axis.name(saved.position) for saved in best.checkpoints)
        yield "checkpoint", f"none holds the state that gave the score; there are others, of {saved}"
    if folders := view.filled_folders(best):
        yield "files", ", ".join(map(shown_path, folders))
        if record.experiment.get("command") and _was_restarted_after_its_score(best):
            later = "a script that forgets its best score then saves a later model as its best"
            yield "note", f"it was restarted after {record.axis.name(best.best_position or 0)}, and {later}"


def _was_restarted_after_its_score(trial: TrialRecord) -> bool:
    at_the_score = trial.history.get(trial.best_position or -1)
    return bool(at_the_score and not trial.checkpoints and trial.history[trial.position].attempt > at_the_score.attempt)


def repeat_and_schedule_rows(record: SearchRecord, best: TrialRecord) -> Iterator[tuple[str, str]]:
    scores, wanted = best.repeat_scores, record.objective.repeats
    if wanted > 1:
        text = f"{len(scores)} of {wanted}: {', '.join(map(number, scores))}"
        if interval := interval_of(scores):
            text += "; mean {} (95%: {} to {})".format(*map(number, [best.score, *interval]))
        if len(scores) > 1 and len(set(scores)) == 1:
            text += "; the seed made no difference, so let the code use `trial.seed` or {seed}"
        yield "repeats", text
    if (ancestry := record.ancestry(best))[1:]:
        changes = f"{count(len(ancestry) - 1, 'change')}, the last after {record.axis.name(ancestry[-1][0])}"
        yield "schedule", f"began with {wording.config_line(record, ancestry[0][1])}; {changes}"


def _shown_checkpoint(view: SearchView, path: str) -> str:
    place = view.folder.locate(path)
    return place.uri if isinstance(place, Remote) else shown_path(place)


def steering_rows(record: SearchRecord) -> Iterator[tuple[str, str]]:
    trials = record.own_trials
    roles = Counter(row.role for row in record.standing.rows.values())
    if record.objective.constraints:
        yield "limits", wording.limits(record)
    if record.best and roles["infeasible"]:
        yield "infeasible", f"{count(roles['infeasible'], 'trial')} broke the constraints"
    if roles["forbidden"]:
        yield "forbidden", f"`require` now excludes {count(roles['forbidden'], 'trial')}"
    if record.objective.tradeoff:
        front = ", ".join(str(trial.id) for trial in record.standing.front)
        lacking = f"none: no trial has reported {', '.join(name for name, _ in record.objective.tradeoff)}"
        is_reported = any(trial.other_losses is not None for trial in trials)
        yield "front", f"trials {front}" if front else "none: no trial qualifies" if is_reported else lacking
    if stopped := [str(trial.id) for trial in trials if trial.is_told_to_stop]:
        yield "stopped", f"by hand: trial {', '.join(stopped)}"
    if record.queue:
        yield "queued", count(len(record.queue), "config")
    if record.overrides:
        yield "changed", wording.pairs({key: value for key, (_, value) in record.overrides.items()})


def _better_scores(view: SearchView) -> Iterator[tuple[str, str]]:
    """Why a trial with a better score than the winner's is not the winner."""
    record, loss, best = view.record, view.record.objective.loss, view.record.best
    bar = math.inf if best is None or best.score is None else loss(best.score)
    scored = sorted((loss(trial.score), trial.id) for trial in record.own_trials if trial.score is not None)
    better = [record.trials[number] for own, number in scored if own < bar]
    if failed := [trial for trial in better if trial.status == "failed"]:
        trial, others = failed[0], f", as did {count(len(failed) - 1, 'other')}" if failed[1:] else ""
        yield "note", f"trial {trial.id} had a better score, {number(trial.score)}, but failed ({trial.cause}){others}"
    failures = (trial for trial in record.own_trials if trial.status == "failed")
    if kept := [(trial, saved) for trial in failures if (saved := better_than_the_winner(trial, best))]:
        trial, saved = min(kept, key=lambda pair: loss(pair[0].score_at(pair[1].position) or 0.0))
        load = f"tunekit.load({os.path.relpath(view.folder.path)!r}).trial({trial.id})"
        state = f"trial {trial.id} at {record.axis.name(saved.position)}, with {number(trial.score_at(saved.position))}"
        how = f"{load}.restore(epoch={trial.epoch_at(saved.position)}, model=...)"
        yield "kept", f"{state}, is in {_shown_checkpoint(view, saved.path)}; load it with {how}"
    metric = record.objective.metric or ""
    finals = {each.id: each.summary[metric] for each in record.standing.eligible if metric in each.summary}
    if best and best.id in finals and record.objective.rule != "last":
        first = min(finals, key=lambda number: loss(finals[number]))
        if loss(finals[first]) < loss(finals[best.id]):
            values = f"{number(finals[first])} against {number(finals[best.id])}"
            yield "note", f"trial {first} is better after its loop, {values}; `score: last` ranks by that value"
    if best and record.objective.rule != "best":
        shorter = (trial for trial in better if trial.final_score is not None and trial.length < best.length)
        for trial in islice((trial for trial in shorter if trial.status == "completed"), 1):
            amount = record.axis.amount(trial.length)
            yield "note", f"trial {trial.id} scored better, {number(trial.score)}, but trained only {amount}"


def _mlflow_line(view: SearchView) -> str:
    tracking, folder = view.tracking, shown_path(view.folder.path)
    trouble = f" ({tracking.error})" if tracking.error else ""
    if view.record.state == "running":
        return f"lags by {format_duration(view.mlflow_lag)}{trouble}"
    if not view.mlflow_is_complete:
        return f"lags by {format_duration(view.mlflow_lag)}{trouble}; catch up with: tunekit sync {folder}"
    return f"tunekit ui {folder}"
