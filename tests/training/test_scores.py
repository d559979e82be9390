"""Which values of the objective count, where on the axis, and the warning for each one that does not."""

import os
import threading
import time

import pytest

from support.bench import line_of
from tunekit.experiment.settings import Checkpoints
from tunekit.model.events import Reported
from tunekit.protocol.uplink import Interrupt


def scores(trial):
    return {score.position: score.value for score in trial.scores}


def warning(trial):
    [only] = trial.warnings
    return only.message


def in_a_helper(trial, state):
    for epoch in trial.epochs(state=state):
        state["loss"] = 10 - epoch
        if (trial.attempt, epoch) == (1, 3):
            os._exit(1)
        trial.report(state)


def test_a_report_before_the_loop_is_a_baseline_and_keeps_the_restart(bench):
    def train(config, trial):
        trial.report(parameters=1234)
        trial.report(loss=0)
        in_a_helper(trial, {})

    trial = bench.run(train)

    assert trial.history[0].metrics == {"parameters": 1234, "loss": 0}
    assert (scores(trial), trial.score, bench.judged) == ({1: 9, 2: 8, 3: 7, 4: 6}, 6, [1, 2, 3, 4])
    assert "restarting from epoch 2" in trial.incidents[0].outcome
    assert trial.warnings == []


def test_code_that_only_might_have_had_the_loop_loses_no_report(bench):
    def train(config, trial):
        if config:
            in_a_helper(trial, {})
        for loss in 3, 2, 1:
            trial.report(loss=loss)

    assert scores(bench.run(train)) == {1: 3, 2: 2, 3: 1}


def folds(config, trial):
    for loss in 0.1, 1.0, 0.4:
        trial.report(loss=loss)
    return 0.5


@pytest.mark.parametrize("epochs", [3, 4])
@pytest.mark.parametrize(("rule", "score"), [("best", 0.1), ("last", 0.5), ("mean", 0.5)])
def test_folds_are_scored_by_the_rule_and_the_luckiest_never_in_silence(bench, rule, score, epochs):
    trial = bench.run(folds, epochs=epochs, score=rule)

    assert (trial.status, trial.score) == ("completed", pytest.approx(score))
    assert ["score: last" in each.message for each in trial.warnings] == [True] * (rule == "best")


def epochs_in_folds(config, trial):
    for final in 0.1, 1.0:
        for epoch in range(2):
            trial.report(loss=final + 1 - epoch, epoch=epoch)
    return 0.55


@pytest.mark.parametrize("epochs", [2, 9])
def test_a_count_that_starts_again_is_named_with_its_line_and_key(bench, epochs):
    trial = bench.run(epochs_in_folds, epochs=epochs)

    assert line_of(epochs_in_folds, "trial.report") in trial.incidents[0].message
    assert "`score: last`" in trial.incidents[0].fix
    assert bench.run(epochs_in_folds, epochs=epochs, score="last").score == 0.55


def test_evaluations_inside_an_epoch_count_and_the_best_has_its_checkpoint(bench):
    def train(config, trial):
        state = {}
        for epoch in trial.epochs(state=state):
            for place in epoch - 0.75, epoch - 0.5, epoch - 0.25:
                state["at"] = place
                trial.report(loss=abs(place - 1.75), epoch=place)
            if (trial.attempt, epoch) == (1, 2):
                os._exit(1)

    trial = bench.run(train, epochs=3, checkpoints=Checkpoints())

    assert (len(trial.scores), trial.best_position, trial.warnings) == (9, 1.75, [])
    assert (bench.folder.path / trial.best_checkpoint.path / "state.json").read_text() == '{"at": 1.75}'
    assert "restarting from epoch 1," in trial.incidents[0].outcome


def test_the_wrong_loop_for_the_axis_is_refused_with_the_fix(bench):
    trial = bench.run(lambda config, trial: in_a_helper(trial, {}), steps=100)

    assert "loop over trial.steps()" in trial.incidents[0].message


def test_an_interrupt_reaches_a_loop_of_steps_which_saves_and_later_goes_on_from_there(bench):
    def train(config, trial):
        state = {"steps": 0}
        for step in trial.steps(state=state):
            state["steps"] += 1
            if step == 10 or step == 10**6:
                trial.report(loss=-state["steps"])
            if trial.attempt == 1:
                time.sleep(0.01)

    def interrupt(event, uplink):
        if isinstance(event, Reported):
            threading.Timer(0.3, setattr, [uplink, "interrupt", Interrupt(30)]).start()

    trial = bench.run(train, steps=10**6, checkpoints=Checkpoints(), on_event=interrupt)
    assert trial.status == "interrupted"
    assert trial.checkpoints[-1].position > 10

    bench.run(train, steps=10**6, checkpoints=Checkpoints(), resume=trial)
    assert (trial.status, trial.score) == ("completed", -(10**6))


def test_patience_counts_scores_under_steps(bench):
    def train(config, trial):
        for step in trial.steps():
            if step % 50 == 0:
                trial.report(loss=abs(step - 100))

    trial = bench.run(train, steps=1000, patience=2, checkpoints=None)

    assert (trial.status, trial.position, trial.epochs, trial.best_position) == ("completed", 200, 4, 100)
