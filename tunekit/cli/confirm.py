"""`tunekit confirm`."""

from pathlib import Path

from tunekit.cli.search import run_in_the_terminal
from tunekit.planning.recorded import as_recorded
from tunekit.review.view import SearchView
from tunekit.runner.search import Search
from tunekit.spec.errors import refusal
from tunekit.spec.validation import validated


def confirm_search(path: Path, top: int, seeds: int) -> int:
    """Returns the exit status."""
    view = SearchView.read(path)
    if not view.record.best and view.record.state != "running":
        raise refusal("this search has no trial to confirm", "`tunekit explain` shows why")
    written, root = as_recorded(view)
    asked = {key: view.record.experiment.get(key, {}) for key in ("constraints", "tradeoff")}
    experiment = validated(written | asked | {"confirm": {"top": top, "seeds": seeds}}, root)
    return run_in_the_terminal(Search(experiment, only_confirms=True))
