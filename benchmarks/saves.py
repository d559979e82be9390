"""How long a training waits for its checkpoints, when each epoch is a new best and the disk is slow.

An epoch changes the weights and then sleeps, as a process does while its GPU works. The disk is slowed by a sleep after
each write.
"""

import argparse
import tempfile
import time
from pathlib import Path

import tunekit


def train(config, trial):
    import torch

    def save_slowly(state, file, save=torch.save):
        save(state, file)
        time.sleep(config["write"] * file.tell() / (config["megabytes"] * 1e6))

    torch.save = save_slowly
    layers = [torch.zeros(config["megabytes"] * 250_000 // 24) for _ in range(24)]
    model, clock = torch.nn.ParameterList(layers), {"ended": None}
    for epoch in trial.epochs(model=model, clock=clock):
        began = time.time()
        for layer in model:
            layer.data += 1
        time.sleep(max(began + config["epoch"] - time.time(), 0))
        waited, clock["ended"] = began - (clock["ended"] or began), time.time()
        trial.report(loss=1 / epoch, trained=clock["ended"] - began, waited=waited)


def measure(options, write):
    """Return the seconds that each epoch has trained, and those that it has waited after the one before."""
    space = {"megabytes": options.megabytes, "epoch": options.epoch, "write": write}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "metric": "loss",
            "mode": "min",
            "trials": 1,
            "mlflow": False,
            "output": str(Path(folder, "search")),
        }
        history = tunekit.search(train, space=space, epochs=options.epochs, quiet=True, **settings).history
    return list(history["trained"]), list(history["waited"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=240)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--epoch", type=float, default=4, help="seconds of an epoch")
    parser.add_argument("--writes", type=float, nargs="+", default=[7], help="seconds that the disk adds to a write")
    options = parser.parse_args()
    for write in options.writes:
        trained, waited = measure(options, write)
        # The first save has to get its memory, so it is listed but left out of the share.
        print(f"a write of {write:g} s: waits of", *(f"{each:.2f}" for each in waited[1:]), "s")
        print(f"  after the first, {sum(waited[2:]) / sum(trained[2:]):.1%} of the training")


if __name__ == "__main__":
    main()
