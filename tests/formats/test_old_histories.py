"""Searches that earlier releases confirmed, extended or were killed in open as they did then, and go on.

Each folder's name begins with the format that its search began in. Its `status.json` is the part of `status --json`
that must not change, as the release that last ran it printed that. Never edit one.
"""

import json
import shutil
from pathlib import Path

import pytest

from tunekit.experiment.reader import read_experiment
from tunekit.planning import build
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalReader

HERE = Path(__file__).parent
HISTORIES = sorted(noted.parent.name for noted in HERE.glob("*/status.json"))


def opened(project, name):
    shutil.copytree(HERE / name, project.root, dirs_exist_ok=True)
    project.folder = SearchFolder(project.root / "search")
    return project.folder


def part_of(found, shape):
    """Only the keys that `shape` has."""
    if isinstance(shape, dict):
        return {key: part_of(found[key], item) for key, item in shape.items()}
    if isinstance(shape, list):
        return [part_of(*pair) for pair in zip(found, shape, strict=True)]
    return found


def keys_of(described):
    sections = {key: value for key, value in described.items() if isinstance(value, dict) and key != "space"}
    return described.keys() | {f"{key}.{name}" for key, section in sections.items() for name in section}


def edited(folder, old, new):
    text = folder.journal.read_text()
    assert old in text
    folder.journal.write_text(text.replace(old, new))


@pytest.mark.parametrize("name", HISTORIES)
def test_it_has_the_same_trials_scores_and_winner(project, name):
    folder, noted = opened(project, name), json.loads((HERE / name / "status.json").read_text())

    status = project.status()

    assert part_of(status, noted) == noted
    assert not folder.read().damage
    assert Path(status["best"]["checkpoint"], "state.json").exists()


@pytest.mark.parametrize("name", HISTORIES)
def test_its_experiment_has_every_key_of_today(project, name):
    recorded = opened(project, name).read().experiment

    assert keys_of(build.describe(read_experiment(project.root / "exp.yaml"))) - keys_of(recorded) == set()


@pytest.mark.parametrize("name", ["1-resumed-by-2", "2-confirmed"])
def test_it_reads_the_same_line_by_line(project, name):
    journal = opened(project, name).journal
    whole, lines = JournalReader(journal).read(), journal.read_bytes().splitlines(keepends=True)
    shutil.rmtree(journal.parent / "trials")
    reader, followed = JournalReader(journal), []

    for count in range(len(lines) + 1):
        journal.write_bytes(b"".join(lines[:count]))
        followed += reader.read()

    assert repr(followed) == repr(whole)
    assert [event.serial for event in whole] == list(range(1, len(lines) + 1))
    assert [event.event for event in whole].count("search_created") == 1


@pytest.mark.parametrize(
    ("name", "lengths", "parents"),
    [
        ("2-extended", [4, 4, 2], [None] * 3),
        ("2-killed-extending", [4, 4, 2], [None] * 3),
        ("2-confirmed", [2] * 7, [None, None, None, 1, 0, 1, 0]),
    ],
)
def test_a_trial_has_the_length_that_it_ran_to_and_a_repeat_its_parent(project, name, lengths, parents):
    trials = opened(project, name).read().trials.values()

    assert ([trial.length for trial in trials], [trial.parent for trial in trials]) == (lengths, parents)


@pytest.mark.parametrize(
    ("value", "is_exact_from_a_file", "is_exact_from_python"),
    [
        ({"a": "adam w", "b": None, "c": 1.5}, True, True),
        ([64, 64], True, False),
        ("torch.optim.adam.Adam", True, False),
        ("<Tensor (2,) 0a1b2c3d>", True, False),
        ("ReLU(inplace=True)", True, False),
        ("-inf", False, False),
        ({"deep": ["nan"]}, False, False),
        ({"0": 1.0}, False, False),
        ({"True": 1.0}, False, False),
    ],
    ids=str,
)
def test_a_config_that_may_have_lost_a_type_is_not_taken_as_exact(
    project, value, is_exact_from_a_file, is_exact_from_python
):
    folder = opened(project, "2-confirmed")
    edited(folder, '"config":{', f'"config":{{"value":{json.dumps(value)},')
    from_a_file = folder.read().trials[0].literal
    edited(folder, '"file":"exp.yaml"', '"file":null')
    from_python = folder.read().trials[0].literal

    assert [from_a_file, from_python] == ["" if each else None for each in (is_exact_from_a_file, is_exact_from_python)]


def test_the_configs_of_its_warm_start_are_kept(project):
    edited(folder := opened(project, "2-confirmed"), '"planned_trials"', '"lessons":[{"decay":0.3}],"planned_trials"')

    assert folder.read().experiment["warm_start_configs"] == [{"decay": 0.3}]


def resumed(project, name, *arguments):
    folder = opened(project, name)
    before = folder.journal.read_bytes()
    project.search(*arguments)
    assert folder.journal.read_bytes().startswith(before)
    assert not folder.read().damage
    status = project.status()
    assert status["state"] == "finished"
    return status


@pytest.mark.usefixtures("warm_server")
def test_a_killed_confirmation_goes_on(project):
    status = resumed(project, "2-killed-confirming")

    assert [(each["trial"], each["scores"]) for each in status["confirmed"]] == [(0, [1, 1]), (1, [4, 4])]
    assert [repeat["attempts"] for repeat in status["confirmation_runs"]] == [1, 1, 2, 1]
    assert status["best"]["id"] == 0


@pytest.mark.usefixtures("warm_server")
def test_a_killed_extension_ends_as_the_unbroken_one_did(project):
    status, unbroken = resumed(project, "2-killed-extending"), json.loads((HERE / "2-extended/status.json").read_text())

    unbroken["trials"][0]["attempts"] += 1
    assert part_of(status, unbroken) == unbroken


@pytest.mark.usefixtures("warm_server")
def test_a_confirmed_search_is_trained_longer_and_keeps_what_had_ended(project):
    status = resumed(project, "2-confirmed", "--set", "epochs=3", "--set", "confirm=false")

    found = [(trial["parent"], trial["score"]) for trial in status["trials"]]
    assert found == [(None, 1), (None, 0), (None, 9), (0, 0.25), (1, 2)]
    assert status["best"]["config"] == {"decay": 0.25}


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(("name", "rung"), [("1-default-scheduler", 1), ("2-implied-asha", 2)])
def test_it_keeps_the_asha_that_its_file_does_not_name(project, name, rung):
    """`auto` would prune none of its first eight trials so early."""
    starts = "start_with=[{decay: 0.25}, {decay: 0.5}, {decay: 0.75}, {decay: 0.875}, {decay: 0.89}]"
    resumed(project, name, "--set", "trials=4", "--set", starts)
    project.search("--set", "trials=5", "--set", starts)

    assert [(trial["status"], trial["epochs"]) for trial in project.status()["trials"][3:]] == [("pruned", rung)] * 2
    assert project.folder.read().experiment["scheduler"]["type"] == "asha"
