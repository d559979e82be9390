"""What a Trainer must be given, and what a restart must give back to it, for its score to be right."""

import math
import sys
from pathlib import Path

import pytest

from support.bench import losses
from support.frameworks import FRAMEWORKS
from tunekit.experiment.settings import Checkpoints
from tunekit.model.objective import Objective
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow

CODE = Path(__file__).with_name("code")
LIGHTNING, HUGGING_FACE = Code(CODE, "probes.py:lit"), Code(CODE, "probes.py:hugging_face")
BATCH, EVAL_LOSS = Objective("batch", "min"), Objective("eval_loss", "min")
EVERY_TWO_STEPS = {"val_check_interval": 2, "check_val_every_n_epoch": None}


@pytest.fixture
def bench(bench_with):
    return bench_with(*FRAMEWORKS)


def scores(trial):
    return {score.position: score.value for score in trial.scores}


def curve(trial, name):
    return [report.metrics[name] for report in trial.history.values()]


@pytest.mark.parametrize("log", [{}, {"on_epoch": True}, {"on_step": False, "on_epoch": True}], ids=str)
def test_an_objective_that_is_logged_on_each_step_scores_the_epochs_mean_also_after_a_restart(bench, log):
    config = {"log": log, "trainer": EVERY_TWO_STEPS, "crash_after": 9}

    trial = bench.run(LIGHTNING, config=config, objective=BATCH, epochs=2, checkpoints=Checkpoints(every="0.001s"))

    assert (trial.attempts, scores(trial)) == (2, {1: 5, 2: 5})


def test_under_steps_it_scores_the_mean_since_its_last_report(bench):
    trial = bench.run(LIGHTNING, config={"trainer": {"log_every_n_steps": 2}}, objective=BATCH, steps=4)

    assert scores(trial) == {2: 3, 4: 6}


@pytest.mark.parametrize(
    ("config", "axis"), [({"length": "max_epochs"}, {"epochs": 4}), ({}, {"epochs": 4}), ({}, {"steps": 20})], ids=str
)
def test_a_trainer_without_an_end_spreads_its_schedule_over_the_search(bench, config, axis):
    trial = bench.run(LIGHTNING, config=config, **axis)

    assert curve(trial, "rate") == pytest.approx([0.05 * (1 + math.cos(math.pi * each / 4)) for each in range(4)])


def test_a_schedule_over_the_limit_that_the_search_cannot_set_is_refused(bench):
    trial = bench.run(LIGHTNING, config={"length": "max_epochs"}, steps=20)

    assert "spread it over trainer.estimated_stepping_batches" in trial.incidents[0].message


@pytest.mark.parametrize("config", [{}, {"bare": True}, {"trainer": {"devices": 2, "strategy": "ddp_fork"}}], ids=str)
def test_several_devices_without_ranks_fail_at_once(bench, config):
    trial = bench.run(LIGHTNING, config={"trainer": {"devices": 2}} | config)

    assert (trial.status, trial.history) == ("failed", {})
    assert "set `ranks: 2`" in trial.incidents[0].message


@pytest.mark.parametrize(
    ("data", "trainer"),
    [("shuffled", {}), ("generator", {}), ("stream", {}), ("no loader", {}), ("workers", {"strategy": "ddp"})],
    ids=str,
)
def test_a_restart_has_the_order_of_the_data_in_mid_epoch_and_at_its_end(bench, data, trainer):
    config = {"data": data, "trainer": EVERY_TWO_STEPS | trainer}
    how = {"steps": 16, "checkpoints": Checkpoints(every=2)}
    straight = bench.run(LIGHTNING, config=config, **how)

    for step in (8, 10):
        resumed = bench.run(LIGHTNING, config=config | {"crash_after": step}, **how)

        assert (resumed.attempts, resumed.warnings, scores(resumed)) == (2, [], scores(straight))
        restart = 5 if (data, step) == ("no loader", 8) else step  # Then only an epoch's end will do.
        assert f"restarting from step {restart}," in resumed.incidents[0].outcome


@pytest.mark.parametrize(
    ("code", "crash_after"), [(LIGHTNING, 15), (LIGHTNING, "fit"), (HUGGING_FACE, 6), (HUGGING_FACE, "fit")]
)
def test_early_stopping_stops_a_restarted_trial_at_the_same_epoch(bench, code, crash_after):
    how = {"objective": EVAL_LOSS} if code is HUGGING_FACE else {}

    trial = bench.run(code, config={"patience": 3, "crash_after": crash_after}, epochs=8, **how)

    assert (trial.status, trial.epochs, len(trial.incidents)) == ("completed", 4, 1)


def test_tied_weights_of_a_plain_module_are_saved_and_restored(bench):
    straight = bench.run(HUGGING_FACE, objective=EVAL_LOSS, epochs=2)
    resumed = bench.run(HUGGING_FACE, config={"crash_after": 2}, objective=EVAL_LOSS, epochs=2)
    best = bench.result(resumed)

    def evaluate(config):
        sys.path.insert(0, str(CODE))
        import torch
        from probes import Tied

        best.restore(model=(model := Tied()))
        return model(torch.arange(4))

    assert (resumed.attempts, scores(resumed)) == (2, scores(straight))
    assert losses(bench.run(evaluate, epochs=1))[1] == pytest.approx(scores(resumed)[best.position])


def test_lightning_keeps_its_own_rate_with_a_checkpoint_of_another_config(bench):
    config = {"trainer": {"max_epochs": 4}}
    straight = bench.run(LIGHTNING, config=config | {"lr": 0.3})
    moved = bench.run(LIGHTNING, config=config, epochs=2, interval=9)

    bench.run(LIGHTNING, config=config | {"lr": 0.3, "scale": 3}, resume=moved, interval=9)

    assert curve(moved, "scales") == [2, 2, 6, 6]
    assert curve(moved, "rate")[0] == pytest.approx(0.1)
    assert curve(moved, "rate")[2:] == pytest.approx(curve(straight, "rate")[2:])


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_hugging_face_keeps_its_own_settings_and_its_epoch_with_a_checkpoint_of_another_config(bench, batch_size):
    new = {"learning_rate": 0.3, "weight_decay": 0.5, "per_device_train_batch_size": batch_size, "num_train_epochs": 4}
    straight = bench.run(HUGGING_FACE, config={"trainer": new}, objective=EVAL_LOSS)
    how = {"objective": EVAL_LOSS, "interval": 9}
    moved = bench.run(HUGGING_FACE, config={"trainer": {"num_train_epochs": 4}}, epochs=2, **how)

    bench.run(HUGGING_FACE, config={"trainer": new, "scale": 3}, resume=moved, **how)

    assert (moved.epochs, moved.summary) == (4, {"decay": 0.5, "scales": 6})
    assert curve(moved, "learning_rate")[2:] == pytest.approx(curve(straight, "learning_rate")[2:])


def test_hugging_face_without_an_end_gets_the_searchs_length(bench):
    trial = bench.run(HUGGING_FACE, config={"trainer": {"num_train_epochs": -1}}, objective=EVAL_LOSS, epochs=2)

    assert curve(trial, "learning_rate") == pytest.approx([0.075, 0.025])
