from collections import Counter
from pathlib import Path
from statistics import median

import pytest

from tunekit.sampling.sampler import Sampler
from tunekit.spec.events import Reported, TrialEnded
from tunekit.spec.validation import build_experiment
from tunekit.store.records import TrialRecord

MIXED = {
    "x": {"uniform": [0, 1]},
    "optimizer": {"grid": ["sgd", "adamw"]},
    "momentum": {"uniform": [0.5, 0.99], "step": 0.01, "when": {"optimizer": "sgd"}},
    "model": {"layers": {"logint": [1, 4]}, "shape": {"choice": [[1, 2], [3]], "weights": [1, 3]}, "bias": True},
    "noise": {"normal": [0, 1]},
}


def experiment(space, **settings):
    basics = {"name": "n", "trainable": "m:f", "metric": "loss", "mode": "min", "epochs": 1, "trials": 999}
    return build_experiment(basics | {"space": space} | settings, Path())


def run(experiment, count, earlier=(), cause=lambda config: None):
    sampler, trials = Sampler(experiment), list(earlier)
    for trial in trials:
        sampler.add(trial.id, trial.draws)
        sampler.tell(trial)
    while len(trials) < count and (draws := sampler.ask(len(trials))) is not None:
        trial = TrialRecord(len(trials), experiment.objective, experiment.search_space.config(draws), draws)
        trial.apply(Reported(trial.id, 1, 1, {"loss": trial.config.get("x", 0)}))
        trial.apply(TrialEnded(trial.id, "failed" if cause(trial.config) else "completed", cause(trial.config)))
        sampler.tell(trial)
        trials.append(trial)
    return trials


def test_grids_conditions_and_starts_work_together():
    configs = [trial.config for trial in run(experiment(MIXED, start_with=[{"x": 0.5, "model": {"layers": 4}}]), 20)]

    assert (configs[0]["x"], configs[0]["model"]["layers"]) == (0.5, 4)
    assert Counter(config["optimizer"] for config in configs) == {"sgd": 10, "adamw": 10}
    assert all(("momentum" in config) == (config["optimizer"] == "sgd") for config in configs)
    assert all(len(str(config.get("momentum", 0))) <= 4 and config["model"]["bias"] for config in configs)


def test_a_rebuilt_sampler_goes_on_as_the_first_would_have():
    straight = run(experiment(MIXED), 18)

    assert [trial.draws for trial in run(experiment(MIXED), 18, straight[:13])] == [trial.draws for trial in straight]
    assert run(experiment(MIXED, seed=1), 1)[0].draws != straight[0].draws


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_finite_space_is_used_up_without_a_repeat(sampler):
    trials = run(experiment({"a": {"int": [1, 4]}, "b": {"choice": [True, "x", None, 2.0]}}, sampler=sampler), 99)

    assert len(trials) == len({str(trial.config) for trial in trials}) == 16


def late_values(**how):
    return [trial.config["x"] for trial in run(experiment({"x": {"uniform": [0, 1]}}), 60, **how)[30:]]


def test_the_sampler_learns_from_scores():
    assert median(late_values()) < 0.25


def test_the_sampler_learns_from_divergence_but_not_from_crashes():
    def failures(cause):
        return sum(x < 0.5 for x in late_values(cause=lambda config: cause if config["x"] < 0.5 else None))

    assert failures("diverged") < failures("crashed") / 2
