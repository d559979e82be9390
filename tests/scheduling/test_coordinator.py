"""The coordinator alone, with no Ray, process or socket: any order of events, and a kill after any line."""

import copy
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.coordination import MemoryJournal, experiment_of, resume
from tunekit.spec.errors import InputError
from tunekit.spec.events import AttemptStarted, Decided, Incident, Reported, TrialCreated, TrialEnded, TrialReopened

EPOCHS, TRIALS = 9, 12
SCHEDULERS = ["auto", "asha", {"type": "asha", "reduction": 2}, "median", "none"]


def simulate(search, journal, seed, slots, faults, retry_failed=False):
    """Plays the supervisors, whose moves are interleaved at random, until the search is over."""
    coordinator, chance = resume(search, journal, retry_failed), random.Random(seed)
    running, seconds = {}, 0.0
    while running or coordinator.has_work or coordinator.begin_confirmation():
        coordinator.advance(seconds := seconds + 1)
        if len(running) < slots and (trial := coordinator.next_trial()):
            assert trial.id not in running
            assert not trial.is_final
            running[trial.id] = supervise(coordinator, journal, trial, chance, faults)
        elif running and not next(running[number := chance.choice(list(running))], False):
            del running[number]
    return coordinator


def supervise(coordinator, journal, trial, chance, faults):
    """Yields True wherever another supervisor could come in between."""
    may_go_on = coordinator.may_go_on(trial)
    journal.append(AttemptStarted(trial.id, trial.attempts + 1))
    while may_go_on and trial.epochs < coordinator.experiment.epochs and not coordinator.early_ending:
        yield True
        epoch = trial.epochs + 1
        if chance.random() < faults / 2:
            journal.append(Incident(trial.id, trial.attempts, "diverged", epoch, "epoch", "loss is nan"))
            journal.append(TrialEnded(trial.id, "failed", "diverged"))
            return coordinator.returned(trial)
        journal.append(Reported(trial.id, trial.attempts, epoch, {"loss": trial.config["x"] + 1 / epoch}))
        yield True
        if chance.random() < faults:
            return coordinator.lost(trial, "node_lost", "its supervisor died")
        may_go_on = coordinator.may_go_on(trial)
    yield True
    status = "completed" if trial.epochs == coordinator.experiment.epochs else "interrupted" if may_go_on else "pruned"
    journal.append(TrialEnded(trial.id, status))
    return coordinator.returned(trial)


def decisions(events):
    return [event for event in events if isinstance(event, TrialCreated | Decided)]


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
            assert event.epoch <= stopped.get(key, EPOCHS)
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
        assert len(journal.record.trials) <= TRIALS
        assert coordinator.spent <= (time_budget or coordinator.spent) + 3 * slots + 1  # Each slot has to wind down.

    assert coordinator.ending.reason in ("trials", "time_budget", "same_failure")
    if coordinator.ending.reason == "trials":
        assert [trial.is_final for trial in journal.record.trials.values()] == [True] * TRIALS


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
    runs = [(run.confirms, run.seed) for run in whole.record.confirmation_runs]
    assert len(set(runs)) == len(runs) == 4
    assert len({seed for _, seed in runs} - {trial.seed for trial in whole.record.own_trials}) == 2

    for cut in range(len(whole.events) + 1):
        journal = MemoryJournal(whole.events[:cut])
        simulate(search, journal, seed=0, slots=1, faults=0)

        assert decisions(journal.events) == decisions(whole.events), cut
        assert journal.record.confirmed() == whole.record.confirmed() != {}


def test_a_longer_training_that_is_killed_after_any_line_repeats_no_epoch():
    whole = MemoryJournal()
    simulate(experiment_of(epochs=3, trials=5, scheduler="none"), whole, seed=0, slots=2, faults=0)
    leaders, searched = [trial.id for trial in whole.record.ranking()[:3]], len(whole.events)
    longer = experiment_of(epochs=6, trials=5, scheduler="none")
    simulate(longer, whole, seed=0, slots=2, faults=0)

    for cut in range(searched, len(whole.events) + 1):
        journal = MemoryJournal(whole.events[:cut])
        simulate(longer, journal, seed=0, slots=2, faults=0)

        reports = Counter(event.trial for event in journal.events if isinstance(event, Reported))
        assert reports == {number: 6 if number in leaders else 3 for number in range(5)}, cut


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
