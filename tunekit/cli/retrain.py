"""`tunekit retrain`."""

from pathlib import Path

from tunekit.api import from_working_directory
from tunekit.cli.search import run_in_the_terminal
from tunekit.planning import build, provenance
from tunekit.planning.recorded import of_one_trial
from tunekit.review.view import SearchView
from tunekit.runner.search import Search
from tunekit.spec.changes import COMPARABLE_IF_EQUAL
from tunekit.spec.errors import refusal
from tunekit.spec.experiment import Experiment
from tunekit.store.folder import SearchFolder
from tunekit.store.records import SearchRecord


def retrain_trial(path: Path, which: str, assignments: list[str], output: Path | None) -> int:
    """Returns the exit status."""
    view = SearchView.read(path)
    trial = view.trial(view.number_of(which))
    suffix = f"-trial-{trial.id}"
    folder = from_working_directory(output) if output else f"{view.folder.path}{suffix}"
    experiment = of_one_trial(view, trial, assignments, name=view.record.name + suffix, output=folder)
    earlier = SearchFolder(experiment.folder).read()
    is_another = bool(earlier.experiment) and _is_another_training(earlier, experiment)
    if is_another and output:
        raise refusal(f"{folder} holds another training", "name a new folder", ("output",))
    return run_in_the_terminal(Search(experiment, fresh=is_another))  # That keeps the old folder.


def _is_another_training(earlier: SearchRecord, experiment: Experiment) -> bool:
    described = build.describe(experiment)
    keys = (*COMPARABLE_IF_EQUAL, "space", "start_with", "seed", "patience")
    is_edited = bool(provenance.code_edits(earlier, described, experiment.root))
    return is_edited or any(earlier.experiment.get(key) != described[key] for key in keys)
