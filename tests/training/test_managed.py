"""The managed loop, against the same training written out by hand."""

import pytest
import torch
from torch import nn

import tunekit
from support.bench import line_of, losses
from tunekit.basics.values import flatten

pytestmark = pytest.mark.slow


def variant(**attributes):
    """Linear regression on 11 rows. Made here so that it is pickled by value."""

    class Regression(tunekit.TorchTrainable):
        rows = torch.randn(11, 4, generator=torch.Generator().manual_seed(0))

        def make_model(self):
            model = nn.Linear(3, 1)
            nn.init.ones_(model.weight)
            nn.init.zeros_(model.bias)
            return model

        def make_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.1)

        def train_data(self):
            return self.rows.split(2)[self.trial.rank :: self.trial.ranks]

        def val_data(self):
            return self.rows.split(3)[self.trial.rank :: self.trial.ranks]

        def loss(self, model, batch):
            return (model(batch[:, :3]) - batch[:, 3:]).square().mean()

        def validate(self, model, batch):
            return {"loss": self.loss(model, batch)}

    return type("Regression", (Regression,), attributes)


def by_hand(batch_size, clip_norm=torch.inf):
    user = variant()({}, None)
    model, curve = user.make_model(), {}
    optimizer = user.make_optimizer(model)
    for epoch in range(1, 5):
        for batch in user.rows.split(batch_size):
            optimizer.zero_grad()
            user.loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
        curve[epoch] = user.loss(model, user.rows).item()
    return curve


def curve(trial, name):
    return [report.metrics.get(name) for report in trial.history.values()]


def test_accumulation_with_a_short_last_group_equals_large_batches_and_the_best_epoch_restores(torch_bench):
    kind = variant(accumulate=4)

    trial = torch_bench.run(kind)

    assert losses(trial) == pytest.approx(by_hand(8), rel=1e-5)
    assert trial.warnings == []
    user = kind({}, None)
    model = user.make_model()
    torch_bench.result(trial).restore(model=model)
    assert user.loss(model, user.rows).item() == pytest.approx(trial.score, rel=1e-5)


def test_ranks_with_uneven_shares_equal_one_large_batch(torch_bench):
    def train_data(self):
        return [[self.rows[:2], self.rows[8:]], [self.rows[2:8]]][self.trial.rank]

    trial = torch_bench.run(variant(train_data=train_data), ranks=2)

    assert losses(trial) == pytest.approx(by_hand(8), rel=1e-5)


def test_a_bad_gradient_is_blamed_on_the_rank_and_line_that_made_it(torch_bench):
    def loss(self, model, batch):
        return (model(batch[:, :3]).abs() * (self.trial.rank == 0 or self.epoch < 2)).sqrt().mean()

    trial = torch_bench.run(variant(loss=loss), ranks=2)

    [incident] = trial.incidents
    assert (trial.cause, incident.epoch) == ("diverged", 2)
    assert incident.location.endswith(f"{line_of(loss, 'sqrt')} in loss (rank 1)")
    assert [path.name for path in torch_bench.folder.files(trial.id).iterdir()] == ["bad-batch-rank1.pt"]


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_clipping_is_the_same_at_every_precision(torch_bench, precision, dtype):
    def loss(self, model, batch):
        output = model(batch[:, :3])
        assert (str(output.dtype), model.training) == (f"torch.{dtype}", torch.is_grad_enabled())
        # Small enough that fp16 overflows at no step, and so takes the same steps.
        return (output - batch[:, 3:]).square().mean() / 100

    def make_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=10)

    trial = torch_bench.run(variant(loss=loss, make_optimizer=make_optimizer, precision=precision, clip_norm=0.005))

    assert [100 * loss for loss in curve(trial, "loss")] == pytest.approx(list(by_hand(2, 0.5).values()), rel=0.02)
    assert by_hand(2, 0.5) != pytest.approx(by_hand(2), rel=0.1)


def test_the_schedule_spans_the_trial_and_waits_for_steps_that_the_scaler_skips(torch_bench):
    def make_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    plain = torch_bench.run(variant(make_schedule=make_schedule, accumulate=4))
    scaled = torch_bench.run(variant(make_schedule=make_schedule, accumulate=6, precision="fp16"))

    assert curve(plain, "lr") == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert (scaled.status, curve(scaled, "lr")[:2]) == ("completed", [0.1, 0.1])
    assert curve(scaled, "train_loss")[0] == pytest.approx(curve(scaled, "loss")[0], rel=0.01)


def test_a_plateau_lowers_the_rate_and_then_patience_ends_the_trial(torch_bench):
    def make_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    kind = variant(make_schedule=make_schedule, validate=lambda self, model, batch: {"loss": abs(self.epoch - 2)})

    trial = torch_bench.run(kind, patience=3, epochs=50)

    assert (trial.status, trial.best_epoch) == ("completed", 2)
    assert curve(trial, "lr") == pytest.approx([0.1, 0.1, 0.1, 0.01, 0.001])


def test_skipped_batches_are_reported_and_validation_on_nothing_fails(torch_bench):
    def data(self):
        return [{"rows": self.rows}, {"row": self.rows}]

    def loss(self, model, batch):
        return model(batch["rows"][:, :3]).square().mean()

    common = {"required_keys": ["rows"], "train_data": data, "loss": loss}
    partly = torch_bench.run(variant(val_data=data, **common))
    wholly = torch_bench.run(variant(val_data=lambda self: data(self)[1:], **common))

    assert (partly.status, curve(partly, "skipped_batches")) == ("completed", [2] * 4)
    assert (wholly.status, wholly.history) == ("failed", {})
    assert "validated on nothing: 1 of 1 validation batches" in wholly.incidents[0].message


@pytest.mark.parametrize(
    ("attributes", "told"),
    [
        ({"precision": "bf-16", "accumulate": 0}, "did you mean `bf16`?; `accumulate` is 0"),
        ({"setup": lambda self: setattr(self, "clip_norm", -1)}, "`clip_norm` is -1"),
        ({"loss": tunekit.TorchTrainable.loss}, "Regression is incomplete; define loss()"),
        ({"train_data": lambda self: iter([])}, "return a DataLoader or a list"),
        ({"make_model": lambda self: None}, "make_model() gave NoneType; it must return Module"),
        ({"validate": lambda self, model, batch: {"loss": batch}}, "give one number"),
    ],
)
def test_misuse_is_explained(torch_bench, attributes, told):
    [incident] = torch_bench.run(variant(**attributes)).incidents

    assert told in incident.message


def searched(bench, kind, config):
    """A trial whose whole config was drawn."""
    trial = bench.run(lambda config: None, epochs=1)
    trial.draws, trial.incidents = flatten(config), []
    return bench.run(kind, config=config, resume=trial, epochs=1)


@pytest.mark.parametrize("config", [{"learning_rate": 0.1}, {"optim": {"lr": 0.1}}, {"lr": 0.1, "momentum": 0.9}])
def test_a_searched_setting_that_nothing_reads_stops_the_search_before_the_first_step(torch_bench, config):
    trial = searched(torch_bench, variant(make_optimizer=tunekit.TorchTrainable.make_optimizer), config)

    assert (trial.history, trial.incidents[-1].action) == ({}, "stop_search")
    assert f"never reads `{list(config)[-1]}`; the default optimizer takes only `lr`" in trial.incidents[-1].message


@pytest.mark.parametrize(
    "read", [lambda config: config[next(iter(config))], lambda config: {**config}, lambda config: list(config.items())]
)
def test_a_searched_setting_may_be_read_in_any_way_and_a_constant_not_at_all(torch_bench, read):
    default = {"make_optimizer": tunekit.TorchTrainable.make_optimizer}

    reading = searched(torch_bench, variant(setup=lambda self: read(self.config), **default), {"learning_rate": 0.1})
    constant = torch_bench.run(variant(**default), config={"learning_rate": 0.1}, epochs=1)

    assert (reading.status, constant.status) == ("completed", "completed")
