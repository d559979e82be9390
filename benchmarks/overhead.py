"""The same searches with tunekit and with its peers, each timed as a whole process."""

import argparse
import sys
import time
from pathlib import Path

from ruamel.yaml import YAML
from stage import TUNEKIT, print_head, print_row, staged

from tunekit.review.view import SearchView
from tunekit.sampling.sampler import Sampler
from tunekit.spec.validation import build_experiment

HERE = Path(__file__).resolve().parent
EPOCH_SECONDS = 0.05  # As in work/sleepy.py, which would import torch.
NAMES = {
    "tunekit": "tunekit, with everything on",
    "optuna": "Optuna on SQLite, two threads, MLflow client calls",
    "ray": "Ray Tune, `reuse_actors`, no MLflow",
    "ray-mlflow": "Ray Tune, `reuse_actors`, its MLflow callback",
    "ray-defaults": "Ray Tune's defaults, no MLflow",
}


def sleepy(trials):
    return {
        "trainable": f"{HERE / 'work' / 'sleepy.py'}:train",
        "metric": "loss",
        "mode": "min",
        "epochs": 10,
        "trials": trials,
        "concurrency": 2,
        "sampler": "tpe",
        "scheduler": "none",
        "space": {"x": {"uniform": [0, 1]}, "lr": {"loguniform": [1e-4, 1e-1]}},
    }


def digits():
    """Configs differ tenfold in cost, so both arms are given the same ones, and Ray's own rule for pruning."""
    folder = HERE.parent / "experiments" / "digits"
    written = YAML(typ="safe").load(folder / "exp.yaml")
    written |= {"name": "exp", "trainable": f"{folder / 'train.py'}:train", "concurrency": 2}
    experiment = build_experiment(written | {"sampler": "random"}, folder)
    sampler = Sampler(experiment)
    configs = [experiment.search_space.config(sampler.ask(number)) for number in range(experiment.trials)]
    return written | {"start_with": configs, "scheduler": {"type": "asha", "look_back": False}}


SEARCHES = {
    "sleepy": ("200 trials of ten 50 ms epochs", lambda: sleepy(200), ["tunekit", "optuna", "ray", "ray-mlflow"]),
    "short": ("40 trials of ten 50 ms epochs", lambda: sleepy(40), ["tunekit", "ray-defaults"]),
    "digits": ("The digits search", digits, ["tunekit", "ray"]),
}


def training_seconds(experiment):
    """What the search would take if only its training took time. `None` unless that is known."""
    epochs = experiment["trials"] * experiment["epochs"]
    return epochs * EPOCH_SECONDS / experiment["concurrency"] if "sleepy.py:" in experiment["trainable"] else None


def measure(arm, experiment):
    """Seconds in all, seconds to the first report if the code notes that, and epochs."""
    with staged(experiment) as stage:
        began = time.time()
        if arm == "tunekit":
            seconds = stage.seconds(*TUNEKIT, "search", "exp.json")
            epochs = sum(trial.epochs for trial in stage.folder.read().trials.values())
            assert SearchView.read(stage.folder.path).mlflow_is_complete
        else:
            seconds = stage.seconds(sys.executable, HERE / "work" / "peers.py", arm, "exp.json")
            epochs = int((stage.path / "epochs").read_text())
        firsts = stage.path / "first-reports"
        return seconds, min(map(float, firsts.read_text().split())) - began if firsts.exists() else None, epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--peers", nargs="*", choices=NAMES, default=list(NAMES))
    options = parser.parse_args()
    measure("tunekit", sleepy(2))  # So that no arm reads the libraries from a cold disk.
    for title, make, arms in map(SEARCHES.get, options.searches):
        experiment, ours = make(), None
        training = training_seconds(experiment)
        columns = ["Beyond the training", "tunekit's over that"] if training else ["Per epoch"]
        print_head(title, "Arm", "Seconds", "Times tunekit's", "First report", "Epochs", *columns)
        for arm in (arm for arm in arms if arm in ("tunekit", *options.peers)):
            seconds, first, epochs = measure(arm, experiment)
            ours = ours or seconds
            cells = [f"{seconds:.1f}", f"{seconds / ours:.2f}", f"{first:.1f} s" if first else "", epochs]
            if training:
                cells += [f"{seconds - training:.1f} s", f"{(ours - training) / (seconds - training):.2f}"]
            else:
                cells += [f"{1000 * seconds / epochs:.0f} ms"]
            print_row(NAMES[arm], *cells)


if __name__ == "__main__":
    main()
