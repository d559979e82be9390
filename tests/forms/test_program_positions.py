"""A program's reports get their right places, or stop the search."""

import pytest
from forms.test_program import run

from support.bench import losses
from tunekit.scheduling.endings import incident_ending


def printing(bench, *lines, **settings):
    return run(bench, "import sys; print(*sys.argv[1:], sep='\\n')", *lines, **settings)


def test_epoch_0_is_a_baseline_if_the_count_runs_to_the_end_and_then_for_later_trials(bench):
    lines = [f"epoch {epoch}: loss={loss}" for epoch, loss in enumerate([1, 5, 4, 3])]

    first, later = printing(bench, *lines, epochs=3), printing(bench, *lines, epochs=3, prune_at=1)

    assert (losses(first), first.score, first.warnings) == ({0: 1, 1: 5, 2: 4, 3: 3}, 3, [])
    assert (losses(later), later.score, later.status) == ({0: 1, 1: 5}, 5, "pruned")


@pytest.mark.parametrize("length", [3, 9])
def test_epoch_0_is_the_first_epoch_of_a_program_that_counts_from_0(bench, length):
    trial = printing(bench, *(f"epoch {epoch}: loss={epoch + 1}" for epoch in range(length)), epochs=3)

    assert (trial.status, losses(trial)) == ("completed", {1: 1, 2: 2, 3: 3})


@pytest.mark.parametrize(
    ("lines", "length", "positions"),
    [
        (["loss=1", "epoch 1 loss=3", "epoch 2 loss=2"], {"epochs": 2}, [1, 2]),
        (["loss=1", "epoch 0 loss=3", "epoch 1 loss=2"], {"epochs": 2}, [1, 2]),
        (["loss=1", "step 50 loss=3", "step 100 loss=2"], {"steps": 100}, [50, 100]),
        (["epoch 0 loss=1", "epoch 5 loss=3", "epoch 10 loss=2"], {"epochs": 10}, [5, 10]),
        (["epoch 0 loss=1", "epoch 0.5 loss=3", "epoch 1.0 loss=2"], {"epochs": 1}, [0.5, 1]),
    ],
)
def test_an_evaluation_before_training_is_a_baseline(bench, lines, length, positions):
    trial = printing(bench, *lines, **length)

    assert (trial.status, trial.warnings) == ("completed", [])
    assert losses(trial) == dict(zip([0, *positions], [1, 3, 2], strict=True))


@pytest.mark.parametrize(("stride", "epochs"), [(1, None), (500, None), (500, [0, 0, 1])])
def test_step_0_in_tensorboard_is_a_baseline(bench, stride, epochs):
    script = f"""
import sys, tensorboardX
with tensorboardX.SummaryWriter(sys.argv[1]) as writer:
    for index, loss in enumerate([1, 3, 2]):
        writer.add_scalar("loss", loss, index * {stride})
        if epochs := {epochs}:
            writer.add_scalar("epoch", epochs[index], index * {stride})
"""
    trial = run(bench, script, "{dir}", command={"metrics": {"tensorboard": "{dir}"}}, epochs=2)

    assert (losses(trial), trial.warnings) == ({0: 1, 1: 3, 2: 2}, [])


@pytest.mark.parametrize(
    ("lines", "length", "fix"),
    [
        ([f"{{'loss': {1 / n}, 'epoch': {n / 50}}}" for n in (1, 2, 3)], {"steps": 300}, "show their `step`"),
        ([f"loss={1 / n}" for n in range(1, 9)], {"epochs": 2}, "show their `epoch`"),
        ([f"epoch 1 loss={1 / n}" for n in range(1, 9)], {"epochs": 2}, "once per epoch"),
        ([f"epoch 1 loss={1 / n}" for n in range(1, 9)], {"epochs": 1}, "`pattern`"),
        ([f"epoch 1 step {n} loss={1 / n}" for n in range(1, 9)], {"epochs": 4}, "Count in `steps`"),
        ([f"epoch {n % 3 + 1} loss={1 / (n + 1)}" for n in range(6)], {"epochs": 9}, "`score: mean`"),
    ],
)
def test_positions_that_cannot_be_right_stop_the_search_and_leave_no_score(bench, lines, length, fix):
    trial = printing(bench, *lines, **length)

    [incident] = trial.incidents
    assert (trial.status, trial.score, incident_ending(incident).reason) == ("interrupted", None, "misread")
    assert fix in incident.fix


@pytest.mark.parametrize(
    ("lines", "length", "expected"),
    [
        (["epoch 1 loss=3", "epoch 2 loss=2", "epoch 2 loss=1"], {"epochs": 9}, {1: 3, 2: 2}),
        (["loss=2", "loss=3", "loss=2"], {"epochs": 2}, {1: 2, 2: 3}),
        (["loss=2"], {"steps": 100}, {1: 2}),
        (["step 512 loss=3", "step 1024 loss=2"], {"steps": 1000}, {512: 3, 1000: 2}),
        (["step 900 loss=3", "step 1800 loss=2"], {"steps": 1000}, {900: 3}),
        (["[0]\tloss:3", "[10]\tloss:2", "[19]\tloss:1"], {"steps": 20}, {1: 3, 11: 2, 20: 1}),
        (["[10]\tloss: 2", "[20]\tloss: 1"], {"epochs": 20}, {10: 2, 20: 1}),
    ],
)
def test_what_may_be_right_completes(bench, lines, length, expected):
    trial = printing(bench, *lines, **length)

    assert (trial.status, trial.incidents, losses(trial)) == ("completed", [], expected)


def test_uncounted_steps_may_stop_early_once_a_trial_has_reported_them_all(bench):
    printing(bench, "loss=3", "loss=2", "loss=1", steps=3)

    assert printing(bench, "loss=3", "loss=2", steps=3).status == "completed"


@pytest.mark.parametrize("command", [{}, {"metrics": {"csv": "{dir}/log.csv"}}])
def test_a_line_that_a_crash_tore_is_no_report(bench, command):
    script = """
import os, sys
with open(sys.argv[1] + "/log.csv", "w") as log:
    log.write("loss\\n0.5\\n0.")
os.write(1, b"loss=0.5\\nloss=0.")
os._exit(3)
"""
    assert losses(run(bench, script, "{dir}", command=command, retries=0)) == {1: 0.5}
