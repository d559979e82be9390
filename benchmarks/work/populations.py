"""Two problems whose best learning rate changes, and Ray's PBT on them: `python populations.py PROBLEM SEEDS`."""

import functools
import json
import sys
import time
from pathlib import Path

import numpy as np

POPULATION, EPOCHS, INTERVAL, RATES = 8, 24, 4, (1e-3, 1.0)


def quadratic(state, lr):
    """The expected loss of ten steps of SGD on a noisy quadratic. The best rate is loss / (loss + 1) at each step."""
    for _ in range(10):
        state["loss"] = (1 - lr) ** 2 * state.get("loss", 100.0) + lr**2
    return state["loss"]


@functools.cache
def _digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return images[order] / 16, labels[order]


def digits(state, lr):
    """An epoch of a network with 32 hidden units, on 1,200 of scikit-learn's digits. Returns the loss on the others."""
    (images, labels), state["epoch"] = _digits(), state.get("epoch", 0) + 1
    random = np.random.default_rng(state["epoch"])
    first = np.array(state.get("first") or random.normal(0, 0.2, (64, 32)))
    second = np.array(state.get("second") or np.zeros((32, 10)))

    def forward(rows):
        hidden = np.tanh(images[rows] @ first)
        odds = np.exp((scores := hidden @ second) - scores.max(axis=1, keepdims=True))
        return hidden, odds / odds.sum(axis=1, keepdims=True)

    for rows in random.permutation(1200).reshape(-1, 8):
        hidden, chances = forward(rows)
        error = (chances - np.eye(10)[labels[rows]]) / 8
        first -= lr * (images[rows].T @ (error @ second.T * (1 - hidden**2)) + 1e-3 * first)
        second -= lr * (hidden.T @ error + 1e-3 * second)
    state |= {"first": first.tolist(), "second": second.tolist()}
    rows = np.arange(1200, len(labels))
    return float(-np.log(forward(rows)[1][np.arange(len(rows)), labels[rows]]).mean())


def train(config, trial):
    state = {}
    for _ in trial.epochs(state=state):
        trial.report(loss=globals()[config["problem"]](state, config["lr"]))


def first_rates(seed):
    return np.exp(np.random.default_rng(seed).uniform(*np.log(RATES), POPULATION)).tolist()


def rays(problem, seed):
    """At its quickest: a class with reused actors. They pause together, as the machine is too small for all."""
    import random

    from ray import tune

    epoch = globals()[problem]

    class Member(tune.Trainable):
        def setup(self, config):
            self.state = {}

        def step(self):
            return {"loss": epoch(self.state, self.config["lr"])}

        def save_checkpoint(self, folder):
            return {"state": self.state}

        def load_checkpoint(self, saved):
            self.state = saved["state"]

        def reset_config(self, config):
            self.config, self.state = config, {}
            return True

    random.seed(seed)
    np.random.seed(seed)
    mutations = {"lr": tune.loguniform(*RATES)}
    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=INTERVAL, hyperparam_mutations=mutations, synch=True
    )
    tuner = tune.Tuner(
        Member,
        param_space={"lr": tune.grid_search(first_rates(seed))},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").resolve()), stop={"training_iteration": EPOCHS}, verbose=0
        ),
    )
    start, results = time.monotonic(), tuner.fit()
    assert not results.errors
    return results.get_best_result().metrics["loss"], time.monotonic() - start


if __name__ == "__main__":
    import populations  # By its name, so that Ray's workers can import it.
    import ray

    ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
    Path("results").write_text(json.dumps([populations.rays(sys.argv[1], seed) for seed in range(int(sys.argv[2]))]))
