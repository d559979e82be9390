import math
import random

import pytest
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

from support.serial import experiment
from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Reported
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.pruning import Pruner

EPOCHS = 20


def last_epochs(scheduler, mode="min", every=1):
    """Of trials that run four at a time, with many ties."""
    search = experiment({}, epochs=EPOCHS, mode=mode, scheduler=scheduler)
    pruner, noise = Pruner(search), random.Random(0)
    trials = [TrialRecord(number, search.objective) for number in range(40)]
    waiting, running = trials[4:], trials[:4]
    while running:
        trial = noise.choice(running)
        epoch = trial.epochs + 1
        trial.apply(Reported(trial.id, 1, epoch, {} if epoch % every else {"loss": noise.randrange(12) / 8}))
        if pruner.judge(trial) == "stop" or epoch == EPOCHS:
            running.remove(trial)
            running += [waiting.pop()] if waiting else []
    return [trial.epochs for trial in trials]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(("grace", "reduction", "every"), [(1, 3, 1), (2, 2.5, 1), (1, 2, 5)])
def test_asha_with_its_options_given_decides_as_rays_does(mode, grace, reduction, every):
    rays = ASHAScheduler(max_t=EPOCHS, grace_period=grace, reduction_factor=reduction, stop_last_trials=False)
    epochs = last_epochs({"type": "asha", "grace": grace, "reduction": reduction, "look_back": False}, mode, every)

    assert epochs == last_epochs(rays, mode, every)
    assert len(set(epochs)) > 2


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_median_rule_decides_as_rays_does(mode):
    epochs = last_epochs({"type": "median", "grace": 2}, mode)

    assert epochs == last_epochs(MedianStoppingRule("training_iteration", grace_period=2), mode)
    assert min(epochs) == 2


@pytest.mark.parametrize("scheduler", ["asha", {"type": "asha", "reduction": 2.5, "look_back": False}, "none"])
def test_trials_are_pruned_at_the_experiments_rungs_only(scheduler):
    rungs = experiment({}, epochs=EPOCHS, scheduler=scheduler).rungs

    assert set(last_epochs(scheduler)) == {*map(math.ceil, rungs), EPOCHS}


def pruned_at(curves, scheduler="asha"):
    """Of trials that run one after another. A curve stays at its last loss."""
    search = experiment({}, epochs=27, scheduler=scheduler)
    pruner, ends = Pruner(search), []
    for number, curve in enumerate(curves):
        trial = TrialRecord(number, search.objective)
        while trial.epochs < 27 and pruner.judge(trial) != "stop":
            trial.apply(Reported(number, 1, trial.epochs + 1, {"loss": curve[min(trial.epochs, len(curve) - 1)]}))
        ends.append(trial.epochs if trial.epochs < 27 else None)
    return ends


def test_a_tie_for_the_lead_prunes_nothing():
    assert pruned_at([[1.0]] * 12) == [None] * 12


def test_trials_that_stay_tied_at_chance_are_pruned_once_others_learn():
    curves = [[1.0]] * 8 + [[0.5], [0.4], [1.0]]

    assert pruned_at(curves)[-1] == 3
    assert pruned_at(curves, {"type": "asha", "look_back": False})[-1] is None


def test_a_slow_starter_that_ties_at_chance_goes_on_once_it_learns():
    assert pruned_at([[1.0]] * 8 + [[0.5], [0.4], [1.0, 1.0, 0.3]])[-1] is None


def test_looking_back_counts_a_trials_best_epoch():
    assert pruned_at([[0.5, 0.9], [0.5, 0.2, 0.8]]) == [None, None]


@pytest.mark.parametrize(
    ("options", "looks_back"),
    [({}, True), ({"grace": 2}, True), ({"reduction": 3}, True), ({"reduction": 2, "look_back": False}, False)],
)
def test_each_option_of_asha_stands_alone(options, looks_back):
    described = experiment({}, scheduler={"type": "asha"} | options).describe()["scheduler"]

    assert experiment({}, scheduler=described).scheduler.look_back == looks_back


def test_a_rung_without_a_finite_score_is_judged_at_the_next_score():
    search = experiment({}, epochs=9, scheduler="asha")
    pruner, trial, verdicts = Pruner(search), TrialRecord(0, search.objective), []
    for epoch, metrics in enumerate([{"loss": math.nan}, {"loss": 2.0}, {}, {"loss": 1.0}, {"loss": 1.0}], 1):
        trial.apply(Reported(0, 1, epoch, metrics))
        verdicts.append(pruner.judge(trial))

    assert verdicts == [None, "go", None, "go", None]


@pytest.mark.parametrize("scheduler", ["auto", "asha", "median"])
@pytest.mark.parametrize("every", [100, 500, 2000])
def test_the_best_trial_is_never_pruned_for_how_often_it_reports(scheduler, every, tmp_path):
    written = {"name": "x", "trainable": print, "metric": "loss", "mode": "min", "steps": 20_000, "trials": 9}
    experiment = build_experiment(written | {"scheduler": scheduler}, tmp_path)
    pruner = Pruner(experiment)

    def verdicts(number, interval, handicap):
        trial = TrialRecord(number, experiment.objective, unit="step")
        for step in range(interval, 20_000, interval):
            trial.apply(Reported(number, 1, step, {"loss": 1000 / step + handicap}, 1.0))
            yield pruner.judge(trial)

    for number, interval in enumerate([100, 500, 2000, 2000, 2000] * 2):
        list(verdicts(number, interval, handicap=0.001))

    assert "stop" not in verdicts(10, every, handicap=0)
    assert "stop" in verdicts(11, every, handicap=50)
    assert min(experiment.rungs or [experiment.grace]) > 500
