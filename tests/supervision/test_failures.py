"""Trials that go wrong."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.bench import line_of, losses
from tunekit.attempts.log import LARGEST_FILE
from tunekit.model.events import Reported
from tunekit.system import processes


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_objective_diverges_at_once(bench, value):
    def train(config, trial):
        for epoch in trial.epochs():
            trial.report(loss=value if epoch == 2 else 1.0)

    trial = bench.run(train)

    assert (trial.status, trial.cause, trial.epochs, trial.attempts, trial.score) == ("failed", "diverged", 2, 1, 1.0)
    assert bench.recorder.record.best is None
    assert str(bench.folder.read().trials[0].history[2].metrics["loss"]) == str(value)


def test_nan_grace_counts_early_nans_as_missing(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            trial.report(loss=math.nan if epoch <= 2 else epoch)

    trial = bench.run(train, nan_grace=2)

    assert (trial.status, trial.score, trial.score_at(2)) == ("completed", 3, None)


@pytest.mark.parametrize(
    ("report", "said"),
    [
        ({"los": 1, "accuracy": 2}, "it reported los, accuracy"),
        ({"loss": "low"}, "not a number"),
        (None, "without any report"),
    ],
)
def test_a_missing_objective_is_a_bad_report(bench, report, said):
    def train(config, trial):
        for _ in trial.epochs() if report else []:
            trial.report(report)

    trial = bench.run(train)

    assert (trial.status, trial.cause, trial.attempts) == ("failed", "bad_report", 1)
    assert said in trial.incidents[0].message


def test_tensors_and_numpy_scalars_are_numbers(torch_bench):
    def train(config, trial):
        import numpy
        import torch

        loss = torch.tensor([0.5], requires_grad=True) * 1
        trial.report({"loss": loss, "recall@5": numpy.float32(0.25), "n": {"ok": numpy.True_}, "all": torch.ones(3)})

    trial = torch_bench.run(train)

    assert trial.history[1].metrics == {"loss": 0.5, "recall@5": 0.25, "n/ok": 1}
    assert "left out: all" in trial.warnings[0].message


def test_an_exception_names_the_users_line_and_is_not_retried(bench):
    def train(config, trial):
        import json

        json.loads("{")

    trial = bench.run(train)

    [incident] = trial.incidents
    assert (trial.status, trial.cause, trial.attempts) == ("failed", "exception", 1)
    assert incident.message.startswith("JSONDecodeError: Expecting")
    assert line_of(train, "json.loads") in incident.location
    assert incident.stack.index("test_failures.py") < incident.stack.index("decoder.py")
    assert "JSONDecodeError" in bench.folder.log(trial.id).read_text()


def test_a_transient_exception_is_retried(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            if (epoch, trial.attempt) == (2, 1):
                raise ConnectionResetError("by peer")
            trial.report(loss=epoch)

    trial = bench.run(train)

    assert (trial.status, trial.attempts, trial.incidents[0].cause) == ("completed", 2, "exception")


@pytest.mark.parametrize(
    ("how", "said"),
    [("segfault", "SIGSEGV"), ("kill", "SIGKILL"), ("_exit", "status 0"), ("exit", "status 3"), ("reaper", "SIGKILL")],
)
def test_a_crash_is_named_and_resumed(bench, how, said):
    def crash():
        if how == "segfault":
            ctypes.string_at(0)
        if how in ("kill", "reaper"):
            os.kill(os.getpid() if how == "kill" else os.getppid(), signal.SIGKILL)
            time.sleep(600)
        os._exit(0) if how == "_exit" else sys.exit(3)

    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            if (epoch, trial.attempt) == (3, 1):
                crash()
            trial.report(loss=trial.attempt)

    trial = bench.run(train)

    [incident] = trial.incidents
    assert (trial.status, losses(trial)) == ("completed", {1: 1, 2: 1, 3: 2, 4: 2})
    assert (incident.cause, incident.epoch) == ("crashed", 3)
    assert said in incident.message
    assert how != "segfault" or line_of(crash, "string_at") in incident.location


def leaking(checkpoints):
    def train(config, trial):
        hoard = []
        done = []
        for epoch in trial.epochs(done=done) if checkpoints else range(100):
            done.append(epoch)
            hoard.append(b"x" * 20_000_000)
            time.sleep(0.05 if checkpoints else 0.25)
            trial.report(loss=epoch)

    return train


def test_a_leak_is_restarted_before_the_limit_without_using_a_retry(bench):
    trial = bench.run(leaking(checkpoints=True), memory="200MB", epochs=20, retries=0)

    assert (trial.status, list(trial.history)) == ("completed", list(range(1, 21)))
    assert len(trial.incidents) >= 2
    assert all(incident.action == "restart" and incident.evidence["memory"] < 200e6 for incident in trial.incidents)
    assert "grows by 20 MB per epoch" in trial.warnings[0].message


def test_a_leak_that_cannot_resume_is_out_of_memory(bench):
    trial = bench.run(leaking(checkpoints=False), memory="150MB", epochs=30)

    assert (trial.status, trial.cause, trial.attempts) == ("failed", "oom", 1)
    assert "limit 150 MB" in trial.incidents[0].message


def test_the_memory_of_loader_workers_counts(torch_bench):
    def train(config, trial):
        from torch.utils.data import DataLoader

        class Rows(list):
            def __getitem__(self, index):
                self.append(b"x" * 50_000_000)
                time.sleep(0.2)
                return index

        list(DataLoader(Rows(), sampler=range(30), num_workers=1))

    trial = torch_bench.run(train, memory="700MB")

    assert (trial.status, trial.cause) == ("failed", "oom")


def test_the_timeout_covers_all_attempts_and_is_not_retried(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            time.sleep(0.1)
            trial.report(loss=epoch)
            if (epoch, trial.attempt) == (5, 1):
                os._exit(1)

    trial = bench.run(train, timeout=3, epochs=1000, retries=5)

    assert (trial.status, trial.cause, trial.attempts) == ("failed", "timeout", 2)
    assert trial.epochs < 40


def test_no_child_outlives_its_trial(bench):
    def train(config, trial):
        stubborn = "trap '' TERM; sleep 600 & echo $! >> pids; echo $$ >> pids"
        subprocess.run(["sh", "-c", stubborn], cwd=trial.dir, start_new_session=True)
        trial.report(loss=1)

    children = []

    def note_children(event, uplink):
        if isinstance(event, Reported):
            children.append(psutil.Process(int((bench.folder.files(0) / "pids").read_text().split()[0])))

    trial = bench.run(train, on_event=note_children)

    assert (trial.status, trial.incidents) == ("completed", [])
    assert [processes.is_alive(child) for child in children] == [False]


def test_a_flood_of_output_keeps_its_start_and_its_end(bench):
    def train(config, trial):
        print("first line")
        for _ in range(400):
            print("x" * 100_000)
        print("last line")
        return 1.0

    trial = bench.run(train)

    log = bench.folder.log(trial.id)
    assert trial.status == "completed"
    assert sum(path.stat().st_size for path in log.parent.glob("output.log*")) < 3.7 * LARGEST_FILE
    assert log.with_name("output.log.first").read_text().startswith("first line")
    assert log.read_text().endswith("last line\n")


def test_an_error_whose_text_begins_with_a_newline_is_shown(bench):
    def train(config):
        raise RuntimeError("\n    Some tensors share memory.\n    More about it.")

    assert bench.run(train).incidents[0].message == "RuntimeError: Some tensors share memory."
