"""The examples for frameworks, at a small size. RLlib's needs Ray, so forms/test_nested.py runs its config."""

from pathlib import Path

import pytest

from support.frameworks import FRAMEWORKS
from tunekit.experiment.reader import read_experiment
from tunekit.model.events import SearchStarted
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.mark.parametrize(
    ("name", "draws", "accuracy"),
    [
        ("lightning", {"lr": 0.01, "channels": 16, "dropout": 0.1, "batch_size": 32}, "val_accuracy"),
        ("huggingface", {"lr": 0.003, "label_smoothing": 0.1, "hidden": 64, "layers": 1}, "eval_accuracy"),
        ("script", {"lr": 0.1, "depth": 3, "subsample": 0.8, "all-features": True}, "val_accuracy"),
    ],
)
def test_the_example_learns(bench_with, name, draws, accuracy):
    experiment = read_experiment(EXPERIMENTS / name / "exp.yaml", keywords={"start_with": [draws]})
    code = Code(experiment.directory, experiment.trainable, command=experiment.command)
    config = experiment.search_space.config(experiment.starts[0])
    bench = bench_with(*FRAMEWORKS)
    bench.recorder.append(SearchStarted(experiment.describe()))

    trial = bench.run(code, config=config, objective=experiment.objective, epochs=4)

    assert (trial.status, trial.epochs, trial.incidents, trial.warnings) == ("completed", 4, [], [])
    assert all(experiment.metric in report.metrics for report in trial.history.values())
    assert trial.history[4].metrics[accuracy] > 0.8
