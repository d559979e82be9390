"""Record the scores that a program has logged but that were not read, as it was stopped or the search was killed."""

from collections.abc import Callable
from pathlib import Path

from tunekit.model.events import Decision, Event
from tunekit.model.timings import LearnedTimings
from tunekit.model.trial_record import TrialRecord
from tunekit.programs.adapter import ProgramAdapter
from tunekit.programs.grammar import Ambiguous
from tunekit.programs.invocation import Invocation
from tunekit.protocol.attempt import Job, LateRow, Report
from tunekit.protocol.plan import Plan
from tunekit.reports.counter import counts_in
from tunekit.reports.progress import Progress


def record_unread_scores(plan: Plan, job: Job, record: TrialRecord, emit: Callable[[Event], None]) -> None:
    """Record the scores that follow the last recorded one in the trial's own log, for as long as their count rises.

    A program that resumes by itself goes on after those scores, so they would otherwise be lost. A trial that restarts
    from one of tunekit's checkpoints makes them again, and a pruned one has no use for them.
    """
    if record.restart_points or record.pruned_at:
        return
    last = counts_in(record.history[record.position].metrics) if record.history else ()
    reports = _logged_by_the_trial(plan, job, record)
    if record.history:
        reports = _after(last, reports)
    progress = Progress(plan.rules, record, emit, 0.0)
    progress.resumed_by_itself(record.position)
    adapter = ProgramAdapter(progress, LearnedTimings)
    for report in reports:
        if isinstance(report, LateRow):
            adapter.take(report, 0.0)
            continue
        is_over = progress.is_complete or plan.rules.limits.decide(record) is Decision.COMPLETE
        if is_over or counts_in(report.metrics) <= last:
            return
        last = counts_in(report.metrics)
        adapter.take(report, 0.0)


def _logged_by_the_trial(plan: Plan, job: Job, record: TrialRecord) -> list[Report]:
    """Return the reports in the logs that this trial made. A log from before the search holds none of its scores."""
    try:
        reader = Invocation(job).file_reader()
    except Ambiguous:
        return []  # The next attempt's reader says so.
    if reader is None or not reader.earlier:
        return []
    own_files = {file.resolve() for file in plan.placement.folder.made_by(record.id)}
    return [report for report in reader.earlier if Path(report.origin).resolve() in own_files]


def _after(counts: tuple[float, ...], reports: list[Report]) -> list[Report]:
    """Return the reports after the last one with these counts. Without such a one, nobody can tell which are new."""
    matches = [index for index, report in enumerate(reports) if counts_in(report.metrics) == counts]
    if not counts or not matches:
        return []
    return reports[matches[-1] + 1 :]
