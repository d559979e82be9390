"""Training whose own cost is known: each epoch sleeps, reports two metrics and is saved."""

import os
import time
from pathlib import Path

import torch

EPOCH_SECONDS = 0.05


def train(config, trial):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    for epoch in trial.epochs(model=model, optimizer=optimizer):
        time.sleep(EPOCH_SECONDS)
        trial.report(loss=(config["x"] - 0.3) ** 2 + 1 / epoch, accuracy=1 - 1 / epoch)
        if epoch == 1:
            with Path(os.environ["FIRST_REPORTS"]).open("a") as file:
                print(time.time(), file=file)
