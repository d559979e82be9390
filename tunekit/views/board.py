"""The tables of the terminal. Every cell is a `Text`, so that users' text is never read as markup."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunekit.analysis import wording
from tunekit.analysis.wording import number
from tunekit.model.axis import format_position
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView
from tunekit.views.columns import by_importance, short_names

_ROOM_FOR_A_CONFIG = 80
_COLOURS = {
    "completed": "green",
    "running": "cyan",
    "failed": "red",
    "interrupted": "yellow",
    "pruned": "dim",
}


def cell(text: object, style: str = "") -> Text:
    return Text(wording.harmless(str(text)), style=style)


def live_board(view: SearchView) -> RenderableType:
    record = view.record
    head = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=1.0, completed=wording.fraction_done(record) or 0.0, width=24)
    head.add_row(cell(record.name, "bold"), bar, cell(wording.progress_line(record)))
    return Group("", head, *tables(view, leaders=5))


def tables(view: SearchView, leaders: int) -> list[RenderableType]:
    filled = [table for table in (_leaderboard(view.record, leaders), _running(view), _machines(view)) if table.rows]
    return [part for table in filled for part in ("", table)]


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold dim", expand=True)
    for name in columns[:-1]:
        table.add_column(cell(name), no_wrap=True, max_width=24)
    table.add_column(cell(columns[-1]), no_wrap=True, overflow="ellipsis", ratio=1)
    return table


def _leaderboard(record: SearchRecord, leaders: int) -> Table:
    table = _table("trial", record.objective.metric or "score", record.axis.key, "status", "config")
    if (order := wording.ranked_by(record)) != "score":
        table.caption, table.caption_justify = cell(f"Ordered by {order}.", "dim"), "left"
    labels = short_names(names := wording.searched_names(record))
    if sum(len(label) + 8 for label in labels.values()) > _ROOM_FOR_A_CONFIG:
        names = by_importance(record)
    failed = [trial for trial in record.own_trials if trial.status == "failed"]
    for trial in [*record.standing.ranking[:leaders], *(failed[-leaders:] if leaders > 5 else [])]:
        status = cell(wording.standing_word(record.standing.rows[trial.id]), _COLOURS.get(trial.status, ""))
        values = wording.searched_values(record, trial)
        config = cell(wording.pairs({labels[name]: values[name] for name in names if name in values}))
        table.add_row(cell(trial.id), cell(number(trial.score)), cell(format_position(trial.position)), status, config)
    return table


def _running(view: SearchView) -> Table:
    table = _table(*wording.running_columns(view.record))
    for row in wording.running_rows(view):
        table.add_row(*(cell(text, "yellow" if text.startswith("silent") else "") for text in row))
    return table


def _machines(view: SearchView) -> Table:
    table = _table("machine", "address", "CPUs", "GPUs", "trials")
    for each in view.machines:
        trials = ", ".join(map(str, each.trials)) or "none"
        table.add_row(*map(cell, (each.name, each.address, f"{each.cpus:g}", f"{each.gpus:g}", trials)))
    return table
