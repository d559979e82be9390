"""SIGTERM to every process of a job, as Slurm's preemption and `scancel` send it."""

import signal
import subprocess
import sys

import psutil
import pytest

from tunekit.system import processes
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(400)]

CODE = """
    import os, signal, time
    from pathlib import Path
    import lightning, torch, tunekit

    time.sleep(0.3)  # Slow enough for a code server.

    def loader():
        return torch.utils.data.DataLoader(torch.ones(10**5, 1), num_workers=1)

    def mark(trial, step):
        if step == 20:
            Path(f"PROJECT/training-{trial.id}").touch()
        time.sleep(0.02)

    def loop(trial):
        batches, model = iter(loader()), torch.nn.Linear(1, 1)
        for step in trial.steps(model=model):
            model.bias.data += next(batches).sum()
            mark(trial, step)

    def trainer(trial):
        class Model(lightning.LightningModule):
            def training_step(self, batch, index):
                mark(trial, index)
                return self.net(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

        model = Model()
        model.net = torch.nn.Linear(1, 1)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
        lightning.Trainer(callbacks=[tunekit.LightningCallback()], max_epochs=-1, **quiet).fit(model, loader())

    def own_handler(trial):
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        while not got:
            mark(trial, 20)
        time.sleep(1)
        return -100.0

    def train(config, trial):
        return globals()[config["form"]](trial)
"""
SETTINGS = {"epochs": None, "steps": 10**6, "trials": None, "mlflow": False, "checkpoints": {"every": "1h"}}


def preempt(project, command, trials):
    assert wait_until(lambda: len(list(project.root.glob("training-*"))) == trials, 200), project.output()
    processes.send(processes.with_descendants([psutil.Process(command.pid)]), signal.SIGCONT, signal.SIGTERM)
    return command.wait(60)


def ends(project):
    record = project.folder.read()
    assert (record.state, record.reason) == ("interrupted", "SIGTERM"), project.output()
    assert [(trial.status, trial.incidents) for trial in record.trials.values()] == [("interrupted", [])] * len(
        record.trials
    )
    return [
        (trial.score, any(saved.position >= 20 for saved in trial.restart_points)) for trial in record.trials.values()
    ]


def test_loops_and_trainers_save_and_a_result_that_was_cut_short_does_not_count(project):
    forms = {"form": {"grid": ["loop", "trainer", "own_handler"]}}
    project.write(CODE, space=forms, resources={"cpu": 0.25}, **SETTINGS)

    assert preempt(project, project.start(), 3) == 128 + signal.SIGTERM

    by_form = dict(
        zip((trial.config["form"] for trial in project.folder.read().trials.values()), ends(project), strict=True)
    )
    assert by_form == {"loop": (None, True), "trainer": (None, True), "own_handler": (None, False)}


def test_ranks_save_in_a_search_that_a_script_has_started(project):
    code = """
        import time
        from pathlib import Path

        def train(config, trial):
            done = []
            for step in trial.steps(done=done):
                done.append(step)
                if step == 20:
                    Path(f"PROJECT/training-{trial.rank}").touch()
                time.sleep(0.02)
    """
    project.write(code, ranks=2, resources={"cpu": 0.5}, **SETTINGS | {"trials": 1})
    with (project.root / "output.txt").open("w") as output:
        script = [sys.executable, "-c", "import tunekit; tunekit.search('exp.yaml')"]
        command = subprocess.Popen(script, cwd=project.root, stdout=output, stderr=output)

    assert preempt(project, command, 2) == -signal.SIGTERM
    assert ends(project) == [(None, True)]
