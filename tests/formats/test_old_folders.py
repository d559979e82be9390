"""A search folder that one release wrote opens and resumes in every later one.

Each numbered folder here is a project as a search of that format version left it after SIGTERM. Never edit one.
"""

import json
import math
import shutil
from pathlib import Path

import pytest

import tunekit
from support.serial import experiment
from tunekit.model.search_record import SearchRecord
from tunekit.planning.build import warm_start_configs
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import FORMAT

VERSIONS = sorted(folder for folder in Path(__file__).parent.iterdir() if folder.name.isdigit())
COLUMNS = ["status", "score", "epochs", "attempts"]


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def folder(request, project):
    shutil.copytree(request.param, project.root, dirs_exist_ok=True)
    return project.root / "search"


def losses(result):
    return {trial: list(rows["loss"]) for trial, rows in result.history.groupby("trial")}


def test_the_format_that_is_written_today_has_a_folder(bench):
    first_line = json.loads(bench.folder.journal.read_text().splitlines()[0])

    assert str(first_line["format"]) in [folder.name for folder in VERSIONS]


def test_it_warm_starts_another_search(folder):
    following = experiment({"decay": {"uniform": [0, 1]}}, warm_start=[str(folder)])

    assert warm_start_configs(following, SearchRecord())[0] == {"decay": 0.5}


def test_it_opens_whole(folder, project):
    result = tunekit.load(folder)

    assert (result.name, result.state, result.reason) == ("exp", "interrupted", "SIGTERM")
    assert result.trials[COLUMNS].to_numpy().tolist() == [
        ["completed", 1, 4, 2],
        ["pruned", 14, 1, 1],
        ["failed", 6, 1, 1],
        ["interrupted", 1, 2, 1],
    ]
    assert losses(result) == {0: [8, 4, 2, 1], 1: [14], 2: [6], 3: [4, 1]}
    assert math.isnan(result.history["spread"][0])
    assert result.incidents[["trial", "cause", "epoch"]].to_numpy().tolist() == [[0, "crashed", 3], [2, "exception", 2]]
    assert "ValueError: this config cannot be trained" in result.incidents["message"][1]
    best = result.best
    assert (best.id, best.score, best.epoch, best.seed) == (0, 1, 4, 1318842689)
    assert (best.config, best.summary) == ({"decay": 0.5, "unread": "b"}, {"test_loss": 2})


def test_a_warning_that_only_format_1_has_is_still_shown(project):
    assert "it never read the searched `unread`" in project.run("explain", VERSIONS[0] / "search", 0).stdout


def test_its_checkpoints_load(folder):
    result, best, earlier = tunekit.load(folder), {}, {}

    result.best.restore(state=best)
    result.trial(3).restore(epoch=1, state=earlier)

    assert (best, earlier) == ({"distance": 1}, {"distance": 4})


def test_it_resumes_to_the_end(folder, project, warm_server):
    journal = (folder / "journal.jsonl").read_bytes()

    project.search()

    result, state = tunekit.load(folder), {}
    assert (result.state, result.reason) == ("finished", "trials")
    assert list(result.trials["status"]) == ["completed", "pruned", "failed", "completed", "pruned"]
    assert list(result.trials["attempts"]) == [2, 1, 1, 2, 1]
    assert losses(result) == {0: [8, 4, 2, 1], 1: [14], 2: [6], 3: [4, 1, 0.25, 0.0625], 4: [12]}
    # From its checkpoint: starting over would give the same losses.
    added = [json.loads(line) for line in (folder / "journal.jsonl").read_bytes().removeprefix(journal).splitlines()]
    saved = [event["epoch"] for event in added if event["event"] == "checkpoint_saved" and event["trial"] == 3]
    assert min(saved) > 2
    assert (added[0]["event"], added[0]["format"]) == ("search_started", FORMAT)
    assert "search_created" not in [event["event"] for event in added]
    assert not SearchFolder(folder).read().damage
    result.best.restore(state=state)
    assert (result.best.id, state) == (3, {"distance": 0.0625})


@pytest.mark.usefixtures("warm_server")
def test_killed_in_mid_search_it_is_extended_and_keeps_its_mlflow_runs(folder, project, empty_database):
    from mlflow import MlflowClient

    journal = folder / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    kept = [line for line in lines if '"search_ended"' not in line and '"status":"interrupted"' not in line]
    journal.write_text("".join(kept[:-1]) + kept[-1][:20])
    uri = f"sqlite:///{shutil.copy(empty_database, project.root)}"
    project.run("sync", folder, "--uri", uri)
    client = MlflowClient(uri)

    def runs():
        return {
            run.info.run_id: run.info.status
            for run in client.search_runs([client.search_experiments()[0].experiment_id])
        }

    before = runs()
    project.search("--set", "trials=6", "--set", f"mlflow={{uri: '{uri}'}}")

    assert len(before) == 5
    assert before.keys() < runs().keys()
    assert sorted(runs().values()) == ["FAILED", *["FINISHED"] * 6]
    assert losses(tunekit.load(folder))[3] == [4, 1, 0.25, 0.0625]
