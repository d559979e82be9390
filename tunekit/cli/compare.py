"""Carry out `tunekit compare`, which prints a table with a column for each search."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from tunekit.analysis import wording
from tunekit.analysis.intervals import interval_text
from tunekit.analysis.wording import number
from tunekit.basics.units import format_duration
from tunekit.basics.values import json_text, label
from tunekit.model.axis import format_position
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView
from tunekit.views.board import cell
from tunekit.views.comparison import comparison


def compare_searches(paths: list[Path], as_json: bool) -> None:
    """Print the searches side by side, as JSON or as a table with notes below it."""
    views = _read_searches(paths)
    for view in views:
        wording.print_damage(view.record)
    compared = comparison(views)
    if as_json:
        print(json_text(compared))
        return
    console = Console(highlight=False)
    console.print(_table(views, compared))
    for note in compared["notes"]:
        console.print(cell(note, "yellow"), soft_wrap=True)


def _read_searches(paths: list[Path]) -> list[SearchView]:
    """Read each search that the paths name. One that is named twice is listed once."""
    by_folder = {}
    for path in paths:
        for search in _searches_in(path.expanduser()):
            view = SearchView.read(search)
            by_folder[view.folder.path] = view
    return list(by_folder.values())


def _searches_in(path: Path) -> list[Path]:
    """Return the searches in a folder of them, such as `runs`. Any other path is taken to name one search."""
    inside = sorted(journal.parent for journal in path.glob("*/journal.jsonl"))
    if inside and not (path / "journal.jsonl").exists():
        return inside
    return [path]


def _table(views: list[SearchView], compared: dict[str, Any]) -> Table:
    """Return a table with each search's outcome, followed by a row for each thing in which the searches differ."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("", *(wording.shown_path(view.folder.path) for view in views)):
        table.add_column(cell(heading), overflow="fold")
    outcomes = [_outcome(view.record, search) for view, search in zip(views, compared["searches"], strict=True)]
    for name in outcomes[0]:
        table.add_row(cell(name, "dim"), *(cell(outcome[name]) for outcome in outcomes))
    for part, differences in compared["differences"].items():
        for name, values in differences.items():
            table.add_row(cell(f"{part}: {name}", "dim"), *(cell(_value_text(value)) for value in values))
    return table


def _outcome(record: SearchRecord, search: dict[str, Any]) -> dict[str, str]:
    """Return one search's cells by the names of their rows. `search` is its entry in the comparison."""
    winner, config = "none", "-"
    if best := record.best:
        winner = f"trial {best.id}, {search['metric']} {number(best.score)}"
        config = wording.config_line(record, best)
    return {
        "state": record.state,
        "best": winner,
        "confirmed": _confirmed_text(search["confirmed"]),
        "config": config,
        "trials": str(search["trials"]),
        "cost": f"{format_position(search['trained'])} {record.axis.key}, {format_duration(record.spent)}",
    }


def _confirmed_text(confirmed: dict[str, Any] | None) -> str:
    """Return the winner's mean on fresh seeds, with its interval if it has one, or a dash if it was not confirmed."""
    if not confirmed:
        return "-"
    text = number(confirmed["mean"])
    if confirmed["interval"]:
        text += f" ({interval_text(confirmed['interval'])})"
    return text


def _value_text(value: Any) -> str:
    """Return a setting as JSON without its quotes, or a dash if the search does not have it."""
    return "-" if value is None else label(value).replace('"', "")
