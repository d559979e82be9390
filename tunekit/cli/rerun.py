"""Carry out `tunekit rerun`, which repeats one trial in the foreground and leaves the search's record as it is."""

import signal
from functools import partial
from pathlib import Path

from tunekit.analysis import wording
from tunekit.cli.output import say
from tunekit.cli.signals import exit_on, exit_status_after
from tunekit.local.rerun import rerun
from tunekit.model.events import Event, Incident, Reported, Summarized, Warned
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView


def rerun_trial(path: Path, which: str) -> int:
    """Repeat the trial `which`, which is a number or `best`, and return the exit status."""
    view = SearchView.read(path)
    record = view.record
    trial = view.trial(view.number_of(which))
    # Ctrl-C is only noted here. It reaches the trial too, which prints the line that it was at, or wakes its debugger.
    interrupts: list[int] = []
    signal.signal(signal.SIGINT, lambda received, frame: interrupts.append(received))
    exit_on(signal.SIGTERM)

    say(f"trial {trial.id} again, with seed {trial.seed}: {wording.config_line(record, trial)}")
    repeated = rerun(view, trial, _project_named_by(path, view), partial(_print_event, record, trial))
    say(f"{wording.ended_line(record, repeated)}\nThe search's record is unchanged.")
    if repeated.status != "failed":
        return 0
    if interrupts:
        return exit_status_after(signal.SIGINT)
    return 1


def _project_named_by(path: Path, view: SearchView) -> Path | None:
    """Return the project's folder if the user has named the experiment file, which is how a moved project is found."""
    is_experiment_file = path.is_file() and path.name != view.folder.journal.name
    return path.absolute().parent if is_experiment_file else None


def _print_event(record: SearchRecord, original: TrialRecord, event: Event) -> None:
    """Print a report, an incident or a warning of the rerun as it comes, since a rerun keeps no journal."""
    match event:
        case Reported():
            say(_report_line(record, original, event))
        case Summarized():
            say(f"summary: {wording.pairs(event.metrics)}")
        case Incident():
            lines = [wording.headline(event), wording.location_line(event), event.fix]
            say("\n  ".join(filter(None, lines)))
        case Warned():
            say(wording.warning_text(event))


def _report_line(record: SearchRecord, original: TrialRecord, report: Reported) -> str:
    """Return a report's metrics, with the score that the original trial had at this position if that differs.

    That shows the user at a glance whether the trial repeats exactly.
    """
    line = f"{record.axis.name(report.position)}: {wording.pairs(report.metrics)}"
    recorded = original.score_at(report.position)
    repeated = record.objective.score(report.metrics)
    if recorded is not None and repeated is not None and recorded != repeated:
        line += f" (the search recorded {wording.number(recorded)})"
    return line
