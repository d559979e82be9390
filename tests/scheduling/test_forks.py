"""Longer training, wrongly pruned trials, confirmations and pauses, on the coordinator alone."""

import math

import pytest
from ray.tune.schedulers import FIFOScheduler

from support.coordination import MemoryJournal, experiment_of, falling, resume, simulate
from tunekit.analysis.confirmation import confirmation_lines
from tunekit.model.events import AttemptStarted, Reported


def grid(*values, **settings):
    return experiment_of({"x": {"grid": list(values)}}, **{"trials": None, "scheduler": "none"} | settings)


def forks_of(journal):
    return [(fork.config["x"], fork.start, fork.length, fork.status) for fork in journal.record.forks]


@pytest.mark.parametrize(("extendable", "start"), [(True, 3), (False, 0), (None, 0)])
def test_the_leaders_are_forked_once_whenever_the_search_is_killed(extendable, start):
    simulate(grid(4, 3, 2, 1, epochs=3), whole := MemoryJournal(), extendable=extendable)
    searched, longer = len(whole.events), grid(4, 3, 2, 1, epochs=6)
    simulate(longer, whole, slots=2, extendable=extendable)

    for cut in range(searched, len(whole.events) + 1):
        simulate(longer, journal := MemoryJournal(whole.events[:cut]), slots=2, extendable=extendable)

        assert forks_of(journal) == [(x, start, 6, "completed") for x in (1, 2, 3)], cut
        assert [trial.position for trial in journal.record.trials.values()] == [3] * 4 + [6] * 3
        assert sum(isinstance(event, Reported) for event in journal.events) == 12 + 3 * (6 - start)


def test_a_second_raise_forks_the_longest_of_each_config():
    def overfitting(trial, epoch):
        return {"loss": trial.config["x"] + epoch / 10}

    journal = MemoryJournal()
    for epochs in (2, 4, 6):
        simulate(grid(1, 2, epochs=epochs), journal, curve=overfitting, extendable=True)

    assert [(fork.parent, fork.start) for fork in journal.record.forks] == [(0, 2), (1, 2), (2, 4), (3, 4)]
    assert journal.record.best.id == 0


@pytest.mark.parametrize(("score", "winner"), [("best", 0), ("last", 3)])
def test_a_greater_length_outranks_a_shorter_one_unless_the_best_value_counts(score, winner):
    def curve(trial, epoch):
        return {"loss": trial.config["x"] if trial.length == 2 else 10 - trial.config["x"]}

    journal = MemoryJournal()
    for epochs in (2, 4):
        simulate(grid(1, 2, epochs=epochs, score=score), journal, curve=curve)

    assert journal.record.best.id == winner


def test_a_long_schedule_is_not_pruned_behind_a_short_one():
    def curve(trial, epoch):
        return {"loss": trial.config["x"] + 10 * (1 - epoch / trial.length) - trial.length}

    starts, journal = [{"x": x / 10} for x in (5, 4, 3, 2, 1)], MemoryJournal()
    for epochs, trials in (3, 4), (9, 5):
        simulate(experiment_of(epochs=epochs, trials=trials, scheduler="asha", start_with=starts), journal, curve=curve)

    assert (journal.record.best.config, journal.record.best.position) == ({"x": 0.1}, 9)


def diverging_below(bound):
    return lambda trial, epoch: (
        {"loss": math.nan} if trial.config["x"] < bound and epoch == 8 else falling(trial, epoch)
    )


@pytest.mark.parametrize("score", ["best", "last"])
def test_trials_that_were_pruned_behind_a_leader_that_fails_are_taken_up(score):
    search = grid(9, 1, 2, 3, 4, epochs=9, score=score, scheduler={"type": "asha", "reduction": 100})
    simulate(search, whole := MemoryJournal(), curve=diverging_below(3))

    for cut in range(len(whole.events) + 1):
        simulate(search, journal := MemoryJournal(whole.events[:cut]), curve=diverging_below(3))

        assert forks_of(journal) == [(2, 0, 9, "failed"), (3, 0, 9, "completed")], cut
        assert journal.record.best.config == {"x": 3}


def test_no_pruned_trial_is_taken_up_once_the_time_is_spent():
    search = grid(1, 2, epochs=9, scheduler="asha", time_budget=21)
    coordinator = simulate(search, journal := MemoryJournal(), curve=diverging_below(2))

    assert (coordinator.ending.reason, forks_of(journal)) == ("time_budget", [])


def lucky(trial, epoch):
    return {
        "loss": trial.config["x"] - 10 * (trial.id == 0),
        "size": trial.config["x"] == 0.1 and trial.is_repeat,
    }


def starting_with(*values, **settings):
    return experiment_of(start_with=[{"x": x} for x in values], **{"epochs": 1, "trials": len(values)} | settings)


def test_a_confirmation_stands_and_a_later_one_takes_in_the_newer_trial():
    confirm, journal = {"top": 2, "seeds": 2}, MemoryJournal()
    simulate(starting_with(0.9, 0.5, confirm=confirm), journal, curve=lucky)
    simulate(starting_with(0.9, 0.5, 0.2), journal, curve=lucky)

    assert journal.record.best.config == {"x": 0.5}
    assert "trial 6 came later and, with 0.2, might beat the winner" in confirmation_lines(journal.record)

    simulate(starting_with(0.9, 0.5, 0.2, confirm=confirm), journal, curve=lucky)
    assert (journal.record.best.config, len(journal.record.forks)) == ({"x": 0.2}, 6)


def test_the_confirmed_config_stays_the_winner_when_it_is_trained_longer():
    def lucky_seed(trial, epoch):
        return {"loss": trial.config["x"] + 1 / epoch - 10 * (trial.lineage == 0 and not trial.is_repeat)}

    simulate(starting_with(0.9, 0.5, confirm={"top": 2, "seeds": 2}), journal := MemoryJournal(), curve=lucky_seed)
    simulate(starting_with(0.9, 0.5, epochs=2), journal, curve=lucky_seed)

    assert (journal.record.best.config, journal.record.best.length) == ({"x": 0.5}, 2)


def test_a_finalist_that_breaks_a_constraint_on_a_fresh_seed_is_not_best():
    search = starting_with(0.9, 0.1, 0.5, confirm={"seeds": 2}, constraints={"size": {"max": 0.5}})
    simulate(search, journal := MemoryJournal(), curve=lucky)

    assert (journal.record.best.config, journal.record.standing.rows[1].role) == ({"x": 0.5}, "infeasible")


def test_a_later_confirmation_that_rules_the_leader_out_takes_up_the_trial_that_was_pruned_behind_it():
    def curve(trial, epoch):
        return falling(trial, epoch) | {"size": trial.config["x"] == 1 and trial.is_repeat}

    settings = {"epochs": 9, "scheduler": "asha", "constraints": {"size": {"max": 0.5}}}
    ending = simulate(grid(1, 2, **settings), journal := MemoryJournal(), curve=curve).ending
    assert journal.record.trials[1].status == "pruned"

    confirming = grid(1, 2, confirm={"top": 1, "seeds": 2}, **settings)
    assert simulate(confirming, journal, curve=curve, only_confirms=ending).ending == ending

    best = journal.record.best
    assert (best.config, best.status, journal.record.confirmations[-1].finalists) == ({"x": 2}, "completed", [best])


def test_a_shorter_training_does_not_keep_a_wrongly_pruned_trial_from_being_taken_up():
    def curve(trial, epoch):
        x = trial.config["x"]
        return {"loss": math.nan if (x, epoch) == (1, 5) else x + 1 / epoch}

    settings = {"score": "last", "scheduler": {"type": "asha", "grace": 3}, "checkpoints": {"keep": 2}}
    simulate(grid(1, 3, epochs=2, **settings), journal := MemoryJournal(), curve=curve)
    simulate(grid(1, 3, epochs=9, **settings), journal, curve=curve)
    simulate(grid(1, 3, 2.5, epochs=9, **settings), journal, curve=curve)

    assert next(trial.status for trial in journal.record.trials.values() if trial.config["x"] == 2.5) == "pruned"
    assert (journal.record.best.config, journal.record.best.status) == ({"x": 2.5}, "completed")


def test_a_longer_training_that_overtakes_the_confirmed_ones_becomes_a_finalist_and_wins():
    def curve(trial, epoch):
        return {"loss": {1: [0.2, 0.6], 2: [0.22, 0.55], 3: [0.3, 0.25]}[trial.config["x"]][epoch - 1]}

    journal = MemoryJournal()
    for epochs in (1, 2):
        simulate(grid(1, 2, 3, epochs=epochs, score="last", confirm={"top": 2, "seeds": 2}), journal, curve=curve)

    assert (journal.record.best.config, journal.record.best.length) == ({"x": 3}, 2)


def test_a_config_that_a_new_rule_forbids_is_not_run_again_and_is_not_best():
    simulate(starting_with(0.1, 0.5), journal := MemoryJournal())
    coordinator = resume(starting_with(0.1, 0.5, 0.2), journal)
    journal.append(AttemptStarted(coordinator.next_trial().id, 1))
    coordinator.add({"x": 0.3})

    simulate(experiment_of(epochs=2, trials=3, require=["x > 0.4"]), journal)

    assert [(trial.config["x"], trial.attempts) for trial in journal.record.own_trials[2:]] == [(0.2, 1), (0.5, 1)]
    assert (journal.record.best.config, journal.record.queue) == ({"x": 0.5}, [])


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("rule", ["v == (5, 5)", "v != (3, 3)", "v in [(5, 5)]"])
def test_a_rule_can_name_a_tuple(rule, is_new):
    space = {"x": 0, "v": {"grid": [(3, 3), (5, 5)]}}
    simulate(experiment_of(space, trials=None, require=[] if is_new else [rule]), journal := MemoryJournal())

    resume(experiment_of(space, trials=None, require=[rule]), journal)

    assert [trial.exact_config["v"] for trial in journal.record.standing.ranking] == [(5, 5)]


def test_a_new_rule_forbids_an_earlier_value_that_it_cannot_be_applied_to():
    simulate(experiment_of({"x": 0, "v": {"choice": [None]}}, trials=1), journal := MemoryJournal())

    simulate(experiment_of({"x": 1, "v": {"choice": [2]}}, trials=2, require=["v > 1"]), journal)

    assert journal.record.best.config == {"x": 1, "v": 2}


class Pausing(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE if result["training_iteration"] == 1 else self.CONTINUE


def test_a_paused_trial_goes_on_when_nothing_else_is_left_to_start():
    search = grid(1.0, 2.0, epochs=2, scheduler=Pausing())
    simulate(search, whole := MemoryJournal())

    for cut in range(len(whole.events) + 1):
        simulate(search, journal := MemoryJournal(whole.events[:cut]))

        reports = [(event.trial, event.position) for event in journal.events if isinstance(event, Reported)]
        assert reports == [(0, 1), (1, 1), (0, 2), (1, 2)], cut
