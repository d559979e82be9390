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
from replay import baselines, peers
from replay.baselines import REFERENCE
from replay.cache import Cache
from replay.simulation import search
from replay.table import Table
from replay.tunekit_arm import Tunekit

FULL_TRAININGS = 20
ROWS_PER_TRAINING = 10  # On a smaller table, a search would try every row.
OVERTIME = 2  # An arm that has not arrived after so many budgets is given up.
RESAMPLES = 1000

ARMS = (
    baselines.ARMS
    | peers.ARMS
    | {
        "tunekit, random": partial(search, partial(Tunekit, sampler="random")),
        "tunekit, ASHA": partial(search, partial(Tunekit, scheduler="asha")),
        "tunekit": partial(search, Tunekit),
    }
)


def budget_of(table):
    return round(min(FULL_TRAININGS, len(table.curves) / ROWS_PER_TRAINING) * table.full_training)


def replay_of(arm, table, cache):
    """A function of the seed and the epochs."""
    module = next((module for module in (baselines, peers) if cache and arm in module.ARMS), None)
    return partial(Cache(cache, table, module).replay, arm) if module else partial(ARMS[arm], table)


def ranks(replay, table, seeds, epochs):
    """By seed and epoch."""
    return table.rank(np.array([replay(seed, epochs) for seed in seeds]))


def measure(replay, table, seeds, reference, unfinished=0.004):
    """Its `speed_ups`. A longer replay begins as a shorter one does, so it is only made if more are `unfinished`."""
    for budgets in (0.3, 0.6, 1, OVERTIME):
        found = ranks(replay, table, seeds, round(budgets * reference.shape[1]))
        figures = speed_ups(found, reference, np.random.default_rng(0))
        if not np.isnan(figures[0]) and np.isnan(figures).mean() <= unfinished:
            break
    return figures


def speed_up(arm, reference):
    """Of two curves of mean rank. NaN if the arm never arrives."""
    goal = reference[-1] + 1e-12
    return (np.argmax(reference <= goal) + 1) / (np.argmax(arm <= goal) + 1) if arm[-1] <= goal else np.nan


def speed_ups(arm, reference, random):
    """The measured one, and then one for each resample of the seeds."""

    def means(curves):
        seeds = len(curves)
        return np.vstack([np.ones(seeds), random.multinomial(seeds, [1 / seeds] * seeds, RESAMPLES)]) @ curves / seeds

    return np.array(list(map(speed_up, means(arm), means(reference))))


def with_interval(figures):
    """Each row is a table's `speed_ups`. Where an arm never arrives, its figure is somewhere below `1 / OVERTIME`."""
    lower, upper = (np.nan_to_num(figures, nan=bound).prod(axis=0) ** (1 / len(figures)) for bound in (0, 1 / OVERTIME))
    if lower[0] < upper[0]:
        return f"under {upper[0]:.2f}"
    return f"{upper[0]:.2f} ({np.percentile(lower[1:], 5):.1f}-{np.percentile(upper[1:], 95):.1f})"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folders", type=Path, nargs="*", default=[Path(__file__).parent / "curves"], help="or tables")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0, help="to check a change on seeds it was not made on")
    parser.add_argument("--cache", type=Path, help="keep the replays of the arms that are not tunekit in this folder")
    return parser


def quieten():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for noisy in ("ray.tune.search.optuna", "syne_tune"):  # They warn of each NaN, and of their own defaults.
        logging.getLogger(noisy).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "All-NaN slice")  # From Ray's ASHA, at a rung where all have diverged.


def tables_and_references(options):
    """Yields each table with the seeds, and the reference's ranks on them."""
    quieten()
    paths = {given: [given] if given.is_file() else sorted(given.glob("*.npz")) for given in options.folders}
    if empty := [str(given) for given, found in paths.items() if not found]:
        raise SystemExit(f"no .npz table in {', '.join(empty)}; record one with record_curves.py")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for table in (Table.read(path) for found in paths.values() for path in found):
        yield table, seeds, ranks(replay_of(REFERENCE, table, options.cache), table, seeds, budget_of(table))


def main():
    parser = command_line(__doc__)
    others = [arm for arm in ARMS if arm != REFERENCE]
    parser.add_argument("--arms", nargs="+", choices=others, default=others, metavar="ARM", help="; ".join(others))
    options = parser.parse_args()
    figures = {arm: [] for arm in options.arms}
    print(f"Times fewer epochs than {REFERENCE}, with 90% intervals, over {options.seeds} seeds\n")
    print_row("Table", "Epochs", "Reference's rank", *figures)
    print_row(*["---"] * (len(figures) + 3))
    for table, seeds, reference in tables_and_references(options):
        for arm, found in figures.items():
            found.append(measure(replay_of(arm, table, options.cache), table, seeds, reference))
        cells = [with_interval(found[-1:]) for found in figures.values()]
        print_row(table.name, str(budget_of(table)), f"{reference[:, -1].mean():.1%}", *cells)
    print_row("Geometric mean", "", "", *map(with_interval, figures.values()))


if __name__ == "__main__":
    main()
