"""`trainings`, the end of a `time_budget`, `plateau` and `defaults`, on the coordinator alone."""

import copy
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.coordination import MemoryJournal, experiment_of, falling, simulate
from tunekit.analysis.defaults import defaults_json, defaults_line
from tunekit.analysis.outlook import outlook_json
from tunekit.basics.errors import InputError
from tunekit.model.events import Reported, TrialCreated
from tunekit.model.spending import trainings_used

EPOCHS = 12


def run(journal=None, slots=1, curve=falling, faults=0, space=None, **keys):
    journal = journal or MemoryJournal()
    search = experiment_of(space, **{"epochs": EPOCHS, "trials": None} | keys)
    return simulate(search, journal, slots=slots, curve=curve, faults=faults), journal


def epochs_run(journal):
    return sum(isinstance(event, Reported) for event in journal.events)


def created(journal):
    return [(event.config, event.seed, event.parent) for event in journal.events if isinstance(event, TrialCreated)]


@settings(max_examples=60)
@given(trainings=st.integers(2, 12), slots=st.integers(1, 5), repeats=st.integers(1, 2), seed=st.integers(0, 99))
def test_trainings_are_spent_but_never_overrun_and_no_trial_is_cut_short(trainings, slots, repeats, seed):
    coordinator, journal = run(trainings=trainings, slots=slots, repeats=repeats, seed=seed)

    assert (trainings - repeats) * EPOCHS < epochs_run(journal) <= trainings * EPOCHS
    assert {trial.status for trial in journal.record.trials.values()} <= {"completed", "pruned"}
    assert (coordinator.ending.state, coordinator.ending.reason) == ("finished", "trainings")


def test_pruning_buys_more_trials_and_a_larger_budget_extends_the_search():
    _, journal = run(trainings=10)
    before = created(journal)

    run(journal, trainings=20)

    assert len(before) > 20
    assert created(journal)[: len(before)] == before
    assert 19 * EPOCHS < epochs_run(journal) <= 20 * EPOCHS


def test_the_last_training_goes_to_the_best_trial_that_was_pruned():
    records = [run(trainings=8, seed=seed)[1].record for seed in range(10)]

    with_a_fork = [record for record in records if record.forks]
    assert len(with_a_fork) >= 4
    for record in with_a_fork:
        [fork] = record.forks
        pruned = [trial for trial in record.trials.values() if trial.status == "pruned"]
        assert (fork.parent, fork.status) == (min(pruned, key=lambda trial: trial.score).id, "completed")


def test_after_a_raise_the_leaders_and_the_defaults_train_longer_on_top_of_the_budget():
    _, journal = run(trainings=10, defaults={"x": 0.5})
    record = journal.record
    used, gain = trainings_used(record), defaults_json(record)["gain"]

    run(journal, trainings=10, defaults={"x": 0.5}, epochs=EPOCHS + 6)

    assert (record.best.length, record.ranked_defaults.length) == (18, 18)
    assert trainings_used(record) == used
    assert defaults_json(record)["gain"] == pytest.approx(gain)


def test_the_defaults_get_their_seeds_only_once_the_leader_has_had_its_own():
    _, journal = run(trainings=12, repeats=3, slots=4, defaults={"x": 2}, scheduler="none")

    parents = [fork.parent for fork in journal.record.forks]
    assert (parents.count(0), parents[: parents.index(0)].count(parents[0])) == (2, 2)


def test_a_space_that_has_been_tried_in_full_has_no_outlook():
    assert outlook_json(run(trials=12, space={"x": {"grid": list(range(12))}})[1].record) is None


def test_whichever_budget_is_reached_first_ends_the_search():
    assert run(trainings=10, trials=4)[0].ending.reason == "trials"
    assert run(trainings=3, trials=400)[0].ending.reason == "trainings"
    assert run(trainings=10, space={"x": {"choice": [1, 2, 3]}})[0].ending.reason == "space"


def test_trials_that_fail_at_once_still_use_the_budget_up():
    coordinator, journal = run(trainings=2, curve=lambda trial, epoch: {"loss": math.nan if trial.id else 1.0})

    assert len(journal.record.trials) <= EPOCHS + 1
    assert trainings_used(journal.record) <= 2
    assert coordinator.ending.state in ("finished", "aborted")


def test_under_a_time_budget_nothing_starts_that_cannot_finish():
    coordinator, journal = run(time_budget=300)

    assert {trial.status for trial in journal.record.trials.values()} == {"completed", "pruned"}
    assert (coordinator.ending.reason, 300 - 3 * EPOCHS < coordinator.spent < 300) == ("time_budget", True)


@pytest.mark.parametrize("keys", [{}, {"repeats": 2, "defaults": {"x": 2}}, {"plateau": 9}], ids=str)
def test_a_serial_search_is_the_same_after_a_kill_at_any_line(keys):
    keys = {"trainings": 8, "sampler": "auto", "epochs": 8} | keys
    _, whole = run(**keys)

    for lines in range(2, len(whole.events), 3):
        _, journal = run(MemoryJournal(copy.deepcopy(whole.events[:lines])), **keys)
        assert (created(journal), epochs_run(journal)) == (created(whole), epochs_run(whole)), lines


def test_few_trials_are_pruned_more_leniently_than_the_first_of_many():
    def epochs_of_the_first(**budget):
        return sum(trial.position for trial in run(**budget)[1].record.own_trials[:15])

    assert epochs_of_the_first(trainings=15) < epochs_of_the_first(trials=15) < 15 * EPOCHS


def test_a_plateau_ends_the_search_so_many_trials_after_its_winner_until_it_is_raised():
    coordinator, journal = run(trials=999, plateau=7)
    record = journal.record
    assert (coordinator.ending.reason, record.trials_used) == ("plateau", record.best.id + 8)

    run(journal, trials=999, plateau=20)
    assert record.trials_used == record.best.id + 21


@pytest.mark.parametrize("scheduler", ["auto", "asha", "median"])
def test_the_defaults_run_first_and_to_their_end_however_poor_they_are(scheduler):
    _, journal = run(trials=16, slots=16, scheduler=scheduler, defaults={"x": 7})

    record, first = journal.record, journal.record.trials[0]
    assert (first.config, first.status, record.trials_used) == ({"x": 7}, "completed", 16)
    gain = pytest.approx(7 - record.best.config["x"])
    assert defaults_json(record) == {"trial": 0, "score": first.score, "gain": gain, "interval": None}
    assert "on a single seed; check that with confirm" in defaults_line(record, "confirm")


def test_the_defaults_can_win_and_edited_ones_run_anew_even_in_a_finished_search():
    _, journal = run(trials=4, defaults={"x": -1})
    assert (journal.record.best.id, defaults_json(journal.record)["gain"]) == (0, 0)

    run(journal, trials=4, defaults={"x": 3})
    assert (defaults_json(journal.record)["trial"], defaults_json(journal.record)["gain"]) == (4, pytest.approx(4))


def test_the_defaults_keep_values_that_no_range_or_choice_has():
    space = {"x": {"uniform": [0, 1]}, "depth": {"int": [2, 9]}, "net": {"act": {"choice": ["relu", "gelu"]}}}
    defaults = {"x": 0.5, "depth": None, "net.act": ("leaky", 0.1)}
    coordinator, journal = run(trials=12, space=space, defaults=defaults, sampler="auto")

    assert coordinator.config_of(journal.record.defaults) == {"x": 0.5, "depth": None, "net": {"act": ("leaky", 0.1)}}


def test_the_defaults_join_a_confirmation_and_are_compared_seed_by_seed():
    def lucky(trial, epoch):
        return {"loss": trial.config["x"] + trial.seed % 1000}

    _, journal = run(trials=6, curve=lucky, defaults={"x": 2000}, confirm={"top": 2, "seeds": 3}, epochs=2)

    record = journal.record
    gain = 2000 - record.best.config["x"]
    assert (len(record.standing.confirmed), record.standing.confirmed[-1].finalist.id) == (3, 0)
    assert defaults_json(record)["interval"] == pytest.approx([gain, gain])
    assert "over 3 fresh seeds" in defaults_line(record, "confirm")


def test_a_winner_within_the_noise_cannot_be_told_from_the_defaults():
    def only_noise(trial, epoch):
        return {"loss": math.sin(trial.config["x"] * trial.seed)}

    _, journal = run(trials=12, curve=only_noise, defaults={"x": 0.5}, confirm={"top": 4, "seeds": 3}, epochs=1)

    assert "cannot be told apart on 3 fresh seeds" in defaults_line(journal.record, "confirm")


def test_the_outlook_is_in_the_metrics_units_and_waits_for_enough_trials():
    def outlook(scale, trials):
        return outlook_json(run(trials=trials, epochs=1, curve=lambda t, _: {"loss": scale * t.config["x"]})[1].record)

    assert outlook(1, trials=9) is None
    assert outlook(100, trials=20)["gain"] == pytest.approx(100 * outlook(1, trials=20)["gain"])
    assert 0 < outlook(1, trials=200)["interval"][1] < outlook(1, trials=20)["interval"][1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"defaults": {}}, "defaults: has no value for x"),
        ({"defaults": {"x": 1, "xx": 1}}, "defaults.xx: is not a searched hyperparameter"),
        ({"defaults": {"x": 2}, "require": "x < 1"}, "defaults: does not meet `require`"),
        ({"defaults": {"x": 9}, "space": {"x": {"grid": [1, 2]}}, "trials": 2}, "all 2 cells of the grid beside the"),
        ({"trainings": 4, "repeats": 5}, "4 cannot pay for one config on 5 seeds"),
        ({"trials": None, "plateau": 5}, "the search has no end"),
    ],
)
def test_a_budget_or_defaults_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        experiment_of(**keys)
