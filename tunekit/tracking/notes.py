"""Write the Markdown that MLflow shows as a run's description.

Users' text always goes into a code span, where Markdown leaves it alone.
"""

import re

from tunekit.analysis import wording
from tunekit.analysis.advice import advice_for
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView
from tunekit.views import summary

_LINE_BREAK = "  \n"
_LONGEST_CODE_SPAN = 1500


def trial_note(trial: TrialRecord, leaderboard_link: str) -> str:
    """Return a link to the leaderboard, and the latest incident if any. MLflow shows only four lines of it."""
    link = f"[The leaderboard]({leaderboard_link})"
    if not trial.incidents:
        return link
    incident = trial.incidents[-1]
    lead = f"**Failed: {trial.cause}.**" if trial.cause else f"**Incident: {incident.cause}.**"
    details = [wording.location_line(incident), incident.fix, incident.outcome]
    lines = [
        f"{lead} {_code_span(wording.headline(incident))} · {link}",
        *(_code_span(text) for text in details if text),
        "The stacks are in the artifact `incidents.txt`.",
    ]
    return _LINE_BREAK.join(lines)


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
    score = _code_span(f"{record.objective.metric} {wording.number(best.score)}")
    lines = [f"**Best: trial {best.id}**, {score} {wording.score_place(record, best)}"]
    if config := wording.config_line(record, best):
        lines.append(_code_span(config))
    return lines


def _lines_on_the_ranking(record: SearchRecord) -> list[str]:
    """Return what has decided the order besides the score, and the summary's facts that bear on the winner."""
    lines = []
    if not wording.is_ranked_by_score_alone(record):
        lines.append(f"The leaderboard is ordered by {wording.ranked_by(record)}.")
    facts = [*summary.confirmation_facts(record), *summary.limit_facts(record), *summary.steering_facts(record)]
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
