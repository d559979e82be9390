"""The same command resumes a search, extends it, or says that it is done."""

import json
import signal
from pathlib import Path

import pytest

import tunekit
from support.gated import GATE_EPOCH, assert_whole, epochs_run_again, open_gate, start_to_gate, write_gated
from support.project import Project
from tunekit.model.events import SearchStarted
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalReader
from tunekit.system.clock import wait_until

# What is interrupted runs on Ray, and what follows does not.
pytestmark = [pytest.mark.ray, pytest.mark.timeout(600), pytest.mark.usefixtures("warm_server")]

TORCH_CODE = """
    import json, os, random, time
    from pathlib import Path

    import numpy as np
    import torch
    from torch import nn

    def pause(*place):
        if os.path.exists("PROJECT/pause") and Path("PROJECT/pause").read_text() == repr(place):
            Path("PROJECT/pause").unlink()
            time.sleep(600)

    def train(config, trial):
        inputs = torch.linspace(-1, 1, 64).reshape(32, 2)
        targets = inputs.prod(1, keepdim=True)
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for epoch in trial.epochs(model=model, optimizer=optimizer, scheduler=scheduler):
            for batch in torch.randperm(32).split(8):
                noise = 0.01 * (random.random() + np.random.rand())
                loss = (model(inputs[batch] + noise) - targets[batch]).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            pause("trained", trial.id, epoch)
            trial.report(loss=(model(inputs) - targets).square().mean())
            pause("reported", trial.id, epoch)
            scheduler.step()
        (trial.dir / "weights.json").write_text(json.dumps([part.tolist() for part in model.parameters()]))
"""


def outcome(project):
    return [
        {key: trial[key] for key in ("config", "seed", "status", "history")}
        | {"weights": json.loads((project.folder.files(trial["id"]) / "weights.json").read_text())}
        for trial in project.status()["trials"]
    ]


def test_an_interrupted_serial_search_ends_exactly_like_one_that_ran_straight_through(project, leftovers):
    settings = {
        "epochs": 9,
        "trials": 10,
        "concurrency": 1,
        "mlflow": False,
        "space": {"lr": {"loguniform": [1e-3, 1e-1]}},
        "sampler": {"type": "tpe", "startup_trials": 3},
    }
    (project.root / "straight").mkdir()
    straight = Project(project.root / "straight", is_warm=True).write(TORCH_CODE, **settings)
    straight.search()
    expected = outcome(straight)
    # Late enough that this stop decision needs rungs from before both interruptions.
    pruned = [number for number, trial in enumerate(expected[:-2]) if trial["status"] == "pruned"][-1]

    project.write(TORCH_CODE, **settings)
    pause = project.root / "pause"
    for place, number, status in [
        (("trained", 0, 5), signal.SIGTERM, 128 + signal.SIGTERM),
        (("reported", pruned, len(expected[pruned]["history"])), signal.SIGKILL, -signal.SIGKILL),
    ]:
        pause.write_text(repr(place))
        command = project.start()
        assert wait_until(lambda: not pause.exists(), 120), project.output()
        command.send_signal(number)
        assert command.wait(10) == status
        leftovers.assert_none(within=10)
    project.search()

    assert outcome(project) == expected
    assert [trial["id"] for trial in project.status()["trials"] if trial["attempts"] == 2] == [0, pruned]


def test_time_already_spent_counts_even_after_a_kill_and_a_larger_time_budget_extends(project, leftovers):
    write_gated(project, time_budget="1h")
    command = start_to_gate(project)
    project.wait_for(lambda record: record.spent > 10)
    command.kill()
    command.wait(10)
    leftovers.assert_none(within=10)
    spent = project.status()["seconds"]
    assert spent > 10

    write_gated(project, time_budget=spent + 1)
    project.search()
    status = project.status()
    assert (status["state"], status["reason"]) == ("finished", "time_budget")
    assert [trial["status"] for trial in status["trials"]] == ["interrupted"] * 2
    *_, resumed = (event for event in JournalReader(project.folder.journal).read() if isinstance(event, SearchStarted))
    this_run = project.folder.read().updated - resumed.time
    assert status["seconds"] == pytest.approx(spent + this_run, abs=spent / 2)
    assert "Nothing is left to run" in project.search().stdout

    open_gate(project)
    write_gated(project, time_budget="1h")
    project.search()
    assert_whole(project)
    assert epochs_run_again(project) == {GATE_EPOCH}


@pytest.mark.usefixtures("mlflow_store")
def test_a_finished_search_is_left_alone_extended_or_started_afresh(project, warm_server):
    write_gated(project, mlflow=None).search()
    first = assert_whole(project)
    journal = project.folder.journal.read_bytes()

    again = project.search().stdout
    assert "Nothing is left to run" in again
    assert f"trial {first['best']['id']}, loss" in again

    for edit, difference in [
        ({"metric": "total"}, 'metric: was "loss" when this search began, and is now "total"'),
        ({"mode": "max"}, 'mode: was "min" when this search began, and is now "max"'),
        ({"space": {"x": {"uniform": [0, 1]}, "y": {"int": [1, 3]}}}, "space.y: was absent"),
    ]:
        refusal = write_gated(project, mlflow=None, trials=6, **edit).search(expect=2).stderr
        assert difference in refusal
        assert "--fresh" in refusal
    assert project.folder.journal.read_bytes() == journal

    write_gated(project, mlflow=None, trials=6, space={"x": {"uniform": [5, 6]}}).search()
    extended = assert_whole(project, trials=6)
    assert [trial["history"] for trial in extended["trials"][:3]] == [trial["history"] for trial in first["trials"]]
    assert all(5 <= trial["config"]["x"] <= 6 for trial in extended["trials"][3:])
    assert epochs_run_again(project) == set()
    assert extended["mlflow"]["parent_run_id"] == first["mlflow"]["parent_run_id"]
    project.assert_mlflow_matches(extended)
    journal = project.folder.journal.read_bytes()

    output = write_gated(project, mlflow=None, trials=2, mode="max").search("--fresh").stdout
    fresh = assert_whole(project, trials=2)
    assert fresh["mlflow"]["parent_run_id"] != first["mlflow"]["parent_run_id"]
    project.assert_mlflow_matches(fresh)
    assert "runs/exp.1" in output
    project.folder = SearchFolder(project.root / "runs" / "exp.1")
    assert project.folder.journal.read_bytes() == journal
    aside = project.status()
    assert Path(aside["best"]["checkpoint"]).is_dir()
    project.assert_mlflow_matches(aside)


def test_a_search_folder_that_was_moved_loads_and_resumes(project, warm_server):
    command = start_to_gate(write_gated(project, mlflow=None))
    command.terminate()
    assert command.wait(10) == 128 + signal.SIGTERM
    (project.root / "archive").mkdir()
    moved = project.folder.path.rename(project.root / "archive" / "renamed")
    project.folder = SearchFolder(moved)

    state = {}
    tunekit.load(moved).best.restore(state=state)
    assert state == {"total": 1 + 2 + 3}

    open_gate(project)
    project.search("--output", moved)
    status = assert_whole(project)
    assert epochs_run_again(project) == {GATE_EPOCH}
    assert Path(status["best"]["checkpoint"]).is_relative_to(moved)
    assert not (project.root / "runs" / "exp").exists()
    project.assert_mlflow_matches(status)

    shelf = moved.parent.rename(project.root / "shelf")
    project.folder = SearchFolder(shelf / moved.name)
    assert "Nothing is left to run" in project.search("--output", project.folder.path).stdout
    _, runs = project.assert_mlflow_matches()
    assert runs[0].info.artifact_uri.startswith(shelf.as_uri())


FLAWED_CODE = """
    def train(config, trial):
        state = {"total": 0}
        for epoch in trial.epochs(state=state):
            with open(trial.dir / "epochs.txt", "a") as ran:
                ran.write(str(epoch))
            state["total"] += epoch
            loss = config["x"] + 1 / epoch
            if FLAWED and trial.id == 1 and epoch == 4:
                raise KeyError("typo")
            if FLAWED and trial.id == 2:
                loss = float("nan") if epoch == 3 else 100.0
            trial.report(loss=loss, total=state["total"])
"""


@pytest.mark.usefixtures("mlflow_store")
def test_retry_failed_runs_only_the_failed_trials_with_the_fixed_code(project, warm_server):
    write_gated(project, FLAWED_CODE.replace("FLAWED", "True"), mlflow=None).search()
    status = project.status()
    assert [trial["cause"] for trial in status["trials"]] == [None, "exception", "diverged"]
    project.assert_mlflow_matches(status)

    write_gated(project, FLAWED_CODE.replace("FLAWED", "False"), mlflow=None)
    assert "the code has changed" in project.search(expect=2).stderr
    project.search("--retry-failed")

    status = assert_whole(project)
    ran = [(project.folder.files(number) / "epochs.txt").read_text() for number in range(3)]
    assert ran == ["123456", "1234" + "456", "123456"]  # The files of a training that diverged are set aside.
    assert all(entry["metrics"]["loss"] < 2 for entry in status["trials"][2]["history"])
    project.assert_mlflow_matches(status)


def test_more_trials_that_the_trainings_cannot_pay_for_change_the_reason(project):
    code = "def train(config): return config['x']"
    project.write(code, space={"x": {"uniform": [0, 1]}}, epochs=1, trials=2, trainings=2, mlflow=False).search()
    assert project.status()["reason"] == "trials"

    project.search("--set", "trials=3")

    assert project.status()["reason"] == "trainings"
