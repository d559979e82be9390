"""Training that reads its data at the top of the file."""

import time

time.sleep(4)
EPOCH_SECONDS = 0.5


def train(config, trial):
    for _ in trial.epochs():
        time.sleep(EPOCH_SECONDS)
        trial.report(loss=(config["x"] - 0.3) ** 2)
