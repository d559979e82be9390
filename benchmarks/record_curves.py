"""Record a table of learning curves from an experiment, for `epochs_to_a_good_model.py`.

It is a random search in which no trial is pruned or saved. Given `--output`, a recording can be resumed or extended.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tunekit.experiment.reader import read_experiment
from tunekit.experiment.space.domains import Choice
from tunekit.store.view import SearchView

UNABRIDGED = ["sampler=random", "scheduler=none", "start_with=[]", "patience=off", "target=null", "time_budget=none"]
UNSAVED = ["checkpoints=false", "mlflow=false"]


def as_number(param, draws):
    """A choice is its place in the list. NaN: the trial has no such hyperparameter."""
    if param.name not in draws:
        return np.nan
    draw = draws[param.name]
    return list(param.domain.by_label).index(draw) if isinstance(param.domain, Choice) else draw


def as_arrays(experiment, trials):
    """Trials that failed for another cause than divergence say nothing about their config, and are left out."""
    rows = [trial for trial in trials if trial.status == "completed" or trial.cause == "diverged"]
    params, epochs = experiment.search_space.params, range(1, experiment.epochs + 1)
    return {
        "hp_names": np.array([param.name for param in params]),
        "hp": np.array([[as_number(param, trial.draws) for param in params] for trial in rows], float),
        "y": np.array([[trial.score_at(epoch) for epoch in epochs] for trial in rows], np.float32),
        "length": np.array([trial.epochs for trial in rows], np.int32),
        "diverged": np.array([trial.cause == "diverged" for trial in rows]),
        "metric": experiment.metric,
        "mode": experiment.mode,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path, help="an experiment file")
    parser.add_argument("table", type=Path, help="the .npz file to write")
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `tunekit search`")
    parser.add_argument("--output", type=Path, help="keep the search in this folder")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch, "search")
        assignments = [*options.set, *UNABRIDGED, *UNSAVED, f"trials={options.trials}"]
        command = [sys.executable, "-m", "tunekit", "search", options.experiment, "--output", folder]
        if status := subprocess.run([*command, *(f"--set={assignment}" for assignment in assignments)]).returncode:
            sys.exit(status)
        experiment = read_experiment(options.experiment, assignments)
        arrays = as_arrays(experiment, SearchView.read(folder).record.trials.values())
    np.savez_compressed(options.table, **arrays)
    print(f"{options.table}: {len(arrays['y'])} of {options.trials} curves")


if __name__ == "__main__":
    main()
