"""`repeats`: who gets further seeds, and who wins."""

import copy
import random
from collections import Counter

import pytest

from support.coordination import MemoryJournal, experiment_of, simulate
from tunekit.model.events import TrialCreated


def noisy(deviation):
    def curve(trial, epoch):
        luck = random.Random(f"{trial.config['x']} {trial.seed}").gauss(0, deviation)
        return {"loss": trial.config["x"] + luck + 1 / epoch}

    return curve


def run(deviation, **settings):
    journal = MemoryJournal()
    search = experiment_of(**{"trials": 30, "epochs": 2, "repeats": 5, "scheduler": "none"} | settings)
    simulate(search, journal, curve=noisy(deviation))
    return search, journal


def test_without_noise_only_the_winner_gets_all_its_seeds():
    record = run(0)[1].record

    seeds = Counter(len(trial.repeat_scores) for trial in record.own_trials)
    assert (record.trials_used, len(record.best.repeat_scores), seeds[5]) == (30, 5, 1)
    assert len(record.forks) <= 5


def test_under_noise_the_winner_is_better_than_that_of_one_seed():
    def mean_winner(repeats):
        return sum(run(0.2, repeats=repeats, seed=seed)[1].record.best.config["x"] for seed in range(100)) / 100

    assert mean_winner(5) < 0.75 * mean_winner(1)


def test_the_sampler_learns_the_means():
    _, journal = run(0.2, sampler="auto")
    coordinator = simulate(experiment_of(trials=30, epochs=2, repeats=5, scheduler="none", sampler="auto"), journal)

    told = {each.trial: each.loss for each in coordinator._new_configs._sampler._proposer._window.outcomes}
    assert told == {trial.id: pytest.approx(trial.score) for trial in journal.record.own_trials}


def test_one_lucky_seed_does_not_reach_the_target():
    record = run(0.2, target=0.7, trials=300)[1].record

    assert len(record.best.repeat_scores) == 5
    assert record.best.score <= 0.7
    assert record.trials_used < 300


@pytest.mark.parametrize("deviation", [0, 0.2])
@pytest.mark.parametrize(
    "budget", [{"time_budget": 400}, {"trainings": 5}, {"trainings": 12}, {"trainings": 40}], ids=str
)
def test_under_a_budget_the_winner_has_had_all_its_seeds(budget, deviation):
    record = run(deviation, trials=None, **budget)[1].record

    assert len(record.best.repeat_scores) == 5
    assert len(record.trials) <= budget.get("trainings", 400)


@pytest.mark.parametrize("budget", [{}, {"trials": None, "trainings": 20}], ids=str)
def test_poor_defaults_have_all_their_seeds_and_do_not_win_by_that(budget):
    record = run(0.05, defaults={"x": 5}, **budget)[1].record

    assert [len(trial.repeat_scores) for trial in (record.defaults, record.best)] == [5, 5]
    assert record.best.config["x"] < 1


def test_a_serial_search_is_the_same_after_a_kill_at_any_line():
    search, whole = run(0.2, trials=12, repeats=3, sampler={"type": "auto", "startup_trials": 4})

    def created(journal):
        return [(e.trial, e.config, e.seed, e.parent) for e in journal.events if isinstance(e, TrialCreated)]

    for lines in range(2, len(whole.events), 3):
        journal = MemoryJournal(copy.deepcopy(whole.events[:lines]))
        simulate(search, journal, curve=noisy(0.2))
        assert created(journal) == created(whole), lines
