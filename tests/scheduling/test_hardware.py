"""Who is blamed for a fault, and where its trial goes on."""

from types import SimpleNamespace

import pytest

from tunekit.model.events import AttemptEnded, AttemptStarted, Incident
from tunekit.model.objective import Objective
from tunekit.model.place import Place
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.scheduling.hardware import Hardware

A, B, C = (Place(name, name) for name in "abc")


class Machines:
    def __init__(self, *places):
        self.warnings, self.trials, self.now = [], {}, 0
        journal = SimpleNamespace(append=self.warnings.append)
        self.hardware = Hardware(journal, lambda taken: bool(set(places) - set(taken)))

    def attempt(self, number, began=None):
        trial = self.trials.setdefault(number, TrialRecord(number, Objective("loss", "min", "best")))
        self.now += 2
        trial.apply(AttemptStarted(number, trial.attempts + 1, time=began or self.now))
        trial.apply(AttemptEnded(number, trial.attempts, 1, time=self.now + 1))
        return trial

    def fault(self, number, place, began=None):
        trial = self.attempt(number, began)
        restarts = self.hardware.restarts_after_a_fault(trial, place)
        trial.apply(Incident(number, trial.attempts, "hardware", 1, "epoch", "ECC", "restart"))
        return restarts

    def fail(self, number, place, may_be_the_machines=True, signature="exception | KeyError | train.py:3"):
        trial = self.attempt(number)
        moves = self.hardware.moves_after_a_failure(trial, place, may_be_the_machines, signature)
        trial.apply(Incident(number, trial.attempts, "exception", 1, "epoch", "", "restart", signature=signature))
        return moves


def test_a_trial_avoids_the_place_of_its_fault_only_if_there_is_another():
    one, two = Machines(A), Machines(A, B)

    assert one.fault(0, A)
    assert two.fault(0, A)

    assert (one.hardware.usable(0, [A]), two.hardware.usable(0, [A, B])) == ([A], [B])
    assert two.hardware.usable(1, [A, B]) == [A, B]


@pytest.mark.parametrize("trials", [[0, 0, 1], [0] * 5])
def test_faults_in_a_row_set_a_place_aside(trials):
    machines = Machines(A)
    for trial in trials:
        assert not machines.hardware.set_aside
        assert machines.fault(trial, A)

    assert machines.hardware.is_all_set_aside
    assert [warning.kind for warning in machines.warnings] == ["set_aside"]


def test_a_success_clears_a_place_and_one_fault_of_a_shared_gpu_counts_once():
    machines = Machines(A)
    for trial in range(8):
        machines.fault(trial, A, began=1)
    for trial in range(8, 16):
        machines.fault(trial, A)
        machines.hardware.ended_well(trial, A)

    assert not machines.hardware.set_aside


def test_a_trial_that_alone_keeps_meeting_the_error_fails_and_the_place_stays():
    machines = Machines(A)
    assert [machines.fault(0, A), machines.fault(0, A)] == [True, True]
    machines.hardware.ended_well(1, A)

    assert not machines.fault(0, A)
    assert not machines.hardware.set_aside


def test_no_trial_is_moved_for_ever():
    machines = Machines(*(places := [Place(str(node)) for node in range(20)]))

    assert [machines.fault(0, place) for place in places[:12]] == [True] * 11 + [False]


def test_a_worker_is_set_aside_once_its_failed_trials_have_ended_well_elsewhere():
    machines = Machines(A, B)
    assert all(machines.fail(trial, A) for trial in range(3))
    assert not machines.hardware.set_aside

    for trial in range(3):
        machines.hardware.ended_well(trial, B)

    assert (machines.hardware.set_aside, machines.hardware.is_all_set_aside) == ([A], False)


def test_a_bug_that_fails_everywhere_is_tried_twice_and_blames_no_place():
    machines = Machines(A, B, C)
    for trial in range(6):
        assert [machines.fail(trial, A), machines.fail(trial, B)] == [True, False]

    assert not machines.hardware.set_aside


def test_a_failure_stands_where_trials_have_ended_well_or_there_is_no_other_place():
    machines = Machines(A, B)
    machines.hardware.ended_well(0, A)

    assert not machines.fail(1, A)
    assert not machines.fail(2, B, may_be_the_machines=False)
    assert not Machines(A).fail(0, A)
    assert machines.fail(3, A, may_be_the_machines=False)


def test_a_bug_that_has_followed_a_trial_to_healthy_hardware_moves_no_further_trial():
    machines = Machines(A, B)
    machines.hardware.ended_well(0, B)
    assert [machines.fail(1, A), machines.fail(1, B)] == [True, False]

    assert not any(machines.fail(trial, A) for trial in range(2, 6))
    assert machines.fail(6, A, signature="exception | OSError | train.py:9")


@pytest.mark.parametrize(("free", "is_taken"), [(80, True), (10, False)])
def test_pack_leaves_out_the_memory_of_other_users(free, is_taken):
    queue, gpu = GpuQueue(packs=True), [("node", "0")]
    queue.request(0, gpu, alone=False, now=0)
    for now in range(1, 6):
        vitals = SimpleNamespace(steps=now, gpu_memory=20, gpu_size=100, gpu_free=free)
        queue.observe(0, vitals, now)

    assert bool(queue.request(1, gpu, alone=False, now=6)) == is_taken
