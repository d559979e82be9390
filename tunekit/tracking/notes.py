"""Write the Markdown that MLflow shows as a run's description.

Users' text always goes into a code span, where Markdown leaves it alone.
"""

import re

from tunekit.analysis import wording
from tunekit.analysis.advice import advice_for
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView
from tunekit.tracking import leaderboard, winners_files
from tunekit.views import summary

_LINE_BREAK = "  \n"
_LONGEST_CODE_SPAN = 1500


def trial_note(view: SearchView, trial: TrialRecord, experiment_id: str, parent_run_id: str) -> str:
    """Return a link to the leaderboard, the winner's checkpoint and the latest incident. MLflow shows four lines."""
    lines = []
    if trial is view.record.best and view.record.state != "running":
        artifacts = f"#/experiments/{experiment_id}/runs/{parent_run_id}/artifacts"
        lines.append(f"**This is the winner.** {_where_its_model_is(view, trial, artifacts)}".rstrip())
    if trial.incidents:
        lines += _incident_lines(view.record, trial)
    link = f"[The leaderboard]({leaderboard.link_within_the_ui(experiment_id, view.record)})"
    return _LINE_BREAK.join([" · ".join([*lines[:1], link]), *lines[1:]])


def _where_its_model_is(view: SearchView, winner: TrialRecord, artifacts_link: str) -> str:
    """Return the path of the winner's checkpoint, with a link to its copy among the parent run's artifacts."""
    place = view.places_of(winner)["checkpoint"]
    if place is None:
        return ""
    if not winner.best_checkpoint:
        return f"Its files are in {_code_span(str(place))}"
    name = winners_files.artifact_name(view.record, winner.best_checkpoint)
    words = f"[Its checkpoint]({artifacts_link}/{name})" if name else "Its checkpoint"
    return f"{words} is {_code_span(str(place))}"


def _incident_lines(record: SearchRecord, trial: TrialRecord) -> list[str]:
    incident = trial.incidents[-1]
    lead = f"**Failed: {trial.cause}.**" if trial.cause else f"**Incident: {incident.cause}.**"
    details = [wording.location_line(incident), incident.fix, wording.outcome_by_now(record, incident)]
    evidence = "The stacks are" if any(each.stack for each in trial.incidents) else "The details are"
    return [
        f"{lead} {_code_span(wording.headline(incident))}",
        *(_code_span(text) for text in details if text),
        f"{evidence} in the artifact `incidents.txt`.",
    ]


def search_note(view: SearchView) -> str:
    """Return the parent run's description, which is a shorter form of the summary with the winner first."""
    record, best = view.record, view.record.best
    lines = []
    if best:
        lines += _winner_lines(record, best)
    lines += _fact_lines(summary.defaults_facts(view))
    if record.state != "running":
        lines.append(_code_span(summary.state_line(view)))
    if best:
        lines += [f"Files: {_code_span(str(folder))}" for folder in view.filled_folders(best)]
    lines.append(f"Trials: {wording.status_counts(record)}")
    lines += [_code_span(wording.warning_text(each)) for each in record.warnings if each.kind == "set_aside"]
    lines += _lines_on_the_ranking(record)
    lines += _fact_lines(summary.outlook_facts(record))
    if summary.is_due_for_advice(record):
        lines += [f"**Advice:** {_code_span(sentence)}" for sentence in advice_for(view)]
    return _LINE_BREAK.join(lines)


def _winner_lines(record: SearchRecord, best: TrialRecord) -> list[str]:
    score, place = wording.winning_score(record, best)
    lines = [f"**Best: trial {best.id}**, {_code_span(f'{record.objective.metric} {score}')} {place}"]
    if config := wording.config_line(record, best):
        lines.append(_code_span(config))
    return lines


def _lines_on_the_ranking(record: SearchRecord) -> list[str]:
    """Return what has decided the order besides the score, and the summary's facts that bear on the winner."""
    lines = []
    if not wording.is_ranked_by_score_alone(record):
        lines.append(f"The leaderboard is ordered by {wording.ranked_by(record)}.")
    facts = [*summary.confirmation_facts(record), *summary.limit_facts(record), *summary.steering_facts(record)]
    facts += summary.population_facts(record)
    if best := record.best:
        facts += [*summary.repeat_and_schedule_facts(record, best), *summary.luck_facts(record, best)]
    return lines + _fact_lines(facts)


def _fact_lines(facts: list[wording.Fact]) -> list[str]:
    return [f"{fact.label.title()}: {_code_span(fact.text)}" for fact in facts]


def _code_span(text: str) -> str:
    """Return the text on one line, between more backticks than it has in a row, so that it cannot end the span."""
    text = " ".join(wording.harmless(text).split())[:_LONGEST_CODE_SPAN]
    most_backticks = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (most_backticks + 1)
    return f"{fence} {text} {fence}"
