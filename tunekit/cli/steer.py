"""`tunekit add`, `set` and `stop`."""

from contextlib import closing
from pathlib import Path

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.values import flatten
from tunekit.experiment.reader import assigned
from tunekit.experiment.validation import validated
from tunekit.model.events import Queued
from tunekit.model.require import meets
from tunekit.scheduling.steering import wanted_draws
from tunekit.store import requests
from tunekit.store.journal import JournalWriter
from tunekit.store.view import SearchView, find_folder
from tunekit.system.clock import wait_until

_STOP_SECONDS = 30.0


def add_config(path: Path, assignments: list[str]) -> None:
    folder, values = find_folder(path), assigned({}, [f"space.{each}" for each in assignments])["space"]
    if folder.is_held:
        print(requests.send(folder, "add", values))
        return
    requests.require_the_owner(folder)
    record = SearchView.read(path).record
    if "space" not in record.experiment:
        raise refusal("this is the search of a Tuner", "give the config to its searcher")
    forms = record.experiment["space"]["searched"]
    space = {name: {key: form[key] for key in form if key != "when"} for name, form in forms.items()}
    experiment = validated({key: record.experiment[key] for key in ("name", "metric", "mode")} | {"space": space})
    draws = wanted_draws(experiment, record, values)
    rules = record.experiment.get("require", [])
    if not meets(rules, record.experiment["space"]["constants"] | flatten(values)):
        raise refusal("that config does not meet `require`", "change it")
    with folder.held(), closing(JournalWriter(folder.journal)) as journal:
        journal.append(Queued(draws))
    print("The config is queued, and runs first when the search is resumed.")


def set_values(path: Path, assignments: list[str]) -> None:
    print(requests.send(find_folder(path), "set", flatten(assigned({}, assignments))))


def stop_trial(path: Path, trial: int) -> None:
    print(requests.send(find_folder(path), "stop", trial))


def stop_search(path: Path) -> None:
    folder = find_folder(path)
    if not folder.is_held:
        print(f"No search is running in {shown_path(folder.path)}.")
        return
    # A file rather than a signal: it also reaches a notebook, or another machine that shares the folder.
    try:
        folder.stop_request.touch()
    except OSError as error:
        fix = f"stop it as the user who runs it: {folder.holder()}"
        raise refusal(f"cannot write to {folder.path}: {error.strerror}", fix) from None
    if not wait_until(lambda: not folder.is_held, _STOP_SECONDS):
        raise TunekitError(f"the search has not stopped within {_STOP_SECONDS:.0f} s; it is held by {folder.holder()}")
    print("Stopped. The command that started it resumes it.")
