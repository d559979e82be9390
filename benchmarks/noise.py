"""The winner's regret on real seeds, over that of 30 random configs, and how often a confirmation's interval holds.

Searches run one trial at a time on the real coordinator, under `score: last`, at the cost of 30 trainings. A winner is
judged on the half of the seeds that its search never saw.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from epochs_to_a_good_model import print_row
from replay import serial
from replay.table import SeededTable

from tunekit.analysis.defaults import defaults_json

TRAININGS = 30
REPEATS = (1, 5)
RANDOM_SEARCHES = 1000


def regret_of_random_search(table, search):
    seen, truth = table.split(search)
    rows = np.random.default_rng([search, 1]).choice(len(truth), TRAININGS, replace=False)
    return truth[rows[table.losses[rows, seen[0], -1].argmin()]] - truth.min()


def regret(table, search, repeats):
    seen, truth = table.split(search)

    def curve_of(row, trial):
        return table.losses[row, seen[trial.origin.repeat]].tolist()

    replayed = serial.search(table, search, curve_of, trainings=TRAININGS, score="last", repeats=repeats)
    return truth[replayed.winning_row] - truth.min()


def does_the_interval_hold(table, search):
    """Confirm a search with random defaults. Each seed is drawn from all of the table's, whose mean is the truth."""

    def curve_of(row, trial):
        return table.losses[row, trial.seed % table.seeds].tolist()

    point = np.random.default_rng(search).random(table.points.shape[1]).tolist()
    defaults = {f"x{column}": value for column, value in enumerate(point)}
    replayed = serial.search(table, search, curve_of, trials=15, score="last", defaults=defaults, confirm=True)
    verdict, truth = defaults_json(replayed.record), table.losses[:, :, -1].mean(axis=1)
    if verdict["interval"] is None:
        return np.nan  # The defaults have won.
    low, high = verdict["interval"]
    return low <= truth[replayed.rows[0]] - truth[replayed.winning_row] <= high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="*", default=sorted(Path(__file__).parent.glob("seeds/*.npz")))
    parser.add_argument("--searches", type=int, default=40, help="for each table and column")
    parser.add_argument("--first", type=int, default=0, help="the first search's seed")
    options = parser.parse_args()
    searches = range(options.first, options.first + options.searches)

    print_row("Table", *(f"`repeats: {repeats}`" for repeats in REPEATS), "The interval holds")
    print_row(*["---"] * (len(REPEATS) + 2))
    ratios, held = [], []
    for table in map(SeededTable, options.tables):
        rival = np.mean([regret_of_random_search(table, search) for search in range(RANDOM_SEARCHES)])
        ratios.append([np.mean([regret(table, search, repeats) for search in searches]) / rival for repeats in REPEATS])
        held.append([does_the_interval_hold(table, search) for search in searches])
        print_row(table.name, *(f"{ratio:.2f}" for ratio in ratios[-1]), f"{np.nanmean(held[-1]):.0%}")
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print_row("Geometric mean, and all searches", *means, f"{np.nanmean(held):.0%}")


if __name__ == "__main__":
    main()
