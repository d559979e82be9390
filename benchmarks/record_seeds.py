"""Record the cart-pole example's curves on several seeds, as a table for `noise.py`."""

import argparse
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tunekit.experiment.reader import read_experiment
from tunekit.experiment.space.quantiles import draw_at

EXAMPLE = Path(__file__).parents[1] / "experiments" / "cartpole"


def curve(train, config, seed, steps):
    """The mean return in each tenth of the training."""
    returns = []
    random.seed(seed)
    trial = SimpleNamespace(
        steps=lambda **_: range(steps), report=lambda episode_return: returns.append(episode_return)
    )
    train(config, trial)
    return np.reshape(returns, (10, -1)).mean(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the file to write, whose name ends in `seeds.npz`")
    parser.add_argument("--configs", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=12)
    options = parser.parse_args()

    experiment, train = read_experiment(EXAMPLE / "exp.yaml"), runpy.run_path(str(EXAMPLE / "train.py"))["train"]
    params = experiment.search_space.params
    points = np.random.default_rng(0).random((options.configs, len(params)))
    configs = [{each.name: draw_at(each.domain, at) for each, at in zip(params, row, strict=True)} for row in points]
    returns = [[curve(train, config, seed, experiment.steps) for seed in range(options.seeds)] for config in configs]
    np.savez_compressed(options.table, points=points, returns=np.array(returns, np.float32))


if __name__ == "__main__":
    main()
