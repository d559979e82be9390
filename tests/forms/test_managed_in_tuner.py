from pathlib import Path

import pytest

import tunekit

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_the_managed_loop_runs_under_wrap_and_hands_tune_its_checkpoint(users_ray, tmp_path, monkeypatch):
    import torch
    from ray import tune

    class Line(tunekit.TorchTrainable):
        def setup(self, slope):
            self.slope = slope

        def make_model(self):
            return torch.nn.Linear(1, 1)

        def train_data(self):
            return [torch.linspace(-1, 1, 8)[:, None]] * 50

        def loss(self, model, batch):
            return (model(batch) - self.slope * batch).square().mean()

    monkeypatch.chdir(tmp_path)
    [result] = tune.Tuner(
        tune.with_parameters(tunekit.wrap(Line, epochs=3, metric="train_loss", mode="min"), slope=3),
        param_space={"lr": 0.1, "weight_decay": 0},
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()

    assert (result.error, result.metrics["training_iteration"], result.metrics["lr"]) == (None, 3, 0.1)
    weights = torch.load(Path(result.checkpoint.path, "model.pt"), weights_only=True)
    assert weights["weight"].item() == pytest.approx(3, abs=0.05)
