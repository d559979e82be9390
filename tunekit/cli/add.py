"""`tunekit add`."""

from contextlib import closing
from pathlib import Path

from tunekit.review.view import SearchView, find_folder
from tunekit.scheduling.steering import wanted_draws
from tunekit.spec.errors import refusal
from tunekit.spec.events import Queued
from tunekit.spec.reader import assigned
from tunekit.spec.rules import meets
from tunekit.spec.validation import validated
from tunekit.spec.values import flatten
from tunekit.store import requests
from tunekit.store.journal import JournalWriter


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
