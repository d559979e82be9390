"""Searches that would run to their end without doing anything."""

import contextlib
import copy
import json
import pickle
import time

import pytest

from support.bench import line_of
from tunekit.spec.events import TrialCreated
from tunekit.supervision import observer
from tunekit.supervision.process import usage
from tunekit.training.config_use import WatchedConfig


def kinds(trial):
    return {warning.kind: warning.message for warning in trial.warnings}


def test_an_objective_that_never_changes_is_pointed_out(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            trial.report(loss=2.3 - config["lr"] * (epoch > 3))

    assert "optimizer steps" in kinds(bench.run(train, config={"lr": 0}, epochs=6))["flat"]
    assert kinds(bench.run(train, config={"lr": 1}, epochs=6)) == {}


@pytest.mark.ray
def test_an_unread_hyperparameter_and_its_identical_curves_are_pointed_out(project):
    code = """
        def train(config, trial):
            for epoch in trial.epochs():
                trial.report(loss=config["model"].get("learning_rate", 1) / epoch)
    """
    done = project.write(code, space={"model": {"lr": {"uniform": [0, 1]}}}, trials=2, mlflow=False).search()

    assert "never read the searched `model.lr`" in done.stdout
    assert "its curve is exactly that of trial" in done.stdout


@pytest.mark.parametrize("use", [lambda config: dict(**config), json.dumps, copy.deepcopy, pickle.dumps, dict.__call__])
def test_a_config_that_is_passed_on_whole_counts_as_read(use):
    config = WatchedConfig({"a": 1, "b": {"c": 2, "d": 3}})
    assert config["b"]["c"] == 2
    assert list(config.unread()) == ["a", "b.d"]

    use(config)

    assert (list(config.unread()), pickle.loads(pickle.dumps(config))) == ([], {"a": 1, "b": {"c": 2, "d": 3}})


@pytest.mark.parametrize("utilization", [0.0, 0.8, None])
def test_a_reserved_gpu_that_stays_idle_is_pointed_out(bench, monkeypatch, utilization):
    monkeypatch.setattr(usage, "gpu_utilization", lambda: utilization)
    monkeypatch.setattr(observer, "_SAMPLES_OF_AN_IDLE_GPU", 2)

    def train(config):
        time.sleep(1.7)
        return 1

    assert ("idle_gpu" in kinds(bench.run(train, gpu=True))) == (utilization == 0)


@pytest.mark.parametrize(
    ("kind", "text", "cause", "fix"),
    [
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB", "oom", "smaller batch"),
        ("RuntimeError", "CUDA error: initialization error", "exception", "Dataset that holds CUDA tensors"),
        ("RuntimeError", "unable to write to file </torch_12_34_0>: No space left on device (28)", "oom", "/dev/shm"),
    ],
)
def test_errors_from_loader_workers_and_cuda_are_diagnosed_and_not_retried(torch_bench, kind, text, cause, fix):
    def collate(rows):
        import torch

        raise getattr(torch, kind, RuntimeError)(text)

    def train(config):
        from torch.utils.data import DataLoader

        list(DataLoader([1], num_workers=1, collate_fn=collate))

    trial = torch_bench.run(train)

    assert (trial.status, trial.cause, trial.attempts) == ("failed", cause, 1)
    assert fix in trial.incidents[0].fix
    assert line_of(collate, "raise") in trial.incidents[0].location


def test_a_loader_worker_that_is_killed_is_named(torch_bench):
    def train(config):
        import os

        from torch.utils.data import DataLoader

        list(DataLoader([1], num_workers=1, collate_fn=lambda rows: os.kill(os.getpid(), 9)))

    trial = torch_bench.run(train)

    assert trial.cause == "oom"
    assert "kernel killed a DataLoader worker" in trial.incidents[0].fix


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["list", "array"])
def test_pages_shared_with_loader_workers_count_once_until_they_are_copied(torch_bench, rows):
    def train(config, trial):
        import numpy
        from torch.utils.data import DataLoader

        data = [bytes([index % 256]) * 400 for index in range(500_000)] if rows == "list" else numpy.ones((50, 500_000))

        def read_all(batch):
            count = sum(len(row) for row in data)
            time.sleep(8 if rows == "list" else 3)
            return count

        trial.report(loss=sum(DataLoader(range(4), num_workers=4, collate_fn=read_all)))

    trial = torch_bench.run(train, memory="800MB")

    assert trial.cause == ("oom" if rows == "list" else None)
    assert all("copy-on-write" in found.fix and "counted once" in found.message for found in trial.incidents)


def test_a_misspelt_key_of_the_config_fails_with_the_nearest_name(bench):
    def train(config, trial):
        with contextlib.suppress(KeyError):
            config["optional"]
        {}["other"] if config["fault"] == "elsewhere" else config["model"]["hiden"]

    def incident(fault):
        config = {"model": {"hidden": 8}, "fault": fault}
        bench.recorder.append(TrialCreated(number := len(bench.recorder.record.trials), config, {"fault": fault}, 7))
        return bench.run(train, config=config, resume=bench.recorder.record.trials[number]).incidents[0]

    misspelt, elsewhere = incident("config"), incident("elsewhere")

    assert (misspelt.message, elsewhere.message) == ("KeyError: 'hiden'", "KeyError: 'other'")
    assert (misspelt.fix, elsewhere.fix) == ("This trial's config has no `hiden`: did you mean `hidden`?", "")
