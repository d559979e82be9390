"""Carry out `tunekit add`, `set` and `stop`.

They reach a running search through files in its folder. Unlike a signal, a file also reaches a search in a notebook,
or on another machine that shares the folder.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.values import flatten
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import assigned
from tunekit.experiment.validation import validated
from tunekit.model.events import Queued
from tunekit.model.require import meets
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.steering import wanted_draws
from tunekit.store import requests
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalWriter
from tunekit.store.view import SearchView, find_folder
from tunekit.system.clock import wait_until

_STOP_SECONDS = 30.0


def add_config(path: Path, assignments: list[str]) -> None:
    """Queue a config. A running search is asked to do that, and for any other it is written into the journal."""
    folder = find_folder(path)
    values = assigned({}, [f"space.{assignment}" for assignment in assignments])["space"]
    if folder.is_held:
        print(requests.send(folder, "add", values))
        return
    requests.require_the_owner(folder)
    _queue_for_the_resume(folder, SearchView.read(path).record, values)
    print("The config is queued, and runs first when the search is resumed.")


def _queue_for_the_resume(folder: SearchFolder, record: SearchRecord, values: dict[str, Any]) -> None:
    """Check the values against the recorded space and its `require`, and append them to the journal."""
    if "space" not in record.experiment:
        raise refusal("this is the search of a Tuner", "give the config to its searcher")
    draws = wanted_draws(_experiment_with_the_recorded_ranges(record), record, values)
    config = record.experiment["space"]["constants"] | flatten(values)
    if not meets(record.experiment.get("require", []), config):
        raise refusal("that config does not meet `require`", "change it")
    with folder.held(), closing(JournalWriter(folder.journal)) as journal:
        journal.append(Queued(draws))


def _experiment_with_the_recorded_ranges(record: SearchRecord) -> Experiment:
    """Build just enough of the experiment to turn values into draws, without needing its file or its code.

    Each `when` is left out, since the journal has it as draws, which is not how an experiment states it.
    """
    space = {}
    for name, form in record.experiment["space"]["searched"].items():
        space[name] = {key: value for key, value in form.items() if key != "when"}
    required = {key: record.experiment[key] for key in ("name", "metric", "mode")}
    return validated(required | {"space": space})


def set_values(path: Path, assignments: list[str]) -> None:
    """Ask the running search to change these settings, and print its answer."""
    print(requests.send(find_folder(path), "set", flatten(assigned({}, assignments))))


def stop_trial(path: Path, trial: int) -> None:
    """Ask the running search to end one trial, and print its answer."""
    print(requests.send(find_folder(path), "stop", trial))


def stop_search(path: Path) -> None:
    """Ask the running search to stop, and wait until it has let go of its folder."""
    folder = find_folder(path)
    if not folder.is_held:
        print(f"No search is running in {shown_path(folder.path)}.")
        return
    try:
        folder.stop_request.touch()
    except OSError as error:
        fix = f"stop it as the user who runs it: {folder.holder()}"
        raise refusal(f"cannot write to {folder.path}: {error.strerror}", fix) from None
    if not wait_until(lambda: not folder.is_held, _STOP_SECONDS):
        raise TunekitError(f"the search has not stopped within {_STOP_SECONDS:.0f} s; it is held by {folder.holder()}")
    print("Stopped. The command that started it resumes it.")
