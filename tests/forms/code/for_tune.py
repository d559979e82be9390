"""Code as it was written for Ray Tune."""

import itertools
import json
import random
import tempfile
from pathlib import Path

from ray import tune
from visits import visit


def function(config, step=1):
    checkpoint = tune.get_checkpoint()
    state = json.loads(Path(checkpoint.path, "state").read_text()) if checkpoint else {"epoch": 0, "loss": 0}
    for epoch in itertools.count(state["epoch"] + 1):
        visit(config, epoch)
        state = {"epoch": epoch, "loss": state["loss"] - step * config.get("rate", 1)}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text(json.dumps(state))
            tune.report({"loss": state["loss"], "note": "text"}, checkpoint=tune.Checkpoint.from_directory(folder))


class Class(tune.Trainable):
    def setup(self, config, step=1):
        self.loss = 0.0
        self.size = step * config.get("rate", 1)

    def step(self):
        visit(self.config, self.iteration + 1, self.logdir)
        self.loss -= self.size * (1 + random.random())
        return {"loss": self.loss}

    def save_checkpoint(self, checkpoint_dir):
        return {"loss": self.loss}

    def load_checkpoint(self, checkpoint):
        self.loss = checkpoint["loss"]


with_parameters = tune.with_parameters(function, step=2)


class ClassBySteps(Class):
    def step(self):
        for step in range(4 * self.iteration + 1, 4 * self.iteration + 5):
            visit(self.config, step, self.logdir)
        self.loss -= random.random()
        return {"loss": self.loss, "step": step}
