"""Searches that would run to their end without doing anything."""

import contextlib
import copy
import dataclasses
import io
import json
import pickle
import time

import pytest

from support.bench import line_of
from tunekit.model.events import TrialCreated
from tunekit.supervision import observer
from tunekit.system import gpus


def kinds(trial):
    return {warning.kind: warning.message for warning in trial.warnings}


def test_an_objective_that_never_changes_is_pointed_out(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=2.3 - config["lr"] * (epoch > 3))

    assert "optimizer steps" in kinds(bench.run(train, config={"lr": 0}, epochs=6))["flat"]
    assert kinds(bench.run(train, config={"lr": 1}, epochs=6)) == {}


@pytest.mark.usefixtures("warm_server")
def test_the_identical_curves_of_an_ignored_hyperparameter_are_pointed_out(project):
    code = """
        def train(config, trial):
            for epoch in trial.epochs():
                trial.report(loss=config["model"].get("learning_rate", 1) / epoch)
    """
    done = project.write(code, space={"model": {"lr": {"uniform": [0, 1]}}}, trials=2, mlflow=False).search()

    assert "its curve is exactly that of trial" in done.stdout


def test_a_config_works_wherever_a_dict_does(torch_bench):
    def train(config):
        import torch
        import yaml
        from omegaconf import OmegaConf

        torch.save(config, file := io.BytesIO())
        copies = [
            config,
            dataclasses.asdict(dataclasses.make_dataclass("Settings", ["lr", "optimizer"])(**config)),
            OmegaConf.to_container(OmegaConf.create(config)),
            yaml.safe_load(yaml.safe_dump(config)),
            json.loads(json.dumps(config)),
            pickle.loads(pickle.dumps(config)),
            copy.deepcopy(config),
            torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        ]
        return sum(each == config and type(each) is type(each["optimizer"]) is dict for each in copies)

    config = {"lr": 0.1, "optimizer": {"decay": 0.2}}
    torch_bench.recorder.append(TrialCreated(0, config, {"lr": 0.1}, 7))

    trial = torch_bench.run(train, config=config, resume=torch_bench.recorder.record.trials[0])

    assert (trial.incidents, trial.warnings, trial.score) == ([], [], 8)


@pytest.mark.parametrize("utilization", [0.0, 0.8, None])
def test_a_reserved_gpu_that_stays_idle_is_pointed_out(bench, monkeypatch, utilization):
    monkeypatch.setattr(gpus, "use_by", lambda pids: None if utilization is None else gpus.GpuUse(utilization, 0, 1))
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
