import shutil
from pathlib import Path

import pytest

from tunekit.model.objective import Objective
from tunekit.protocol.attempt import Code

EXAMPLE = Path(__file__).parents[2] / "experiments" / "language"


@pytest.mark.slow
def test_fine_tuning_beats_its_baseline(torch_bench, tmp_path):
    shutil.copy(EXAMPLE / "train.py", tmp_path)
    config = {"lr": 0.01, "warmup": 0.1, "weight_decay": 0.01}
    how = {"steps": 40, "objective": Objective("val_loss", "min"), "checkpoints": None}

    trial = torch_bench.run(Code(tmp_path, "train.py:train"), config=config, **how)

    assert (trial.status, trial.warnings, len(trial.scores)) == ("completed", [], 4)
    assert trial.score < trial.history[0].metrics["val_loss"] - 0.2
