"""Put numbers, trials and incidents into words, so that every view says the same thing in the same way."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tunekit.analysis.searched import searched_values
from tunekit.basics import spelling
from tunekit.basics.secrets import masked, masked_words
from tunekit.basics.units import count
from tunekit.model.axis import format_position
from tunekit.model.events import Incident, Status, Warned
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
    "hardware": "met a hardware fault (hardware)",
}
_STATUS_ORDER: list[Status] = ["completed", "pruned", "failed", "interrupted", "paused", "running", "pending"]
_MOST_TRIALS_LISTED = 20
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NOT_IMPORTABLE = re.compile(r"__main__\.|functools\.|.*<")
"""This matches the name of a function from a script or notebook, of a partial, and of a lambda or local function."""


class Fact(NamedTuple):
    """One labelled line of a summary."""

    label: str
    text: str


# Values


def harmless(text: str) -> str:
    """Return users' text without the codes that would steer a terminal."""
    return _CONTROLS.sub("?", _ESCAPES.sub("", text))


def shown_path(path: Path) -> str:
    """Return the path ready to paste into a shell. It is made relative, unless that goes up two folders or more."""
    relative = os.path.relpath(path)
    if relative.startswith("../.."):
        return shlex.quote(str(path))
    return shlex.quote(relative)


def number(value: Any) -> str:
    """Return a float with four digits, a dash for `None`, and anything else as it prints."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if value is None:
        return "-"
    return str(value)


def pairs(values: Mapping[str, Any]) -> str:
    """Return a line such as "lr=0.01 layers=3"."""
    return " ".join(f"{name}={number(value)}" for name, value in values.items())


# A search


def other_metrics(record: SearchRecord) -> list[str]:
    """Return the metrics that count besides the objective: those of the `tradeoff`, then those of the `constraints`."""
    traded = [name for name, _ in record.objective.tradeoff]
    constrained = [name for name, _, _ in record.objective.constraints]
    return list(dict.fromkeys([*traded, *constrained]))


def constraints_text(record: SearchRecord) -> str:
    """Return a line such as "accuracy at least 0.9, latency at most 20"."""
    parts = []
    for name, low, high in record.objective.constraints:
        if low is not None:
            parts.append(f"{name} at least {low:g}")
        if high is not None:
            parts.append(f"{name} at most {high:g}")
    return ", ".join(parts)


def ranked_by(record: SearchRecord) -> str:
    """Return what decides the leaderboard's order, such as "length, then score"."""
    criteria = []
    if record.standing.confirmed:
        criteria.append("the finalists' confirmed means")
    if _is_ranked_by_length(record):
        criteria.append("length")
    if record.objective.repeats > 1:
        criteria += ["repeats", "their mean"]
    else:
        criteria.append("score")
    return ", then ".join(criteria)


def is_ranked_by_score_alone(record: SearchRecord) -> bool:
    """Tell whether the leaderboard has the order that a reader expects. If it has not, views add `ranked_by`."""
    return not (record.standing.confirmed or _is_ranked_by_length(record) or record.objective.repeats > 1)


def _is_ranked_by_length(record: SearchRecord) -> bool:
    """Tell whether longer trainings come first. Lengths differ only once the search's length has been raised."""
    return bool(record.first_at_length) and record.objective.rule != "best"


def is_in_its_folder(record: SearchRecord) -> bool:
    """Tell whether another process can find the training code by its recorded name, as most commands must."""
    name = record.experiment.get("trainable")
    if not name and not record.experiment.get("command"):
        return False
    was_given_as_an_object = record.experiment.get("source", {}).get("is_object")
    return not (was_given_as_an_object and _NOT_IMPORTABLE.match(str(name)))


def status_counts(record: SearchRecord) -> str:
    """Return a line such as "8 completed, 3 pruned"."""
    counts = Counter(trial.status for trial in record.own_trials)
    return ", ".join(f"{counts[status]} {status}" for status in _STATUS_ORDER if counts[status]) or "none"


# A trial


def config_line(record: SearchRecord, trial: TrialRecord) -> str:
    """Return the trial's hyperparameters on one line, without the constants."""
    return pairs(searched_values(record, trial))


def command_line(record: SearchRecord, trial: TrialRecord) -> str:
    """Return the command that the trial last ran, with secrets masked. It is empty unless the code is a program."""
    return shlex.join(masked_words(trial.attempt_log.command, record.secrets))


def status_word(trial: TrialRecord) -> str:
    """Return the status, which for a failed trial includes the cause."""
    return f"failed: {trial.cause}" if trial.cause else trial.status


def standing_word(row: Row) -> str:
    """Return the status, with whatever else explains the trial's place, such as "completed, finalist, 3 seeds"."""
    words = [status_word(row.trial)]
    if row.trial.origin.is_defaults:
        words.append("defaults")
    if row.role and row.role != "winner":
        words.append(row.role)
    if row.trial.repeats:
        words.append(count(len(row.trial.repeat_scores), "seed"))
    return ", ".join(words)


def score_text(trial: TrialRecord) -> str:
    """Return a trial's score for a list of trials, marked if it is not comparable with the whole ones beside it."""
    return f"{number(trial.score)} (partial)" if trial.has_a_partial_score else number(trial.score)


def how_to_confirm(view: SearchView) -> str:
    """Return the command or the Python call. Only the call can confirm code or objects of the user's process."""
    configs_are_recorded = all(trial.literal is not None for trial in view.record.standing.eligible)
    if is_in_its_folder(view.record) and configs_are_recorded and not spelling.is_for_python():
        return f"`tunekit confirm {shown_path(view.folder.path)}`"
    return "`result.confirm()`"


def score_place(record: SearchRecord, trial: TrialRecord) -> str:
    """Return where a trial's score comes from, such as "at step 1,500"."""
    if trial.repeats:
        return f"as the mean over {count(len(trial.repeat_scores), 'seed')}"
    lead = {"mean": "as the mean up to", "recent": "as the mean of the tenth up to"}.get(record.objective.rule, "at")
    return f"{lead} {record.axis.name(trial.best_position or 0)}"


def winning_score(record: SearchRecord, best: TrialRecord) -> tuple[str, str]:
    """Return the number by which the best trial has won, and where that comes from.

    After a confirmation it is the mean on fresh seeds. The search's own score is partly the luck that got it chosen.
    """
    own_score, place = number(best.score), score_place(record, best)
    for finalist, scores in record.standing.confirmed:
        if finalist is best and scores:
            seeds = count(len(scores), "fresh seed")
            return number(fmean(scores)), f"as the mean over {seeds}; in the search, {own_score} {place}"
    return own_score, place


def parent_text(record: SearchRecord, trial: TrialRecord) -> str:
    """Return the trial that this one was forked from and where, such as "3 at epoch 8", or an empty text."""
    if trial.parent is None:
        return ""
    return f"{trial.parent} at {record.axis.name(trial.start)}" if trial.start else str(trial.parent)


def schedule_of(record: SearchRecord, trial: TrialRecord) -> list[dict[str, Any]]:
    """Return, for JSON, each config under which the trial's state was trained. Only PBT gives more than one."""
    return [{"position": position, "config": masked(each.config)} for position, each in record.ancestry(trial)]


def baseline(trial: TrialRecord) -> str:
    """Return the metrics that the trial reported before any training, or an empty text."""
    if 0 not in trial.history:
        return ""
    return pairs(trial.history[0].metrics)


def ended_line(record: SearchRecord, trial: TrialRecord) -> str:
    """Return a line such as "trial 7 pruned after 3 epochs, loss 0.41 · lr=0.01"."""
    line = f"trial {trial.id}"
    if trial.parent is not None:
        line += f", {_relation_to_its_parent(trial)} trial {trial.parent},"
    line += f" {status_word(trial)} after {record.axis.amount(trial.position)}"
    if trial.score is not None:
        line += f", {record.objective.metric} {number(trial.score)}"
    if config := config_line(record, trial):
        line += f" · {config}"
    return line


def _relation_to_its_parent(trial: TrialRecord) -> str:
    return {Kind.REPEAT: "a repeat of", Kind.CONFIRMATION: "which confirms"}.get(trial.origin.kind, "a fork of")


# An incident


def headline(incident: Incident) -> str:
    """Return the incident's first line, such as "trial 7 hung in epoch 4: no progress for 31 s"."""
    when = _when_in_steps(incident) if incident.unit == "step" else _when_in_epochs(incident)
    return f"trial {incident.trial} {_what_happened(incident)} {when}: {incident.message}"


def _what_happened(incident: Incident) -> str:
    is_restarted_for_a_leak = incident.cause == "oom" and incident.action == "restart" and not incident.need
    if is_restarted_for_a_leak:
        return "is leaking memory (oom)"
    if incident.ends_search == "misread":
        return "has a score that cannot be trusted (bad_report)"
    return _VERBS[incident.cause]


def _when_in_steps(incident: Incident) -> str:
    step = f"step {format_position(incident.position)}"
    match incident.phase:
        case "startup":
            return f"at start-up, from {step}" if incident.position else "at start-up"
        case "checkpoint":
            return f"in a checkpoint, at {step}"
        case "finishing":
            return f"after its loop, which ended at {step}"
        case "shutdown":
            return f"on its way out, after {step}"
    return f"after {step}" if incident.position else "before its first reported step"


def _when_in_epochs(incident: Incident) -> str:
    epoch = f"epoch {incident.epoch}"
    by_phase = {
        "startup": f"at start-up, before it reported {epoch}",
        "first_epoch": f"in {epoch}, before the first report since start-up",
        "epoch": f"in {epoch}",
        "checkpoint": f"in a checkpoint, at {epoch}",
        "finishing": f"after {epoch}",
        "shutdown": f"on its way out, after {epoch}",
    }
    return by_phase[incident.phase]


def location_line(incident: Incident) -> str:
    """Return a line such as "stuck at data.py:52", or an empty text if the user's line is not known."""
    if not incident.location:
        return ""
    lead = {"hung": "stuck at", "exception": "raised at"}.get(incident.cause, "at")
    return f"{lead} {incident.location}"


def incident_text(incident: Incident, folder: Path) -> str:
    """Return the short account of an incident: what happened, where or else the fix, and what was done about it."""
    lines = [headline(incident)]
    if hint := location_line(incident) or incident.fix:
        lines.append(hint)
    lines.append(f"{incident.outcome} · details: tunekit explain {shown_path(folder)} {incident.trial}")
    return "\n  ".join(lines)


def is_repaired(record: SearchRecord, incident: Incident) -> bool:
    """Tell whether the incident failed its trial, but that has been run again since."""
    return incident.action == "fail" and record.trials[incident.trial].status != "failed"


def outcome_by_now(record: SearchRecord, incident: Incident) -> str:
    """Return what was done about the incident, unless a later run of its trial has made that untrue."""
    if is_repaired(record, incident):
        return f"since then it was run again, and is now {record.trials[incident.trial].status}"
    return incident.outcome


def alike_line(incidents: list[Incident]) -> str:
    """Return a line that lists the trials which had these like incidents, or an empty text if only one had them."""
    trials = sorted({incident.trial for incident in incidents})
    if len(trials) < 2:
        return ""
    listed = ", ".join(map(str, trials[:_MOST_TRIALS_LISTED]))
    if len(trials) > _MOST_TRIALS_LISTED:
        listed += ", ..."
    return f"{len(trials)} trials had the same incident ({listed})"


# A warning


def warning_text(warning: Warned) -> str:
    if warning.trial is None:
        return f"warning: {warning.message}"
    return f"warning: trial {warning.trial}: {warning.message}"


def is_a_near_miss(warning: Warned) -> bool:
    """Tell whether the warning only says that a trial came close to a limit of the watchdog, as `nearly_hung` does."""
    return warning.kind.startswith("nearly_")


def lasting_warnings(record: SearchRecord) -> list[Warned]:
    """Return the warnings that are worth reading later: the search's own, and one of each kind from its trials."""
    by_kind = {}
    for trial in record.trials.values():
        for warning in trial.warnings:
            if not is_a_near_miss(warning):
                by_kind[warning.kind] = warning
    return [*record.warnings, *by_kind.values()]


def print_damage(record: SearchRecord) -> None:
    """Warn of any damage to the journal. This goes to standard error, as a command's output may be piped."""
    for warning in record.damage:
        print(harmless(warning_text(warning)), file=sys.stderr)
