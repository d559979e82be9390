"""`scheduler: pbt` as the coordinator runs it."""

import copy
import math

import pytest

from support.coordination import MemoryJournal, experiment_of, simulate
from tunekit.basics.errors import InputError
from tunekit.model.events import TrialCreated, TrialReopened

SPACE = {"x": {"uniform": [0, 1]}, "width": {"int": [1, 99]}, "kind": {"choice": ["a", "b"]}}
PBT = {"type": "pbt", "population": 8, "interval": 2}


def distance(trial, epoch):
    """The best `x` falls as the training goes on, and above 0.95 it diverges."""
    before = trial.score_at(epoch - 1) or 0.0
    return {"loss": math.nan if trial.config["x"] > 0.95 else before + abs(trial.config["x"] - 1 + epoch / 20)}


def run(slots=1, **settings):
    journal, search = (
        MemoryJournal(),
        experiment_of(SPACE, **{"epochs": 20, "score": "last", "scheduler": PBT} | settings),
    )
    simulate(search, journal, slots=slots, curve=distance, extendable=False)
    return search, journal


def created(journal):
    return [(e.trial, e.config, e.parent, e.start, e.replaces) for e in journal.events if isinstance(e, TrialCreated)]


def test_a_schedule_beats_the_best_fixed_value_and_only_floats_change():
    record = run()[1].record

    assert record.best.score < sum(abs(0.5 - 1 + epoch / 20) for epoch in range(1, 21))
    assert sum(trial.status == "completed" for trial in record.own_trials) >= 7
    for fork in record.forks:
        parent = record.trials[fork.parent].config
        assert fork.config != parent
        assert fork.config | {"x": 0} == parent | {"x": 0}


def test_a_named_value_changes_too():
    record = run(scheduler=PBT | {"mutate": ["width"]})[1].record

    assert len({trial.config["width"] for trial in record.own_trials}) > 8
    assert len({trial.config["x"] for trial in record.own_trials}) == 8


def test_the_result_does_not_depend_on_how_many_run_at_once():
    assert created(run(slots=3)[1]) == created(run()[1])


def test_it_is_the_same_after_a_kill_at_any_line():
    search, whole = run(epochs=6, seed=3)

    for lines in range(2, len(whole.events)):
        journal = MemoryJournal(copy.deepcopy(whole.events[:lines]))
        simulate(search, journal, curve=distance, extendable=False)
        assert (created(journal), journal.record.best.id) == (created(whole), whole.record.best.id), lines


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"checkpoints": False}, "checkpoints"),
        ({"repeats": 3}, "schedule"),
        ({"confirm": True}, "schedule"),
        ({"scheduler": PBT | {"mutate": ["wdith"]}}, "did you mean `width`"),
        ({"scheduler": {"population": 4}}, "type: pbt"),
        ({"scheduler": PBT | {"mutate": []}}, "nothing to change"),
    ],
)
def test_what_cannot_work_is_refused(settings, said):
    with pytest.raises(InputError, match=said):
        run(**settings)


def test_a_schedule_stays_when_an_ancestor_starts_over():
    record = run()[1].record
    schedule = [(at, trial.id) for at, trial in record.ancestry(record.best)]
    assert len(schedule) > 2

    record.apply(TrialReopened(schedule[1][1], from_scratch=True))

    assert [(at, trial.id) for at, trial in record.ancestry(record.trials[schedule[-1][1]])] == schedule
