"""The winner's rank after a small search, over that of Optuna's TPE with no pruning. Under 1 is better.

Searches run one trial at a time on the real coordinator. A table with one column has final scores only.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import optuna
from epochs_to_a_good_model import print_row, quieten
from replay import serial
from replay.table import Table

TRIALS = 15
TRIALS_ON_FINAL_SCORES = (30, 60)


def by_tpe(table, seed, trials):
    """Return the best loss and the epochs run after each trial. As in tunekit, a diverged trial cannot win."""
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    space = {name: optuna.distributions.FloatDistribution(0, 1) for name in table.names}
    nearest, losses, epochs = serial.NearestRows(table.points), [], []
    for _ in range(trials):
        asked = study.ask(space)
        curve = np.array(table.curves[nearest.take([asked.params[name] for name in space])])
        has_diverged = np.isnan(curve).any()
        losses.append(np.inf if has_diverged else curve.min())
        epochs.append(np.isnan(curve).argmax() + 1 if has_diverged else len(curve))
        study.tell(asked, losses[-1])
    return np.minimum.accumulate(losses), np.cumsum(epochs)


def by_tunekit(table, seed, **budget):
    """Return the winner's loss and the epochs run."""
    record = serial.search(table, seed, lambda row, trial: table.curves[row], **budget).record
    return record.best.score if record.best else np.inf, sum(trial.position for trial in record.trials.values())


def mean_rank(table, losses):
    """Half a row is added, so that a search that always finds the best row has a rank above 0."""
    return np.mean(table.rank(np.array(losses))) + 0.5 / len(table.curves)


def on_curves(table, seeds):
    """Return the rival's rank, and tunekit's ratios of rank and epochs under `trials` and under `trainings`."""
    losses, epochs = np.array([by_tpe(table, seed, TRIALS) for seed in seeds])[:, :, -1].T
    rank, ratios = mean_rank(table, losses), []
    # Where rows differ in length, the budget is what so many of the usual length would take.
    trainings = round(TRIALS * table.full_training / table.epochs)
    for budget in {"trials": TRIALS}, {"trainings": trainings}:
        own_losses, own_epochs = np.array([by_tunekit(table, seed, **budget) for seed in seeds]).T
        ratios += [mean_rank(table, own_losses) / rank, own_epochs.mean() / epochs.mean()]
    return rank, ratios


def on_final_scores(table, seeds):
    """Return the rival's rank in the smaller search, and tunekit's ratio in each."""
    losses = np.array([by_tpe(table, seed, max(TRIALS_ON_FINAL_SCORES))[0] for seed in seeds])
    ranks = [mean_rank(table, losses[:, trials - 1]) for trials in TRIALS_ON_FINAL_SCORES]
    own = ([by_tunekit(table, seed, trials=trials)[0] for seed in seeds] for trials in TRIALS_ON_FINAL_SCORES)
    return ranks[0], [mean_rank(table, found) / rank for found, rank in zip(own, ranks, strict=True)]


def print_table(tables, seeds, measure, *columns):
    if not tables:
        return
    print_row("Table", "TPE's rank", *columns)
    print_row(*["---"] * (len(columns) + 2))
    rows = []
    for table in tables:
        rank, ratios = measure(table, seeds)
        rows.append(ratios)
        print_row(table.name, f"{rank:.1%}", *(f"{ratio:.2f}" for ratio in ratios))
    print_row("Geometric mean", "", *(f"{geometric_mean(column):.3f}" for column in zip(*rows, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0, help="to check a change on seeds it was not made on")
    options = parser.parse_args()
    quieten()
    tables, seeds = list(map(Table.read, options.tables)), range(options.first_seed, options.first_seed + options.seeds)
    columns = [f"`{key}: {TRIALS}`, {what}" for key in ("trials", "trainings") for what in ("rank", "epochs")]
    print_table([table for table in tables if table.epochs > 1], seeds, on_curves, *columns)
    columns = [f"{trials} trials" for trials in TRIALS_ON_FINAL_SCORES]
    print_table([table for table in tables if table.epochs == 1], seeds, on_final_scores, *columns)


if __name__ == "__main__":
    main()
