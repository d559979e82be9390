"""Choose the weights of `scheduler: auto` without one family of tables, and measure the choice on that family.

A table's family is the first word of its name, except that those trained on ImageNet are one. The figures are those of
`epochs_to_a_good_model.py`.
"""

from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np
from epochs_to_a_good_model import OVERTIME, command_line, measure, print_row, tables_and_references
from replay.simulation import search
from replay.tunekit_arm import Tunekit

from tunekit.scheduling.auto import Weights

DEFAULT = Weights()
CANDIDATES = {
    "default": DEFAULT,
    "twice the share": replace(DEFAULT, base=DEFAULT.base + 0.7),
    "no neighbours": replace(DEFAULT, neighbours=0),
}


def family_of(name):
    return "imagenet" if "imagenet" in name else name.split("_")[0]


def main():
    figures = {}
    print_row("Table", *CANDIDATES)
    print_row(*["---"] * (len(CANDIDATES) + 1))
    for table, seeds, reference in tables_and_references(command_line(__doc__).parse_args()):
        replays = (partial(search, partial(Tunekit, weights=weights), table) for weights in CANDIDATES.values())
        row = figures[table.name] = [measure(replay, table, seeds, reference, unfinished=1)[0] for replay in replays]
        print_row(table.name, *(f"under {1 / OVERTIME}" if np.isnan(figure) else f"{figure:.2f}" for figure in row))
    figures = {name: np.nan_to_num(row, nan=1 / OVERTIME) for name, row in figures.items()}
    print_row("Geometric mean", *(f"{geometric_mean(column):.2f}" for column in zip(*figures.values(), strict=True)))
    if len(set(map(family_of, figures))) < 2:
        raise SystemExit("no family can be left out; give tables of two or more")

    held_out = []
    print("\n| Table | Chosen without its family | Figure |\n|---|---|---|")
    for name, row in figures.items():
        others = [found for other, found in figures.items() if family_of(other) != family_of(name)]
        chosen = np.log(others).sum(axis=0).argmax()
        held_out.append(row[chosen])
        print_row(name, list(CANDIDATES)[chosen], f"{row[chosen]:.2f}")
    print_row("Geometric mean", "", f"{geometric_mean(held_out):.2f}")


if __name__ == "__main__":
    main()
