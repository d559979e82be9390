"""The strongest check: the same code, run by itself with no tunekit and no break, gives a trial's results."""

import builtins
import contextlib
import io
import json
import shutil
import sys
from math import inf
from types import SimpleNamespace
from typing import NamedTuple

from truth.case import BY_HAND
from truth.ledger import read_attempt

_SUMMARY = ("turns", "best")


class Outcome(NamedTuple):
    turns: list[dict]
    summary: dict[str, float]
    files: dict[str, str]


def check_against_runs_by_themselves(truth, result):
    """A training that mixes configs or versions of the code cannot be run by itself."""
    for trial in truth.trials.values() if truth.case.traits["repeatable"] else ():
        origins = {(turn["config"], turn["version"]) for turn in trial.heard or []}
        if trial.status in ("completed", "pruned") and len(origins) == 1 and origins == _origins_of_all_turns(trial):
            _check(truth.case, trial, result.trial(trial.id))


def _origins_of_all_turns(trial):
    return {(turn["config"], turn["version"]) for turn in trial.training}


def _check(case, trial, shown):
    wanted = run_by_itself(case, trial.heard[0], trial.length)
    scores = {turn["position"]: turn["value"] for turn in wanted.turns}
    heard = {turn["position"]: turn["value"] for turn in trial.heard}
    assert heard.items() <= scores.items(), f"by itself it scores {scores}: {trial} has {heard}"
    has_run_to_its_end = trial.attempts and trial.attempts[-1].has_ended and max(heard) == max(scores)
    if trial.status == "completed" and has_run_to_its_end:
        summary = {name: value for name, value in shown.summary.items() if name in _SUMMARY}
        assert summary == wanted.summary, f"by itself it has another summary: {trial}"
        assert _files_in(shown.workdir / "out") == wanted.files, f"by itself it leaves other files: {trial}"


def _files_in(folder):
    return {name: (folder / name).read_text() for name in ("latest.json", "final.json")}


def run_by_itself(case, origin, length):
    """`origin` is a turn of the ledger, which names the config, the seed and the version of the code."""
    key = origin["config"], origin["seed"], origin["version"], length
    if key not in case.runs_by_themselves:
        home = case.outside / "by itself"
        for folder in ("ledger", "faults", "out", "runs/exp/trials/0"):
            (home / folder).mkdir(parents=True)
        (home / "traits.json").write_text(json.dumps(case.traits))
        (home / "out" / "latest.json").write_text(BY_HAND)
        trial = _StandIn(eval(origin["config"], {"inf": inf}), origin["seed"], length, home / "runs/exp/trials/0")
        with contextlib.chdir(home), contextlib.redirect_stdout(io.StringIO()):
            _run(case, trial, origin["version"], home)
        turns = read_attempt(home / "ledger" / "exp.0.1").turns
        files = _files_in(home / "out") if (home / "out" / "final.json").exists() else {}
        case.runs_by_themselves[key] = Outcome(turns, trial.summary, files)
        shutil.rmtree(home)
    return case.runs_by_themselves[key]


def _run(case, trial, version, home):
    flags = [f"--{name}={value}" for name, value in trial.config.items()]
    arguments = ["train.py", str(trial.dir), "out", trial.seed, trial.length, "output", *flags]
    stand_ins = {
        "sys": SimpleNamespace(argv=arguments, exit=sys.exit),
        "tunekit": SimpleNamespace(current_trial=lambda: trial),
    }

    def import_module(name, *details):
        return stand_ins.get(name) or builtins.__import__(name, *details)

    def execute(source):
        names = {"__builtins__": vars(builtins) | {"__import__": import_module}, "__name__": "train"}
        with contextlib.suppress(SystemExit):
            exec(source, names)
        return SimpleNamespace(**names)

    stand_ins["model"] = execute(case.source("model.py", 0, home))
    code = execute(case.source(case.form.file, version, home))
    if case.form_name == "torch":
        code.torch.manual_seed(trial.seed)
    if case.form_name == "objective":
        code.train(trial)
    elif not case.form.metrics:
        code.train(trial.config, trial)


class _StandIn:
    """Stands in for tunekit's trial and for Optuna's."""

    def __init__(self, config, seed, length, folder):
        self.config, self.seed, self.length, self.dir = config, seed, length, folder
        self.summary = {}

    def epochs(self, **objects):
        return range(1, self.length + 1)

    steps = epochs

    def report(self, *value_and_step, **metrics):
        self.summary |= {name: value for name, value in metrics.items() if name in _SUMMARY}

    def suggest_int(self, name, *bounds):
        return self.config[name]

    suggest_categorical = suggest_int

    def set_user_attr(self, name, value):
        pass

    def should_prune(self):
        return False
