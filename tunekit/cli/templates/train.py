"""A small network that tells two spirals apart. Put your own data and model in their place."""

import torch
from torch import nn


def make_data(size, seed):
    generator = torch.Generator().manual_seed(seed)  # Its own, so that every trial gets the same data.
    labels = torch.arange(size) % 2
    radius = torch.rand(size, generator=generator)
    angle = 6 * radius + torch.pi * labels
    points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points + 0.1 * torch.randn(size, 2, generator=generator), labels


def make_model(config):
    layers, width = [], 2
    for _ in range(config["layers"]):
        layers += [nn.Linear(width, config["hidden"]), nn.ReLU()]
        width = config["hidden"]
    return nn.Sequential(*layers, nn.Linear(width, 2))


def train(config, trial):
    points, labels = (tensor.to(trial.device) for tensor in make_data(1000, seed=0))
    val_points, val_labels = (tensor.to(trial.device) for tensor in make_data(500, seed=1))
    model = make_model(config).to(trial.device)
    if config["optimizer"] == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])

    # What is named here is saved with each epoch, and restored when the trial is retried or resumed.
    for _ in trial.epochs(model=model, optimizer=optimizer):
        model.train()
        for batch in torch.randperm(len(labels)).split(config["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            logits = model(val_points)
        # One report for each epoch, with the experiment's `metric` among its names.
        trial.report(
            val_loss=nn.functional.cross_entropy(logits, val_labels),
            val_accuracy=(logits.argmax(dim=1) == val_labels).float().mean(),
        )
