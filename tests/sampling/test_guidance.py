"""Guesses, rules and constraints lead the sampler."""

import pytest

from support.serial import experiment, run
from tunekit.spec.errors import InputError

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
