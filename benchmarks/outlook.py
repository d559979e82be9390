"""How often the outlook's 80% interval holds what doubling a search then gains, and how wide it is.

Its rival ignores the search's trials: it gives a fixed share of the winner's score, fitted to hold equally often.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from epochs_to_a_good_model import print_row
from replay import serial
from replay.table import Table

from tunekit.analysis.outlook import outlook_json

BUDGETS = [("trials", 15), ("trainings", 4)]
BUDGETS_ON_FINAL_SCORES = [("trials", 15), ("trials", 30)]


def doubled(table, seed, key, budget):
    """Return the expected gain, its upper bound, the score's size and the real gain, or `None` if it is too early."""

    def curve_of(row, trial):
        return table.curves[row]

    first = serial.search(table, seed, curve_of, **{key: budget})
    outlook, before = outlook_json(first.record), first.record.best
    if outlook is None:
        return None
    after = serial.search(table, seed, curve_of, first, **{key: 2 * budget}).record.best
    return outlook["gain"], outlook["interval"][1], abs(before.score), before.score - after.score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds, by_table = range(options.first_seed, options.first_seed + options.seeds), {}
    for table in map(Table.read, options.tables):
        budgets = BUDGETS if table.epochs > 1 else BUDGETS_ON_FINAL_SCORES
        found = (doubled(table, seed, *budget) for seed in seeds for budget in budgets)
        by_table[table.name] = np.array(list(filter(None, found))).T

    _, all_bounds, all_sizes, all_gains = np.concatenate(list(by_table.values()), axis=1)
    held = np.mean(all_gains <= all_bounds)
    rivals_share = np.quantile(all_gains / all_sizes, held)
    print_row("Table", "It holds", "Its width over the rival's", "Real over expected gain")
    print_row(*["---"] * 4)
    ratios = []
    for name, (expected, bounds, sizes, gains) in by_table.items():
        ratios.append([bounds.mean() / (rivals_share * sizes.mean()), gains.mean() / expected.mean()])
        print_row(name, f"{np.mean(gains <= bounds):.0%}", *(f"{ratio:.2f}" for ratio in ratios[-1]))
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print_row(f"All {len(all_gains)} searches", f"{held:.0%}", *means)


if __name__ == "__main__":
    main()
