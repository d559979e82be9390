"""While a slow disk takes one large state, a newer one waits in memory. The disk here is as slow as each test says."""

import errno
import os
import signal
import threading
from concurrent.futures import Future
from itertools import chain, repeat

import pytest

from tunekit.experiment.settings import Checkpoints
from tunekit.model.events import CheckpointSaved

WIDTH = 4_100_000
IMPROVING = [6, 5, 4, 3, 2, 1]


def slow_down_the_disk(config, trial, model):
    """It then takes nothing until the training waits for it. Returns a function that says what it has seen."""
    import torch

    real_save, real_result, is_awaited = torch.save, Future.result, threading.Semaphore(0)
    waits, buffers = [], set()

    def save(state, file):
        if threading.current_thread() is not threading.main_thread():
            buffers.add(state["weights"].data_ptr())
            assert is_awaited.acquire(timeout=60)
            if (trial.attempt, state["weights"][0]) == (1, config.get("killed_while_writing")):
                os.kill(os.getpid(), signal.SIGKILL)
            if state["weights"][0] == config.get("fails_to_write"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_save(state, file)

    def result(future):
        if not future.done():
            waits.append(int(model["weights"][0]))
            is_awaited.release(100 if config.get("fails_to_write") else 1)
        return real_result(future)

    torch.save, Future.result = save, result
    return lambda: {"first_wait": waits[0], "copies": len(buffers)}


def train(config, trial):
    """The weights are the number of the epoch."""
    import torch

    model = torch.nn.ParameterDict({"weights": torch.nn.Parameter(torch.zeros(WIDTH))})
    seen = slow_down_the_disk(config, trial, model)
    for epoch in trial.epochs(model=model):
        model["weights"].data += 1
        if config.get("scores_in_mid_epoch") and epoch == 3:
            trial.report(loss=4.5, epoch=2.5)
        trial.report(loss=config["losses"][epoch - 1])
    trial.report(**seen())


def run(bench, losses, every=None, settings=None, **config):
    """Returns the trial, and the weights that each checkpoint held when the journal listed it."""
    import torch

    held = []

    def look(event, uplink):
        if isinstance(event, CheckpointSaved):
            weights = torch.load(bench.folder.locate(event.path) / "model.pt")["weights"]
            assert weights.min() == weights.max()
            held.append((event.position, weights[0].item()))

    settings = {"epochs": len(losses), "checkpoints": Checkpoints(every=every)} | (settings or {})
    trial = bench.run(train, config={"losses": losses} | config, on_event=look, **settings)
    assert not trial.has_unsaved_state
    return trial, held


def exactly(*epochs):
    return [(epoch, epoch) for epoch in epochs]


def test_a_new_best_replaces_the_one_that_waits_and_the_training_waits_only_at_its_end(torch_bench):
    trial, held = run(torch_bench, IMPROVING)

    assert held == exactly(1, 6)
    assert (trial.summary, trial.best_checkpoint.position) == ({"first_wait": 6, "copies": 2}, 6)
    assert not list(torch_bench.folder.locate(trial.best_checkpoint.path).parent.glob(".*"))


def test_the_best_state_is_not_replaced_by_a_later_and_worse_one(torch_bench):
    trial, held = run(torch_bench, [6, 5, 1, 3, 4, 5])

    assert held == exactly(1, 3, 6)
    assert (trial.summary, trial.best_checkpoint.position) == ({"first_wait": 6, "copies": 2}, 3)


@pytest.mark.parametrize("needs", [{"every": 1}, {"settings": {"interval": 1}}], ids=["every", "population"])
def test_checkpoints_that_the_user_or_a_population_needs_are_all_written(torch_bench, needs):
    trial, held = run(torch_bench, IMPROVING[:4], **needs)

    assert (held, trial.summary) == (exactly(1, 2, 3, 4), {"first_wait": 3, "copies": 2})


def test_a_place_to_restart_from_is_not_replaced_by_a_score_in_mid_epoch(torch_bench):
    _, held = run(torch_bench, IMPROVING[:3], scores_in_mid_epoch=True)

    assert held == exactly(1, 2, 3)


@pytest.mark.parametrize(("epoch", "outcome"), [(1, "starting over"), (3, "restarting from epoch 1")])
def test_after_a_kill_the_best_state_that_was_only_in_memory_is_made_again(torch_bench, epoch, outcome):
    trial, held = run(torch_bench, [6, 5, 1, 3, 4], killed_while_writing=epoch)

    assert outcome in trial.incidents[0].outcome
    assert (trial.status, trial.best_checkpoint.position) == ("completed", 3)
    assert held == exactly(*(position for position, _ in held))


def test_no_checkpoint_is_recorded_after_one_that_could_not_be_written(torch_bench):
    trial, held = run(torch_bench, [1, 2, 3], fails_to_write=1)

    assert (trial.status, held, trial.incidents[0].ends_search) == ("interrupted", [], "disk_full")


def test_without_room_for_a_second_copy_the_training_waits_for_the_first(torch_bench, monkeypatch):
    rooms = chain([10 * WIDTH], repeat(6 * WIDTH))  # The first copy takes 4 bytes for each weight.
    monkeypatch.setattr("tunekit.supervision.observer.Observer.headroom", lambda observer: next(rooms))

    trial, held = run(torch_bench, IMPROVING[:3])

    assert (held, trial.summary) == (exactly(1, 2, 3), {"first_wait": 2, "copies": 1})
