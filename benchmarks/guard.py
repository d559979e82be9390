"""What the guard adds to a training step of the examples, as a share of that step.

Guarded and bare steps take turns on one model and one batch, in random order, and are timed by the thread's
CPU time. So a busy machine slows both alike. The batches are loaded beforehand, which counts against the guard.
"""

import argparse
import random
import runpy
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import DataLoader

from tunekit.training.pytorch.guard import Guard

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
WARM_UP = 20


def forecast(hidden, window, batch_size):
    example = runpy.run_path(EXPERIMENTS / "forecast" / "train.py")
    training = example["split_by_time"](example["load_series"](), window)[0]
    model = example["Forecaster"](hidden)
    return model, partial(example["absolute_error"], model), DataLoader(training, batch_size, shuffle=True), ()


def transformer(**config):
    example = runpy.run_path(EXPERIMENTS / "transformer" / "train.py")
    user = example["Digits"](config | {"dropout": 0.1, "accumulate": 1}, trial=None)
    user.setup()
    model = user.make_model()
    return model, partial(user.loss, model), user.train_data(), user.required_keys


# The two ends of each example's search space.
WORKLOADS = {
    "forecast, smallest": partial(forecast, hidden=32, window=24, batch_size=64),
    "forecast, largest": partial(forecast, hidden=64, window=48, batch_size=128),
    "transformer, smallest": partial(transformer, width=32, layers=1),
    "transformer, largest": partial(transformer, width=64, layers=3),
}


def measure(model, loss_of, loader, required_keys, pairs):
    """The median bare step, and the median of what the guard added within a pair, in seconds."""
    batches = list(loader)[:-1]  # The last is short.
    optimizers = {arm: torch.optim.AdamW(model.parameters()) for arm in ("bare", "guarded")}
    guard = Guard(None, model, [optimizers["guarded"]], scaler=None)  # Only a failure needs the trial.
    chosen = random.choices(batches, k=WARM_UP + pairs)
    feeds = {"bare": iter(chosen), "guarded": guard.batches(chosen, required_keys)}
    backward = {"bare": lambda batch: loss_of(batch).backward(), "guarded": partial(guard.backward, loss_of)}
    times = {arm: [] for arm in optimizers}
    for _ in chosen:
        for arm in random.sample(list(optimizers), 2):
            began = time.thread_time()
            backward[arm](next(feeds[arm]))
            optimizers[arm].step()
            optimizers[arm].zero_grad()
            times[arm].append(time.thread_time() - began)
    bare, guarded = times["bare"][WARM_UP:], times["guarded"][WARM_UP:]
    return median(bare), median(after - before for before, after in zip(bare, guarded, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=400)
    pairs = parser.parse_args().pairs
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Example | Bare step | The guard adds | Share |\n|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        step, added = measure(*workload(), pairs)
        print(f"| {name} | {step * 1e3:.1f} ms | {added * 1e3:.3f} ms | {added / step:.1%} |", flush=True)


if __name__ == "__main__":
    main()
