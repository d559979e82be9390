"""The queue for shared GPUs, against a simulated GPU in simulated time."""

import random
from dataclasses import dataclass

import pytest

from tunekit.model.attempt_log import AttemptLog
from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.gpu_need import GpuNeed
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.store.live import Vitals

KEY, SIZE, TICK, START = ("node", "0"), 800, 0.5, 3.0


@dataclass
class Training:
    memory: int
    rate: float
    seconds: float
    alone: bool = False
    age: float | None = None
    done: float = 0.0


def hours(trials, busy, penalty, memory, seconds, fixed=None):
    """Alone, a trial keeps the GPU `busy` for a share of the time. Each neighbour costs it a `penalty` besides."""
    draw, queue, now = random.Random(0), GpuQueue(packs=not fixed), 0.0
    waiting = [
        Training(round(memory * 10 ** draw.random()), 10 * 50 ** draw.random(), seconds * draw.uniform(0.5, 1.5))
        for _ in range(trials)
    ]
    slots = {}
    while waiting or slots:
        now += TICK
        assert now < 10**6
        while waiting and len(slots) < (fixed or queue.capacity({"node": 1})):
            slots[len(waiting)] = waiting[-1]
            waiting.pop()
        for number, trial in slots.items():
            if trial.age is None and queue.request(number, [KEY], trial.alone, now):
                trial.age = 0.0
        stepping = [trial for trial in slots.values() if (trial.age or 0) >= START]
        speed = min(1, 1 / (busy * max(len(stepping), 1))) / (1 + penalty * max(len(stepping) - 1, 0))
        for number, trial in [each for each in slots.items() if each[1].age is not None]:
            trial.age += TICK
            if trial.age == START and sum(each.memory for each in slots.values() if (each.age or 0) >= START) > SIZE:
                assert not trial.alone
                trial.alone, trial.age = True, None
            elif trial.age > START:
                trial.done += TICK * speed * draw.uniform(0.85, 1.15)
                use = {"steps": trial.done * trial.rate, "gpu_memory": trial.memory, "gpu_size": SIZE}
                queue.observe(number, Vitals("epoch", 1, 0, 0, 1, 0, **use), now)
            if trial.age is None or trial.done >= trial.seconds:
                queue.release(number, now)
        slots = {number: trial for number, trial in slots.items() if trial.done < trial.seconds}
    return now / 3600


@pytest.mark.slow
@pytest.mark.parametrize(("trials", "seconds"), [(400, 4), (80, 30)])
@pytest.mark.parametrize(
    ("busy", "penalty", "memory"),
    [(0.15, 0.01, 4), (0.45, 0.02, 4), (1, 0.02, 4), (1, 0.3, 4), (0.15, 0.01, 30), (0.15, 0.01, 75)],
)
def test_packing_is_nearly_as_quick_as_the_best_fraction(busy, penalty, memory, trials, seconds):
    gpu = trials, busy, penalty, memory, seconds

    assert min(hours(*gpu, fixed) for fixed in (1, 2, 3, 4, 6, 8, 16)) / hours(*gpu) >= 0.9


def test_a_trial_that_is_to_run_alone_waits_for_the_others_and_keeps_newcomers_out():
    queue = GpuQueue()

    def starts(*trials):
        return [trial for trial in trials if queue.request(trial, [KEY], trial == 1, 0)]

    assert starts(0, 1, 2) == [0]
    queue.release(0, 1)
    assert starts(2, 1, 3) == [1]
    queue.release(1, 2)
    assert starts(2, 3) == [2, 3]


def test_a_trial_that_waits_on_a_full_node_keeps_none_from_another():
    queue = GpuQueue(packs=True)
    assert [queue.request(trial, [KEY], False, 0) for trial in (0, 1)] == [KEY, None]

    assert (queue.capacity({"node": 1}), queue.capacity({"node": 1, "other": 1})) == (2, 3)


def test_only_kinds_of_config_that_have_proved_not_to_use_a_gpu_go_without():
    def trial(model, held=None):
        draws = {"model": model, "depth": "3" if held is None else "4"}
        return TrialRecord(0, Objective("loss", "min"), draws=draws, attempt_log=AttemptLog(gpu_memory=held))

    need = GpuNeed()
    need.note(trial("forest"))
    assert need.is_needed_by(trial("forest"))
    need.note(trial("forest", held=0))
    assert [need.is_needed_by(trial(model)) for model in ("forest", "net")] == [False, True]
    need.note(trial("net", held=1))
    assert need.is_needed_by(trial("forest"))
