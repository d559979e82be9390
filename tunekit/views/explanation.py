"""The text of `tunekit explain`."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator

from tunekit.analysis import wording
from tunekit.basics.units import format_duration, format_size
from tunekit.model.events import Incident
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.live import Vitals
from tunekit.store.view import SearchView
from tunekit.views.summary import state_line

StackReader = Callable[[Vitals], tuple[str, str]]
"""Gives a live trial's own line, and all its stacks."""

_SILENT_SECONDS = 3.0


def incident_groups(record: SearchRecord) -> list[list[Incident]]:
    """Incidents that are alike, the commonest first."""
    groups: defaultdict[str, list[Incident]] = defaultdict(list)
    for trial in record.trials.values():
        for incident in trial.incidents:
            groups[incident.signature].append(incident)
    return sorted(groups.values(), key=len, reverse=True)


def explain_search(view: SearchView, read_stacks: StackReader) -> str:
    record = view.record
    sections = [state_line(view)]
    for number, vitals in view.live.trials.items():
        if number in record.trials and vitals.silent_for >= _SILENT_SECONDS:
            sections.append("\n".join(_live(view, record.trials[number], vitals, read_stacks, full=False)))
    sections += ["\n".join(_group(view, group)) for group in incident_groups(record)]
    if len(sections) == 1:
        sections.append("No trial has had an incident" + (", and none is silent." if view.live.trials else "."))
    if failed := [trial.id for trial in record.trials.values() if trial.status == "failed"]:
        rerun = f"tunekit rerun {wording.shown_path(view.folder.path)} {failed[0]}"
        sections.append(f"To debug one: {rerun}. After a fix, search again with --retry-failed.")
    warnings = wording.lasting_warnings(record)
    sections += ["\n".join(map(wording.warning_text, warnings))] if warnings else []
    return wording.harmless("\n\n".join(sections))


def explain_trial(view: SearchView, number: int, read_stacks: StackReader) -> str:
    record, trial = view.record, view.trial(number)
    sections = [wording.ended_line(record, trial)]
    if trial.status == "running" and (vitals := view.live.trials.get(number)):
        sections.append("\n".join(_live(view, trial, vitals, read_stacks, full=True)))
    sections += ["\n".join(incident_details(incident)) for incident in trial.incidents]
    sections += ["It has had no incident."] if not trial.incidents else []
    warnings = [*record.damage, *trial.warnings]
    sections += ["\n".join(map(wording.warning_text, warnings))] if warnings else []
    if trial.attempt_log.command:
        sections.append(f"command: {wording.command_line(record, trial)}")
    if view.folder.log(number).exists():
        sections.append(f"log: {wording.shown_path(view.folder.log(number))}")
    return wording.harmless("\n\n".join(sections))


def _group(view: SearchView, incidents: list[Incident]) -> Iterator[str]:
    example = incidents[-1]
    if alike := wording.alike_line(incidents):
        yield f"{alike}. For example:"
    yield wording.incident_text(example, view.folder.path)
    if example.action == "fail" and (status := view.record.trials[example.trial].status) != "failed":
        yield f"  since then it was run again, and is now {status}"
    else:
        yield from _labelled("fix", example.fix)


def incident_details(incident: Incident) -> Iterator[str]:
    yield wording.headline(incident)
    if incident.location:
        yield f"  {wording.location_line(incident)}"
    yield f"  attempt {incident.attempt}: {incident.outcome}"
    yield from _labelled("fix", incident.fix)
    evidence = incident.evidence
    if evidence.get("memory"):
        gpu = f", {evidence['gpu']:.0%} GPU" if "gpu" in evidence else ""
        use = f"{evidence['cpu']:.0%} CPU{gpu}, {format_size(evidence['memory'])}, I/O {evidence['io']:,.0f} B/s"
        yield from _labelled("use", use)
    yield from _block("stacks (> marks your code; innermost first)", incident.stack)
    yield from _block("end of its log", incident.log_tail)


def _live(view: SearchView, trial: TrialRecord, vitals: Vitals, read_stacks: StackReader, full: bool) -> Iterator[str]:
    age = view.report_age(trial)
    reported = "no report yet" if age is None else f"last report {format_duration(age)} ago"
    place = f"epoch {vitals.epoch}" if trial.unit == "epoch" else wording.current_place(view, trial)
    yield (
        f"trial {trial.id} is running {place}: no progress for {format_duration(vitals.silent_for)} "
        f"(limit {format_duration(vitals.limit)}), {reported}, {vitals.cpu:.0%} CPU, {format_size(vitals.memory)}"
    )
    location, stacks = read_stacks(vitals)
    if location:
        yield f"  now at {location}"
    if full or not location:
        yield from _block("stacks", stacks)


def _labelled(label: str, text: str) -> Iterator[str]:
    if text:
        yield f"  {label}: {text}"


def _block(title: str, text: str) -> Iterator[str]:
    if text:
        yield f"  {title}:\n{textwrap.indent(text.rstrip(), '    ')}"
