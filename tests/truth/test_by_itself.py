"""A trial that is broken off at any moment gives the scores, summary and files of its function run by itself.

`TUNEKIT_HABIT_SEEDS=0:1000` runs other seeds.
"""

import os

import pytest

from support.bench import losses
from support.sources import contents, held, write
from truth.habits import EPOCHS, ByItself, Training
from tunekit.protocol.uplink import Interrupt

SEEDS = range(*map(int, os.environ.get("TUNEKIT_HABIT_SEEDS", "0:48").split(":")))


def run_with_a_break(bench, root, training):
    signal = root.parent / "signal"

    def interrupt_when_told(event, uplink):
        def heartbeat(vitals=None):
            uplink.interrupt = Interrupt(5) if signal.exists() else None

        uplink.heartbeat = heartbeat

    write(root, {"train.py": training.source})
    config = {"breaks_at": training.breaks_at, "how": training.how, "signal": str(signal)}
    code, settings = held(root), {"config": config, "epochs": EPOCHS, "score": training.rule}
    if training.how == "hang":
        return bench.run(code, hang=1, **settings)
    trial = bench.run(code, on_event=interrupt_when_told, **settings)
    return bench.run(code, resume=trial, **settings) if trial.status == "interrupted" else trial


def check(bench, root, tmp_path, training):
    print(training.source, vars(training))
    trial = run_with_a_break(bench, root, training)
    (tmp_path / "by itself").mkdir()
    wanted = ByItself(training, tmp_path / "by itself", trial.seed)

    assert trial.status == "completed", trial.incidents
    assert {epoch: loss for epoch, loss in losses(trial).items() if epoch and loss is not None} == wanted.losses
    assert trial.score == wanted.score
    if training.reports_twice:
        assert all(trial.history[epoch].metrics["train_loss"] == 2 * loss for epoch, loss in wanted.losses.items())
    reported = trial.history[trial.position].metrics | trial.summary
    assert {name: reported.get(name) for name in wanted.summary} == wanted.summary
    assert contents(bench.folder.workdir(trial.id).path) == wanted.files
    if training.has_all_its_state_saved:
        assert trial.history[1].attempt == 1, "healthy work was lost"
        assert "unsaved_state" not in [warning.kind for warning in trial.warnings]
    elif training.loop == "tunekit's":
        assert "unsaved_state" in [warning.kind for warning in trial.warnings]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_broken_trial_gives_what_its_function_gives_by_itself(bench, root, tmp_path, seed):
    check(bench, root, tmp_path, Training(seed))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
def test_so_does_one_with_an_optimizer_a_schedule_and_a_loader(torch_bench, root, tmp_path, seed):
    check(torch_bench, root, tmp_path, Training(seed, with_torch=True))
