"""Training with a model of 1 GB, which notes how long it stands still after each epoch."""

import os
import tempfile
import time
from pathlib import Path

import torch


def make_model():
    return torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(15)])


def train(config, trial):
    model, ended = make_model(), None
    for epoch in trial.epochs(model=model):
        if ended:
            with Path(os.environ["FIRST_REPORTS"]).with_name("waits").open("a") as file:
                print(time.monotonic() - ended, file=file)
        time.sleep(6)
        model[0].bias.data += 1
        ended = time.monotonic()
        trial.report(loss=1 / epoch)


def seconds_of_a_plain_save():
    model = make_model()
    with tempfile.TemporaryFile() as file:
        began = time.monotonic()
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())
        return time.monotonic() - began
