"""A large checkpoint is written while the training goes on, and is still exact and whole."""

import errno
import os
import signal
import threading
import time

import pytest

from support.frameworks import FRAMEWORKS
from tunekit.model.events import CheckpointSaved, Reported
from tunekit.protocol.uplink import Interrupt

WIDTH = 5_000_000


def train(config, trial):
    """A write in the background waits until the next epoch has changed the weights, or for a second."""
    import torch

    model = torch.nn.ParameterDict({"a": (shared := torch.nn.Parameter(torch.zeros(WIDTH))), "b": shared})
    real, has_moved_on, written = torch.save, threading.Event(), []

    def save(state, file):
        if threading.current_thread() is not threading.main_thread():
            written.append(has_moved_on.wait(1))
            if config.get("fault") == "kill" and (trial.attempt, len(written)) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            if config.get("fault") == "disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(state, file)

    torch.save = save
    for epoch in trial.epochs(model=model):
        shared.data += 1
        has_moved_on.set()
        time.sleep(0.1)
        trial.report(loss=-shared[-1].item())
        has_moved_on.clear()
        if config.get("after_the_report"):
            shared.data += 10
        if epoch == config.get("leaves_at"):
            break
    trial.report(overlapped=sum(written), in_the_background=len(written))


def weights(bench, saved):
    import torch

    return torch.load(bench.folder.locate(saved.path) / "model.pt")


@pytest.mark.parametrize("after_the_report", [False, True])
def test_each_checkpoint_has_the_state_of_its_score_though_the_training_went_on(torch_bench, after_the_report):
    held = {}

    def look(event, uplink):
        if isinstance(event, CheckpointSaved):
            held[event.position] = -weights(torch_bench, event)["b"].max().item()

    trial = torch_bench.run(train, config={"after_the_report": after_the_report}, on_event=look)

    assert held == {score.position: score.value for score in trial.scores}
    assert (trial.status, trial.summary["in_the_background"]) == ("completed", 4)
    assert trial.summary["overlapped"] >= 1
    assert trial.checkpoints[-1].size < (1.1 + after_the_report * 1.1) * 4 * WIDTH  # Tied weights are written once.


def test_a_kill_in_mid_save_loses_only_that_checkpoint(torch_bench):
    trial = torch_bench.run(train, config={"fault": "kill", "after_the_report": True})

    assert [score.value for score in trial.scores] == [-1, -12, -23, -34]
    assert "restarting from epoch 1" in trial.incidents[0].outcome


@pytest.mark.parametrize(("ending", "status"), [("prune", "pruned"), ("break", "completed"), ("stop", "interrupted")])
def test_a_trial_ends_only_with_its_last_checkpoint(torch_bench, ending, status):
    def stop(event, uplink):
        if ending == "stop" and isinstance(event, Reported) and event.position == 2:
            uplink.interrupt = Interrupt(5, 60)

    config, prune_at = {"leaves_at": 2 if ending == "break" else None}, 2 if ending == "prune" else None
    trial = torch_bench.run(train, config=config, prune_at=prune_at, on_event=stop)

    assert (trial.status, trial.position, trial.checkpoints[-1].position) == (status, 2, 2)
    assert weights(torch_bench, trial.checkpoints[-1])["a"][0] == 2


def test_a_full_disk_in_the_background_stops_the_search_and_records_no_checkpoint(torch_bench):
    trial = torch_bench.run(train, config={"fault": "disk"})

    assert (trial.status, trial.checkpoints, trial.incidents[0].ends_search) == ("interrupted", [], "disk_full")


def test_where_memory_is_short_the_state_is_written_in_place(torch_bench, monkeypatch):
    from tunekit.supervision.observer import Observer

    monkeypatch.setattr(Observer, "memory_limit", lambda self: max(self.memory.total, self._peak) + 6 * WIDTH)
    monkeypatch.setattr(Observer, "_judge_memory", lambda self: None)

    trial = torch_bench.run(train)

    assert (trial.status, trial.summary["in_the_background"]) == ("completed", 0)
    assert weights(torch_bench, trial.checkpoints[-1])["a"][0] == 4


def fit_with_lightning(config, trial):
    import lightning
    import torch

    import tunekit

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(WIDTH))

        def training_step(self, batch):
            if (trial.attempt, self.current_epoch) == (1, 3):
                os._exit(1)
            return self.weight.sum()

        def on_train_epoch_end(self):
            self.log("loss", self.weight[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def save(state, file):
        (trial.dir / threading.current_thread().name).touch()
        real(state, file)

    real, torch.save = torch.save, save
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=4, callbacks=[tunekit.LightningCallback()], **quiet).fit(Model(), [0])


@pytest.mark.slow
def test_lightning_saves_in_the_background_and_restarts_from_that(bench_with):
    bench = bench_with(*FRAMEWORKS)

    trial = bench.run(fit_with_lightning)

    assert (trial.attempts, [score.value for score in trial.scores]) == (2, [-1, -2, -3, -4])
    assert "restarting from epoch" in trial.incidents[0].outcome
    assert [file.name for file in bench.folder.files(trial.id).iterdir()] == ["tunekit-save_0"]
