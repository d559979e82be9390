"""The search's loop on a backend that the test plays, with a clock that the test moves."""

from contextlib import closing
from dataclasses import replace

import pytest

from support.coordination import experiment_of
from tunekit.driver import live_status
from tunekit.driver.backend import Ended, Node
from tunekit.driver.capacity import Capacity
from tunekit.driver.loop import SearchLoop
from tunekit.driver.supervisors import SUPERVISOR_SILENCE
from tunekit.model.events import AttemptStarted, Reported, TrialEnded
from tunekit.model.place import Place
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Placement, Plan, Rules
from tunekit.scheduling.coordinator import Coordinator
from tunekit.store.folder import SearchFolder
from tunekit.store.live import LIVE, Demand
from tunekit.store.recorder import Recorder
from tunekit.system.clock import WatchClock


class Played:
    """Implements `Backend`. Each turn takes a second, and `play` does in it what the supervisors would."""

    host, has_other_nodes = "127.0.0.1", False

    def __init__(self, play, places_trials=True):
        self.seconds, self.slots, self.ended, self.killed_at = 0, [], [], []
        self._play, self._places_trials = play, places_trials

    def nodes(self):
        return [Node("here", "here", self.host, {"CPU": 1})]

    def run(self, loop):
        self.loop = loop
        while loop.turn():
            self.seconds += 1
            assert self.seconds < 1000
            for slot in list(self.slots):
                self._play(self, slot)

    def start(self, slot):
        if self._places_trials and self.loop.assign(slot):
            self.slots.append(slot)

    def has_a_supervisor(self, slot):
        return slot in self.slots

    def poll(self):
        news, self.ended = self.ended, []
        return news

    def kill(self, slot):
        self.killed_at.append(self.seconds)
        self.end(slot, is_lost=True)

    def close(self):
        pass

    def end(self, slot, **how):
        self.slots.remove(slot)
        self.ended.append(Ended(slot, **how))


def complete(backend, slot):
    number = slot.trial.id
    for event in AttemptStarted(number, 1), Reported(number, 1, 1, {"loss": 1.0}), TrialEnded(number, "completed"):
        backend.loop.recorder.append(event)
    backend.end(slot)


def search(tmp_path, backend, make_coordinator=Coordinator, **settings):
    experiment, folder = experiment_of(**{"trials": 2} | settings), SearchFolder(tmp_path)
    plan = Plan(Code(tmp_path), Rules(experiment.objective, experiment.axis), Placement(folder))
    plan = plan.with_placement(takes_workers=bool(experiment.ray.workers))
    with closing(Recorder.start_search(folder, None, experiment.describe(), {})) as recorder:
        capacity = Capacity([{"CPU": 1}], plan.placement, backend.nodes, experiment.concurrency)
        clock = WatchClock(lambda: backend.seconds)
        SearchLoop(make_coordinator(experiment, recorder), recorder, plan, backend, capacity, lambda: None, clock).run()
    return recorder.record


def test_a_silent_supervisor_is_killed_at_its_limit_and_its_trial_goes_on(tmp_path):
    backend = Played(lambda backend, slot: backend.killed_at and complete(backend, slot))

    record = search(tmp_path, backend)

    assert backend.killed_at == [SUPERVISOR_SILENCE + 1]
    assert (record.state, [trial.status for trial in record.trials.values()]) == ("finished", ["completed"] * 2)
    assert record.trials[0].incidents[0].message == "its supervisor was silent for 30 s, and was killed"


def test_a_trial_whose_supervisors_keep_failing_fails_after_the_third(tmp_path):
    record = search(tmp_path, Played(lambda backend, slot: backend.end(slot, error="a bug")), trials=1)

    assert [incident.action for incident in record.trials[0].incidents] == ["restart", "restart", "fail"]


def test_a_trial_that_is_never_placed_ends_the_search_at_the_deadline(tmp_path):
    backend = Played(complete, places_trials=False)

    record = search(tmp_path, backend, ray={"wait": 100})

    assert (record.reason, record.trials[0].cause, backend.seconds) == ("unschedulable", "unschedulable", 101)


@pytest.mark.parametrize("method", ["next_trial", "returned"])
def test_the_coordinator_reads_the_trials_only_under_the_lock_that_a_rewind_takes(tmp_path, method):
    was_locked = []

    def make_coordinator(experiment, recorder):
        coordinator = Coordinator(experiment, recorder)
        call = getattr(coordinator, method)
        setattr(coordinator, method, lambda *given: (was_locked.append(recorder.lock._is_owned()), call(*given))[1])
        return coordinator

    search(tmp_path, Played(complete), make_coordinator)

    assert set(was_locked) == {True}


@pytest.mark.parametrize(
    ("cpus", "settings", "expected"),
    [
        (0.5, {}, Demand(lacks_machines=True, too_small=["a"])),
        (1, {}, Demand(lacks_machines=True, has_a_fitting_machine=True)),
        (1, {"concurrency": 1}, Demand(has_a_fitting_machine=True)),
        (3, {}, Demand(has_a_fitting_machine=True)),
    ],
    ids=["too small", "a trial is left", "at the concurrency", "no trial is left"],
)
def test_workers_are_asked_for_only_while_one_would_get_a_trial(tmp_path, monkeypatch, cpus, settings, expected):
    monkeypatch.setattr(live_status, "_SECONDS_BETWEEN_WRITES", 0.0)
    demands = []

    def play(backend, slot):
        demands.append(LIVE.read(SearchFolder(tmp_path).live).demand)
        complete(backend, slot)

    backend = Played(play)
    backend.nodes = lambda: [Node("there", "there", backend.host, {"CPU": cpus, "launch-a": 1})]

    search(tmp_path, backend, ray={"workers": {"launch": "srun"}}, **settings)

    # No supervisor that the test plays sends vitals, so each trial is still starting.
    assert demands[0] == replace(expected, is_starting_a_trial=True)


@pytest.mark.parametrize(("attempts_begin", "status"), [(1, "completed"), (3, "failed")])
def test_a_lost_worker_counts_against_a_trial_only_if_an_attempt_was_running(tmp_path, attempts_begin, status):
    def play(backend, slot):
        losses = len(slot.trial.incidents)
        if losses < attempts_begin:
            backend.loop.recorder.append(AttemptStarted(0, losses + 1))
        if losses < 5:
            backend.end(slot, is_lost=True)
        else:
            complete(backend, slot)

    record = search(tmp_path, Played(play), trials=1, ray={"workers": True})

    assert record.trials[0].status == status


def test_a_worker_that_is_set_aside_is_named_and_the_search_waits_in_the_queue_for_another(tmp_path, monkeypatch):
    monkeypatch.setattr(live_status, "_SECONDS_BETWEEN_WRITES", 0.0)
    monkeypatch.setattr("tunekit.driver.places.WAIT_ON_A_CLUSTER", 5)
    demands = {}

    def play(backend, slot):
        if backend.seconds == 1:
            backend.loop._hardware.set_aside.append(Place("bad"))
            slot.lease.places, slot.lease.is_given_back = [Place("bad")], True
        elif not slot.lease.is_given_back:
            complete(backend, slot)

    def nodes():
        demands[backend.seconds] = LIVE.read(SearchFolder(tmp_path).live).demand
        name = "bad" if backend.seconds < 20 else "good"
        return [Node(name, name, backend.host, {"CPU": 2, f"launch-{name}": 1})]

    backend = Played(play)
    backend.nodes = nodes

    record = search(tmp_path, backend, trials=1, ray={"workers": {"launch": "srun"}})

    assert demands[3] == Demand(lacks_machines=True, set_aside=["bad"])
    assert (record.state, record.trials[0].status) == ("finished", "completed")
