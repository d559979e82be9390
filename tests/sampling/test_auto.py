import math

import numpy as np
import pytest

from tunekit.model.events import Reported
from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.auto import agreement, log_ranks
from tunekit.sampling.gaussian_process import GaussianProcess, likely_scales
from tunekit.sampling.proposer import Outcome


def log_ranks_of(*curves):
    return list(log_ranks([Outcome(0, {}, curve, min(curve, default=math.inf)) for curve in curves]))


def test_trials_that_tie_early_are_told_apart_later():
    worse, better, pruned, also_pruned = log_ranks_of([1, 0.5], [1, 0.2], [1], [1])

    assert better < worse < pruned == also_pruned


def test_a_running_trial_is_not_behind_for_having_run_less():
    running, completed = log_ranks_of([0.8], [0.9, 0.1])

    assert running < completed


def test_a_diverged_trial_is_last_and_one_without_a_score_is_in_the_middle():
    good, unscored, poor, diverged = log_ranks_of([1, 1], [], [9], [math.inf, math.inf])

    assert good < unscored == poor < diverged


def test_a_score_counts_for_each_milestone_that_passed_without_one():
    trial = TrialRecord(0, Objective("accuracy", "max"))
    curves = []
    for epoch in range(1, 11):
        trial.apply(Reported(0, 1, epoch, {} if epoch % 5 else {"accuracy": epoch}))
        curves.append(Outcome.of(trial, [1, 3, 9, 27]).curve)

    assert curves == [[]] * 4 + [[-5, -5]] * 5 + [[-5, -5, -10]]


def test_the_model_finds_the_hyperparameter_that_matters():
    points = np.random.default_rng(0).random((60, 3))
    targets = np.sin(6 * points[:, 1])
    scales = likely_scales(points, targets)
    mean, _ = GaussianProcess(points, targets, scales).predict(np.array([[0.5, 0.25, 0.5], [0.5, 0.75, 0.5]]))

    assert scales[1] < min(scales[0], scales[2]) / 2
    assert mean == pytest.approx([1, -1], abs=0.15)


@pytest.mark.parametrize(("later", "expected"), [(1, 0.9), (-1, -0.9), (0, 0)])
def test_agreement_compares_long_runs_as_far_as_both_came(later, expected):
    curves = [[first, 0, 0, later * first, *[-first] * (first == 9)] for first in range(10)]
    outcomes = [Outcome(0, {}, curve, 0) for curve in [*curves, [3, -100]]]

    assert agreement([*outcomes, Outcome(0, {}, [math.inf] * 5, math.inf)]) == pytest.approx(expected)
