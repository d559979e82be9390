"""Trials an hour with four workers and with one, on hosts in network namespaces. It needs root.

The training sleeps for ten epochs of a second. Each worker holds one trial, and the search's own machine none.
"""

import sys
from pathlib import Path

from stage import TUNEKIT, print_head, print_row, staged

from tunekit.system import machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import private_network

CODE = """
import time

def train(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        time.sleep(1)
        trial.report(loss=config["x"] / epoch)
"""
CPUS, TRIALS_FOR_EACH = machine.cpus() + 1, 10


def trials_an_hour(workers):
    experiment = {"trainable": "train.py:train", "metric": "loss", "mode": "min", "epochs": 10, "scheduler": "none"}
    experiment |= {"trials": TRIALS_FOR_EACH * workers, "space": {"x": {"uniform": [0, 1]}}, "mlflow": False}
    with (
        staged(experiment | {"ray": {"workers": True}, "resources": {"cpu": CPUS}}) as stage,
        private_network() as hosts,
    ):
        (stage.path / "train.py").write_text(CODE)
        with (stage.path / "output").open("w") as output:
            options = {"cwd": stage.path, "env": stage.environment, "stdout": output, "stderr": output}
            joined = [
                hosts.start(2 + n, *TUNEKIT, "worker", "exp.json", f"--cpus={CPUS}", **options) for n in range(workers)
            ]
            for process in [hosts.start(1, *TUNEKIT, "search", "exp.json", **options), *joined]:
                stage.wait(process)
        return 3600 * experiment["trials"] / stage.folder.read().spent


if __name__ == "__main__":
    print_head("With the workers' start", "Workers", "Trials an hour", "Times one worker's")
    rates = {workers: trials_an_hour(workers) for workers in (1, 4)}
    for workers, rate in rates.items():
        print_row(workers, f"{rate:.0f}", f"{rate / rates[1]:.2f}")
