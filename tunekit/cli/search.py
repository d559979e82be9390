"""The commands that run trials: `tunekit search`, `confirm` and `retrain`."""

import signal
from pathlib import Path
from typing import Any

from tunekit.analysis.confirmation import has_failed_repeats
from tunekit.api import from_working_directory
from tunekit.basics.errors import refusal
from tunekit.experiment.changes import COMPARABLE_IF_EQUAL
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build, provenance, stored_code
from tunekit.planning.recorded import of_one_trial, to_confirm
from tunekit.runner.console import console_display
from tunekit.runner.search import Search
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView
from tunekit.workspace.sources import Sources


def run_search(
    file: Path, assignments: list[str], output: Path | None, fresh: bool, retry_failed: bool, code: Any = None
) -> int:
    """Returns the exit status."""
    keywords = {"output": from_working_directory(output)} if output else None
    experiment = read_experiment(file, assignments, keywords, checks_code=code != "old")
    return run_in_the_terminal(Search(experiment, fresh=fresh, retry_failed=retry_failed, code=code))


def run_in_the_terminal(search: Search) -> int:
    received: list[int] = []
    with console_display() as display:

        def interrupt(number: int, frame: object) -> None:
            received.append(number)
            name = signal.Signals(number).name
            search.stop(name, f"it got {'Ctrl-C' if number == signal.SIGINT else name}")

        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
            signal.signal(signal.SIGHUP, interrupt)
        view = search.run(display)
    if received or view is None or view.record.state == "interrupted":
        return 128 + (received[0] if received else signal.SIGTERM)
    record = view.record
    return 0 if record.state == "finished" and record.best and not has_failed_repeats(record) else 1


def confirm_search(path: Path, top: int, seeds: int) -> int:
    """Returns the exit status."""
    return run_in_the_terminal(Search(to_confirm(SearchView.read(path), top, seeds), only_confirms=True))


def retrain_trial(path: Path, which: str, assignments: list[str], output: Path | None, code: str | None) -> int:
    """Returns the exit status."""
    stored_code.check_the_choice(code)
    view = SearchView.read(path)
    trial = view.trial(view.number_of(which))
    suffix = f"-trial-{trial.id}"
    folder = from_working_directory(output) if output else f"{view.folder.path}{suffix}"
    experiment = of_one_trial(view, trial, assignments, name=view.record.name + suffix, output=folder)
    stored = None if code == "new" else stored_code.for_a_retraining(view.record, view.folder, experiment)
    earlier = SearchFolder(experiment.folder).read()
    is_another = bool(earlier.experiment) and _is_another_training(earlier, experiment, stored)
    if is_another and output:
        raise refusal(f"{folder} holds another training", "name a new folder", ("output",))
    if stored:
        print("The code has been edited, so this runs the search's stored code. `--code new` would run the edit.")
    # A fresh search keeps the old folder.
    return run_in_the_terminal(Search(experiment, fresh=is_another, code="old" if stored else None, sources=stored))


def _is_another_training(earlier: SearchRecord, experiment: Experiment, stored: Sources | None) -> bool:
    described = build.describe(experiment, stored)
    keys = (*COMPARABLE_IF_EQUAL, "space", "start_with", "seed", "patience")
    if stored:
        is_edited = earlier.code != described["source"]["snapshot"]
    else:
        is_edited = bool(provenance.code_edits(earlier, described, experiment))
    is_rescheduled = earlier.experiment["scheduler"].get("replay") != described["scheduler"].get("replay")
    return is_edited or is_rescheduled or any(earlier.experiment.get(key) != described[key] for key in keys)
