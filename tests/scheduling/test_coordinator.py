"""The coordinator alone, with no Ray, process or socket: any order of events, and a kill after any line."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.coordination import MemoryJournal, experiment_of, resume, simulate
from tunekit.analysis.confirmation import confirmed_json
from tunekit.basics.errors import InputError
from tunekit.model.events import AttemptStarted, Decided, Incident, Reported, TrialCreated, TrialEnded, TrialReopened

EPOCHS, TRIALS = 9, 12
SCHEDULERS = ["auto", "asha", {"type": "asha", "reduction": 2}, "median", "none"]


def decisions(events):
    return [replace(event, time=0) for event in events if isinstance(event, TrialCreated | Decided)]


def assert_decided_once_and_obeyed(events):
    """A trial that was started over is a new one to the scheduler."""
    generation, made, stopped, failed = Counter(), Counter(), {}, set()
    for event in events:
        key = (number := getattr(event, "trial", None), generation[number])
        if isinstance(event, TrialCreated | Decided):
            made[key, getattr(event, "position", "created")] += 1
        if isinstance(event, Decided):
            assert key not in stopped
            stopped |= {key: event.position} if event.verdict == "stop" else {}
        elif isinstance(event, Reported):
            assert event.position <= stopped.get(key, EPOCHS)
        elif isinstance(event, Incident) and event.action == "fail":
            failed.add(number)
        elif isinstance(event, TrialReopened):
            failed.remove(number)
            generation[number] += event.from_scratch
        elif isinstance(event, AttemptStarted):
            assert number not in failed
        elif isinstance(event, TrialEnded) and event.status == "pruned":
            assert key in stopped
    assert set(made.values()) <= {1}


@settings(max_examples=150)
@given(
    scheduler=st.sampled_from(SCHEDULERS),
    seed=st.integers(0, 2**32),
    slots=st.integers(1, 4),
    faults=st.sampled_from([0.0, 0.1, 0.4]),
    time_budget=st.sampled_from([None, 150]),
    cuts=st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=4),
)
def test_no_decision_changes_or_is_made_twice_and_no_budget_is_overrun(
    scheduler, seed, slots, faults, time_budget, cuts
):
    search = experiment_of(epochs=EPOCHS, trials=TRIALS, scheduler=scheduler, time_budget=time_budget)
    journal = MemoryJournal()
    coordinator = simulate(search, journal, seed, slots, faults)
    for resumes, (share, retry_failed) in enumerate(cuts, 1):
        kept = journal.events[: round(share * len(journal.events))]
        journal = MemoryJournal(kept)
        coordinator = simulate(search, journal, seed + resumes, slots, faults, retry_failed)

        assert_decided_once_and_obeyed(journal.events)
        assert journal.record.trials_used <= TRIALS
        assert coordinator.spent <= (time_budget or coordinator.spent) + 3 * slots + 1  # Each slot has to wind down.

    assert coordinator.ending.reason in ("trials", "time_budget", "same_failure")
    if coordinator.ending.reason == "trials":
        assert [trial.is_final for trial in journal.record.trials.values()] == [True] * len(journal.record.trials)
        assert journal.record.trials_used == TRIALS


@pytest.mark.parametrize("scheduler", SCHEDULERS[:3])
def test_a_serial_search_that_is_killed_after_any_line_decides_as_it_would_have(scheduler):
    search, whole = experiment_of(epochs=EPOCHS, trials=TRIALS, scheduler=scheduler), MemoryJournal()
    simulate(search, whole, seed=0, slots=1, faults=0)
    assert {event.verdict for event in whole.events if isinstance(event, Decided)} == {"go", "stop"}

    for cut in range(len(whole.events)):
        journal = MemoryJournal(whole.events[:cut])
        simulate(search, journal, seed=0, slots=1, faults=0)

        assert decisions(journal.events) == decisions(whole.events), cut


def test_a_resume_obeys_a_verdict_that_the_scheduler_would_no_longer_give():
    search, journal = experiment_of(epochs=EPOCHS, trials=TRIALS), MemoryJournal()
    simulate(search, journal, seed=0, slots=1, faults=0)
    cut = next(index for index, event in enumerate(journal.events) if getattr(event, "verdict", "") == "stop")
    stop = copy.copy(journal.events[cut])

    journal = MemoryJournal(journal.events[: cut + 1])
    simulate(experiment_of(epochs=EPOCHS, trials=TRIALS, scheduler="none"), journal, seed=0, slots=1, faults=0)

    trial = journal.record.trials[stop.trial]
    assert (trial.status, trial.epochs) == ("pruned", stop.position)


def test_a_confirmation_that_is_killed_after_any_line_runs_each_seed_once():
    search, whole = experiment_of(epochs=3, trials=4, confirm={"top": 2, "seeds": 2}), MemoryJournal()
    simulate(search, whole, seed=0, slots=1, faults=0)
    runs = [(run.parent, run.seed) for run in whole.record.forks]
    assert len(set(runs)) == len(runs) == 4
    assert len({seed for _, seed in runs} - {trial.seed for trial in whole.record.own_trials}) == 2

    for cut in range(len(whole.events) + 1):
        journal = MemoryJournal(whole.events[:cut])
        simulate(search, journal, seed=0, slots=1, faults=0)

        assert decisions(journal.events) == decisions(whole.events), cut
        assert confirmed_json(journal.record) == confirmed_json(whole.record) != []


def test_an_added_config_and_a_stop_outlast_a_kill():
    search, journal = experiment_of(epochs=3, trials=1), MemoryJournal()
    coordinator = resume(search, journal)
    coordinator.stop(coordinator.next_trial().id)
    coordinator.add({"x": 0.5})

    simulate(search, journal := MemoryJournal(journal.events), seed=0, slots=1, faults=0)

    stopped, added = journal.record.trials.values()
    assert (stopped.status, stopped.epochs, added.status, added.config) == ("pruned", 0, "completed", {"x": 0.5})


@pytest.mark.parametrize(
    ("verb", "argument", "said"),
    [
        ("add", {"y": 1}, "y"),
        ("add", {"x": 0.95}, "does not meet `require`"),
        ("stop", 3, "there is no trial 3"),
        ("change", {"epochs": 4}, "cannot change"),
        ("change", {"trials": -1}, "trials"),
        ("change", {"trials": None}, "no end"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_line(verb, argument, said):
    coordinator = resume(experiment_of(require=["x < 0.9"]), journal := MemoryJournal())

    with pytest.raises(InputError, match=said):
        getattr(coordinator, verb)(argument)

    assert len(journal.events) == 1


def test_set_is_checked_as_the_file_is():
    coordinator = resume(experiment_of({"x": {"grid": [1, 2, 3]}}, trials=3), MemoryJournal())

    with pytest.raises(InputError, match="cannot try all 3 cells"):
        coordinator.change({"trials": 2})
