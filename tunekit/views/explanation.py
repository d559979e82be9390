"""Write the text of `tunekit explain`, which says why trials have failed or are silent now."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator

from tunekit.analysis import wording
from tunekit.basics.units import format_duration, format_size
from tunekit.model.events import Incident, Warned
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.live import Vitals
from tunekit.store.view import SearchView
from tunekit.views.progress import current_place
from tunekit.views.summary import state_line

StackReader = Callable[[Vitals], tuple[str, str]]
"""A function that returns the user's line at which a running trial is now, and the text of all its stacks."""

_SILENT_SECONDS = 3.0


def incident_groups(record: SearchRecord) -> list[list[Incident]]:
    """Return the incidents in groups of like ones, the largest group first.

    One fault may hit hundreds of trials, so `explain` and the report show only the last of each group. That is one
    whose trial has not been repaired, if there is any.
    """
    groups: defaultdict[str, list[Incident]] = defaultdict(list)
    for trial in record.trials.values():
        for incident in trial.incidents:
            groups[incident.signature].append(incident)
    for group in groups.values():
        group.sort(key=lambda incident: not wording.is_repaired(record, incident))
    return sorted(groups.values(), key=len, reverse=True)


def explain_search(view: SearchView, read_stacks: StackReader) -> str:
    """Return the search's state, where its silent trials are now, and one example of each kind of incident."""
    record = view.record
    troubles = list(_silent_trials(view, read_stacks))
    troubles += [_group_text(view, group) for group in incident_groups(record)]
    sections = [state_line(view), *troubles]
    if not troubles:
        ending = ", and none is silent." if view.live.trials else "."
        sections.append(f"No trial has had an incident{ending}")
    if failed := [trial.id for trial in record.trials.values() if trial.status == "failed"]:
        rerun = f"tunekit rerun {wording.shown_path(view.folder.path)} {failed[0]}"
        sections.append(f"To debug one: {rerun}. After a fix, search again with --retry-failed.")
    if warnings := wording.lasting_warnings(record):
        sections.append(_warnings_text(warnings))
    return wording.harmless("\n\n".join(sections))


def explain_trial(view: SearchView, number: int, read_stacks: StackReader) -> str:
    """Return one trial in full: its stacks if it is running, every incident and warning, its command and its log."""
    record, trial = view.record, view.trial(number)
    sections = [wording.ended_line(record, trial)]
    vitals = view.live.trials.get(number)
    if trial.status == "running" and vitals:
        sections.append(_running_trial_text(view, trial, vitals, read_stacks, always_with_stacks=True))
    sections += map(incident_details, trial.incidents)
    if not trial.incidents:
        sections.append("It has had no incident.")
    if warnings := [*record.damage, *trial.warnings]:
        sections.append(_warnings_text(warnings))
    if trial.attempt_log.command:
        sections.append(f"command: {wording.command_line(record, trial)}")
    if view.folder.log(number).exists():
        sections.append(f"log: {wording.shown_path(view.folder.log(number))}")
    return wording.harmless("\n\n".join(sections))


def incident_details(incident: Incident) -> str:
    """Return the long account of an incident, with its fix and all its evidence."""
    lines = [wording.headline(incident)]
    if incident.location:
        lines.append(f"  {wording.location_line(incident)}")
    lines.append(f"  attempt {incident.attempt}: {incident.outcome}")
    if incident.fix:
        lines.append(f"  fix: {incident.fix}")
    if incident.evidence.get("memory"):
        lines.append(f"  use: {_usage_text(incident.evidence)}")
    if incident.stack:
        lines.append(_block("stacks (> marks your code; innermost first)", incident.stack))
    if incident.log_tail:
        lines.append(_block("end of its log", incident.log_tail))
    return "\n".join(lines)


def _usage_text(evidence: dict[str, float]) -> str:
    """Return what the trial was using at an incident, which tells a deadlock from a busy loop or a slow disk."""
    parts = [f"{evidence['cpu']:.0%} CPU"]
    if "gpu" in evidence:
        parts.append(f"{evidence['gpu']:.0%} GPU")
    parts += [format_size(evidence["memory"]), f"I/O {evidence['io']:,.0f} B/s"]
    return ", ".join(parts)


def _group_text(view: SearchView, incidents: list[Incident]) -> str:
    """Describe like incidents by the last of them. Its fix is left out if that trial has since been run again."""
    example = incidents[-1]
    lines = []
    if alike := wording.alike_line(incidents):
        lines.append(f"{alike}. For example:")
    lines.append(wording.incident_text(example, view.folder.path))
    if wording.is_repaired(view.record, example):
        lines.append(f"  {wording.outcome_by_now(view.record, example)}")
    elif example.fix:
        lines.append(f"  fix: {example.fix}")
    return "\n".join(lines)


def _silent_trials(view: SearchView, read_stacks: StackReader) -> Iterator[str]:
    """Yield a text for each running trial that has made no progress for a few seconds.

    The user can then see where a trial is stuck without waiting for the watchdog's limit.
    """
    for number, vitals in view.live.trials.items():
        trial = view.record.trials.get(number)
        if trial and vitals.silent_for >= _SILENT_SECONDS:
            yield _running_trial_text(view, trial, vitals, read_stacks, always_with_stacks=False)


def _running_trial_text(
    view: SearchView, trial: TrialRecord, vitals: Vitals, read_stacks: StackReader, always_with_stacks: bool
) -> str:
    """Say what a running trial is doing right now. The stacks stand in for the user's line if that is not known."""
    age = view.report_age(trial)
    reported = "no report yet" if age is None else f"last report {format_duration(age)} ago"
    place = f"epoch {vitals.epoch}" if trial.unit == "epoch" else current_place(view, trial)
    lines = [
        f"trial {trial.id} is running {place}: no progress for {format_duration(vitals.silent_for)} "
        f"(limit {format_duration(vitals.limit)}), {reported}, {vitals.cpu:.0%} CPU, {format_size(vitals.memory)}"
    ]
    location, stacks = read_stacks(vitals)
    if location:
        lines.append(f"  now at {location}")
    if stacks and (always_with_stacks or not location):
        lines.append(_block("stacks", stacks))
    return "\n".join(lines)


def _warnings_text(warnings: list[Warned]) -> str:
    return "\n".join(map(wording.warning_text, warnings))


def _block(title: str, text: str) -> str:
    """Return the text indented under a title."""
    return f"  {title}:\n{textwrap.indent(text.rstrip(), '    ')}"
