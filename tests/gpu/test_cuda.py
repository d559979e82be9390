"""Supervision and the guards on a real GPU. Skipped on a machine without one."""

import os

import pytest

import tunekit
from support.bench import line_of, losses
from tunekit.model.objective import Objective
from tunekit.system import gpus

pytestmark = pytest.mark.skipif(not gpus.count(), reason="needs an NVIDIA GPU")


def regression(config, trial):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1)).to(trial.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in trial.epochs(model=model, optimizer=optimizer):
        fault = config.get("fault") if (epoch, trial.attempt) == (3, 1) else None
        if fault == "crash":
            os._exit(1)
        if fault == "kernel":
            torch.cuda._sleep(10**13)
            torch.cuda.synchronize()
        if fault == "oom":
            torch.empty(10**12, device=trial.device)
        inputs = torch.randn(32, 8, device=trial.device)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        trial.report(loss=loss, on_gpu=loss.is_cuda)


def test_a_restart_on_the_gpu_repeats_the_losses_of_a_straight_run(torch_bench):
    straight = torch_bench.run(regression, gpu=True)
    restarted = torch_bench.run(regression, gpu=True, config={"fault": "crash"})

    assert (restarted.status, restarted.attempts) == ("completed", 2)
    assert losses(restarted) == losses(straight)
    assert restarted.history[4].metrics["on_gpu"] == 1


def test_a_kernel_that_never_ends_is_a_hang_with_a_busy_gpu(torch_bench):
    trial = torch_bench.run(regression, gpu=True, config={"fault": "kernel"}, hang=10)

    [incident] = trial.incidents
    assert (trial.status, incident.cause) == ("completed", "hung")
    assert line_of(regression, "synchronize") in incident.location
    assert incident.evidence["gpu"] > 0.9


def test_running_out_of_gpu_memory_is_oom(torch_bench):
    trial = torch_bench.run(regression, gpu=True, config={"fault": "oom"})

    assert (trial.status, trial.cause) == ("failed", "oom")


def test_the_guard_traces_a_bad_gradient_on_the_gpu(torch_bench):
    def train(config, trial):
        import torch

        model = torch.nn.Linear(2, 1).to(trial.device)
        guard = trial.guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
        guard.backward(lambda batch: (model(batch) * 0).sqrt().sum(), torch.ones(4, 2, device=trial.device))

    trial = torch_bench.run(train, gpu=True)

    assert trial.cause == "diverged"
    assert "SqrtBackward" in trial.incidents[0].message


@pytest.mark.parametrize("kind", ["bf16", "fp16"])
def test_the_managed_loop_learns_in_mixed_precision(torch_bench, kind):
    import torch

    class Line(tunekit.TorchTrainable):
        precision = kind

        def make_model(self):
            return torch.nn.Linear(1, 1)

        def train_data(self):
            return [torch.randn(16, 1) for _ in range(40)]

        def loss(self, model, batch):
            assert batch.is_cuda
            return (model(batch) - 3 * batch).square().mean()

    trial = torch_bench.run(Line, gpu=True, config={"lr": 0.1}, objective=Objective("train_loss", "min"))

    assert trial.status == "completed", trial.incidents
    assert trial.score < 0.05
