"""Draw a search, and keep its project's files as the user has last written them."""

import json
import math
import random
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

CODE = Path(__file__).with_name("code")
HABITS = ("baseline", "several reports", "large state")
BY_HAND = "from a run by hand"


class Form(NamedTuple):
    file: str
    weight: int
    keeps: str | None
    """Where the model is: in a `checkpoint`, or in the trial's `files`."""
    metrics: str | None = None
    """Where a program reports."""
    can_go_on: bool = False
    """Whether its checkpoints hold all its state."""


FORMS = {
    "loop": Form("loop.py", 11, "checkpoint", can_go_on=True),
    "plain variables": Form("plain_variables.py", 2, "checkpoint"),
    "own loop": Form("own_loop.py", 4, None),
    "torch": Form("with_torch.py", 1, "checkpoint", can_go_on=True),
    "objective": Form("objective.py", 2, None),
    "program with output": Form("program.py", 2, "files", "output"),
    "program with a file": Form("program.py", 1, "files", "file"),
    "program with W&B": Form("program.py", 1, "files", "wandb"),
}


class Case:
    def __init__(self, seed, home, form=None, mlflow=None, from_python=None, is_large=None):
        self.random = draw = random.Random(seed)
        self.root, self.outside = home / "project", home / "outside"
        self.folder = self.root / "runs" / "exp"
        self.form_name = form or draw.choices(list(FORMS), [each.weight for each in FORMS.values()])[0]
        self.form = FORMS[self.form_name]
        self.axis = draw.choice(["epochs", "epochs", "steps"])
        self.from_python = draw.random() < 0.3 if from_python is None else from_python
        self.versions = {"train.py": 0, "model.py": 0}
        self.resumes = draw.choice([None, None, "by itself", "when told"]) if self.form.metrics else None
        self.files = draw.choice(["{dir}", "out"])
        """Where a program keeps its model and its log."""
        self.has_a_population = self.form_name == "loop" and not form and draw.random() < 0.2
        self.xs = range(12) if draw.random() < 0.25 and not is_large else range(20, 32)
        self.is_large = draw.random() < 0.08 if is_large is None else is_large
        """Whether it has enough trials and epochs for the default sampler and scheduler to act."""
        self.hardware_faults = random.Random(f"hardware {seed}")
        self.runs_by_themselves = {}
        self.settings = self._settings(draw.random() < 0.04 if mlflow is None else mlflow)
        if not form:
            self.settings |= self._budget_and_defaults(random.Random(f"budget {seed}"))
        self.settings["import_once"] = seed % 4 == 0 and not self.form.metrics
        self.shares_a_gpu = seed % 5 == 1 and not form
        if self.shares_a_gpu:
            self.settings["resources"] = {"gpu": 0.5 if seed % 2 else "pack"}
        can_stop_early = self.form_name != "objective" and not self.has_a_population
        early_stoppers = draw.choice([0, 0, 4]) if can_stop_early else 0
        self.traits = {
            "shares_a_gpu": self.shares_a_gpu,
            "axis": self.axis,
            "mode": self.settings["mode"],
            "repeatable": draw.random() < 0.6 or self.form_name == "torch",
            "habits": [habit for habit in HABITS if draw.random() < 0.35],
            "counts": self._way_to_count(),
            "stops_at": {str(x): draw.randint(1, self.length + 1) for x in draw.sample(self.xs, early_stoppers)},
            "reads_length": draw.random() < 0.35,
            "resumes": self.resumes,
            "nan_from": {x: draw.randint(2, self.length + 2) for x in draw.sample(self.xs, draw.choice([0, 0, 2, 4]))},
        }
        for folder in (self.folder.parent, self.outside / "ledger", self.outside / "faults"):
            folder.mkdir(parents=True)
        (self.outside / "traits.json").write_text(json.dumps(self.traits))
        (self.root / "out").mkdir()
        (self.root / "out" / "latest.json").write_text(BY_HAND)
        self.write()

    @property
    def length(self):
        return self.settings[self.axis]

    @property
    def scheduler(self):
        scheduler = self.settings.get("scheduler", "auto")
        return scheduler if isinstance(scheduler, str) else scheduler["type"]

    def stops_at(self, x):
        """Return the position at which the code leaves its loop by itself, if it does."""
        return self.traits["stops_at"].get(str(x))

    def last_position(self, x, length):
        return min(length, self.stops_at(x) or length)

    @property
    def version(self):
        return sum(self.versions.values())

    @property
    def python_space(self):
        """With a tuple, which a file cannot hold."""
        is_wanted = self.from_python and self.form_name == "loop"
        return {"space": self.settings["space"] | {"betas": {"value": (0.9, 1)}}} if is_wanted else {}

    def configs(self, x):
        """Each config with this `x` that the space has, as the ledger writes it."""
        if self.form_name == "objective":
            others = [{"clip": clip} for clip in (math.inf, 99)]
        elif self.form.metrics:
            others = [{"clip": math.inf}]
        else:
            betas = {"betas": (0.9, 1)} if self.python_space else {}
            others = [{"clip": math.inf, "weights": weights, **betas} for weights in ({0: 1, 1: 10.0}, {})]
        return [as_in_the_ledger({"x": x, **other}) for other in others]

    def write(self):
        for name, source in ("train.py", self.form.file), ("model.py", "model.py"):
            (self.root / name).write_text(self.source(source, self.versions[name], self.outside))
        if self.form.metrics == "wandb":
            (self.root / "wandb.py").write_text((CODE / "wandb.py").read_text())
        YAML(typ="safe").dump(self.settings, self.root / "exp.yaml")

    def source(self, file, version, outside):
        blanks = {
            "VERSION = 0": f"VERSION = {version}",
            'OUTSIDE = ""': f"OUTSIDE = {str(outside)!r}",
            "LOWEST_X = 0": f"LOWEST_X = {self.xs[0]}",
            "trial.epochs(": f"trial.{self.axis}(",
        }
        text = (CODE / file).read_text()
        for blank, filled in blanks.items():
            text = text.replace(blank, filled)
        return text

    def _way_to_count(self):
        """Step 0 would be a baseline, and under `score: best` folds are refused."""
        ways = [None, "from 1"]
        if self.axis == "epochs":
            ways.append("from 0")
        if self.settings["score"] != "best":
            ways.append("in folds")
        return self.random.choice(ways)

    def _settings(self, mlflow):
        draw, is_objective = self.random, self.form_name == "objective"
        settings = {
            "metric": "loss",
            "mode": draw.choice(["min", "max"]),
            "score": "last" if is_objective else draw.choice(["best", "best", "best", "last", "mean", "recent"]),
            self.axis: draw.randint(2, 4),
            "trials": draw.randint(3, 5),
            "seed": draw.randrange(1000),
            "concurrency": draw.choice([1, 1, 2]),
            "sampler": draw.choice(["random", "auto", "tpe"]),
            "scheduler": draw.choice(["none", "auto", "median", {"type": "asha", "reduction": 2}]),
            "checkpoints": {"keep": draw.randint(1, 3)},
            "mlflow": mlflow,
        }
        if self.is_large:
            settings |= {self.axis: draw.randint(6, 8), "trials": draw.randint(11, 12), "concurrency": 1}
            if draw.random() < 0.6:
                del settings["sampler"], settings["scheduler"]
        if draw.random() < 0.06:
            settings["watchdog"] = {"hang": 2}
        if draw.random() < 0.1:
            settings["confirm"] = {"top": 2, "seeds": 2}
        if self.has_a_population:
            settings["scheduler"] = {"type": "pbt", "interval": draw.choice([1, 1, 2]), "mutate": ["x"]}
            settings.pop("confirm", None)
        elif draw.random() < 0.2:
            settings["repeats"] = draw.randint(2, 3)
        if settings["score"] == "best" and draw.random() < 0.15:
            settings["target"] = self.target(settings["mode"], 0.35)
        if is_objective:
            return settings | {"trainable": "train.py:train"}
        space = {"x": {"int": [self.xs[0], self.xs[-1]]}, "clip": math.inf}
        if not self.form.metrics:
            space["weights"] = {"choice": [{0: 1, 1: 10.0}, {}]}
            return settings | {"trainable": "train.py:train", "space": space}
        command = {"run": f"python train.py {{dir}} {self.files} {{seed}} {{{self.axis}}} {self.form.metrics}"}
        if self.form.metrics == "file":
            command["metrics"] = {"jsonl": f"{self.files}/metrics.jsonl"}
        if self.form.metrics == "wandb":
            command["metrics"] = "wandb"
        if self.resumes == "when told":
            command["resume"] = "--resume"
        return settings | {"command": command, "space": space}

    def _budget_and_defaults(self, draw):
        settings = {}
        if draw.random() < 0.25:
            settings["defaults"] = {"x": draw.choice([self.xs[3], self.xs[-1] + 5])}
            if self.form_name == "objective":
                settings["defaults"] = {"x": self.xs[3], "clip": 99}
            elif not self.form.metrics:
                settings["defaults"]["weights"] = {}
        if draw.random() < 0.25 and not self.has_a_population:
            settings["trainings"] = 2 * self.settings.get("repeats", 1) + draw.randint(0, 2)
        if draw.random() < 0.1 and not self.has_a_population:
            settings["plateau"] = draw.randint(2, 3)
        return settings

    @staticmethod
    def target(mode, loss):
        return loss if mode == "min" else 2 - loss


def as_in_the_ledger(config):
    return repr(dict(sorted(config.items())))
