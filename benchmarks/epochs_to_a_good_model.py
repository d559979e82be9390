"""How many times fewer epochs each search needs to get as far as Ray's `OptunaSearch` with ASHA gets in its budget.

Searches are replayed over tables of learning curves. After each epoch, a search's rank is the share of the table's
rows that are better than its best so far. An arm has arrived when its mean rank over the seeds is the reference's last.
"""

import argparse
import logging
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from replay import baselines
from replay.baselines import REFERENCE
from replay.cache import Cache
from replay.simulation import search
from replay.table import Table
from replay.tunekit_arm import Tunekit

FULL_TRAININGS = 20
ROWS_PER_TRAINING = 10  # On a smaller table, a search would try every row.
OVERTIME = 2  # An arm that has not arrived after so many budgets is given up.
RESAMPLES = 1000

ARMS = baselines.ARMS | {
    "tunekit, random": partial(search, partial(Tunekit, sampler="random")),
    "tunekit, plain ASHA": partial(search, partial(Tunekit, scheduler={"type": "asha", "look_back": False})),
    "tunekit": partial(search, Tunekit),
}


def budget_of(table):
    return round(min(FULL_TRAININGS, len(table.curves) / ROWS_PER_TRAINING) * table.full_training)


def ranks(arm, table, seeds, epochs, cache):
    """By seed and epoch."""
    is_kept = cache and arm in baselines.ARMS
    replay = partial(Cache(cache, table).replay, arm) if is_kept else partial(ARMS[arm], table)
    return table.rank(np.array([replay(seed, epochs) for seed in seeds]))


def speed_up(arm, reference):
    """Of two curves of mean rank. NaN if the arm never arrives."""
    goal = reference[-1] + 1e-12
    return (np.argmax(reference <= goal) + 1) / (np.argmax(arm <= goal) + 1) if arm[-1] <= goal else np.nan


def speed_ups(arm, reference, random):
    """The measured one, and then one for each resample of the seeds."""
    seeds = len(reference)
    weights = [np.vstack([np.ones(seeds), random.multinomial(seeds, [1 / seeds] * seeds, RESAMPLES)]) for _ in range(2)]
    return np.array(list(map(speed_up, weights[0] @ arm / seeds, weights[1] @ reference / seeds)))


def with_interval(figures):
    """Each row is a table's `speed_ups`. Where an arm never arrives, its figure is somewhere below `1 / OVERTIME`."""
    lower, upper = (np.nan_to_num(figures, nan=bound).prod(axis=0) ** (1 / len(figures)) for bound in (0, 1 / OVERTIME))
    if lower[0] < upper[0]:
        return f"under {upper[0]:.2f}"
    return f"{upper[0]:.2f} ({np.percentile(lower[1:], 5):.1f}-{np.percentile(upper[1:], 95):.1f})"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*", default=[Path(__file__).parent / "curves"])
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0, help="to check a change on seeds it was not made on")
    parser.add_argument("--cache", type=Path, help="keep the replays of the arms that are not tunekit in this folder")
    options = parser.parse_args()
    if empty := [str(folder) for folder in options.folders if not any(folder.glob("*.npz"))]:
        parser.error(f"no .npz table in {', '.join(empty)}; record one with record_curves.py")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("ray.tune.search.optuna").setLevel(logging.ERROR)  # It warns of each NaN.
    warnings.filterwarnings("ignore", "All-NaN slice")  # From Ray's ASHA, at a rung where all have diverged.

    seeds = range(options.first_seed, options.first_seed + options.seeds)
    others = [arm for arm in ARMS if arm != REFERENCE]
    figures = {arm: [] for arm in others}
    print(f"Times fewer epochs than {REFERENCE}, with 90% intervals, over seeds {seeds[0]} to {seeds[-1]}\n")
    print_row("Table", "Epochs", "Reference's rank", *others)
    print_row(*["---"] * (len(others) + 3))
    for table in (Table.read(path) for folder in options.folders for path in sorted(folder.glob("*.npz"))):
        budget = budget_of(table)
        reference = ranks(REFERENCE, table, seeds, budget, options.cache)
        for arm in others:
            found = ranks(arm, table, seeds, OVERTIME * budget, options.cache)
            figures[arm].append(speed_ups(found, reference, np.random.default_rng(len(figures[arm]))))
        cells = [with_interval(figures[arm][-1:]) for arm in others]
        print_row(table.name, str(budget), f"{reference[:, -1].mean():.1%}", *cells)
    print_row("Geometric mean", "", "", *(with_interval(figures[arm]) for arm in others))


if __name__ == "__main__":
    main()
