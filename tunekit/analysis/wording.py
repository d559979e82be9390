"""The sentences that every view shares."""

import math
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunekit.basics.secrets import masked, masked_words
from tunekit.basics.units import count, format_duration, format_size
from tunekit.basics.values import flatten, value_at
from tunekit.model.axis import as_position, format_position
from tunekit.model.events import Incident, Position, Warned
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Row
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView

_VERBS = {
    "hung": "hung",
    "stale": "went stale",
    "timeout": "timed out",
    "diverged": "diverged",
    "oom": "ran out of memory (oom)",
    "crashed": "crashed",
    "exception": "raised an exception",
    "bad_report": "made no usable report (bad_report)",
    "unschedulable": "was unschedulable",
    "node_lost": "lost its supervisor (node_lost)",
}
_MOST_RUNNING = 8
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Users' text without the codes that would steer a terminal."""
    return _CONTROLS.sub("?", _ESCAPES.sub("", text))


def shown_path(path: Path) -> str:
    """Short, and ready to paste into a shell."""
    relative = os.path.relpath(path)
    return shlex.quote(str(path) if relative.startswith("../..") else relative)


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)


def searched_values(record: SearchRecord, trial: TrialRecord) -> dict[str, Any]:
    """The trial's hyperparameters by dotted name, without the constants."""
    if not record.experiment.get("space"):
        return flatten(masked(trial.config))
    return {name: masked(value_at(trial.config, name), name) for name in trial.draws}


def searched_names(record: SearchRecord) -> list[str]:
    if record.experiment.get("space"):
        return list(record.searched)
    return next((list(flatten(trial.config)) for trial in record.own_trials), [])


def other_metrics(record: SearchRecord) -> list[str]:
    """Those of the `tradeoff` and the `constraints`."""
    objective = record.objective
    return list(
        dict.fromkeys([*(each[0] for each in objective.tradeoff), *(each[0] for each in objective.constraints)])
    )


def limits(record: SearchRecord) -> str:
    ends = (
        (name, word, end)
        for name, *both in record.objective.constraints
        for word, end in zip(("least", "most"), both, strict=True)
    )
    return ", ".join(f"{name} at {word} {end:g}" for name, word, end in ends if end is not None)


def pairs(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={number(value)}" for name, value in values.items())


def config_line(record: SearchRecord, trial: TrialRecord) -> str:
    return pairs(searched_values(record, trial))


def command_line(record: SearchRecord, trial: TrialRecord) -> str:
    return shlex.join(masked_words(trial.attempt_log.command, record.secrets))


def status_word(trial: TrialRecord) -> str:
    return f"failed: {trial.cause}" if trial.cause else trial.status


def standing_word(row: Row) -> str:
    """The status, with whatever else explains the trial's place."""
    role = row.role if row.role != "winner" else None
    seeds = count(len(row.trial.repeat_scores), "seed") if row.trial.repeats else None
    return ", ".join(filter(None, [status_word(row.trial), role, seeds]))


def ranked_by(record: SearchRecord) -> str:
    by_length = record.first_at_length and record.objective.rule != "best"
    own = "repeats, then their mean" if record.objective.repeats > 1 else "score"
    own = f"length, then {own}" if by_length else own
    return f"the finalists' confirmed means, then {own}" if record.standing.confirmed else own


def is_in_its_folder(record: SearchRecord) -> bool:
    """Whether another process can find the training code by its recorded name."""
    source, name = record.experiment.get("source", {}), record.experiment.get("trainable")
    return bool(name or record.experiment.get("command")) and not (
        source.get("is_object") and re.match(r"__main__\.|functools\.|.*<", str(name))
    )


def status_counts(record: SearchRecord) -> str:
    counts = Counter(trial.status for trial in record.own_trials)
    order = ("completed", "pruned", "failed", "interrupted", "paused", "running", "pending")
    return ", ".join(f"{counts[status]} {status}" for status in order if counts[status]) or "none"  # type: ignore[index]


def run_and_saved(record: SearchRecord) -> tuple[Position, Position]:
    """How many epochs or steps the trials have run, and how many pruning has saved."""
    trials = [each for each in record.trials.values() if each.origin.kind is not Kind.CONFIRMATION]
    continued = {each.parent if each.origin.replaces is None else each.origin.replaces for each in record.own_trials}
    saved = sum(each.length - each.position for each in trials if each.status == "pruned" and each.id not in continued)
    return as_position(sum(max(trial.position - trial.start, 0) for trial in trials)), as_position(saved)


def score_place(record: SearchRecord, trial: TrialRecord) -> str:
    """Where a trial's score comes from, such as "at step 1,500"."""
    if trial.repeats:
        return f"as the mean over {count(len(trial.repeat_scores), 'seed')}"
    lead = {"mean": "as the mean up to", "recent": "as the mean of the tenth up to"}.get(record.objective.rule, "at")
    return f"{lead} {record.axis.name(trial.best_position or 0)}"


def schedule_of(record: SearchRecord, trial: TrialRecord) -> list[dict[str, Any]]:
    return [{"position": position, "config": masked(each.config)} for position, each in record.ancestry(trial)]


def baseline(trial: TrialRecord) -> str:
    return pairs(trial.history[0].metrics) if 0 in trial.history else ""


def running_columns(record: SearchRecord) -> tuple[str, ...]:
    return "running", record.axis.unit, "last report", "CPU", "memory", ""


def current_place(view: SearchView, trial: TrialRecord) -> str:
    """Of a running trial."""
    if trial.unit == "epoch":
        return f"in epoch {math.floor(trial.position) + 1}"
    return f"past {view.record.axis.name(_live_position(view, trial))}"


def _live_position(view: SearchView, trial: TrialRecord) -> Position:
    vitals = view.live.trials.get(trial.id)
    return max(vitals.position, trial.position) if vitals and trial.unit == "step" else trial.position


def headline(incident: Incident) -> str:
    verb = _VERBS[incident.cause]
    if (incident.cause, incident.action) == ("oom", "restart"):
        verb = "is leaking memory (oom)"
    elif incident.ends_search == "misread":
        verb = "has a score that cannot be trusted (bad_report)"
    return f"trial {incident.trial} {verb} {_when(incident)}: {incident.message}"


def _when(incident: Incident) -> str:
    if incident.unit == "step":
        step = f"step {format_position(incident.position)}"
        return {
            "startup": f"at start-up, from {step}" if incident.position else "at start-up",
            "checkpoint": f"in a checkpoint, at {step}",
            "finishing": f"after its loop, which ended at {step}",
            "shutdown": f"on its way out, after {step}",
        }.get(incident.phase, f"after {step}" if incident.position else "before its first reported step")
    return {
        "startup": f"at start-up, before it reported epoch {incident.epoch}",
        "first_epoch": f"in epoch {incident.epoch}, before the first report since start-up",
        "checkpoint": f"in a checkpoint, at epoch {incident.epoch}",
        "finishing": f"after epoch {incident.epoch}",
        "shutdown": f"on its way out, after epoch {incident.epoch}",
    }.get(incident.phase, f"in epoch {incident.epoch}")


def location_line(incident: Incident) -> str:
    lead = {"hung": "stuck at", "exception": "raised at"}.get(incident.cause, "at")
    return f"{lead} {incident.location}" if incident.location else ""


def incident_text(incident: Incident, folder: Path) -> str:
    details = f"{incident.outcome} · details: tunekit explain {shown_path(folder)} {incident.trial}"
    return "\n  ".join(filter(None, [headline(incident), location_line(incident) or incident.fix, details]))


def warning_text(warning: Warned) -> str:
    return f"warning: {'' if warning.trial is None else f'trial {warning.trial}: '}{warning.message}"


def print_damage(record: SearchRecord) -> None:
    for warning in record.damage:
        print(harmless(warning_text(warning)), file=sys.stderr)


def ended_line(record: SearchRecord, trial: TrialRecord) -> str:
    score = "" if trial.score is None else f", {record.objective.metric} {number(trial.score)}"
    relation = (
        "a fork of" if not trial.is_repeat else "a repeat of" if trial.origin.kind is Kind.REPEAT else "which confirms"
    )
    role = "" if trial.parent is None else f", {relation} trial {trial.parent},"
    line = f"trial {trial.id}{role} {status_word(trial)} after {record.axis.amount(trial.position)}{score}"
    return f"{line} · {config_line(record, trial)}".removesuffix(" · ")


def _planned_trials(record: SearchRecord) -> int | None:
    return record.experiment.get("planned_trials", record.experiment.get("trials"))


def _ended_trials(record: SearchRecord) -> int:
    return sum(trial.is_final and trial.parent is None for trial in record.trials.values())


def fraction_done(record: SearchRecord) -> float | None:
    trials, budget = _planned_trials(record), record.experiment.get("time_budget")
    ended = _ended_trials(record)
    fractions = [done / total for done, total in ((ended, trials), (record.spent, budget)) if total]
    return min(max(fractions), 1.0) if fractions else None


def progress_line(record: SearchRecord) -> str:
    ended, total = _ended_trials(record), _planned_trials(record)
    parts = [f"{ended}{f'/{total}' if total else ''} trials", format_duration(record.spent)]
    if record.state == "running" and (done := fraction_done(record)) and done >= 0.05:
        parts.append(f"about {format_duration(record.spent * (1 - done) / done)} left")
    return " · ".join(parts)


def running_rows(view: SearchView) -> list[list[str]]:
    """For the trials whose last report is oldest."""
    running = [trial for trial in view.record.trials.values() if trial.status == "running"]
    running.sort(key=lambda trial: trial.attempt_log.last_report or trial.created)
    rows = []
    for trial in sorted(running[:_MOST_RUNNING], key=lambda trial: trial.id):
        age, vitals = view.report_age(trial), view.live.trials.get(trial.id)
        note = f"attempt {trial.attempts}" if trial.attempts > 1 else ""
        if vitals and vitals.silent_for > min(vitals.limit / 3, 60):
            note = f"silent {format_duration(vitals.silent_for)} of {format_duration(vitals.limit)}"
        use = [f"{vitals.cpu:.0%}", format_size(vitals.memory)] if vitals else ["", ""]
        reported = "none yet" if age is None else f"{format_duration(age)} ago"
        done = f"{format_position(_live_position(view, trial))}/{trial.length:,}"
        rows.append([str(trial.id), done, reported, *use, note])
    return rows


def alike_line(incidents: list[Incident]) -> str:
    trials = sorted({incident.trial for incident in incidents})
    listed = ", ".join(map(str, trials[:20])) + (", ..." if len(trials) > 20 else "")
    return f"{len(trials)} trials had the same incident ({listed})" if len(trials) > 1 else ""


def lasting_warnings(record: SearchRecord) -> list[Warned]:
    """One of each kind, without those of a limit that was only near."""
    warned = {warning.kind: warning for trial in record.trials.values() for warning in trial.warnings}
    return [*record.warnings, *(warning for kind, warning in warned.items() if not kind.startswith("nearly_"))]
