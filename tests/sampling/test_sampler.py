from collections import Counter
from statistics import median

import pytest

from support.serial import experiment, run
from tunekit.sampling.sampler import Sampler

MODELS = ["auto", "tpe", "cmaes"]
NAMES = [*MODELS, "qmc", "random"]
LINE = {"x": {"uniform": [0, 1]}}
MIXED = {
    "x": {"uniform": [0, 1]},
    "optimizer": {"grid": ["sgd", "adamw"]},
    "momentum": {"uniform": [0.5, 0.99], "step": 0.01, "when": {"optimizer": "sgd"}},
    "model": {"layers": {"logint": [1, 4]}, "shape": {"choice": [[1, 2], [3]], "weights": [1, 3]}, "bias": True},
    "noise": {"normal": [0, 1]},
}


@pytest.mark.parametrize("sampler", NAMES)
def test_grids_conditions_and_starts_work_together(sampler):
    search = experiment(MIXED, sampler=sampler, start_with=[{"x": 0.5, "model": {"layers": 4}}])
    configs = [trial.config for trial in run(search, 20)]

    assert (configs[0]["x"], configs[0]["model"]["layers"]) == (0.5, 4)
    assert Counter(config["optimizer"] for config in configs) == {"sgd": 10, "adamw": 10}
    assert all(("momentum" in config) == (config["optimizer"] == "sgd") for config in configs)
    assert all(len(str(config.get("momentum", 0))) <= 4 and config["model"]["bias"] for config in configs)


@pytest.mark.parametrize("sampler", NAMES)
def test_a_resumed_search_chooses_and_prunes_as_the_first_would_have(sampler):
    def search(seed=0):
        return experiment(MIXED, sampler=sampler, epochs=9, seed=seed)

    straight = run(search(), 30)
    resumed = run(search(), 30, straight[:21])

    assert [(trial.draws, trial.epochs) for trial in resumed] == [(trial.draws, trial.epochs) for trial in straight]
    assert {trial.status for trial in straight} == {"completed", "pruned"}
    assert run(search(seed=1), 1)[0].draws != straight[0].draws


def test_a_resume_is_exact_after_the_model_has_begun_to_forget():
    straight = run(experiment(LINE), 120)

    assert [trial.draws for trial in run(experiment(LINE), 120, straight[:115])] == [trial.draws for trial in straight]


@pytest.mark.slow
def test_gp_learns_from_divergence_and_resumes():
    search = experiment(LINE, sampler={"type": "gp", "startup_trials": 8})
    straight = run(search, 12, cause=below_half("diverged"))
    resumed = run(search, 12, straight[:11], cause=below_half("diverged"))

    assert resumed[11].draws == straight[11].draws
    assert median(trial.config["x"] for trial in straight[8:]) > 0.5


@pytest.mark.parametrize("sampler", [*NAMES, "grid"])
def test_a_finite_space_is_used_up_without_a_repeat(sampler):
    trials = run(experiment({"a": {"int": [1, 4]}, "b": {"choice": [True, "x", None, 1.0]}}, sampler=sampler), 99)

    assert len(trials) == len({str(trial.config) for trial in trials}) == 16


@pytest.mark.parametrize("sampler", NAMES)
def test_a_space_of_constants_gives_trials_that_differ_by_seed(sampler):
    assert [trial.config for trial in run(experiment({"x": 1}, sampler=sampler), 12)] == [{"x": 1}] * 12


@pytest.mark.parametrize("sampler", NAMES)
def test_a_range_means_the_same_under_every_sampler(sampler):
    space = {
        "lr": {"loguniform": [1e-6, 1]},
        "layers": {"int": [1, 3]},
        "width": {"logint": [1, 3]},
        "tenths": {"uniform": [0, 0.35], "step": 0.1},
        "whole": {"uniform": [1, 2]},
    }
    uninformed = Sampler(experiment(space, sampler=sampler))
    drawn = [uninformed.ask(trial) for trial in range(150)]
    values = {name: [draws[name] for draws in drawn] for name in space}

    assert set(values["layers"]) == set(values["width"]) == {1, 2, 3}
    assert set(values["tenths"]) == {0, 0.1, 0.2, 0.3}
    assert all(isinstance(value, float) and 1 <= value <= 2 for value in values["whole"])
    assert 1e-4 < median(values["lr"]) < 1e-2


def test_qmc_covers_a_range_evenly():
    assert sorted(int(16 * trial.config["x"]) for trial in run(experiment(LINE, sampler="qmc"), 16)) == list(range(16))


def below_half(cause):
    return lambda config: cause if config["x"] < 0.5 else None


def late_values(sampler, epochs=1, **how):
    return [trial.config["x"] for trial in run(experiment(LINE, sampler=sampler, epochs=epochs), 60, **how)[30:]]


@pytest.mark.parametrize("sampler", MODELS)
def test_the_sampler_learns_from_scores(sampler):
    assert median(late_values(sampler)) < 0.25


@pytest.mark.parametrize("sampler", MODELS)
def test_the_sampler_learns_from_pruned_trials_alone(sampler):
    assert median(late_values(sampler, epochs=9, prune_all=True)) < 0.25


@pytest.mark.parametrize("sampler", MODELS)
def test_the_sampler_learns_from_divergence_alone(sampler):
    search = experiment({"lr": {"uniform": [0, 1]}}, sampler=sampler)
    trials = run(search, 60, cause=lambda config: "diverged" if config["lr"] > 0.3 else None)

    assert sum(trial.status == "failed" for trial in trials[30:]) < 21 / 2  # By chance, 21 of these would fail.


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
def test_the_sampler_learns_from_a_configs_faults_but_not_from_crashes(sampler):
    def failures(cause):
        return sum(x < 0.5 for x in late_values(sampler, cause=below_half(cause)))

    assert max(map(failures, ["diverged", "oom", "timeout", "exception"])) < failures("crashed") / 2


@pytest.mark.parametrize("sampler", MODELS)
def test_trials_outside_a_narrowed_range_are_left_out(sampler):
    earlier = run(experiment(LINE, sampler=sampler), 15)
    later = run(experiment({"x": {"uniform": [0.6, 1]}}, sampler=sampler), 30, earlier)[15:]

    assert len(later) == 15
    assert all(trial.config["x"] >= 0.6 for trial in later)
