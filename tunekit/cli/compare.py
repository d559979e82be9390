"""`tunekit compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from tunekit.analysis import wording
from tunekit.analysis.wording import number
from tunekit.basics.units import format_duration
from tunekit.basics.values import json_text, label
from tunekit.model.axis import format_position
from tunekit.store.view import SearchView
from tunekit.views.board import cell
from tunekit.views.comparison import comparison


def compare_searches(paths: list[Path], as_json: bool) -> None:
    found = (SearchView.read(each) for path in paths for each in _searches_in(path.expanduser()))
    views = list({view.folder.path: view for view in found}.values())
    for view in views:
        wording.print_damage(view.record)
    compared = comparison(views)
    if as_json:
        print(json_text(compared))
        return
    console, table = Console(highlight=False), Table(box=None, pad_edge=False, header_style="bold")
    for name in ("", *(wording.shown_path(view.folder.path) for view in views)):
        table.add_column(cell(name), overflow="fold")
    columns = [dict(_facts(view, search)) for view, search in zip(views, compared["searches"], strict=True)]
    for name in columns[0]:
        table.add_row(cell(name, "dim"), *(cell(column[name]) for column in columns))
    for part, rows in compared["differences"].items():
        for name, values in rows.items():
            shown = ("-" if value is None else label(value).replace('"', "") for value in values)
            table.add_row(cell(f"{part}: {name}", "dim"), *map(cell, shown))
    console.print(table)
    for note in compared["notes"]:
        console.print(cell(note, "yellow"), soft_wrap=True)


def _searches_in(path: Path) -> list[Path]:
    inside = sorted(journal.parent for journal in path.glob("*/journal.jsonl"))
    return inside if inside and not (path / "journal.jsonl").exists() else [path]


def _facts(view: SearchView, search: dict[str, Any]) -> Iterator[tuple[str, str]]:
    record, best, confirmed = view.record, view.record.best, search["confirmed"] or {}
    yield "state", record.state
    yield "best", f"trial {best.id}, {search['metric']} {number(best.score)}" if best else "none"
    interval = " ({} to {})".format(*map(number, confirmed["interval"])) if confirmed.get("interval") else ""
    yield "confirmed", number(confirmed.get("mean")) + interval
    yield "config", wording.config_line(record, best) if best else "-"
    yield "trials", str(search["trials"])
    yield "cost", f"{format_position(search['trained'])} {record.axis.key}, {format_duration(record.spent)}"
