"""A line fit that goes wrong in one chosen way."""

import threading
import time

import torch


def train(config, trial):
    fault = config["fault"]
    inputs = torch.linspace(-1, 1, 64).unsqueeze(1)
    targets = 3 * inputs + 1
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e6 if fault == "diverge" else 0.3)
    hoard = []

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        time.sleep(0.1)
        return loss

    for epoch in trial.epochs(model=model, optimizer=optimizer):
        is_unlucky = epoch == 4 and trial.attempt == 1
        if fault == "hang" and is_unlucky:
            wait_for_a_batch_that_never_comes()
        while fault == "stale" and is_unlucky:
            step()
        if fault == "leak":
            hoard.append(torch.ones(10_000_000))
        trial.report(loss=step())


def wait_for_a_batch_that_never_comes():
    threading.Event().wait()
