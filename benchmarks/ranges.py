"""How often the advice to widen a range is right, on functions whose optimum is known.

Each search is the real default sampler and scheduler. Its first hyperparameter has its optimum either inside the range,
where advice to widen any range is wrong, or beyond one bound, where that advice is due.
"""

import argparse
import itertools
import math

import numpy as np
from importances import search

from tunekit.analysis.bounds import bounds_to_move

EPOCHS = 6
SHAPES = {
    "A bowl": lambda distance: 4 * distance**2,
    "A V": lambda distance: 2 * abs(distance),
    "Slow below, a cliff above": lambda distance: min(math.expm1(6 * distance) - 6 * distance, 12) / 3,
    "A well in a plateau": lambda distance: 1 - math.exp(-6 * distance**2),
}
INSIDE = (0.13, 0.3, 0.5, 0.7, 0.87)
BEYOND = (-0.3, -0.15, 1.15, 1.3)
BUDGETS = ({"trials": 10}, {"trials": 20}, {"trials": None, "trainings": 15})
OTHERS = (0, 1, 3)
NOISES = (0.005, 0.03)


def search_of(shape, optimum, random):
    """The other hyperparameters matter less and less, and have their optima inside their ranges."""
    others = random.uniform(0.25, 0.75, random.choice(OTHERS))
    noise = random.choice(NOISES)

    def curve(config):
        loss = shape(config["x"] - optimum) + random.normal(0, noise)
        loss += sum((config[f"y{n}"] - best) ** 2 / (n + 1) for n, best in enumerate(others))
        return [loss + 0.3 / epoch for epoch in range(1, EPOCHS + 1)]

    space = {name: {"uniform": [0, 1]} for name in ["x", *(f"y{n}" for n in range(len(others)))]}
    budget = BUDGETS[random.integers(len(BUDGETS))]
    return search(curve, int(random.integers(10**6)), epochs=EPOCHS, space=space, **budget)


def searches(shape, optima, count, random):
    for optimum in itertools.islice(itertools.cycle(optima), count):
        yield optimum, search_of(shape, optimum, random)


def is_right(optimum, record):
    due = [] if 0 < optimum < 1 else [("x", "lower" if optimum < 0 else "upper")]
    return [(bound.axis.name, bound.side) for bound in bounds_to_move(record)] == due


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=100, help="for each cell")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    print("| Function | Optimum inside: no advice | Optimum beyond: that advice |\n|---|---|---|")
    totals = []
    for name, shape in SHAPES.items():
        cells = [searches(shape, optima, options.searches, random) for optima in (INSIDE, BEYOND)]
        totals.append([np.mean([is_right(*each) for each in cell]) for cell in cells])
        print(f"| {name} | {totals[-1][0]:.0%} | {totals[-1][1]:.0%} |", flush=True)
    print("| All | {:.0%} | {:.0%} |".format(*np.mean(totals, axis=0)))


if __name__ == "__main__":
    main()
