import runpy
from pathlib import Path

import pytest
import torch

from tunekit.experiment.reader import read_experiment
from tunekit.model.events import SearchStarted
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "experiments" / "forecast"


def test_it_beats_persistence_on_the_last_weeks_of_the_year(torch_bench):
    config = {"lr": 0.01, "hidden": 16, "window": 24, "batch_size": 128}
    experiment = read_experiment(EXAMPLE / "exp.yaml")
    torch_bench.recorder.append(SearchStarted(experiment.describe()))

    code = Code(EXAMPLE, experiment.trainable)
    trial = torch_bench.run(code, config=config, epochs=6, objective=experiment.objective)

    assert (trial.status, trial.epochs, trial.incidents, trial.warnings) == ("completed", 6, [], [])
    assert trial.summary["test_mae"] < trial.summary["persistence_mae"] / 2


def test_no_window_sees_its_target_and_no_split_sees_a_later_one():
    example = runpy.run_path(EXAMPLE / "train.py")

    splits = example["split_by_time"](torch.arange(1000), 48)

    pairs = [split[index] for split in splits for index in range(len(split))]
    assert [int(target) for _, target in pairs] == list(range(54, 1000))
    assert all(window.tolist() == list(range(target - 53, target - 5)) for window, target in pairs)
    window, target = pairs[0]
    assert example["same_hour_yesterday"](window[None]) == target - 24
