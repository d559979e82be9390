"""`tunekit report`."""

from pathlib import Path

from tunekit.review.result import Result
from tunekit.review.view import SearchView
from tunekit.review.wording import print_damage, shown_path


def write_report(path: Path, output: Path | None, formats: list[str]) -> None:
    view = SearchView.read(path)
    print_damage(view.record)
    result = Result(view)
    report = result.report(output)
    for file in [report, *(table for kind in formats for table in result.export(report.parent, kind))]:
        print(shown_path(file))
