"""A checkpoint of another config, as under PBT, gives its weights and its progress but never its settings."""

import pytest

import tunekit

pytestmark = pytest.mark.slow


def schedule_for(optimizer, config):
    from torch.optim import lr_scheduler

    def warm_up(step):
        return min(1, step / config["warm"])

    return {
        "none": lambda: None,
        "decay": lambda: lr_scheduler.ExponentialLR(optimizer, 0.5),
        "own decay": lambda: lr_scheduler.ExponentialLR(optimizer, config["beta"]),
        "own cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, config["warm"], eta_min=config["decay"] / 2),
        "warm-up": lambda: lr_scheduler.LambdaLR(optimizer, warm_up),
        "one cycle": lambda: lr_scheduler.OneCycleLR(optimizer, config["lr"], 9, cycle_momentum=False),
        "sequence": lambda: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [3]
        ),
    }[config["schedule"]]()


def train(config, trial):
    import torch

    optimizer = torch.optim.AdamW([torch.ones(1)], config["lr"], (config["beta"], 0.99), weight_decay=config["decay"])
    schedule = schedule_for(optimizer, config)
    done = []
    for epoch in trial.epochs(optimizer=optimizer, schedule=schedule, done=done):
        done.append(epoch)
        group = optimizer.param_groups[0]
        trial.report(loss=-epoch, lr=group["lr"], beta=group["betas"][0], decay=group["weight_decay"])
        optimizer.step()
        if schedule:
            schedule.step()


class Managed(tunekit.TorchTrainable):
    def make_model(self):
        import torch

        return torch.nn.Linear(1, 1)

    def make_schedule(self, optimizer, steps):
        return schedule_for(optimizer, self.config)

    def train_data(self):
        return [0]

    def loss(self, model, batch):
        return model.weight.sum()


OLD, NEW = {"lr": 0.1, "beta": 0.9, "decay": 0, "warm": 4}, {"lr": 0.3, "beta": 0.5, "decay": 0.1, "warm": 8}


@pytest.mark.parametrize("schedule", ["none", "decay", "own decay", "own cosine", "warm-up", "one cycle", "sequence"])
def test_the_loop_goes_on_with_the_new_settings_also_after_a_further_restart(torch_bench, schedule):
    old, new = OLD | {"schedule": schedule}, NEW | {"schedule": schedule}
    straight = torch_bench.run(train, config=new, epochs=5)

    moved = torch_bench.run(train, config=old, epochs=2)
    for epochs in (3, 5):
        torch_bench.run(train, config=new, epochs=epochs, resume=moved)

    assert moved.history[2].metrics["beta"] == 0.9
    for epoch in (3, 4, 5):
        assert moved.history[epoch].metrics == pytest.approx(straight.history[epoch].metrics)


def test_so_does_the_managed_loop(torch_bench):
    from tunekit.model.objective import Objective

    how = {"objective": Objective("train_loss", "min")}
    moved = torch_bench.run(Managed, config=OLD | {"schedule": "decay"}, epochs=2, **how)

    torch_bench.run(Managed, config=NEW | {"schedule": "decay"}, resume=moved, **how)

    assert [report.metrics["lr"] for report in moved.history.values()] == pytest.approx([0.1, 0.05, 0.075, 0.0375])


def test_so_do_an_agent_that_holds_its_optimizer_and_what_is_computed_from_a_setting(torch_bench):
    def train(config, trial):
        import torch

        class Agent:
            def __init__(self):
                self.loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1, 2]) * config["beta"])
                self.optimizers = {"actor": torch.optim.SGD([torch.ones(1)], config["lr"])}
                self.unsaved, self.lazy = torch.optim.SGD([torch.ones(1)], config["lr"]), torch.nn.LazyBatchNorm1d()

            def state_dict(self):
                return {"loss": self.loss.state_dict(), "actor": self.optimizers["actor"].state_dict()}

            def load_state_dict(self, state):
                self.loss.load_state_dict(state["loss"])
                self.optimizers["actor"].load_state_dict(state["actor"])

        agent, state = Agent(), {"weight": config["lr"], "kept": 1 - config["beta"], "warm": 2 * config["warm"]}
        for _ in trial.epochs(agent=agent, state=state):
            state["weight"] += 1
            assert agent.unsaved.param_groups[0]["lr"] == config["lr"]
            lr = agent.optimizers["actor"].param_groups[0]["lr"]
            trial.report(
                loss=state["weight"], lr=lr, beta=agent.loss.pos_weight.sum(), rest=state["kept"] + state["warm"]
            )

    moved = torch_bench.run(train, config=OLD, epochs=2, interval=9)
    torch_bench.run(train, config=NEW, epochs=3, resume=moved, interval=9)

    assert moved.history[3].metrics == pytest.approx({"loss": 3.1, "lr": 0.3, "beta": 1.5, "rest": 16.5})


def test_a_fork_has_its_own_values_at_any_depth_and_keeps_what_was_trained(torch_bench):
    def train(config, trial):
        import numpy
        import torch

        x, model = config["x"], torch.nn.Linear(1, 1)
        model.frozen = torch.nn.Parameter(torch.full((1200, 1200), x), requires_grad=False)
        state = {"weights": {"kl": x}, "betas": [x, 0.99], "scalar": numpy.float64(x), "trained": x}
        for epoch in trial.epochs(model=model, state=state):
            state["trained"] += 1
            used = [model.frozen.mean().item(), state["weights"]["kl"], state["betas"][0], state["scalar"]]
            trial.report(loss=-epoch, lowest=min(used), trained=state["trained"])

    trial = torch_bench.run(train, config={"x": 0.25}, epochs=2, interval=9)
    torch_bench.run(train, config={"x": 0.5}, epochs=3, resume=trial, interval=9)

    assert trial.history[3].metrics == {"loss": -3, "lowest": 0.5, "trained": 3.25}
