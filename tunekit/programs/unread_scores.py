"""Record the scores that a program has logged but that were not read, as it was stopped or the search was killed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunekit.model.events import Decision, Event
from tunekit.model.timings import LearnedTimings
from tunekit.model.trial_record import TrialRecord
from tunekit.programs.adapter import ProgramAdapter
from tunekit.programs.grammar import Ambiguous
from tunekit.programs.invocation import Invocation
from tunekit.protocol.attempt import Job
from tunekit.protocol.plan import Plan
from tunekit.reports.counter import counts_in
from tunekit.reports.progress import Progress


def record_unread_scores(plan: Plan, job: Job, record: TrialRecord, emit: Callable[[Event], None]) -> None:
    """Those that follow the last recorded one in its own log, for as long as their count rises."""
    if record.restart_points or record.pruned_at:
        return
    reports = []
    with suppress(Ambiguous):  # The next attempt's reader says so.
        reports = reader.earlier if (reader := Invocation(job).file_reader()) else []
    own = {file.resolve() for file in plan.placement.folder.made_by(record.id)} if reports else set()
    reports = [report for report in reports if Path(report.origin).resolve() in own]
    last = counts_in(record.history[record.position].metrics) if record.history else ()
    known = [index for index, report in enumerate(reports) if counts_in(report.metrics) == last]
    if record.history and not (last and known):
        return
    progress = Progress(plan.rules, record, emit, 0.0)
    adapter = ProgramAdapter(progress, LearnedTimings)
    for report in reports[known[-1] + 1 if known else 0 :]:
        is_over = progress.is_complete or plan.rules.limits.decide(record) is Decision.COMPLETE
        if is_over or counts_in(report.metrics) <= last:
            return
        last = counts_in(report.metrics)
        adapter.take(report, 0.0)
