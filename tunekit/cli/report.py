"""`tunekit report`."""

from pathlib import Path

from tunekit.analysis.wording import print_damage, shown_path
from tunekit.store.view import SearchView
from tunekit.views.result import Result


def write_report(path: Path, output: Path | None, formats: list[str]) -> None:
    view = SearchView.read(path)
    print_damage(view.record)
    result = Result(view)
    report = result.report(output)
    for file in [report, *(table for kind in formats for table in result.export(report.parent, kind))]:
        print(shown_path(file))
