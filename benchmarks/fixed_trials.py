"""The winner's rank and the epochs run, under each scheduler, when a search ends after so many trials."""

import argparse
from pathlib import Path

import numpy as np
from epochs_to_a_good_model import print_row
from replay.simulation import search
from replay.table import Table
from replay.tunekit_arm import Tunekit

SCHEDULERS = ["auto", "asha"]


def rank_and_epochs(table, seed, scheduler, trials):
    arm = Tunekit(table, seed, scheduler=scheduler)
    losses = search(lambda *_: arm, table, seed, trials * table.epochs, trials=trials)
    return table.rank(losses[-1]), sum(trial.epochs for trial in arm.record.trials.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=30)
    options = parser.parse_args()
    print_row("Table", *SCHEDULERS)
    print_row(*["---"] * (len(SCHEDULERS) + 1))
    for table in map(Table.read, options.tables):
        means = [
            np.mean([rank_and_epochs(table, seed, scheduler, options.trials) for seed in range(options.seeds)], axis=0)
            for scheduler in SCHEDULERS
        ]
        print_row(table.name, *(f"{rank:.1%}; {epochs:.0f} epochs" for rank, epochs in means))


if __name__ == "__main__":
    main()
