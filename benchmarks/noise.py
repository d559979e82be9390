"""The regret of `repeats` beside one seed and three seeds for each config, at equal training.

Serial searches run on the real coordinator, over tables of learning curves. A table with seeds of its own is judged on
the half of them that no search sees. To any other, each training adds one normal draw, and the table is the truth.
"""

import argparse
from pathlib import Path

import numpy as np
from replay.table import Table

from tunekit.experiment.validation import build_experiment
from tunekit.model.events import AttemptStarted, Incident, Reported, SearchStarted, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.coordinator import Coordinator

ARMS = {"one seed": (1, 1), "three seeds": (1, 3), "repeats: 5": (5, 1)}
"""`repeats`, and how many seeds each trial averages by itself."""
NOISES = (0, 0.5, 1, 2)
"""In ranges of the best tenth of the rows."""


class Journal:
    def __init__(self):
        self.record = SearchRecord()
        self.append = self.record.apply


class AddedNoise:
    rule = "best"

    def __init__(self, table, noise):
        self.name, self.points, self.epochs, self._curves = table.name, table.points, table.epochs, table.curves
        self.truth = np.array([min(curve) if np.isfinite(curve).all() else np.inf for curve in table.curves])
        self._deviation = noise * (np.sort(self.truth)[len(self.truth) // 10] - self.truth.min())

    def curve(self, row, search, repeat):
        return np.array(self._curves[row]) + np.random.default_rng([search, row, repeat]).normal(0, self._deviation)


class RecordedSeeds:
    """From `record_seeds.py`. Each value is the mean of a tenth of the training, so the last is its recent score."""

    rule = "last"

    def __init__(self, path):
        with np.load(path) as file:
            self.name, self.points, self._losses = path.stem, file["points"], -file["returns"].astype(float)
        self._seen, self.epochs = self._losses.shape[1] // 2, self._losses.shape[2]
        self.truth = self._losses[:, self._seen :, -1].mean(axis=1)

    def curve(self, row, search, repeat):
        return self._losses[row, np.random.default_rng(search).permutation(self._seen)[repeat]]


def regret(table, search, arm, trainings, sampler):
    repeats, averaged = ARMS[arm]
    space = {f"x{column}": {"uniform": [0, 1]} for column in range(table.points.shape[1])}
    written = {"name": "noise", "trainable": "replay:train", "metric": "loss", "mode": "min", "score": table.rule}
    written |= {"epochs": table.epochs, "time_budget": trainings * table.epochs, "space": space, "seed": search}
    experiment = build_experiment(written | {"repeats": repeats, "sampler": sampler}, Path())
    journal, rows, spent = Journal(), {}, 0
    journal.append(SearchStarted(experiment.describe()))
    coordinator = Coordinator(experiment, journal)
    while trial := coordinator.next_trial():
        if trial.parent is None:  # The nearest row that is unused, while there is one.
            distances = ((table.points - [trial.config[name] for name in space]) ** 2).sum(axis=1)
            distances[list(rows.values())] += len(space)
            rows[trial.id] = int(distances.argmin())
        curves = [table.curve(rows[trial.lineage], search, trial.origin.repeat + more) for more in range(averaged)]
        journal.append(AttemptStarted(trial.id, 1))
        ending = TrialEnded(trial.id, "completed")
        for epoch, loss in enumerate(np.mean(curves, axis=0).tolist(), 1):
            spent += averaged
            journal.append(Reported(trial.id, 1, epoch, {"loss": loss}, seconds=averaged))
            if np.isnan(loss):
                journal.append(Incident(trial.id, 1, "diverged", epoch, "epoch", ""))
                ending = TrialEnded(trial.id, "failed", "diverged")
            elif coordinator.decide(trial) == "stop" or spent > experiment.time_budget:
                ending = TrialEnded(trial.id, "pruned")
            if ending.status != "completed":
                break
        journal.append(ending)
        coordinator.advance(spent)
        coordinator.returned(trial)
    worst = table.truth[np.isfinite(table.truth)].max()
    return min(table.truth[rows[journal.record.best.lineage]], worst) - table.truth.min()


def ratios(table, options):
    """Of `repeats` to each other arm."""
    seeds = range(options.first, options.first + options.searches)
    means = [np.mean([regret(table, seed, arm, options.trainings, options.sampler) for seed in seeds]) for arm in ARMS]
    floor = (np.sort(table.truth)[len(table.truth) // 10] - table.truth.min()) / 100  # A regret may be 0.
    return (means[-1] + floor) / (np.array(means[:-1]) + floor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--searches", type=int, default=10, help="for each table, noise and arm")
    parser.add_argument("--first", type=int, default=0, help="the first search's seed")
    parser.add_argument("--trainings", type=int, default=30, help="the budget, in full trainings")
    parser.add_argument("--sampler", default="auto")
    options = parser.parse_args()

    print("The regret of `repeats: 5` over that of one seed, and of three seeds:")
    by_noise = {noise: [] for noise in NOISES}
    for path in options.tables:
        if path.stem.endswith("seeds"):
            print(f"{path.stem:28}", ratios(RecordedSeeds(path), options).round(2), flush=True)
            continue
        for noise, found in by_noise.items():
            found.append(ratios(AddedNoise(Table.read(path), noise), options))
        print(f"{path.stem:28}", *(found[-1].round(2) for found in by_noise.values()), flush=True)
    if by_noise[0]:
        logs = np.log(list(by_noise.values())).mean(axis=1)
        for label, row in [*zip(NOISES, logs, strict=True), ("0.5 to 2", logs[1:].mean(axis=0))]:
            print(f"noise {label:<22}", np.exp(row).round(2))


if __name__ == "__main__":
    main()
