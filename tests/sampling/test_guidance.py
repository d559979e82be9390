"""Guesses, rules and constraints lead the sampler."""

from statistics import median

import pytest

from support.serial import experiment, run
from tunekit.basics.errors import InputError
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.growing import GrowingSampler

SQUARE = {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}}


def test_a_guess_is_tried_first_and_left_once_the_scores_disagree():
    trials = run(experiment({"x": {"uniform": [0, 1], "around": 0.9}}), 30)

    assert trials[0].config == {"x": 0.9}
    assert min(trial.config["x"] for trial in trials) < 0.05


@pytest.mark.parametrize("sampler", ["auto", "random", "tpe", "qmc"])
def test_no_sampler_breaks_a_rule(sampler):
    trials = run(experiment(SQUARE, require=["x > y + 0.5"], sampler=sampler), 25)

    assert len(trials) == 25
    assert all(trial.config["x"] > trial.config["y"] + 0.5 for trial in trials)


def test_the_sampler_learns_a_constraint_that_the_objective_pulls_against():
    trials = run(experiment(SQUARE, constraints={"loss": {"min": 1.7}}), 60)

    assert sum(not trial.violation for trial in trials[30:]) > 15  # Random draws would give 9.


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("x > 2", "almost no config"),
        ("z > 0", "not in the space"),
        ("x >", "cannot be evaluated"),
        ("__import__('os').getpid()", "cannot be evaluated"),
    ],
)
def test_a_bad_rule_is_refused(rule, said):
    with pytest.raises(InputError, match=said):
        experiment(SQUARE, require=[rule])


def test_an_optuna_objective_begins_with_five_warm_configs_and_then_looks_near_them():
    search, earlier = experiment({}), [{"x": 0.9 + rank / 100} for rank in range(5)]
    record = SearchRecord(experiment={"warm_start_configs": earlier}, suggested={"x": {"uniform": [0.0, 1.0]}})
    sampler = GrowingSampler(search, record)

    for number in range(12):
        record.trials[number] = TrialRecord(number, search.objective, {}, sampler.ask(number, record.trials.values()))

    draws = [trial.draws for trial in record.trials.values()]
    assert draws[:5] == earlier
    assert median(each["x"] for each in draws[5:]) > 0.75
