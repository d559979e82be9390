"""The budget and the answers in whole searches, and in each view."""

import pytest

import tunekit
from tunekit.views import figures

pytestmark = pytest.mark.usefixtures("warm_server")

BOWL = """
    import math, random

    def train(config, trial):
        luck = random.Random(trial.seed).gauss(0, 0.01)
        for epoch in trial.epochs():
            trial.report(loss=1 / epoch + (math.log10(config["lr"] + 1e-7) + 2.7) ** 2 + luck * config["lr"])
"""
FOLDS = """
    def train(config, trial):
        for fold in trial.epochs():
            trial.report(loss=config["x"] + fold)
"""


@pytest.mark.slow
def test_every_view_says_how_the_winner_compares_with_defaults_outside_the_range(project):
    from mlflow import MlflowClient

    space = {"lr": {"loguniform": [1e-5, 1e-1]}}
    # An outlook needs ten trials, five of them trained to the end. Which are pruned depends on the order of the
    # reports, and that is fixed only when one trial runs at a time.
    project.write(BOWL, space=space, defaults={"lr": 0}, epochs=8, trials=None, trainings=12, concurrency=1)

    summary = project.search().stdout
    assert "it has spent its 12 trainings" in summary
    assert "on a single seed; check that with `tunekit confirm" in summary
    assert "over 2 fresh seeds" in project.run("confirm", project.folder.path, "--top", "1", "--seeds", "2").stdout

    status, result = project.status(), tunekit.load(project.folder.path)
    low, high = status["defaults"]["interval"]
    assert 15 < low < status["defaults"]["gain"] < high < 20
    assert (status["epochs_run"] <= 96, result.outlook["interval"][0]) == (True, 0)
    page = result.report().read_text()
    assert ("the winner beats them by" in page, "twice the search would gain" in page) == (True, True)
    tags = MlflowClient(status["mlflow"]["uri"]).get_run(status["mlflow"]["parent_run_id"]).data.tags
    assert float(tags["defaults.gain"]) == status["defaults"]["gain"]
    assert float(tags["outlook.gain"]) == status["outlook"]["gain"]
    assert "the winner beats them by" in tags["mlflow.note.content"]


def test_a_mean_over_the_first_folds_is_marked_beside_whole_ones(project):
    keys = {"score": "mean", "scheduler": "asha", "concurrency": 1, "trials": None, "mlflow": False}
    project.write(FOLDS, space={"x": {"grid": [0, 1]}}, epochs=5, **keys)
    project.search()

    result = tunekit.load(project.folder.path)
    assert (list(result.trials.score), list(result.trials.partial), result.best.id) == ([3, 2], [False, True], 0)
    assert "2 (partial)" in project.run("status", project.folder.path).stdout
    assert "<b>2 (partial)</b>" in result.report().read_text()
    assert "1 (partial)" in str(figures.slices(result._record))
