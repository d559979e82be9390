"""A program must take its values, and one that uses W&B or MLflow runs as it is."""

import subprocess

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_server")]

SCORE = "\nprint(f'loss={x}')"
KNOWN_ARGS = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--%s', default=1)\n"
IN_A_CHILD = """
import multiprocessing, sys
def read():
    return %s
x = "unknown"
if __name__ == "__main__":
    x = multiprocessing.get_context("spawn").Pool(1).apply(read)
"""
WANDB = "import wandb; run = wandb.init(config={'x': 1}, mode='%s')\n"


def write(project, source, **command):
    keys = {"trainable": None, "trials": None, "epochs": 1, "mlflow": False, "concurrency": 1}
    (project.root / "base.json").write_text('{"x": 1}')
    return project.write(source, command={"run": "python train.py", **command}, space={"x": {"grid": [3, 2]}}, **keys)


@pytest.mark.parametrize(
    ("source", "command", "fix"),
    [
        ("import sys; print(sys.argv[0]); x = 1", {}, "Name each value"),
        (KNOWN_ARGS % "x" + "x = parser.parse_args([]).x", {}, "Name each value"),
        (KNOWN_ARGS % "y" + "x = parser.parse_known_args()[0].y", {}, "Name each value"),
        (KNOWN_ARGS % "y" + "args, unknown = parser.parse_known_args()\nx = args.y", {}, "Name each value"),
        ("x = 1", {"config": "base.json"}, "Let it read its config file"),
        (WANDB % "disabled" + "x = wandb.config.x", {}, "set `style: wandb`"),
        (WANDB % "disabled" + "x = 1", {"style": "wandb"}, "Let it read `wandb.config`"),
    ],
)
def test_a_program_that_never_looks_at_its_values_stops_the_search(project, source, command, fix):
    output = write(project, source + SCORE, **command).search(expect=1).stdout

    status = project.status()
    assert (status["reason"], status["best"], len(status["trials"])) == ("misread", None, 1)
    assert "never looked at `x`" in status["message"]
    assert fix in " ".join(output.split())


def test_check_finds_that_too(project):
    assert "never looked at `x`" in write(project, "x = 1" + SCORE).run("check", "exp.yaml", expect=1).stdout


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("from sys import argv; x = argv[1][4:]", {}),
        ("import cloudpickle, sys; cloudpickle.dumps(lambda: sys); x = sys.argv[1][4:]", {}),
        (KNOWN_ARGS % "y" + "args, rest = parser.parse_known_args()\nx = rest.pop()[4:]", {}),
        (IN_A_CHILD % "sys.argv[1][4:]", {}),
        (IN_A_CHILD % "eval(open('base.json').read())['x']", {"config": "base.json"}),
        (KNOWN_ARGS % "y" + "x = [word[4:] for word in parser.parse_known_args()[1]][0]", {}),
        (
            KNOWN_ARGS % "y"
            + "rest = parser.parse_known_args()[1]\n"
            + KNOWN_ARGS % "x"
            + "x = parser.parse_args(rest).x",
            {},
        ),
        ("import json, pathlib; x = json.loads(pathlib.Path('base.json').read_text())['x']", {"config": "base.json"}),
        ("import subprocess; x = eval(subprocess.getoutput('cat b*.json'))['x']", {"config": "base.json"}),
    ],
)
def test_a_program_may_take_its_values_in_any_way(project, source, command):
    write(project, source + SCORE, **command).search()

    assert project.status()["best"]["score"] == 2


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_wandb_script_gets_its_values_and_is_heard_and_its_own_logging_goes_on(project, mode):
    source = WANDB % mode + (
        "import numpy\nfor epoch in range(2):\n"
        "    print('loss=-9, x is', wandb.config.x)\n"
        "    wandb.log({'train': {'loss': 7}, 'note': 'text', 'epoch': epoch})\n"
        "    run.log({'loss': numpy.float32(wandb.config.x - epoch), 'epoch': epoch})"
    )
    write(project, source, style="wandb", metrics="wandb").search("--set", "epochs=2")

    best = project.status()["best"]
    assert (best["config"], best["score"], best["epochs"]) == ({"x": 2}, 1, 2)
    assert project.status()["trials"][1]["history"][0]["metrics"]["train.loss"] == 7
    runs = list(project.folder.path.glob("trials/1/work/wandb/offline-run-*/*.wandb"))
    assert len(runs) == (mode == "offline")
    if mode == "disabled":
        by_hand = ["sh", "-c", project.run("best", "exp.yaml", "--format", "command").stdout]
        assert "x is 2" in subprocess.run(by_hand, cwd=project.root, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "call",
    [
        "mlflow.log_metric('loss', x - epoch)",
        "mlflow.MlflowClient().log_batch(run.info.run_id, [mlflow.entities.Metric('loss', x - epoch, 0, epoch)])",
    ],
)
def test_an_mlflow_script_is_heard_once_for_each_value(project, call, empty_database):
    source = f"""
        import shutil, sys, mlflow
        x = int(sys.argv[1][4:])
        shutil.copy({str(empty_database)!r}, "own.db")
        mlflow.set_tracking_uri("sqlite:///own.db")
        with mlflow.start_run() as run:
            for epoch in range(3):
                {call}
        assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")) == 3
    """
    write(project, source, metrics="mlflow").search("--set", "epochs=3", "--set", "space.x={grid: [2]}")

    [trial] = project.status()["trials"]
    assert ([entry["metrics"]["loss"] for entry in trial["history"]], trial["incidents"]) == ([2, 1, 0], [])


def test_a_lightning_script_is_heard_after_each_validation_without_a_logger(project):
    source = """
        import sys, lightning, torch
        x = int(sys.argv[1][4:])
        class Module(lightning.LightningModule):
            def training_step(self, batch, index):
                return None
            def validation_step(self, batch, index):
                self.log("loss", -99.0 if self.trainer.sanity_checking else float(x - self.current_epoch))
            def configure_optimizers(self):
                return None
        trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.fit(Module(), [torch.zeros(1)] * 2, [torch.zeros(1)])
        trainer.validate(Module(), [torch.zeros(1)])
    """
    write(project, source, metrics="lightning").search("--set", "epochs=3", "--set", "space.x={grid: [2]}")

    [trial] = project.status()["trials"]
    assert ([entry["metrics"]["loss"] for entry in trial["history"]], trial["incidents"]) == ([2, 1, 0], [])
