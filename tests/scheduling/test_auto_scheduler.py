import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.serial import experiment
from tunekit.basics.errors import InputError
from tunekit.local.estimates import mean_length
from tunekit.model.events import Reported, Rewound, TrialEnded
from tunekit.model.standing import Standing
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.auto import LONG_RUN, PILOT_TRIALS
from tunekit.scheduling.pruning import Pruner

EPOCHS = 24


def run(curves, resumes=False, failing=(), metrics=lambda number: {}, **settings):
    """One trial after another. A curve stays at its last loss. With `resumes`, each verdict is a new scheduler's."""
    search, trials = experiment({}, epochs=EPOCHS, **settings), []
    pruner = Pruner(search)
    for number, curve in enumerate(curves):
        trial, status = TrialRecord(number, search.objective), "completed"
        for epoch in range(1, EPOCHS + 1):
            if resumes:
                pruner = Pruner(search)
                for ended in trials:
                    pruner.finish(ended)
                pruner.judge(trial)
            trial.apply(Reported(number, 1, epoch, {"loss": curve[min(epoch, len(curve)) - 1]} | metrics(number)))
            if pruner.judge(trial) == "stop":
                status = "pruned"
                break
        trial.apply(TrialEnded(number, *(("failed", "exception") if number in failing else (status, None))))
        pruner.finish(trial)
        trials.append(trial)
    return trials


def lengths(curves, **settings):
    return [trial.epochs for trial in run(curves, **settings)]


def flat(count):
    return [[1 + number / count] for number in range(count)]


def noisy(count, seed=0):
    noise = random.Random(seed)
    levels = [noise.random() for _ in range(count)]
    return [[level + 1 / epoch + noise.gauss(0, 0.1) for epoch in range(1, EPOCHS + 1)] for level in levels]


@pytest.mark.parametrize(
    ("settings", "rungs"),
    [
        ({"epochs": 1}, []),
        ({"epochs": 3}, [1]),
        ({"epochs": 27}, [1, 2, 3, 4, 6, 8, 11]),
        ({"epochs": None, "steps": 2700}, [100, 200, 300, 400, 600, 800, 1100]),
        ({"epochs": 27, "scheduler": {"type": "auto", "grace": 5}}, [5, 10]),
        ({"epochs": 27, "scheduler": {"type": "auto", "grace": 20}}, [20]),
    ],
)
def test_the_rungs(settings, rungs):
    assert experiment({}, **settings).rungs == rungs


def test_an_option_keeps_the_default_type():
    assert experiment({}, scheduler={"grace": 2}).scheduler.type == "auto"


@pytest.mark.parametrize("options", [{"reduction": 3}, {"look_back": False}, {"type": "auto", "reduction": 2}])
def test_an_option_of_ashas_is_refused_without_it(options):
    with pytest.raises(InputError, match="add `type: asha`"):
        experiment({}, scheduler=options)


def test_false_is_refused():
    with pytest.raises(InputError, match="write `none`"):
        experiment({}, scheduler=False)


def test_the_first_trials_run_long_and_later_poor_ones_end_at_once():
    assert lengths(flat(20)) == [EPOCHS] + [LONG_RUN] * (PILOT_TRIALS - 1) + [1] * (20 - PILOT_TRIALS)


def test_one_of_the_best_few_gets_to_show_its_slope():
    assert lengths([*flat(20), [1.12, 1.12, 0.5]])[-1] == EPOCHS
    assert lengths([*flat(20), [1.22, 1.22, 0.5]])[-1] == 1


def test_a_slow_starter_behind_a_plateau_goes_on_if_those_that_began_alike_were_improving():
    def length(neighbours):
        plateau = [[0.69 + number / 1e5] for number in range(40)]
        return lengths([*neighbours, *plateau, [0.71, 0.69, 0.6]])[-1]

    assert length([[0.70, 0.691], [0.72, 0.71]]) == EPOCHS
    assert length([[0.70], [0.72]]) == 1


def test_a_tie_for_the_lead_prunes_nothing():
    assert lengths([[1.0]] * 12) == [EPOCHS] * 12


def test_of_two_trials_at_one_level_the_one_that_improves_goes_on():
    def length(curve):
        return lengths([*flat(PILOT_TRIALS - 1), curve])[-1]

    assert length([1.3, 1.3, 1.3, 1.3, 0.5]) == LONG_RUN
    assert length([2.0, 1.8, 1.5, 1.3, 0.5]) == EPOCHS


def test_it_is_more_patient_where_first_scores_have_misled():
    def survivors(later):
        earlier = [[1 + share, later(share)] for share in (number / 8 for number in range(8))]
        return sum(lengths([*earlier, *flat(20)[1:], [1 + share / 50]])[-1] > 1 for share in range(50))

    assert survivors(lambda share: 0.9 - share / 2) > 2 * survivors(lambda share: 1 + share) > 0


def test_a_trial_that_cannot_win_sets_no_bar():
    curves, bounded = [*flat(10), [0.1], [0.9]], {"constraints": {"size": {"max": 1}}}

    assert lengths(curves)[-1] < EPOCHS
    assert lengths(curves, failing=[10])[-1] == EPOCHS
    assert lengths(curves, metrics=lambda number: {"size": 2 if number == 10 else 0}, **bounded)[-1] == EPOCHS


def test_under_the_last_score_a_short_run_is_no_evidence_against_a_long_one():
    overfitting = [[1 + number / 10, 1 + number / 10, 1 + number / 10, 1 + number / 10, 3.0] for number in range(12)]

    assert lengths([*overfitting, [0.9, 0.9, 0.9, 0.9, 2.9]], score="last")[-1] == EPOCHS


@given(st.lists(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=8), min_size=9, max_size=14))
def test_a_trial_is_never_pruned_while_it_is_the_best(curves):
    trials = run(curves)

    assert Standing(trials, []).winner.status == "completed"


@pytest.mark.parametrize("score", ["best", "last", "mean"])
def test_a_resume_at_any_report_changes_no_verdict(score):
    whole = lengths(noisy(40), score=score)

    assert lengths(noisy(40), score=score, resumes=True) == whole
    assert len(set(whole)) > 3


def test_the_direction_and_scale_of_the_metric_change_no_verdict():
    assert lengths([[7 - 1024 * loss for loss in curve] for curve in noisy(40)], mode="max") == lengths(noisy(40))


def test_the_forecast_of_its_epochs_is_within_half_of_a_real_count():
    counted = sum(sum(lengths(noisy(40, seed))) for seed in range(5)) / 200

    assert mean_length(experiment({}, epochs=EPOCHS), 40) == pytest.approx(counted, rel=0.5)


def test_a_rivals_steep_start_does_not_push_a_better_trial_down():
    leader, best = [1.0], [1.2, 1.1, 1.0, 0.9]

    for poor in [50.0], [5000.0, 50.0]:
        assert lengths([leader, *[poor] * 30, best], scheduler={"type": "auto", "grace": 2})[-1] == EPOCHS


def test_a_trial_that_fails_early_is_not_one_of_the_long_runs():
    search = experiment({}, epochs=EPOCHS)
    pruner, verdicts = Pruner(search), []
    for number in range(2 * PILOT_TRIALS + 1):
        trial = TrialRecord(number, search.objective)
        if number < PILOT_TRIALS:
            trial.apply(TrialEnded(number, "failed", "exception"))
            pruner.finish(trial)
        else:
            trial.apply(Reported(number, 1, 1, {"loss": float(number)}))
            verdicts.append(pruner.judge(trial))

    assert verdicts == ["go"] * PILOT_TRIALS + ["stop"]


def test_trials_that_were_pruned_behind_a_leader_that_failed_keep_no_other_from_the_end():
    search = experiment({}, epochs=EPOCHS)
    pruner = Pruner(search)
    leader, *behind, last = (TrialRecord(PILOT_TRIALS + number, search.objective) for number in range(12))

    def verdict(trial, loss):
        trial.apply(Reported(trial.id, 1, 1, {"loss": loss}))
        return pruner.judge(trial)

    assert verdict(leader, 0.0) == "go"
    for trial in behind:
        verdict(trial, float(trial.id))
        trial.apply(TrialEnded(trial.id, "pruned", None))
        pruner.finish(trial)
    leader.apply(TrialEnded(leader.id, "failed", "diverged"))
    pruner.finish(leader)

    assert verdict(last, 99.0) == "go"


@pytest.mark.parametrize("scheduler", ["auto", "asha"])
def test_a_trial_whose_constrained_metric_is_still_to_come_sets_no_bar(scheduler):
    search = experiment({}, epochs=EPOCHS, scheduler=scheduler, constraints={"latency": {"max": 1}})
    pruner = Pruner(search)
    for number in range(20):
        trial = TrialRecord(number, search.objective)
        trial.apply(Reported(number, 1, 1, {"loss": float(number)}))

        assert pruner.judge(trial) == "go"


def test_nobody_is_judged_against_the_scores_of_a_trial_that_has_started_over():
    search = experiment({}, epochs=EPOCHS)
    pruner = Pruner(search)

    def train(number, loss):
        trial, decisions = TrialRecord(number, search.objective), []
        for epoch in range(1, LONG_RUN + 1):
            trial.apply(Reported(number, 1, epoch, {"loss": loss}))
            decisions.append(pruner.judge(trial))
        return trial, decisions

    leaders = [train(number, 1.0)[0] for number in range(2)]
    for leader in leaders:
        leader.apply(Rewound(leader.id, 0))

    assert train(2, 3.0)[1] == ["go"] * LONG_RUN
