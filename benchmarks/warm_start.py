"""What `warm_start` and `around` save, on tables of the same configs on several data sets, such as LCBench's.

Each table is warm-started from one search of each of the others. Its guess is the best config of one of those searches.
"""

import argparse
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from epochs_to_a_good_model import OVERTIME, budget_of, print_row, ranks, replay_of, speed_ups, with_interval
from replay.baselines import REFERENCE
from replay.simulation import search
from replay.table import Table
from replay.tunekit_arm import Tunekit


def searched(table, seed):
    arm = Tunekit(table, seed)
    search(lambda *_: arm, table, seed, budget_of(table))
    return arm.record


def shuffled(table, seed):
    return replace(
        table, curves=[table.curves[row] for row in np.random.default_rng(seed).permutation(len(table.curves))]
    )


def around(config):
    return {name: {"uniform": [0, 1], "around": float(value)} for name, value in config.items()}


def arms(table, sources, misleading, seed):
    worst = table.points[np.argsort([-np.nanmin([*curve, np.inf]) for curve in table.curves])[seed]]
    return {
        "cold": {},
        "warm": {"sources": sources},
        "warm, shuffled": {"sources": misleading},
        "a guess": {"space": around(sources[seed % len(sources)].standing.ranking[0].config)},
        "a poor guess": {"space": around(dict(zip(table.names, worst, strict=True)))},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=12)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("ray.tune.search.optuna").setLevel(logging.ERROR)
    tables, seeds = list(map(Table.read, options.tables)), range(options.seeds)
    true = {table.name: [searched(table, 1000 + seed) for seed in seeds] for table in tables}
    false = {table.name: [searched(shuffled(table, seed), 2000 + seed) for seed in seeds] for table in tables}
    figures = {}
    for table in tables:
        reference, found = ranks(replay_of(REFERENCE, table, None), table, seeds, budget_of(table)), {}
        for seed in seeds:
            sources = [[each[other.name][seed] for other in tables if other is not table] for each in (true, false)]
            for arm, settings in arms(table, *sources, seed).items():
                losses = search(partial(Tunekit, **settings), table, seed, OVERTIME * budget_of(table))
                found.setdefault(arm, []).append(table.rank(losses))
        if not figures:
            print_row("Table", *found)
            print_row(*["---"] * (len(found) + 1))
        for arm, curves in found.items():
            figures.setdefault(arm, []).append(speed_ups(np.array(curves), reference, np.random.default_rng(0)))
        print_row(table.name, *(with_interval(each[-1:]) for each in figures.values()))
    print_row("Geometric mean", *map(with_interval, figures.values()))


if __name__ == "__main__":
    main()
