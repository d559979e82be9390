"""Record the scores that a program has logged but that were not read, as it was stopped or the search was killed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunekit.spec.events import Event
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.plan import Plan
from tunekit.supervision.programs.grammar import Ambiguous
from tunekit.supervision.programs.invocation import Invocation
from tunekit.supervision.reports.counter import counts_in
from tunekit.supervision.reports.progress import Progress
from tunekit.supervision.reports.routing import Reports
from tunekit.training.protocol import Job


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
    adapters = Reports(progress)
    for report in reports[known[-1] + 1 if known else 0 :]:
        if counts_in(report.metrics) <= last or progress.outcome():
            return
        last = counts_in(report.metrics)
        adapters.adapter_for(report).take(report, 0.0)
