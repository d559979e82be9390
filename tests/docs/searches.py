"""Run each file that is named, as an example that starts a search, on one Ray and with a tiny budget.

Each has a folder of its own. There is no MLflow, torch or fork server, as they would take most of the time.
"""

import atexit
import os
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import ray
from ray import tune

import tunekit
from tunekit import api
from tunekit.ray_backend.ray_start import start_ray
from tunekit.system.files import make_scratch


def train(config, trial):
    for epoch in trial.epochs():
        trial.report(val_loss=config["lr"] / epoch)


def start_small(start, trainable, **settings):
    return start(trainable, **settings | {"trials": 1, "epochs": 2, "mlflow": False, "isolation": "spawn"})


def main():
    scratch = make_scratch()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    start_ray(scratch)
    tunekit.start = api.start = partial(start_small, api.start)
    tunekit.wrap = partial(tunekit.wrap, isolation="spawn")
    tunekit.Monitor = partial(tunekit.Monitor, mlflow=False)
    for file in map(Path, sys.argv[1:]):
        os.chdir(file.parent)
        assumed = {"tunekit": tunekit, "tune": tune, "train": train, "space": {"lr": tune.loguniform(1e-4, 1e-1)}}
        assumed["scheduler"] = tune.schedulers.ASHAScheduler()
        defined = runpy.run_path(str(file), assumed, "__main__")
        if "tuner" in defined:
            defined["tuner"].fit()
    ray.shutdown()


if __name__ == "__main__":
    main()
