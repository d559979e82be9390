"""Carry out `tunekit report`, which prints the path of each file that it writes."""

from pathlib import Path

from tunekit.analysis.wording import print_damage, shown_path
from tunekit.store.view import SearchView
from tunekit.views.result import Result


def write_report(path: Path, output: Path | None, csv: bool, parquet: bool) -> None:
    """Write the report, and beside it the tables in each format that is asked for."""
    view = SearchView.read(path)
    print_damage(view.record)
    result = Result(view)
    report = result.report(output)
    written = [report]
    if csv:
        written += result.export(report.parent, "csv")
    if parquet:
        written += result.export(report.parent, "parquet")
    for file in written:
        print(shown_path(file))
