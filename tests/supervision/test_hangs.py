"""Trials that stop moving."""

import atexit
import ctypes
import os
import signal
import threading
import time

import pytest

from support.bench import line_of, losses
from tunekit.attempts import stack_reading


@pytest.fixture
def ways():
    def sleeps():
        time.sleep(600)  # here

    def waits_for_a_lock():
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # here

    def spins():
        any(False for _ in iter(int, 1))  # here

    def holds_the_gil():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM])
        ctypes.PyDLL(None).sleep(600)  # here

    def is_stopped():
        os.kill(os.getpid(), signal.SIGSTOP)  # here

    return {way.__name__: way for way in (sleeps, waits_for_a_lock, spins, holds_the_gil, is_stopped)}


def hanging_once(hang):
    def train(config, trial):
        state = {"sum": 0}
        for epoch in trial.epochs(state=state):
            if epoch == 3 and trial.attempt == 1:
                hang()
            state["sum"] += epoch
            trial.report(loss=state["sum"])

    return train


@pytest.mark.parametrize("way", ["sleeps", "waits_for_a_lock", "spins", "holds_the_gil", "is_stopped"])
def test_a_hang_is_shown_at_its_line_and_resumed(bench, ways, way):
    trial = bench.run(hanging_once(ways[way]), hang=3)

    assert (trial.status, trial.attempts) == ("completed", 2)
    assert losses(trial) == {1: 1, 2: 3, 3: 6, 4: 10}
    assert bench.judged == [1, 2, 3, 4]
    [incident] = trial.incidents
    assert (incident.cause, incident.epoch, incident.action) == ("hung", 3, "retry")
    assert line_of(ways[way], "# here") in incident.location
    assert incident.outcome == "restarting from epoch 2, attempt 2 of 2"
    assert ("stopped" in incident.message) == (way == "is_stopped")
    assert incident.evidence["limit"] == 3
    assert incident.evidence["memory"] > 0


def test_a_warning_with_the_stack_comes_first(bench, ways):
    trial = bench.run(hanging_once(ways["sleeps"]), hang=3)

    assert trial.warnings[0].kind == "nearly_hung"
    assert line_of(ways["sleeps"], "# here") in trial.warnings[0].stack
    assert trial.warnings[0].time < trial.incidents[0].time
    assert "trial.allow" in trial.incidents[0].fix


@pytest.mark.parametrize("way", ["waits_for_a_lock", "spins"])
def test_faulthandler_gives_the_line_where_py_spy_is_refused(bench, ways, way, monkeypatch):
    monkeypatch.setattr(stack_reading.shutil, "which", lambda *names, **places: "false")

    trial = bench.run(hanging_once(ways[way]), hang=1.5, checkpoints=None)

    assert line_of(ways[way], "# here") in trial.incidents[0].location


def test_a_hang_on_import_is_at_start_up(bench):
    (bench.folder.path / "slow.py").write_text("import time\nprint('importing')\ntime.sleep(600)\n")

    trial = bench.run("slow.py:train", startup=1.5, retries=0)

    [incident] = trial.incidents
    assert (trial.status, trial.cause, incident.phase) == ("failed", "hung", "startup")
    assert incident.location == "slow.py:3 in <module>"
    assert incident.log_tail == "importing"


def test_a_blocked_loader_worker_is_shown_with_its_own_stack(torch_bench):
    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            time.sleep(600 if index == 3 else 0)
            return index

    def train(config, trial):
        from torch.utils.data import DataLoader

        for epoch in trial.epochs():
            if epoch == 2:
                list(DataLoader(Rows(), num_workers=2))
            trial.report(loss=1)

    [incident] = torch_bench.run(train, hang=3, retries=0).incidents

    assert incident.location.endswith(f"{line_of(Rows.__getitem__, 'sleep')} in __getitem__ (DataLoader worker 1)")
    assert line_of(train, "list(") in incident.stack
    assert "num_workers=0" in incident.fix


def test_a_hang_in_saving_and_then_in_loading_goes_back_to_the_last_whole_checkpoint(bench):
    def train(config, trial):
        class Model:
            total = 0

            def state_dict(self):
                time.sleep(600 if self.total == 3 and trial.attempt == 1 else 0)
                return {"total": self.total}

            def load_state_dict(self, state):
                time.sleep(600 if trial.attempt == 2 else 0)
                self.total = state["total"]

        model = Model()
        for _ in trial.epochs(model=model):
            model.total += 1
            trial.report(loss=model.total)

    trial = bench.run(train, hang=3, retries=2)

    assert [(incident.phase, incident.location.split()[-1]) for incident in trial.incidents] == [
        ("checkpoint", "state_dict"),
        ("checkpoint", "load_state_dict"),
    ]
    assert all(incident.outcome.startswith("restarting from epoch 2") for incident in trial.incidents)
    assert (trial.status, losses(trial)) == ("completed", {1: 1, 2: 2, 3: 3, 4: 4})
    assert bench.judged == [1, 2, 3, 4]


@pytest.mark.parametrize(("where", "prune_at"), [("finally", None), ("finally", 2), ("exit", None), ("thread", 2)])
def test_a_hang_after_the_last_epoch_keeps_the_result(bench, where, prune_at):
    def train(config, trial):
        if where == "exit":
            atexit.register(time.sleep, 600)
        if where == "thread":
            threading.Thread(target=time.sleep, args=(600,)).start()
        try:
            for epoch in trial.epochs():
                trial.report(loss=epoch)
        finally:
            time.sleep(600 if where == "finally" else 0)

    trial = bench.run(train, hang=1.5, shutdown=1.5, prune_at=prune_at, checkpoints=None)

    assert (trial.status, trial.cause, trial.attempts) == ("pruned" if prune_at else "completed", None, 1)
    assert trial.incidents[0].action == "keep"
    assert trial.warnings[-1].kind == "after_last_epoch"


def test_a_hang_while_an_exception_unwinds_is_not_a_success(bench):
    def train(config, trial):
        try:
            for epoch in trial.epochs():
                trial.report(loss=epoch)
                raise ValueError
        finally:
            time.sleep(600)

    assert bench.run(train, hang=1.5, retries=0).status == "failed"


def test_the_same_hang_on_every_attempt_fails_the_trial(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            time.sleep(600 if epoch == 2 else 0)
            trial.report(loss=epoch)

    trial = bench.run(train, hang=1, checkpoints=None)

    assert (trial.status, trial.cause, trial.attempts, trial.epochs) == ("failed", "hung", 2, 1)
    assert [incident.action for incident in trial.incidents] == ["retry", "fail"]
    assert trial.incidents[0].signature == trial.incidents[1].signature


def test_an_allowance_covers_a_quiet_stretch_and_has_an_end(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            if epoch > 1:
                with trial.allow("20m" if epoch == 2 else "2s"):
                    time.sleep(2 if epoch == 2 else 600)
            trial.report(loss=epoch)

    [incident] = bench.run(train, hang=1, stale=1, retries=0, checkpoints=None).incidents

    assert (incident.cause, incident.epoch) == ("hung", 3)
    assert "limit 2 s by trial.allow" in incident.message
