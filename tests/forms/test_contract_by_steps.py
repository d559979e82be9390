"""The contract of test_contract.py under `steps`, and evaluations inside an epoch."""

import pytest
from forms.test_contract import TORCH, Form, run, visits

from support.frameworks import FRAMEWORKS
from tunekit.experiment.command import Command
from tunekit.experiment.settings import Checkpoints
from tunekit.model.objective import Objective

EVAL_LOSS = {"objective": Objective("eval_loss", "min")}
FORMS = {
    "loop": (Form("by_steps.py:loop", TORCH, hang=4), {}),
    "ddp": (Form("by_steps.py:ddp", TORCH, {"ranks": 2}, hang=4), {}),
    "tune function": (Form("by_steps.py:tune_function", ("ray.tune",), past_the_end=(17, 18, 19, 20)), {}),
    "tune class": (Form("for_tune.py:ClassBySteps", ("ray.tune",)), {}),
    "program": (Form(Command(run="python program_by_steps.py --out {dir} --steps {steps}")), {}),
    "managed": (Form("by_steps.py:Managed", TORCH, hang=4), {}),
    "managed, stateful": (Form("by_steps.py:Managed", TORCH, hang=4), {"stateful": True}),
    "managed, two ranks": (Form("by_steps.py:Managed", TORCH, {"ranks": 2}, hang=4), {}),
    "lightning": (Form("by_steps.py:lightning", FRAMEWORKS, hang=4), {}),
    "hugging face": (Form("by_steps.py:huggingface", FRAMEWORKS, EVAL_LOSS, hang=4), {}),
    "hugging face, stream": (Form("by_steps.py:huggingface", FRAMEWORKS, EVAL_LOSS, hang=4), {"stream": True}),
}
AT_EACH_SCORE = {"checkpoints": Checkpoints(every=4)}

pytestmark = pytest.mark.slow


def scores(trial):
    return {score.position: score.value for score in trial.scores}


def kinds(trial):
    return [warning.kind for warning in trial.warnings if warning.kind != "nearly_hung"]


@pytest.mark.parametrize("name", FORMS)
def test_it_completes_is_pruned_and_restarts_exactly_in_mid_pass(bench_with, name):
    form, config = FORMS[name]
    bench = bench_with(*form.libraries)

    straight = run(bench, form, config=config, steps=16, **AT_EACH_SCORE)
    assert (straight.status, straight.incidents) == ("completed", [])
    assert visits(bench, straight) == [*range(1, 17), *form.past_the_end]
    assert list(scores(straight)) == [4, 8, 12, 16]

    resumed = run(bench, form, config=config | {"hang_at": 11}, steps=16, hang=form.hang, **AT_EACH_SCORE)
    assert (resumed.status, visits(bench, resumed)) == ("completed", [*range(1, 12), *range(9, 17), *form.past_the_end])
    assert (scores(resumed), kinds(resumed)) == (scores(straight), [])
    [incident] = resumed.incidents
    assert (incident.cause, incident.unit, incident.location[:10]) == ("hung", "step", "visits.py:")

    pruned = run(bench, form, config=config, steps=500, prune_at=8, **AT_EACH_SCORE)
    assert (pruned.status, list(scores(pruned)), pruned.incidents) == ("pruned", [4, 8], [])
    assert len(visits(bench, pruned)) < 50


@pytest.mark.parametrize("name", ["lightning", "hugging face"])
def test_under_epochs_an_evaluation_inside_one_counts_and_is_restarted_from(bench_with, name):
    form = FORMS[name][0]
    bench, how = bench_with(*form.libraries), {"epochs": 3, "checkpoints": Checkpoints(every="0.001s")}

    straight = run(bench, form, **how)
    resumed = run(bench, form, config={"hang_at": 9}, hang=4, **how)

    assert {0.8, 1.6, 2.4} <= scores(straight).keys()
    assert scores(resumed) == scores(straight)
    assert (resumed.status, visits(bench, resumed)) == ("completed", [*range(1, 10), *range(9, 16)])


@pytest.mark.parametrize("max_steps", [1000, -1])
def test_lightning_with_a_stateful_loader_restarts_exactly_from_an_epochs_end(bench_with, max_steps):
    form, config = FORMS["lightning"][0], {"trainer": {"max_steps": max_steps}}
    bench, how = bench_with(*form.libraries), {"epochs": 3, "checkpoints": Checkpoints(every=1)}

    straight = run(bench, form, config=config, **how)
    resumed = run(bench, form, config=config | {"hang_at": 7}, hang=4, **how)

    assert visits(bench, resumed) == [*range(1, 8), *range(6, 16)]
    assert scores(resumed) == scores(straight)


def test_a_trainers_evaluation_before_training_is_a_baseline(bench_with):
    form = FORMS["hugging face"][0]

    trial = run(bench_with(*FRAMEWORKS), form, config={"trainer": {"eval_on_start": True}}, steps=6)

    assert "eval_loss" in trial.history[0].metrics
    assert list(scores(trial)) == [4, 6]
