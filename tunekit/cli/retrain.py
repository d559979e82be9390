"""`tunekit retrain`."""

from pathlib import Path

from tunekit.api import from_working_directory
from tunekit.cli.search import run_in_the_terminal
from tunekit.planning.recorded import of_one_trial
from tunekit.review.view import SearchView
from tunekit.runner.search import Search
from tunekit.store.folder import SearchFolder


def retrain_trial(path: Path, which: str, assignments: list[str], output: Path | None) -> int:
    """Returns the exit status."""
    view = SearchView.read(path)
    trial = view.trial(view.number_of(which))
    suffix = f"-trial-{trial.id}"
    folder = from_working_directory(output) if output else f"{view.folder.path}{suffix}"
    experiment = of_one_trial(view, trial, assignments, name=view.record.name + suffix, output=folder)
    # With other changes than last time it is another training, which starts anew and keeps the old folder.
    earlier = SearchFolder(experiment.folder).read().experiment
    described = experiment.describe()
    is_another = bool(earlier) and any(earlier.get(key) != described[key] for key in ("space", "epochs", "steps"))
    return run_in_the_terminal(Search(experiment, fresh=is_another and not output))
