import math
import random

import pytest
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

from support.serial import experiment
from tunekit.engine.pruning import Pruner
from tunekit.spec.events import Reported
from tunekit.store.records import TrialRecord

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
        if pruner.judge(trial) or epoch == EPOCHS:
            running.remove(trial)
            running += [waiting.pop()] if waiting else []
    return [trial.epochs for trial in trials]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(("grace", "reduction", "every"), [(1, 3, 1), (2, 2.5, 1), (1, 2, 5)])
def test_asha_with_its_options_given_decides_as_rays_does(mode, grace, reduction, every):
    rays = ASHAScheduler(max_t=EPOCHS, grace_period=grace, reduction_factor=reduction, stop_last_trials=False)
    epochs = last_epochs({"type": "asha", "grace": grace, "reduction": reduction}, mode, every)

    assert epochs == last_epochs(rays, mode, every)
    assert len(set(epochs)) > 2


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_median_rule_decides_as_rays_does(mode):
    epochs = last_epochs({"type": "median", "grace": 2}, mode)

    assert epochs == last_epochs(MedianStoppingRule("training_iteration", grace_period=2), mode)
    assert min(epochs) == 2


@pytest.mark.parametrize("scheduler", ["asha", {"type": "asha", "reduction": 2.5}, "none"])
def test_trials_are_pruned_at_the_experiments_rungs_only(scheduler):
    rungs = experiment({}, epochs=EPOCHS, scheduler=scheduler).rungs

    assert set(last_epochs(scheduler)) == {*map(math.ceil, rungs), EPOCHS}
