"""What the Lightning and Hugging Face callbacks do beyond the contract in test_contract.py."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.bench import losses
from support.frameworks import FRAMEWORKS
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow

CODE = Path(__file__).with_name("code")
LIGHTNING, HUGGING_FACE = Code(CODE, "for_lightning.py:train"), Code(CODE, "for_huggingface.py:train")
STEPS_PER_EPOCH = {LIGHTNING.reference: 5, HUGGING_FACE.reference: 3}
both = pytest.mark.parametrize("code", [LIGHTNING, HUGGING_FACE], ids=["lightning", "hugging face"])


@pytest.fixture
def bench(bench_with):
    return bench_with(*FRAMEWORKS)


def in_a_trial(bench, function):
    """What `function` returns, from the warm fork server, which spares this process the imports."""

    def train(config, trial):
        sys.path.insert(0, str(CODE))
        return {"loss": 0} | function()

    trial = bench.run(train, epochs=1)
    assert trial.incidents == []
    return trial.history[1].metrics


@both
def test_the_code_after_training_runs_when_pruned_and_no_further_step_is_taken(bench, code):
    settings = {"min_epochs": 10, "min_steps": 100} if code is LIGHTNING else {}

    trial = bench.run(code, config={"trainer": settings}, prune_at=2)

    assert (trial.status, trial.summary) == ("pruned", {"steps": 2 * STEPS_PER_EPOCH[code.reference]})


@both
def test_a_trial_that_resumes_after_its_last_epoch_trains_no_more(bench, code):
    trial = bench.run(code, epochs=2)

    bench.run(code, epochs=2, resume=trial)

    assert (trial.status, trial.attempts, trial.incidents) == ("completed", 2, [])
    assert (bench.file(trial, "visits").split(), trial.summary) == (
        ["1", "2"],
        {"steps": 2 * STEPS_PER_EPOCH[code.reference]},
    )


@pytest.mark.parametrize(("code", "setting"), [(LIGHTNING, "max_epochs"), (HUGGING_FACE, "num_train_epochs")])
def test_a_trainer_with_fewer_epochs_than_the_search_completes_with_a_warning(bench, code, setting):
    trial = bench.run(code, config={"trainer": {setting: 2}})

    assert (trial.status, trial.epochs, trial.summary) == (
        "completed",
        2,
        {"steps": 2 * STEPS_PER_EPOCH[code.reference]},
    )
    [warning] = trial.warnings
    assert f"ends after epoch 2, though the search allows 4; raise `{setting}`" in warning.message


@pytest.mark.parametrize(
    ("code", "settings", "ranks"),
    [
        pytest.param(LIGHTNING, {"max_steps": 20}, 1, id="lightning by steps"),
        pytest.param(LIGHTNING, {"devices": 2, "strategy": "ddp"}, 2, id="lightning on two ranks"),
        pytest.param(HUGGING_FACE, {"max_steps": 8, "gradient_accumulation_steps": 2}, 1, id="hugging face by steps"),
        pytest.param(HUGGING_FACE, {"ddp_backend": "gloo"}, 2, id="hugging face on two ranks"),
    ],
)
def test_a_resumed_trial_has_the_losses_of_a_straight_one(bench, code, settings, ranks):
    how = {"config": {"trainer": settings}, "ranks": ranks}
    straight = bench.run(code, **how)

    resumed = bench.run(code, epochs=1, **how)
    bench.run(code, resume=resumed, **how)

    assert (resumed.status, resumed.attempts, resumed.incidents) == ("completed", 2, [])
    assert len(set(losses(straight).values())) == 4
    assert losses(resumed) == losses(straight)
    assert resumed.summary == straight.summary


@both
def test_the_frameworks_own_checkpoints_and_early_stopping_work_across_a_resume(bench, code):
    if code is LIGHTNING:
        settings = {"logger": True, "enable_checkpointing": True}
    else:
        settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        settings |= {"restore_callback_states_from_checkpoint": True}
    config = {"trainer": settings, "patience": 2}
    trial = bench.run(code, config=config, epochs=2)

    bench.run(code, config=config, epochs=10, resume=trial)

    assert (trial.status, trial.epochs, trial.incidents) == ("completed", 3, [])
    assert any(bench.folder.files(trial.id).rglob("*.ckpt" if code is LIGHTNING else "*.safetensors"))


@both
def test_the_users_own_checkpoint_starts_only_the_first_attempt(bench, code):
    start = bench.result(bench.run(code, epochs=1)).checkpoint
    config = {"start": str(start / "lightning.pt" if code is LIGHTNING else start)}
    trial = bench.run(code, config=config, epochs=1)

    bench.run(code, config=config, epochs=2, resume=trial)

    assert (bench.file(trial, "visits").split(), trial.incidents) == (["2", "3"], [])


def test_lightning_reports_a_score_only_in_epochs_that_validate(bench):
    trial = bench.run(LIGHTNING, config={"trainer": {"check_val_every_n_epoch": 2}})

    assert [epoch for epoch, loss in losses(trial).items() if loss is not None] == [2, 4]
    assert [report.metrics["steps"] for report in trial.history.values()] == [5, 10, 15, 20]


def test_lightnings_best_checkpoint_gives_its_score(bench):
    trial = bench.run(LIGHTNING)
    best = bench.result(trial)

    def scores():
        from for_lightning import INPUTS, Model

        restored = Model({})
        best.restore(model=restored)
        loaded = Model.load_from_checkpoint(best.checkpoint / "lightning.pt", weights_only=True)
        return {"restored": restored.eval().error(INPUTS), "loaded": loaded.eval().error(INPUTS)}

    found = in_a_trial(bench, scores)

    assert found["restored"] == found["loaded"] == pytest.approx(best.score)


def test_hugging_faces_best_checkpoint_gives_its_score_also_when_it_evaluates_by_steps(bench):
    settings = {"eval_strategy": "steps", "eval_steps": 7}
    trial = bench.run(HUGGING_FACE, config={"trainer": settings})
    best = bench.result(trial)

    def scores():
        from for_huggingface import IMAGES, LABELS, error, make_model

        restored = make_model()
        best.restore(model=restored)
        models = {"restored": restored, "loaded": type(restored).from_pretrained(best.checkpoint)}
        return {name: error(model.eval()(IMAGES), LABELS) for name, model in models.items()}

    found = in_a_trial(bench, scores)

    assert all("eval_loss" in report.metrics for report in trial.history.values())
    assert found["restored"] == found["loaded"] == pytest.approx(trial.history[best.position].metrics["eval_loss"])


def test_hugging_faces_loss_is_the_mean_of_the_epoch_however_often_it_logs(bench):
    once, often = (bench.run(HUGGING_FACE, config={"trainer": {"logging_steps": steps}}) for steps in (500, 2))

    assert losses(often) == pytest.approx(losses(once))


def test_hugging_face_does_not_hide_a_diverged_loss(bench):
    trial = bench.run(HUGGING_FACE, config={"scale": math.nan})

    assert (trial.status, trial.cause) == ("failed", "diverged")


def test_the_hugging_face_callback_asks_for_its_trainer(bench):
    def train(config):
        import tunekit

        tunekit.HuggingFaceCallback()

    assert "trainer.add_callback(tunekit.HuggingFaceCallback(trainer))" in bench.run(train).incidents[0].message


def test_a_second_fit_is_refused(bench):
    def train(config, trial):
        sys.path.insert(0, str(CODE))
        import for_lightning

        for _ in range(2):
            for_lightning.train(config, trial)

    assert "give the callback to one training run" in bench.run(train, epochs=1).incidents[0].message


def test_lightning_works_under_its_older_name(bench, tmp_path):
    (project := tmp_path / "project").mkdir()
    for name in ("visits.py", "for_lightning.py"):
        source = (CODE / name).read_text().replace("lightning.pytorch", "pytorch_lightning")
        (project / name).write_text(source)

    trial = bench.run(Code(project, "for_lightning.py:train"))

    assert (trial.status, trial.epochs, trial.incidents) == ("completed", 4, [])


@pytest.mark.parametrize(
    ("name", "library"), [("LightningCallback", "lightning"), ("HuggingFaceCallback", "transformers")]
)
def test_a_missing_library_is_named_with_what_to_install(name, library):
    script = f"import sys, tunekit; sys.modules['{library}'] = None; tunekit.{name}"

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)

    assert f"TunekitError: {name} needs" in done.stderr
    assert f"install '{library}>=" in done.stderr


def fit_with_lightning(make_callbacks, before_each_step=lambda module: None):
    """Return the validation loss of the model as the training has left it."""
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
            self.head = torch.nn.Linear(8, 1)

        def loss(self, rows):
            return (self.head(self.backbone(rows)) - rows.sum(1, keepdim=True)).square().mean()

        def training_step(self, rows):
            before_each_step(self)
            return self.loss(rows)

        def validation_step(self, rows):
            self.log("loss", self.loss(rows))

        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.02)

    torch.manual_seed(0)
    model, loader = Model(), torch.utils.data.DataLoader(rows := torch.randn(32, 4) + 2, batch_size=16)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(callbacks=make_callbacks(lightning.pytorch.callbacks), max_epochs=4, **quiet).fit(
        model, loader, loader
    )
    return model.eval().loss(rows).item()


def test_lightnings_weight_averaging_is_left_to_finish(bench):
    def train(config, trial):
        import tunekit

        def averaging(callbacks):
            return [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)]

        by_itself = fit_with_lightning(averaging)
        in_the_trial = fit_with_lightning(lambda callbacks: [*averaging(callbacks), tunekit.LightningCallback()])
        trial.report(by_itself=by_itself, in_the_trial=in_the_trial)

    summary = bench.run(train).summary

    assert summary["in_the_trial"] == summary["by_itself"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_backbone_that_lightning_unfreezes_gets_through_a_restart(bench, order):
    def train(config, trial):
        import tunekit

        def crash_once(module):
            if (module.current_epoch, trial.attempt) == (config["crashes_in"], 1):
                os._exit(1)

        fit_with_lightning(lambda own: [own.BackboneFinetuning(1), tunekit.LightningCallback()][::order], crash_once)

    unbroken, restarted = (bench.run(train, config={"crashes_in": epoch}) for epoch in (None, 3))

    assert (restarted.status, restarted.attempts, losses(restarted)) == ("completed", 2, losses(unbroken))
