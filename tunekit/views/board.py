"""Build the tables of the terminal. Every cell is a `Text`, so that users' text is never read as Rich's markup."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunekit.analysis import wording
from tunekit.analysis.searched import searched_names, searched_values
from tunekit.basics.units import format_duration
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView
from tunekit.views import progress
from tunekit.views.columns import by_importance, short_names
from tunekit.views.leaderboard import columns_for

_LEADERS = 5
_ROOM_FOR_A_CONFIG = 80
_ROOM_FOR_A_VALUE = 8
_COLOURS = {
    "completed": "green",
    "running": "cyan",
    "failed": "red",
    "interrupted": "yellow",
    "pruned": "dim",
}


def cell(text: object, style: str = "") -> Text:
    """Return the text in a form that neither Rich nor the terminal will take for a command."""
    return Text(wording.harmless(str(text)), style=style)


def live_board(view: SearchView) -> RenderableType:
    """Return what is redrawn while a search runs: a progress bar above the tables."""
    record = view.record
    head = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=1.0, completed=progress.fraction_done(record), width=24)
    head.add_row(cell(record.name, "bold"), bar, cell(progress.progress_line(record)))
    return Group("", head, *tables(view))


def tables(view: SearchView, leaders: int = _LEADERS, failures: int = 0) -> list[RenderableType]:
    """Return the leaderboard, the running trials and the machines, each after a blank line and only if it has rows."""
    parts: list[RenderableType] = []
    for table in (
        _leaderboard(view.record, leaders, failures),
        _running_trials(view),
        _machines(view),
        _launches(view),
    ):
        if table.rows:
            parts += ["", table]
    return parts


def _table(*columns: str) -> Table:
    """Return an empty table whose rows never wrap. Its last column takes the width that is left."""
    table = Table(box=None, pad_edge=False, header_style="bold dim", expand=True)
    for name in columns[:-1]:
        table.add_column(cell(name), no_wrap=True, max_width=24)
    table.add_column(cell(columns[-1]), no_wrap=True, overflow="ellipsis", ratio=1)
    return table


def _leaderboard(record: SearchRecord, leaders: int, failures: int) -> Table:
    """Return a table of so many of the best trials, followed by so many of the latest that failed."""
    trials = record.standing.ranking[:leaders]
    if failures:
        failed = [trial for trial in record.own_trials if trial.status == "failed"]
        trials += failed[-failures:]
    columns = columns_for(record, trials)
    table = _table("trial", *(column.heading for column in columns), "status", "config")
    if not wording.is_ranked_by_score_alone(record):
        table.caption = cell(f"Ordered by {wording.ranked_by(record)}.", "dim")
        table.caption_justify = "left"
    labels = _config_labels(record)
    for index, trial in enumerate(trials):
        values = searched_values(record, trial)
        config = {label: values[name] for name, label in labels.items() if name in values}
        table.add_row(
            cell(trial.id),
            *(cell(column.texts[index]) for column in columns),
            cell(wording.standing_word(record.standing.rows[trial.id]), _COLOURS.get(trial.status, "")),
            cell(wording.pairs(config)),
        )
    return table


def _config_labels(record: SearchRecord) -> dict[str, str]:
    """Return each hyperparameter's short name. If the line will be cut off, those that matter most come first."""
    labels = short_names(searched_names(record))
    width = sum(len(label) + _ROOM_FOR_A_VALUE for label in labels.values())
    if width > _ROOM_FOR_A_CONFIG:
        return {name: labels[name] for name in by_importance(record) if name in labels}
    return labels


def _running_trials(view: SearchView) -> Table:
    table = _table(*progress.running_columns(view.record))
    for row in progress.running_rows(view):
        table.add_row(*map(cell, row.cells), cell(row.note, "yellow" if row.is_silent else ""))
    return table


def _launches(view: SearchView) -> Table:
    """Return the launched workers that are not among the machines, such as those that wait in a queue."""
    table = _table("worker", "state", "for", "launch")
    for launch in view.launches:
        if launch.state not in ("joined", "not needed"):
            state = "waiting to start" if launch.state == "waiting" else launch.state
            texts = [str(launch.worker), state, format_duration(max(view.now - launch.since, 0)), launch.command]
            table.add_row(*map(cell, texts))
    return table


def _machines(view: SearchView) -> Table:
    table = _table("machine", "address", "CPUs", "GPUs", "trials")
    for machine in view.machines:
        trials = ", ".join(map(str, machine.trials)) or "none"
        texts = [machine.name, machine.address, f"{machine.cpus:g}", f"{machine.gpus:g}", trials]
        table.add_row(*map(cell, texts))
    return table
