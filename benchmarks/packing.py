"""Trials an hour on one GPU under `gpu: pack` and under fixed shares, for three convolutional networks.

Each search runs for the same time, and a part of a trial counts as that part. The second figure leaves out the first
half of the time, in which supervisors start and `pack` finds its number.
"""

import argparse

from stage import TUNEKIT, print_head, print_row, staged

from tunekit.model.events import Reported
from tunekit.store.journal import JournalReader

CODE = """
import torch
from torch import nn

def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

def train(config, trial):
    w = config["width"]
    layers = [block(3, w), block(w, w), nn.MaxPool2d(2), block(w, 2 * w), block(2 * w, 2 * w), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, block(2 * w, 4 * w), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * w, 2))
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=config["lr"])
    for _ in trial.epochs(model=model, optimizer=optimizer):
        for _ in range(config["steps"]):
            images = torch.randn(config["batch"], 3, 32, 32, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(images), (images[:, 0].mean((1, 2)) > 0).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        trial.report(loss=loss)
"""
EPOCHS = 20
NETWORKS = {
    "small": ({"width": 32, "batch": 128, "steps": 100}, [1, 0.25, 0.125, 0.0625]),
    "medium": ({"width": 64, "batch": 256, "steps": 100}, [1, 0.5, 0.25]),
    "large": ({"width": 256, "batch": 256, "steps": 25}, [1, 0.5]),
}


def trials_an_hour(network, share, seconds):
    experiment = {"trainable": "train.py:train", "metric": "loss", "mode": "min", "epochs": EPOCHS, "mlflow": False}
    experiment |= {"space": network | {"lr": {"loguniform": [1e-4, 1e-2]}}, "scheduler": "none"}
    with staged(experiment | {"time_budget": seconds, "resources": {"gpu": share}}) as stage:
        (stage.path / "train.py").write_text(CODE)
        stage.seconds(*TUNEKIT, "search", "exp.json")
        events = JournalReader(stage.folder.journal).read()
    ages = [event.time - events[0].time for event in events if isinstance(event, Reported)]
    return [
        3600 * sum(start < age <= seconds for age in ages) / EPOCHS / (seconds - start) for start in (0, seconds / 2)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(NETWORKS), choices=NETWORKS)
    parser.add_argument("--seconds", type=float, default=50, help="for each search")
    options = parser.parse_args()

    print_head("Trials an hour", "Network", "`gpu`", "In all", "In the second half")
    for name in options.networks:
        network, shares = NETWORKS[name]
        for share in ["pack", *shares]:
            print_row(name, share, *(f"{rate:.0f}" for rate in trials_an_hour(network, share, options.seconds)))


if __name__ == "__main__":
    main()
