"""Code whose scores would be dropped or misplaced stops the search, with the fix."""

import pytest


def folds(config, trial):
    for final in (0.1, 1.0, 1.0):
        for epoch in range(4):
            trial.report(loss=final + (3 - epoch) / 10, epoch=epoch)
    return 0.7


def named_folds(config, trial):
    for fold in range(3):
        for epoch in range(4):
            trial.report(loss=fold + 1 / (epoch + 1), epoch=epoch, fold=fold)


def twice_an_epoch(config, trial):
    for epoch in trial.epochs():
        trial.report(loss=2 / epoch)
        trial.report(loss=1 / epoch)


def each_batch(config, trial):
    for step in range(1, 99):
        trial.report(loss=1 / step, epoch=1 + step // 10, step=step)


def unseen_loop(config, trial):
    trial.report(loss=0.0)
    for _ in getattr(trial, "EPOCHS".lower())():
        trial.report(loss=1.0)


@pytest.mark.parametrize(
    ("train", "settings", "fix"),
    [
        (folds, {}, "all folds together"),
        (folds, {"epochs": 12}, "score: mean"),
        (folds, {"score": "mean"}, "all folds together"),
        (named_folds, {}, "all folds together"),
        (twice_an_epoch, {}, "Report once per epoch"),
        (each_batch, {}, "Count in `steps`"),
        (unseen_loop, {}, "step=0"),
    ],
)
def test_the_search_is_stopped_and_the_trial_has_no_score(bench, train, settings, fix):
    trial = bench.run(train, **settings)

    [incident] = trial.incidents
    assert (incident.action, trial.score, trial.is_final) == ("stop_search", None, False)
    assert fix in incident.fix


def test_the_fix_for_folds_works(bench):
    trial = bench.run(folds, epochs=12, score="mean")

    assert (trial.status, trial.score) == ("completed", pytest.approx(0.85))


def test_the_same_value_again_is_no_fault(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            trial.report(loss=1 / epoch)
            trial.report(loss=1 / epoch, other=1)

    assert bench.run(train).status == "completed"
