from pathlib import Path

import pytest

from tunekit.experiment.reader import read_experiment
from tunekit.model.events import SearchStarted
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "experiments" / "transformer"


def test_it_learns_to_read_digits(torch_bench):
    config = {"lr": 0.02, "weight_decay": 0.01, "dropout": 0.0, "width": 32, "layers": 1, "accumulate": 2}
    experiment = read_experiment(EXAMPLE / "exp.yaml")
    torch_bench.recorder.append(SearchStarted(experiment.describe()))

    code = Code(EXAMPLE, experiment.trainable)
    trial = torch_bench.run(code, config=config, epochs=12, objective=experiment.objective)

    assert (trial.status, trial.epochs, trial.incidents, trial.warnings) == ("completed", 12, [], [])
    last = trial.history[12].metrics
    assert last["val_accuracy"] > 0.7
    assert last["skipped_batches"] == 0
