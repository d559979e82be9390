"""Write the few lines that say how a search stands or how it ended.

A summary is a list of labelled facts, which the terminal, the notebook and the report each lay out in their own way.
"""

import os
from collections import Counter
from collections.abc import Iterator

from tunekit.analysis import wording
from tunekit.analysis.confirmation import confirmation_lines
from tunekit.analysis.cost import training_cost
from tunekit.analysis.defaults import defaults_line
from tunekit.analysis.intervals import interval_of, interval_text, seed_made_no_difference
from tunekit.analysis.noise import luck_notes
from tunekit.analysis.outlook import outlook_line
from tunekit.analysis.wording import Fact, number, shown_path
from tunekit.basics import spelling
from tunekit.basics.units import count, format_duration
from tunekit.model.axis import format_position
from tunekit.model.retention import better_than_the_winner
from tunekit.model.search_record import SearchRecord
from tunekit.model.spending import trainings_used
from tunekit.model.trial_record import TrialRecord
from tunekit.store.remote import Remote
from tunekit.store.view import SearchView


def summary_text(view: SearchView) -> str:
    """Return the summary for a terminal: the search's state, and below it the facts in two columns."""
    lines = [f"  {fact.label:<11}{fact.text}" for fact in summary_facts(view)]
    return wording.harmless("\n".join([state_line(view), *lines]))


def state_line(view: SearchView) -> str:
    """Return a line such as "search digits finished after 3 min: it has run its trials"."""
    record = view.record
    if record.state == "running":
        return f"search {record.name} is running, for {format_duration(record.spent)} so far"
    verb = "finished" if record.state == "finished" else f"was {record.state}"
    return f"search {record.name} {verb} after {format_duration(record.spent)}: {record.message}"


def summary_facts(view: SearchView) -> Iterator[Fact]:
    """Yield the whole summary: the winner, what bears on its choice, what the search has cost, and what to do next."""
    record = view.record
    if record.best:
        yield from _winner_facts(view, record.best)
    else:
        yield from _no_winner_facts(record)
    yield from confirmation_facts(record)
    yield from defaults_facts(view)
    yield from limit_facts(record)
    yield from steering_facts(record)
    yield from _why_better_scores_did_not_win(view)
    yield from (Fact("warning", warning.message) for warning in record.damage)
    yield from population_facts(record)
    yield Fact("trials", wording.status_counts(record))
    yield Fact(record.axis.key, _cost_text(record))
    yield from outlook_facts(record)
    yield from _next_steps(view)


# The winner


def _winner_facts(view: SearchView, best: TrialRecord) -> Iterator[Fact]:
    """Yield the winner's score and how far to trust it, its config and other metrics, and where its files are."""
    record, objective = view.record, view.record.objective
    score, place = wording.winning_score(record, best)
    yield Fact("best", f"trial {best.id}, {objective.metric} {score} {place}")
    yield from luck_facts(record, best)
    yield from repeat_and_schedule_facts(record, best)
    if best.parent is not None and best.origin.replaces is None:
        yield Fact("origin", f"forked from trial {best.parent}, to train {record.axis.amount(best.length)}")
    elif best.parent is not None:
        yield Fact("origin", f"forked from its parent, trial {wording.parent_text(record, best)}")
    if best.final_score is None:
        yield Fact("note", f"it has not run to its end, so this {objective.rule} value is from a part of a training")
    if config := wording.config_line(record, best):
        yield Fact("config", config)
    if baseline := wording.baseline(best):
        yield Fact("baseline", baseline)
    if best.summary:
        yield Fact("summary", wording.pairs(best.summary))
    yield from _checkpoint_and_file_facts(view, best)


def _no_winner_facts(record: SearchRecord) -> Iterator[Fact]:
    """Yield why there is no winner. If the constraints are to blame, also yield the trial that came nearest to them."""
    if not record.standing.ranking:
        yield Fact("best", "none yet" if record.state == "running" else "none: no trial has a usable score")
        return
    nearest = record.standing.ranking[0]
    values = {}
    for name, _, _ in record.objective.constraints:
        value = nearest.metric(name)
        values[name] = "unreported" if value is None else value
    yield Fact("best", "none: no trial meets the constraints")
    yield Fact("nearest", f"trial {nearest.id}, {wording.pairs(values)} · {wording.config_line(record, nearest)}")


def luck_facts(record: SearchRecord, best: TrialRecord) -> list[Fact]:
    return [Fact("note", text) for text in luck_notes(record, best)]


def confirmation_facts(record: SearchRecord) -> list[Fact]:
    return [Fact("confirmed", line) for line in confirmation_lines(record)]


def population_facts(record: SearchRecord) -> list[Fact]:
    """Return what PBT has done, without which its many pruned trials and their forks could not be understood."""
    if not record.has_a_population:
        return []
    members = count(sum(trial.parent is None for trial in record.own_trials), "member")
    forks = sum(trial.origin.replaces is not None for trial in record.own_trials)
    return [Fact("population", f"{members}; {count(forks, 'fork')} of the best took the places of the worst")]


def defaults_facts(view: SearchView) -> list[Fact]:
    line = view.record.defaults and defaults_line(view.record, wording.how_to_confirm(view))
    return [Fact("defaults", line)] if line else []


def outlook_facts(record: SearchRecord) -> list[Fact]:
    """Return what a larger search might gain. That is of use only once this one has finished."""
    line = outlook_line(record) if record.state == "finished" else None
    return [Fact("outlook", line)] if line else []


def repeat_and_schedule_facts(record: SearchRecord, best: TrialRecord) -> Iterator[Fact]:
    """Yield the winner's score on each seed under `repeats`, and how its config has changed under PBT."""
    if record.objective.repeats > 1:
        yield Fact("repeats", _repeats_text(best, record.objective.repeats))
    (_, first_trial), *changes = record.ancestry(best)
    if changes:
        last_change_at, _ = changes[-1]
        changed = f"{count(len(changes), 'change')}, the last after {record.axis.name(last_change_at)}"
        began_with = wording.config_line(record, first_trial)  # It is empty in a retraining, which searches nothing.
        yield Fact("schedule", f"began with {began_with}; {changed}" if began_with else changed)


def _repeats_text(trial: TrialRecord, wanted: int) -> str:
    """Return a line such as "3 of 3: 0.21, 0.24, 0.22; mean 0.2233 (95%: 0.1854 to 0.2613)"."""
    scores = trial.repeat_scores
    text = f"{len(scores)} of {wanted}: {', '.join(map(number, scores))}"
    if interval := interval_of(scores):
        text += f"; mean {number(trial.score)} (95%: {interval_text(interval)})"
    if seed_made_no_difference(scores):
        text += "; the seed made no difference, so let the code use `trial.seed` or {seed}"
    return text


def _checkpoint_and_file_facts(view: SearchView, best: TrialRecord) -> Iterator[Fact]:
    """Yield where the winner's model is, and say so if what is there may not be the model that gave the score."""
    record = view.record
    if best.best_checkpoint:
        yield Fact("checkpoint", _shown_checkpoint(view, best.best_checkpoint.path))
    elif best.checkpoints:
        positions = ", ".join(record.axis.name(saved.position) for saved in best.checkpoints)
        yield Fact("checkpoint", f"none holds the state that gave the score; there are others, of {positions}")
    folders = view.filled_folders(best)
    if not folders:
        return
    yield Fact("files", ", ".join(map(shown_path, folders)))
    saves_its_own_model = record.experiment.get("command") and not best.checkpoints
    if saves_its_own_model and _was_restarted_after_its_score(best):
        risk = "a script that forgets its best score then saves a later model as its best"
        yield Fact("note", f"it was restarted after {record.axis.name(best.best_position or 0)}, and {risk}")


def _was_restarted_after_its_score(trial: TrialRecord) -> bool:
    """Tell whether the trial's last report came from a later attempt than the one that gave its score."""
    if not trial.best_position or trial.best_position not in trial.history:
        return False
    return trial.history[trial.position].attempt > trial.history[trial.best_position].attempt


def _shown_checkpoint(view: SearchView, recorded_path: str) -> str:
    """Return where a checkpoint is now, as a URI if it is in remote storage and otherwise as a path."""
    place = view.folder.locate(recorded_path)
    return place.uri if isinstance(place, Remote) else shown_path(place)


# What the user has asked for besides a good score


def limit_facts(record: SearchRecord) -> Iterator[Fact]:
    """Yield what has come of the `constraints`, of `require` and of the `tradeoff`."""
    roles = Counter(row.role for row in record.standing.rows.values())
    if record.objective.constraints:
        yield Fact("limits", wording.constraints_text(record))
    if record.best and roles["infeasible"]:
        yield Fact("infeasible", f"{count(roles['infeasible'], 'trial')} broke the constraints")
    if roles["forbidden"]:
        yield Fact("forbidden", f"`require` now excludes {count(roles['forbidden'], 'trial')}")
    if record.objective.tradeoff:
        yield Fact("front", _front_text(record))


def _front_text(record: SearchRecord) -> str:
    """Return the trials on the Pareto front, or why there are none."""
    if front := record.standing.front:
        return f"trials {', '.join(str(trial.id) for trial in front)}"
    if any(trial.other_losses is not None for trial in record.own_trials):
        return "none: no trial qualifies"
    return f"none: no trial has reported {', '.join(name for name, _ in record.objective.tradeoff)}"


def steering_facts(record: SearchRecord) -> Iterator[Fact]:
    """Yield what the user has done with `tunekit stop`, `add` and `set`."""
    if stopped := [str(trial.id) for trial in record.own_trials if trial.is_told_to_stop]:
        yield Fact("stopped", f"by hand: trial {', '.join(stopped)}")
    if record.queue:
        yield Fact("queued", count(len(record.queue), "config"))
    if record.overrides:
        yield Fact("changed", wording.pairs({key: value for key, (_, value) in record.overrides.items()}))


# Trials that seem to beat the winner


def _why_better_scores_did_not_win(view: SearchView) -> Iterator[Fact]:
    """Yield a note for each way in which another trial shows a better number than the winner."""
    record = view.record
    better = _trials_with_a_better_score(record)
    yield from _better_but_failed(better)
    yield from _checkpoint_kept_from_a_failure(view)
    if record.best:
        yield from _better_after_its_loop(record, record.best)
        yield from _better_but_shorter(record, record.best, better)


def _trials_with_a_better_score(record: SearchRecord) -> list[TrialRecord]:
    """Return the trials whose score beats the winner's, best first. Without a winner, any score does."""
    loss = record.objective.loss
    losses = {trial.id: loss(trial.score) for trial in record.own_trials if trial.score is not None}
    bar = losses[record.best.id] if record.best else float("inf")
    better = [trial_id for trial_id in losses if losses[trial_id] < bar]
    better.sort(key=lambda trial_id: (losses[trial_id], trial_id))
    return [record.trials[trial_id] for trial_id in better]


def _better_but_failed(better: list[TrialRecord]) -> Iterator[Fact]:
    """Name the best of the trials that scored better than the winner, but are not ranked because they failed."""
    failed = [trial for trial in better if trial.status == "failed"]
    if not failed:
        return
    first, *others = failed
    text = f"trial {first.id} had a better score, {number(first.score)}, but failed ({first.cause})"
    if others:
        text += f", as did {count(len(others), 'other')}"
    yield Fact("note", text)


def _checkpoint_kept_from_a_failure(view: SearchView) -> Iterator[Fact]:
    """Say how to load the best checkpoint of any failed trial, if that scored better than the winner."""
    record, winner = view.record, view.record.best
    failed = [trial for trial in record.own_trials if trial.status == "failed"]
    kept = {trial.id: saved for trial in failed if (saved := better_than_the_winner(trial, winner))}
    if not kept:
        return
    scores = {trial_id: record.trials[trial_id].score_at(saved.position) for trial_id, saved in kept.items()}
    best_id = min(kept, key=lambda trial_id: record.objective.loss(scores[trial_id] or 0.0))
    saved = kept[best_id]
    epoch = record.trials[best_id].epoch_at(saved.position)
    state = f"trial {best_id} at {record.axis.name(saved.position)}, with {number(scores[best_id])}"
    call = f"tunekit.load({os.path.relpath(view.folder.path)!r}).trial({best_id}).restore(epoch={epoch}, model=...)"
    yield Fact("kept", f"{state}, is in {_shown_checkpoint(view, saved.path)}; load it with {call}")


def _better_after_its_loop(record: SearchRecord, best: TrialRecord) -> Iterator[Fact]:
    """Name a trial whose value of the objective from after its loop beats the winner's. Only `score: last` uses it."""
    metric, loss = record.objective.metric or "", record.objective.loss
    if record.objective.rule == "last" or metric not in best.summary:
        return
    summarized = [trial for trial in record.standing.eligible if metric in trial.summary]
    rival = min(summarized, key=lambda trial: loss(trial.summary[metric]))
    if loss(rival.summary[metric]) < loss(best.summary[metric]):
        values = f"{number(rival.summary[metric])} against {number(best.summary[metric])}"
        yield Fact("note", f"trial {rival.id} is better after its loop, {values}; `score: last` ranks by that value")


def _better_but_shorter(record: SearchRecord, best: TrialRecord, better: list[TrialRecord]) -> Iterator[Fact]:
    """Name the best trial that scored better with less training. Except under `score: best`, length ranks first."""
    if record.objective.rule == "best":
        return
    for trial in better:
        if trial.status == "completed" and trial.final_score is not None and trial.length < best.length:
            amount = record.axis.amount(trial.length)
            yield Fact("note", f"trial {trial.id} scored better, {number(trial.score)}, but trained only {amount}")
            return


# The cost, and what to do next


def _cost_text(record: SearchRecord) -> str:
    """Return a line such as "120 run; ASHA saved 240 (67%)"."""
    run, saved = training_cost(record)
    text = f"{format_position(run)} run"
    if trainings := record.experiment.get("trainings"):
        text += f", which is {trainings_used(record):.1f} of {count(trainings, 'training')}"
    if saved:
        saver = "ASHA" if record.experiment.get("scheduler", {}).get("type") == "asha" else "pruning"
        text += f"; {saver} saved {format_position(saved)} ({saved / (run + saved):.0%})"
    return text


def _next_steps(view: SearchView) -> Iterator[Fact]:
    """Yield what the user can do now: explain the incidents, follow the advice, open MLflow, or resume."""
    record = view.record
    if incidents := sum(len(trial.incidents) for trial in record.trials.values()):
        yield Fact("incidents", f"{incidents} · tunekit explain {shown_path(view.folder.path)}")
    if is_due_for_advice(record):
        from tunekit.analysis.advice import advice_for  # Its libraries take a second to import.

        yield from (Fact("advice", sentence) for sentence in advice_for(view))
    if view.uses_mlflow:
        yield Fact("MLflow", _mlflow_text(view))
    if record.state in ("interrupted", "aborted"):
        yield Fact("resume", _how_to_resume(record))


def _how_to_resume(record: SearchRecord) -> str:
    text = "make the same call again" if spelling.is_for_python() else "run the same command again"
    if record.experiment.get("source", {}).get("fresh"):
        text += f", but without {spelling.option('fresh')}"
    if any(trial.status == "failed" for trial in record.own_trials):
        text += f", with {spelling.option('retry_failed')} after a fix"
    return text


def is_due_for_advice(record: SearchRecord) -> bool:
    """Tell whether the search is over. An interrupted one is not: advice takes time, and an interrupt must be quick."""
    return record.state in ("finished", "aborted")


def _mlflow_text(view: SearchView) -> str:
    """Return how far MLflow lags, and once the search has ended the command that catches it up or opens it."""
    folder = shown_path(view.folder.path)
    lag = f"lags by {format_duration(view.mlflow_lag)}"
    if view.tracking.error:
        lag += f" ({view.tracking.error})"
    if view.record.state == "running":
        return lag
    if not view.mlflow_is_complete:
        return f"{lag}; catch up with: tunekit sync {folder}"
    return f"tunekit ui {folder}"
