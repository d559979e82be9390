"""Curves that are no measure for one another."""

import pytest

from support.serial import experiment
from tunekit.model.events import Reported, TrialEnded
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.auto import PILOT_TRIALS
from tunekit.scheduling.pruning import Pruner

ASHA = {"type": "asha"}


class Search:
    def __init__(self, scheduler, **settings):
        self.experiment = experiment({}, epochs=30, scheduler=scheduler, **settings)
        self.pruner, self.count = Pruner(self.experiment), 0

    def train(self, config, losses, ends=True, first_epoch=1):
        """Returns how far it came."""
        trial, status = TrialRecord(self.count, self.experiment.objective, config, config), "completed"
        self.count += 1
        for index, loss in enumerate(losses):
            trial.apply(Reported(trial.id, 1, index + 1, {"loss": loss, "epoch": index + first_epoch}))
            if self.pruner.judge(trial) == "stop":
                status = "pruned"
                break
        if ends:
            trial.apply(TrialEnded(trial.id, status))
            self.pruner.finish(trial)
        return trial.position


def decaying(length):
    return [1 / epoch + 0.3 * (1 - epoch / length) for epoch in range(1, length + 1)]


@pytest.mark.parametrize("scheduler", ["auto", ASHA, "median"])
@pytest.mark.parametrize("have_ended", [True, False])
def test_a_long_run_is_not_pruned_behind_short_ones(scheduler, have_ended):
    search = Search(scheduler)
    for _ in range(10):
        search.train({"n": 10}, decaying(10)[: 10 if have_ended else 8], ends=have_ended)

    assert search.train({"n": 30}, decaying(30)) == 30


def test_the_length_is_still_found_after_a_trial_has_stopped_early():
    search = Search(ASHA)
    search.train({"n": 10}, decaying(10)[:4])
    search.train({"n": 10}, decaying(10))

    assert search.train({"n": 30}, decaying(30)) == 30


@pytest.mark.parametrize(("value", "trained"), [(4, 30), (20, 8), (512, 30)])
def test_another_whole_number_does_not_keep_trials_from_being_pruned(value, trained):
    search = Search(ASHA)
    search.train({"n": value}, [1] * trained)

    assert search.train({"n": value}, [2] * trained) == 1


@pytest.mark.parametrize(("has_completed", "epochs"), [(False, 3), (True, 1)])
def test_a_programs_epoch_0_is_no_reason_to_prune_while_it_may_be_a_baseline(has_completed, epochs):
    search = Search(ASHA, trainable=None, command="python -c pass")
    search.train({}, [1] * 30, ends=has_completed, first_epoch=0)

    assert search.train({}, [3] + [2] * 29, first_epoch=0) == epochs


@pytest.mark.parametrize("score", ["last", "mean", "recent"])
def test_a_trial_that_gets_worse_is_not_pruned_behind_its_own_first_score(score):
    assert Search(ASHA, score=score).train({}, range(1, 31)) == 30


def test_the_ids_that_repeats_take_do_not_use_up_the_first_trials_of_auto():
    search = Search("auto")
    for loss in range(PILOT_TRIALS - 1):
        search.train({}, [loss] * 30)
    search.count += 6

    assert search.train({}, [9] * 30) >= 4
