"""The tables of the terminal. Every cell is a `Text`, so that users' text is never read as markup."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunekit.review import wording
from tunekit.review.snapshot import Snapshot
from tunekit.review.wording import number
from tunekit.spec.units import format_duration, format_size
from tunekit.store.records import SearchRecord

_COLOURS = {
    "completed": "green",
    "running": "cyan",
    "failed": "red",
    "interrupted": "yellow",
    "pruned": "dim",
}
_MOST_RUNNING = 8


def cell(text: object, style: str = "") -> Text:
    return Text(wording.harmless(str(text)), style=style)


def fraction_done(record: SearchRecord) -> float | None:
    trials, budget = record.experiment.get("trials"), record.experiment.get("time_budget")
    ended = sum(trial.is_final for trial in record.trials.values())
    fractions = [done / total for done, total in ((ended, trials), (record.spent, budget)) if total]
    return min(max(fractions), 1.0) if fractions else None


def progress_line(record: SearchRecord) -> str:
    ended, total = sum(trial.is_final for trial in record.trials.values()), record.experiment.get("trials")
    parts = [f"{ended}{f'/{total}' if total else ''} trials", format_duration(record.spent)]
    if record.state == "running" and (done := fraction_done(record)) and done >= 0.05:
        parts.append(f"about {format_duration(record.spent * (1 - done) / done)} left")
    return " · ".join(parts)


def live_board(snapshot: Snapshot) -> RenderableType:
    record = snapshot.record
    head = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=1.0, completed=fraction_done(record) or 0.0, width=24)
    head.add_row(cell(record.name, "bold"), bar, cell(progress_line(record)))
    return Group("", head, *tables(snapshot, leaders=5))


def tables(snapshot: Snapshot, leaders: int) -> list[RenderableType]:
    filled = [table for table in (_leaderboard(snapshot.record, leaders), _running(snapshot)) if table.rows]
    return [part for table in filled for part in ("", table)]


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold dim", expand=True)
    for name in columns[:-1]:
        table.add_column(cell(name), no_wrap=True, max_width=24)
    table.add_column(cell(columns[-1]), no_wrap=True, overflow="ellipsis", ratio=1)
    return table


def _leaderboard(record: SearchRecord, leaders: int) -> Table:
    table = _table("trial", record.objective.metric or "score", "epochs", "status", "config")
    failed = [trial for trial in record.trials.values() if trial.status == "failed"]
    for trial in [*record.ranking()[:leaders], *(failed[-leaders:] if leaders > 5 else [])]:
        status = cell(wording.status_word(trial), _COLOURS.get(trial.status, ""))
        config = cell(wording.config_line(record, trial))
        table.add_row(cell(trial.id), cell(number(trial.score)), cell(trial.epochs), status, config)
    return table


def _running(snapshot: Snapshot) -> Table:
    table = _table("running", "epoch", "last report", "CPU", "memory", "")
    running = [trial for trial in snapshot.record.trials.values() if trial.status == "running"]
    running.sort(key=lambda trial: trial.last_report or trial.created)
    for trial in sorted(running[:_MOST_RUNNING], key=lambda trial: trial.id):
        age, vitals = snapshot.report_age(trial), snapshot.live.trials.get(trial.id)
        note = cell(f"attempt {trial.attempts}" if trial.attempts > 1 else "")
        if vitals and vitals.silent_for > min(vitals.limit / 3, 60):
            note = cell(f"silent {format_duration(vitals.silent_for)} of {format_duration(vitals.limit)}", "yellow")
        table.add_row(
            cell(trial.id),
            cell(f"{trial.epochs}/{snapshot.record.experiment['epochs']}"),
            cell("none yet" if age is None else f"{format_duration(age)} ago"),
            cell(f"{vitals.cpu:.0%}" if vitals else ""),
            cell(format_size(vitals.memory) if vitals else ""),
            note,
        )
    return table
