"""Whole searches on real Ray, whose GPUs are simulated."""

import os
from pathlib import Path

import pytest

import support
from tunekit.system import machine

pytestmark = [pytest.mark.ray, pytest.mark.timeout(400)]

CODE = """
    import os, time
    import pynvml

    def train(config, trial):
        if config["kind"] != "forest":
            card = pynvml.allocate(config.get("size", 1))
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            time.sleep(config.get("sleep", 0.1))
            trial.report(
                loss=-config.get("size", 0),
                gpu=int(os.environ["CUDA_VISIBLE_DEVICES"] or -1),
                beside=0 if config["kind"] == "forest" else len(pynvml._processes(card)) - 1,
                threads=int(os.environ["OMP_NUM_THREADS"]),
                on_demand=os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false",
            )
"""
# Ray's actors can start further apart than a trial lasts. With these, trials meet all the same.
UNTIL_ONE_IS_CROWDED_OUT = """
    def allocate_and_wait(gibibytes, allocate=pynvml.allocate):
        try:
            card = allocate(gibibytes)
        except RuntimeError:
            open("PROJECT/crowded", "w").close()
            raise
        while not os.path.exists("PROJECT/crowded"):
            time.sleep(0.05)
        return card

    pynvml.allocate = allocate_and_wait
"""
UNTIL_A_GPU_IS_SHARED = """
            if len(pynvml._processes(card)) > 1:
                open("PROJECT/shared", "w").close()
            if epoch >= 100 and os.path.exists("PROJECT/shared"):
                break
"""
SETTINGS = {"mlflow": False, "scheduler": "none", "trials": None}


@pytest.fixture
def cards(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cards")
    monkeypatch.setenv("SIMULATED_GPUS", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(support.__file__).with_name("simulated_gpu")), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda count: [(folder / str(card)).mkdir() for card in range(count)]


def seen(project, metric):
    trials = project.folder.read().trials.values()
    assert {trial.status for trial in trials} == {"completed"}
    return [max(report.metrics[metric] for report in trial.history.values()) for trial in trials]


def test_a_program_that_leaves_its_gpu_idle_is_told_to_pack_by_init_check_and_the_summary(project, cards):
    cards(1)
    # It goes on until it has been looked at several times, which a GPU's simulation notes.
    project.write("""
        import argparse, os, time
        import pynvml

        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=0.1)
        lr = parser.parse_args().lr
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        pynvml.allocate(1)
        print(f"step 0: val_loss={lr}", flush=True)
        import torch

        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        looks = pynvml.looks()
        while pynvml.looks() < looks + 4:
            optimizer.step()
            time.sleep(0.05)
        print(f"epoch 1: val_loss={lr}")
    """, trainable=None, command="python train.py", metric="val_loss", epochs=1, trials=2, mlflow=False,
        space={"lr": {"uniform": [0, 1]}})  # fmt: skip
    advice = "A trial uses 10% of a GPU's time and 1% of its memory"

    assert advice in project.run("check", "exp.yaml").stdout
    assert advice in project.search().stdout
    (project.root / "exp.yaml").unlink()
    project.run("init", "--", "python", "train.py")
    assert "resources: {gpu: pack}" in (project.root / "exp.yaml").read_text()


def test_by_default_a_trial_has_a_gpu_and_its_cores_to_itself(project, cards):
    cards(1)
    project.write(CODE, space={"kind": "net", "size": {"grid": [1, 2, 3]}}, **SETTINGS)

    assert "trial 0 held" in project.run("check", "exp.yaml").stdout
    project.search()

    assert (seen(project, "gpu"), seen(project, "beside")) == ([0] * 3, [0] * 3)
    assert seen(project, "threads") == [machine.cpus()] * 3

    project.write(space={"kind": "forest"}, resources={"gpu": 0}, **SETTINGS | {"trials": 1}).search("--fresh")
    assert seen(project, "gpu") == [-1]


def test_trials_that_use_no_gpu_get_none_until_one_misses_it(project, cards):
    cards(1)
    code = CODE.replace('if config["kind"] != "forest":', "if trial.id >= 3:")
    project.write(code, space={"kind": "forest", "x": {"uniform": [0, 1]}}, concurrency=1, **SETTINGS | {"trials": 5})

    assert "will reserve none" in project.run("check", "exp.yaml").stdout
    project.search()

    assert seen(project, "gpu") == [0, -1, -1, 0, 0]
    [incident] = [each for trial in project.folder.read().trials.values() for each in trial.incidents]
    assert (incident.trial, incident.action) == (3, "restart")


def test_a_config_that_fits_alone_wins_on_a_shared_gpu_and_only_one_that_never_fits_fails(project, cards):
    cards(1)
    space = {"kind": "net", "sleep": 0.5, "size": {"grid": [60, 70, 80, 10, 101]}}
    resources = {"cpu": 0.25, "gpu": 0.25}
    project.write(
        CODE + UNTIL_ONE_IS_CROWDED_OUT, space=space, resources=resources, watchdog={"retries": 0}, **SETTINGS
    )
    project.search()

    record = project.folder.read()
    assert {trial.config["size"]: trial.cause for trial in record.trials.values() if trial.cause} == {101: "oom"}
    assert (record.best.config["size"], record.best.curve.metric("on_demand")) == (80, 1)
    again = [trial for trial in record.trials.values() if trial.attempts == 2 and not trial.cause]
    assert {report.metrics["beside"] for trial in again for report in trial.history.values()} == {0}


def test_pack_uses_every_gpu_first_and_then_adds_what_fits(project, cards):
    cards(2)
    space = {"kind": "net", "sleep": 0.2, "size": 40, "x": {"uniform": [0, 1]}}
    settings = SETTINGS | {"trials": 5, "epochs": 800}
    project.write(
        CODE + UNTIL_A_GPU_IS_SHARED, space=space, resources={"cpu": 0.25, "gpu": "pack"}, **settings
    ).search()

    assert sorted(seen(project, "gpu")[:2]) == [0, 1]
    assert max(seen(project, "beside")) == 1
    assert not any(trial.incidents for trial in project.folder.read().trials.values())


GPU_0_IS_BROKEN = """
    import os, time

    def count(word):
        return sum(name.startswith(word) for name in os.listdir("PROJECT/"))

    def train(config, trial):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            open(f"PROJECT/failed-{trial.id}", "w").close()
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        # A trial that has moved here outlasts the next fault, or this GPU could run all the others.
        if trial.attempt > 1:
            open(f"PROJECT/moved-{trial.id}", "w").close()
        with trial.allow("2m"):
            while count("failed") < min(count("moved") + 1, 3):
                time.sleep(0.1)
        trial.report(loss=config["x"], gpu=int(os.environ["CUDA_VISIBLE_DEVICES"]))
"""


def test_trials_leave_a_broken_gpu_until_it_is_set_aside_and_all_complete_on_the_other(project, cards):
    cards(2)
    settings = SETTINGS | {"trials": 7, "epochs": 1, "watchdog": {"retries": 0}}
    project.write(GPU_0_IS_BROKEN, resources={"cpu": 0.25, "gpu": 1}, **settings).search()

    record = project.folder.read()
    assert seen(project, "gpu") == [1] * 7
    assert [warning.message.split(" of ")[0] for warning in record.warnings] == ["GPU 0"]
    assert [each.cause for trial in record.trials.values() for each in trial.incidents] == ["hardware"] * 3
