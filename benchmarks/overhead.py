"""The same searches with tunekit and with its peers, each timed as a whole process."""

import argparse
import sys
import time
from pathlib import Path
from statistics import fmean, median

from ruamel.yaml import YAML
from stage import TUNEKIT, print_head, print_row, staged

from tunekit.experiment.validation import build_experiment
from tunekit.sampling.sampler import Sampler
from tunekit.store.view import SearchView

HERE = Path(__file__).resolve().parent
EPOCH_SECONDS = {"sleepy.py": 0.05, "loading.py": 0.5}  # As in those files, which are slow to import.
NAMES = {
    "tunekit": "tunekit",
    "optuna-plain": "Optuna in memory, no MLflow",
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


def loading(trials, **settings):
    own = {"trainable": f"{HERE / 'work' / 'loading.py'}:train", "epochs": 1, "import_once": True}
    return sleepy(trials) | own | settings


def large():
    return loading(1, mlflow=False) | {"trainable": f"{HERE / 'work' / 'large.py'}:train", "epochs": 6}


def digits():
    """Configs differ tenfold in cost, so both arms are given the same ones, and Ray's own rule for pruning."""
    folder = HERE.parent / "experiments" / "digits"
    written = YAML(typ="safe").load(folder / "exp.yaml")
    written |= {"name": "exp", "trainable": f"{folder / 'train.py'}:train", "concurrency": 2}
    experiment = build_experiment(written | {"sampler": "random"}, folder)
    sampler = Sampler(experiment)
    configs = [experiment.search_space.config(sampler.ask(number)) for number in range(experiment.trials)]
    return written | {"start_with": configs, "scheduler": {"type": "asha", "look_back": False}}


PLAIN = ["tunekit", "optuna-plain", "ray"]
SEARCHES = {
    "sleepy": ("200 trials of ten 50 ms epochs", lambda: sleepy(200), ["tunekit", "optuna", "ray", "ray-mlflow"]),
    "short": ("40 trials of ten 50 ms epochs", lambda: sleepy(40), ["tunekit", "ray-defaults"]),
    "loading": ("30 trials after 4 s of loading", lambda: loading(30, mlflow=False), PLAIN),
    "loading-200": ("200 trials after 4 s of loading", lambda: loading(200), ["tunekit", "optuna", "ray"]),
    "large": ("Six epochs of a 1 GB model", large, PLAIN),
    "digits": ("The digits search", digits, ["tunekit", "ray"]),
}


def training_seconds(experiment):
    """What the search would take if only its training took time. `None` unless that is known."""
    epoch = EPOCH_SECONDS.get(Path(experiment["trainable"].rpartition(":")[0]).name)
    return epoch and experiment["trials"] * experiment["epochs"] * epoch / experiment["concurrency"]


def measure(arm, experiment):
    """Seconds in all, seconds to the first report if the code notes that, epochs, and the waits that the code notes."""
    with staged(experiment) as stage:
        began = time.time()
        if arm == "tunekit":
            seconds = stage.seconds(*TUNEKIT, "search", "exp.json")
            epochs = sum(trial.epochs for trial in stage.folder.read().trials.values())
            assert experiment.get("mlflow") is False or SearchView.read(stage.folder.path).mlflow_is_complete
        else:
            seconds = stage.seconds(sys.executable, HERE / "work" / "peers.py", arm, "exp.json")
            epochs = int((stage.path / "epochs").read_text())
        firsts, waits = (numbers_in(stage.path / name) for name in ("first-reports", "waits"))
        return seconds, firsts and min(firsts) - began, epochs, waits


def numbers_in(path):
    return [float(word) for word in path.read_text().split()] if path.exists() else []


def compare_waits(title, experiment, arms):
    from work.large import seconds_of_a_plain_save

    plain = median(seconds_of_a_plain_save() for _ in range(3))
    title = f"{title}; a plain save with a sync takes {plain:.2f} s"
    print_head(title, "Arm", "Seconds", "First wait", "Mean wait", "Over a plain save")
    for arm in arms:
        seconds, _, _, waits = measure(arm, experiment)
        print_row(NAMES[arm], *(f"{each:.2f}" for each in (seconds, waits[0], fmean(waits), fmean(waits) / plain)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--peers", nargs="*", choices=NAMES, default=list(NAMES))
    options = parser.parse_args()
    measure("tunekit", sleepy(2))  # So that no arm reads the libraries from a cold disk.
    for title, make, arms in map(SEARCHES.get, options.searches):
        experiment, ours = make(), None
        arms = [arm for arm in arms if arm in ("tunekit", *options.peers)]
        if make is large:
            compare_waits(title, experiment, arms)
            continue
        training = training_seconds(experiment)
        columns = ["Beyond the training", "tunekit's over that"] if training else ["Per epoch"]
        print_head(title, "Arm", "Seconds", "Times tunekit's", "First report", "Epochs", *columns)
        for arm in arms:
            seconds, first, epochs, _ = measure(arm, experiment)
            ours = ours or seconds
            cells = [f"{seconds:.1f}", f"{seconds / ours:.2f}", f"{first:.1f} s" if first else "", epochs]
            if training:
                cells += [f"{seconds - training:.1f} s", f"{(ours - training) / (seconds - training):.2f}"]
            else:
                cells += [f"{1000 * seconds / epochs:.0f} ms"]
            print_row(NAMES[arm], *cells)


if __name__ == "__main__":
    main()
