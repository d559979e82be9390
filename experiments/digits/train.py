"""A small network on scikit-learn's handwritten digits."""

from copy import deepcopy

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def load_splits():
    """60% to train on, 20% to choose by, and 20% that no choice ever sees."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train, rest = train_test_split(range(len(labels)), test_size=0.4, stratify=labels, random_state=0)
    validation, test = train_test_split(rest, test_size=0.5, stratify=labels[rest], random_state=0)
    return [(images[rows], labels[rows]) for rows in (train, validation, test)]


def make_model(config):
    layers, width = [], 64
    for _ in range(config["layers"]):
        layers += [nn.Linear(width, config["hidden"]), nn.ReLU(), nn.Dropout(config["dropout"])]
        width = config["hidden"]
    return nn.Sequential(*layers, nn.Linear(width, 10))


@torch.no_grad()
def evaluate(model, images, labels):
    logits = model.eval()(images)
    accuracy = (logits.argmax(1) == labels).sum().item() / len(labels)
    return nn.functional.cross_entropy(logits, labels).item(), accuracy


def train(config, trial):
    (images, labels), validation, test = load_splits()
    model = make_model(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"], weight_decay=config["weight_decay"])
    best = {"accuracy": 0.0, "weights": {}}

    for _ in trial.epochs(model=model, optimizer=optimizer, best=best):
        model.train()
        for batch in torch.randperm(len(labels)).split(config["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        val_loss, val_accuracy = evaluate(model, *validation)
        trial.report(val_loss=val_loss, val_accuracy=val_accuracy)
        if val_accuracy > best["accuracy"]:
            best.update(accuracy=val_accuracy, weights=deepcopy(model.state_dict()))

    # The test score is that of the epoch which the search would pick.
    model.load_state_dict(best["weights"])
    trial.report(test_accuracy=evaluate(model, *test)[1])
