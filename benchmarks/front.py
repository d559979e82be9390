"""The hypervolume of the front of loss and model size at equal epochs, on tables that have `parameters`.

Both objectives are ranks among the table's rows, so 1 is a model that is both the best and the smallest.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from epochs_to_a_good_model import print_row
from replay.simulation import search
from replay.table import Table
from replay.tunekit_arm import Tunekit

FULL_TRAININGS = 40


class OptunaFront:
    """Optuna cannot prune a study of several objectives."""

    def __init__(self, make_sampler, table, seed):
        self.study = optuna.create_study(directions=["minimize"] * 2, sampler=make_sampler(seed=seed))
        self.names, self.trials, self.losses = table.names, {}, {}

    def ask(self, trial):
        self.trials[trial] = asked = self.study.ask()
        return [asked.suggest_float(name, 0, 1) for name in self.names]

    def goes_on(self, trial, epoch, loss, is_last, size):
        self.losses[trial] = np.fmin(self.losses.get(trial, np.inf), loss)
        if is_last:
            self.study.tell(self.trials[trial], [self.losses[trial], size])
        return not is_last


class WithSizes:
    """Tells an arm each trial's size, and keeps every pair of loss and size that it has reached."""

    def __init__(self, arm, sizes):
        self.arm, self.ask, self.sizes, self.rows, self.reached = arm, arm.ask, sizes, {}, []

    def goes_on(self, trial, epoch, loss, is_last):
        self.reached.append((loss, size := float(self.sizes[self.rows[trial]])))
        return self.arm.goes_on(trial, epoch, loss, is_last, size=size)


ARMS = {
    "Optuna, TPE": partial(OptunaFront, optuna.samplers.TPESampler),
    "Optuna, NSGA-II": partial(OptunaFront, partial(optuna.samplers.NSGAIISampler, population_size=10)),
    "tunekit": partial(Tunekit, tradeoff={"size": "min"}),
}


def hypervolume(table, sizes, reached):
    losses, found = np.array(sorted(reached, key=lambda pair: pair[1])).T
    widths = np.diff(np.searchsorted(np.sort(sizes), found) / len(sizes), append=1)
    return widths @ (1 - np.minimum.accumulate(table.rank(np.nan_to_num(losses, nan=np.inf))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print_row("Table", *ARMS, "The whole table")
    print_row(*["---"] * (len(ARMS) + 2))
    for path in options.tables:
        table, sizes, cells = Table.read(path), np.load(path)["parameters"], []
        for make_arm in ARMS.values():
            volumes = []
            for seed in range(options.seeds):
                arm = WithSizes(make_arm(table, seed), sizes)
                budget = round(FULL_TRAININGS * table.full_training)
                search(lambda *_, arm=arm: arm, table, seed, budget, arm.rows.__setitem__)
                volumes.append(hypervolume(table, sizes, arm.reached))
            cells.append(f"{np.mean(volumes):.3f} ± {np.std(volumes, ddof=1) / np.sqrt(len(volumes)):.3f}")
        every = [(np.nanmin([*curve, np.inf]), size) for curve, size in zip(table.curves, sizes, strict=True)]
        print_row(table.name, *cells, f"{hypervolume(table, sizes, every):.3f}")


if __name__ == "__main__":
    main()
