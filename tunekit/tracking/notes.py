"""The texts that MLflow shows. Users' text goes into code spans, where Markdown leaves it alone."""

import re

from tunekit.analysis import wording
from tunekit.analysis.advice import advice_for
from tunekit.analysis.confirmation import confirmation_lines
from tunekit.analysis.noise import luck_notes
from tunekit.basics.secrets import masked
from tunekit.basics.values import flatten, label
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView
from tunekit.views.explanation import incident_details
from tunekit.views.summary import repeat_and_schedule_rows, state_line, steering_rows


def param_texts(trial: TrialRecord) -> dict[str, str]:
    values = flatten(masked(trial.config))
    return {name: label(value) if isinstance(value, list | dict) else str(value) for name, value in values.items()}


def trial_note(trial: TrialRecord, leaderboard: str) -> str:
    """Short, as MLflow folds a note after four lines."""
    back = f"[The leaderboard]({leaderboard})"
    if not trial.incidents:
        return back
    incident = trial.incidents[-1]
    lead = f"**Failed: {trial.cause}.**" if trial.cause else f"**Incident: {incident.cause}.**"
    lines = [f"{lead} {_code(wording.headline(incident))} · {back}"]
    lines += [_code(text) for text in (wording.location_line(incident), incident.fix, incident.outcome) if text]
    return "  \n".join([*lines, "The stacks are in the artifact `incidents.txt`."])


def restarts(trial: TrialRecord) -> str:
    """Such as "2: hung, crashed", or nothing."""
    causes = [incident.cause for incident in trial.incidents if incident.action in ("retry", "restart")]
    return f"{len(causes)}: {', '.join(dict.fromkeys(causes))}" if causes else ""


def incidents_text(trial: TrialRecord) -> str:
    return "\n\n".join("\n".join(incident_details(incident)) for incident in trial.incidents)


def search_note(view: SearchView) -> str:
    record, best = view.record, view.record.best
    is_over = record.state in ("finished", "aborted")  # An interrupt must be quick.
    lines = [] if record.state == "running" else [_code(state_line(view))]
    if best:
        score = _code(f"{record.objective.metric} {wording.number(best.score)}")
        lines.insert(0, f"**Best: trial {best.id}**, {score} {wording.score_place(record, best)}")
        lines[1:1] = [_code(config) for config in [wording.config_line(record, best)] if config]
        lines += [f"Files: {_code(str(folder))}" for folder in view.filled_folders(best)]
    rows = (*(("confirmed", line) for line in confirmation_lines(record)), *steering_rows(record))
    if best:
        rows += (*repeat_and_schedule_rows(record, best), *(("note", text) for text in luck_notes(record, best)))
    decisions = [f"{label.title()}: {_code(text)}" for label, text in rows]
    advice = [f"**Advice:** {_code(sentence)}" for sentence in advice_for(view)] if is_over else []
    if (order := wording.ranked_by(record)) != "score":
        decisions.insert(0, f"The leaderboard is ordered by {order}.")
    return "  \n".join([*lines, f"Trials: {wording.status_counts(record)}", *decisions, *advice])


def _code(text: str) -> str:
    text = " ".join(wording.harmless(text).split())[:1500]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"
