"""Memory that is not the trial's fault."""

import collections
import mmap
import time

import pytest

from tunekit.supervision import crowding, supervisor
from tunekit.system import machine

CUDA = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which 1 GiB is free. "
    "Of the allocated memory {} GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
)


def test_a_mapped_file_larger_than_the_limit_does_not_count(bench):
    def train(config, trial):
        with (trial.dir / "data").open("w+b") as file:
            file.truncate(300_000_000)
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        for epoch in trial.epochs():
            sum(data[::4096])
            time.sleep(0.6)
            trial.report(loss=epoch)

    assert bench.run(train, memory="200MB").incidents == []


def test_a_cache_that_levels_off_below_the_limit_is_not_restarted(bench):
    def train(config, trial):
        cache = collections.deque(maxlen=8)
        for epoch in trial.epochs(state={}):
            cache.append(b"x" * 50_000_000)
            trial.report(loss=epoch)

    assert bench.run(train, memory="500MB", epochs=12).incidents == []


@pytest.mark.parametrize(("held", "attempts"), [(10, 2), (39, 1)])
def test_a_shared_gpu_that_neighbours_have_filled_is_not_blamed_on_the_config(bench, held, attempts):
    def train(config, trial):
        if trial.attempt == 1:
            raise RuntimeError(CUDA.format(held))
        trial.report(loss=1)

    trial = bench.run(train, gpu=0.5)

    assert (trial.attempts, trial.incidents[0].cause) == (attempts, "oom")
    assert bool(trial.incidents[0].need) == (trial.status == "completed") == (attempts == 2)


def test_a_trial_that_was_crowded_out_waits_for_room(bench, monkeypatch):
    def train(config, trial):
        if trial.attempt == 1:
            raise MemoryError
        trial.report(loss=1)

    free, has_room = [10**9], crowding.has_room

    def frees_some(evidence):
        free[0] += 10**9
        return has_room(evidence)

    monkeypatch.setattr(machine, "memory", lambda: machine.MachineMemory(16 * 10**9, free[0]))
    monkeypatch.setattr(supervisor.crowding, "has_room", frees_some)

    trial = bench.run(train, room=4)

    assert (trial.status, trial.incidents[0].evidence["room"], free) == ("completed", 3.6e9, [4e9])
