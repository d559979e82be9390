"""Carry out the commands that run trials: `tunekit search`, `confirm` and `retrain`. Each returns its exit status."""

import signal
from pathlib import Path
from typing import Any

from tunekit.analysis.confirmation import has_failed_repeats
from tunekit.api import from_working_directory
from tunekit.basics.errors import refusal
from tunekit.cli.signals import exit_status_after
from tunekit.experiment.changes import COMPARABLE_IF_EQUAL
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.planning import build, provenance, stored_code
from tunekit.planning.recorded import of_one_trial, to_confirm
from tunekit.runner.console import console_display
from tunekit.runner.search import Search
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView
from tunekit.workspace.sources import Sources

_KEYS_THAT_DEFINE_A_TRAINING = (*COMPARABLE_IF_EQUAL, "space", "defaults", "start_with", "seed", "patience")


def run_search(
    file: Path, assignments: list[str], output: Path | None, fresh: bool, retry_failed: bool, code: Any = None
) -> int:
    """Run or resume the search of an experiment file."""
    overrides = {"output": from_working_directory(output)} if output else None
    experiment = read_experiment(file, assignments, overrides, checks_code=code != "old")
    return _run_in_the_terminal(Search(experiment, fresh=fresh, retry_failed=retry_failed, code=code))


def confirm_search(path: Path, top: int, seeds: int) -> int:
    """Run the `top` trials of an ended search again, each on so many fresh seeds."""
    experiment = to_confirm(SearchView.read(path), top, seeds)
    return _run_in_the_terminal(Search(experiment, only_confirms=True))


def retrain_trial(path: Path, which: str, assignments: list[str], output: Path | None, code: str | None) -> int:
    """Train one trial's config from the start, as a search of one trial. Run again, the same retraining resumes.

    If the folder holds another training, the default folder is moved aside, and one that the user named is refused.
    """
    stored_code.check_the_choice(code)
    view = SearchView.read(path)
    trial = view.trial(view.number_of(which))
    suffix = f"-trial-{trial.id}"
    folder = from_working_directory(output) if output else f"{view.folder.path}{suffix}"
    experiment = of_one_trial(view, trial, assignments, name=view.record.name + suffix, output=folder)
    old_code = None  # It stays so if the project's files are to run.
    if code != "new":
        old_code = stored_code.for_a_retraining(view.record, view.folder, experiment)
    is_occupied = _holds_another_training(experiment, old_code)
    if is_occupied and output:
        raise refusal(f"{folder} holds another training", "name a new folder", ("output",))
    if not old_code:
        return _run_in_the_terminal(Search(experiment, fresh=is_occupied))
    print("The code has been edited, so this runs the search's stored code. `--code new` would run the edit.")
    return _run_in_the_terminal(Search(experiment, fresh=is_occupied, code="old", sources=old_code))


def _holds_another_training(experiment: Experiment, old_code: Sources | None) -> bool:
    """Tell whether the experiment's folder holds a search with other code, another PBT schedule or other settings.

    Such a folder cannot be resumed, as its trial is not the retraining that is now asked for.
    """
    earlier = SearchFolder(experiment.folder).read()
    if not earlier.experiment:
        return False
    described = build.describe(experiment, old_code)
    if old_code:
        has_other_code = earlier.code != described["source"]["snapshot"]
    else:
        has_other_code = bool(provenance.code_edits(earlier, described, experiment))
    has_other_schedule = earlier.experiment["scheduler"].get("replay") != described["scheduler"].get("replay")
    has_other_settings = any(earlier.experiment.get(key) != described[key] for key in _KEYS_THAT_DEFINE_A_TRAINING)
    return has_other_code or has_other_schedule or has_other_settings


def _run_in_the_terminal(search: Search) -> int:
    """Run the search with a live display, and return the exit status. A signal stops it so that it can be resumed."""
    received_signals: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received_signals.append(number)
        name = signal.Signals(number).name
        search.stop(name, "it got Ctrl-C" if number == signal.SIGINT else f"it got {name}")

    with console_display() as display:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is ignored, and must stay so.
            signal.signal(signal.SIGHUP, interrupt)
        view = search.run(display)
    if received_signals:
        return exit_status_after(received_signals[0])
    return _exit_status(view)


def _exit_status(view: SearchView | None) -> int:
    """Return 0 if the search has finished with a winner. An interrupt, as by `tunekit stop`, counts like a SIGTERM."""
    if view is None or view.record.state == "interrupted":
        return exit_status_after(signal.SIGTERM)
    record = view.record
    if record.state == "finished" and record.best and not has_failed_repeats(record):
        return 0
    return 1
