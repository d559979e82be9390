"""`tunekit confirm`."""

from pathlib import Path

from tunekit.cli.search import run_in_the_terminal
from tunekit.planning.recorded import to_confirm
from tunekit.review.view import SearchView
from tunekit.runner.search import Search


def confirm_search(path: Path, top: int, seeds: int) -> int:
    """Returns the exit status."""
    return run_in_the_terminal(Search(to_confirm(SearchView.read(path), top, seeds), only_confirms=True))
