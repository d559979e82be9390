"""Training that costs nothing, so that all that is measured is tunekit's."""

import time


def instant(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        trial.report(loss=(config["x"] - 0.3) ** 2 + config["y"] / epoch, accuracy=1 - 1 / epoch)


def never_pruned(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        trial.report(loss=-trial.id - epoch, accuracy=1 - 1 / epoch)


def waiting(config, trial):
    for _ in trial.epochs():
        with trial.allow("10m"):
            time.sleep(40)
        trial.report(loss=config["x"])


def heavy(config, trial):
    import psutil
    import torch

    model = torch.nn.Linear(12_500, 10_000, bias=False)
    for _ in trial.epochs(model=model):
        torch.nn.init.ones_(model.weight)  # A state that never changes is not saved.
        trial.report(loss=config["x"])
    trial.report(written=psutil.Process().io_counters().write_chars)
