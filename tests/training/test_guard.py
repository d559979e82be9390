"""The guards in a plain loop. Each mistake is really made."""

import pytest
import torch
from torch import nn

from support.bench import line_of, losses

pytestmark = pytest.mark.slow


def guarded(loss_of, batches_of=lambda epoch: [torch.ones(2, 4)] * 3, required_keys=(), scale=None):
    def train(config, trial):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
        guard = trial.guard(model, optimizer, scaler=scaler)
        for epoch in trial.epochs(model=model):
            for batch in guard.batches(batches_of(epoch), required_keys):
                optimizer.zero_grad()
                loss = guard.backward(lambda batch: loss_of(model, batch), batch)
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
            trial.report(loss=loss, scale=scaler.get_scale())

    return train


def mean_square(model, batch):
    return model(batch).square().mean()


def failure(trial):
    [incident] = trial.incidents
    assert (trial.status, trial.attempts) == ("failed", 1)
    return incident


def test_a_nan_in_attentions_backward_pass_is_traced_to_its_batch_and_line(torch_bench):
    def attend(model, batch):
        tokens = model(batch["tokens"])
        weights = (tokens @ tokens.T + batch["mask"]).softmax(-1)
        return (weights.nan_to_num() @ tokens).square().mean()

    def batches_of(epoch):
        masks = torch.zeros(1000, 2, 2)
        if epoch == 3:
            masks[1, 0] = -torch.inf
        return [{"tokens": torch.eye(2, 4), "mask": mask} for mask in masks[:3]]

    trial = torch_bench.run(guarded(attend, batches_of))

    incident = failure(trial)
    assert (incident.cause, incident.epoch, list(losses(trial))) == ("diverged", 3, [1, 2])
    assert "at step 2 of the epoch, the loss is finite" in incident.message
    assert "the gradient of `0.weight` (and 3 more) is not finite" in incident.message
    assert "SoftmaxBackward" in incident.message
    assert line_of(attend, "softmax") in incident.location
    assert "fully masked row" in incident.fix
    path = torch_bench.folder.files(trial.id) / "bad-batch.pt"
    saved = torch.load(path, weights_only=True)
    assert str(path) in incident.message
    assert saved["batch"]["mask"][0].isinf().all()
    assert saved["batch"]["mask"].untyped_storage().nbytes() == 16
    assert all(weight.isfinite().all() for weight in saved["model"].values())


def test_a_rare_infinite_gradient_is_replayed_with_the_same_dice_and_blames_only_its_parameter(torch_bench):
    def unlucky(model, batch):
        bias = model[1].bias
        distance = (bias - bias.detach() + (torch.rand(()) > 0.01)).sqrt()
        return mean_square(model, batch) + distance.sum()

    incident = failure(torch_bench.run(guarded(unlucky, lambda epoch: [torch.ones(2, 4)] * 500)))

    assert "the gradient of `1.bias` is not finite; a replay traces it to SqrtBackward" in incident.message
    assert line_of(unlucky, "sqrt") in incident.location


@pytest.mark.parametrize(("value", "fix"), [(torch.nan, "The data"), (1e30, "lower learning rate")])
def test_a_loss_that_is_not_finite_says_whether_the_data_was(torch_bench, value, fix):
    incident = failure(torch_bench.run(guarded(mean_square, lambda epoch: [torch.full((2, 4), value)])))

    assert (incident.cause, fix in incident.fix) == ("diverged", True)


def test_a_scalers_skipped_steps_pass_but_a_nan_at_every_scale_does_not(torch_bench):
    def in_half(model, batch):
        with torch.autocast("cpu", torch.float16):
            return model(batch).float().square().mean()

    healthy = torch_bench.run(guarded(in_half, scale=2.0**26), epochs=5)
    broken = torch_bench.run(guarded(lambda model, batch: (model(batch) * 0).sqrt().sum(), scale=2.0**16), epochs=20)

    assert (healthy.status, healthy.incidents, healthy.history[1].metrics["scale"]) == ("completed", [], 2**23)
    assert losses(healthy)[5] < losses(healthy)[1]
    assert (failure(broken).cause, "SqrtBackward" in failure(broken).message) == ("diverged", True)


def test_an_in_place_operation_is_traced_to_the_forward_line(torch_bench):
    def residual(model, batch):
        hidden = model(batch).sigmoid()
        hidden += batch
        return hidden.mean()

    incident = failure(torch_bench.run(guarded(residual)))

    assert incident.cause == "exception"
    assert "modified by an inplace operation; a replay traces it to SigmoidBackward" in incident.message
    assert line_of(residual, "sigmoid") in incident.location
    assert "x = x + y" in incident.fix


@pytest.mark.parametrize(("replay", "told"), [(lambda: 1, "did not happen again"), (lambda: 1 / 0, "ZeroDivision")])
def test_a_replay_that_goes_otherwise_does_not_hide_the_bad_gradient(torch_bench, replay, told):
    def fickle(model, batch):
        return (model(batch).abs() * (replay() if torch.is_anomaly_enabled() else 0)).sqrt().sum()

    incident = failure(torch_bench.run(guarded(fickle)))

    assert (incident.cause, "`0.weight`" in incident.message, told in incident.message) == ("diverged", True, True)


def test_batches_that_lack_a_key_are_counted_and_an_epoch_of_them_fails(torch_bench):
    def batches_of(epoch):
        whole = {"x": torch.ones(2, 4), "y": 1}
        return [whole] * (3 - epoch) + [{"x": whole["x"], "label": 1}] * epoch + [None]

    trial = torch_bench.run(guarded(lambda model, batch: mean_square(model, batch["x"]), batches_of, ["x", "y"]))

    assert {epoch: report.metrics["skipped_batches"] for epoch, report in trial.history.items()} == {1: 2, 2: 3}
    [warning] = trial.warnings
    assert "2 of 4 training batches were skipped, of which the first lacks `y` and has `x`, `label`" in warning.message
    assert "the epoch trained on nothing: 4 of 4" in failure(trial).message
    assert "required_keys" in failure(trial).fix


def unchanged(loss_of, fused=False, scale=None):
    """A loop that has only the one call."""

    def train(config, trial):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
        trial.guard(model, optimizer, scaler=scaler)
        for epoch in trial.epochs():
            trial.report(began=epoch)
            optimizer.zero_grad()
            if (loss := loss_of(model(torch.ones(4)), epoch)) is not None:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            trial.report(loss=0 if loss is None else loss)

    return train


def test_one_call_stops_the_step_of_an_unchanged_loop(torch_bench):
    train = unchanged(lambda output, epoch: (output.abs() * (epoch < 3)).sqrt())

    incident = failure(torch_bench.run(train))

    assert (incident.cause, incident.epoch) == ("diverged", 3)
    assert "at step 1 of the epoch, the gradient of `weight` (and 1 more) is not finite" in incident.message
    assert line_of(train, "scaler.step") in incident.location


def test_one_call_keeps_a_made_up_loss_out_of_the_record(torch_bench):
    trial = torch_bench.run(unchanged(lambda output, epoch: output.square() if epoch < 2 else None))

    assert "trained on nothing" in failure(trial).message
    assert (losses(trial)[2], trial.score > 0) == (None, True)


@pytest.mark.parametrize("fused", [False, True])
def test_one_call_lets_a_scaler_skip_whole_epochs(torch_bench, fused):
    trial = torch_bench.run(unchanged(lambda output, epoch: output * 8, fused, scale=2.0**126))

    assert (trial.status, trial.incidents) == ("completed", [])
    assert losses(trial)[1] == losses(trial)[3] > losses(trial)[4]


def test_anomaly_detection_that_is_left_on_is_pointed_out(torch_bench):
    def left_on(config, trial):
        torch.autograd.set_detect_anomaly(True)
        guarded(mean_square)(config, trial)

    [warning] = torch_bench.run(left_on).warnings

    assert "anomaly detection has been on for a whole epoch" in warning.message
    assert torch_bench.run(guarded(mean_square)).warnings == []


@pytest.mark.parametrize(
    ("train", "told"),
    [
        (lambda config, trial: trial.guard(nn.Linear(1, 1)), "call it like trial.guard(model, optimizer)"),
        (guarded(lambda model, batch: model(batch)), "the loss is a tensor of shape (2, 4)"),
        (guarded(lambda model, batch: mean_square(model, batch).item()), "the loss is a float"),
        (guarded(mean_square, required_keys=["x"]), "a batch is a Tensor; yield dicts"),
        (guarded(mean_square, lambda epoch: []), "trained on nothing: the loader gave no batch"),
    ],
)
def test_misuse_is_explained(torch_bench, train, told):
    assert told in failure(torch_bench.run(train)).message


@pytest.mark.parametrize("sharded", [False, True])
def test_it_guards_ddp_and_fsdp(torch_bench, sharded):
    def train(config, trial):
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        model = (fully_shard if sharded else nn.parallel.DistributedDataParallel)(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        guard = trial.guard(model, optimizer)
        for epoch in trial.epochs():
            optimizer.zero_grad()
            loss = guard.backward(lambda batch: (model(batch).abs() * batch).sqrt().sum(), batch_for(trial, epoch))
            optimizer.step()
            trial.report(loss=loss)

    def batch_for(trial, epoch):
        return torch.ones(2, 4) * ((trial.rank, epoch) != (1, 2))

    incident = failure(torch_bench.run(train, ranks=2))

    assert (incident.cause, incident.epoch) == ("diverged", 2)
    assert "`weight` (and 1 more) is not finite; a replay traces it to SqrtBackward" in incident.message
    assert incident.location.endswith("(rank 1)")
