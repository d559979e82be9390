"""Code that was not written for restarts gets through one with the result of an unbroken training."""

import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.bench import losses
from support.frameworks import FRAMEWORKS
from support.sources import held, write
from tunekit.experiment.settings import Checkpoints
from tunekit.model.events import Reported, Summarized, TrialCreated
from tunekit.protocol.uplink import Interrupt


def crash_once(trial):
    if trial.attempt == 1:
        os._exit(3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_array_that_changes_in_place_is_refilled_and_one_that_was_replaced_is_not(torch_bench, library):
    def train(config, trial):
        weights = __import__(library).zeros(1)
        state = {"all": [weights], "first": weights}
        for epoch in trial.epochs(state=state):
            weights += 1
            state["first"] = weights + 0 if epoch == 1 else state["first"]
            if epoch == 3:
                crash_once(trial)
            trial.report(loss=weights[0], first=state["first"][0])

    trial = torch_bench.run(train)

    assert (trial.attempts, losses(trial), trial.history[4].metrics["first"]) == (2, {1: 1, 2: 2, 3: 3, 4: 4}, 1)


def test_the_work_after_the_loop_can_use_its_variables(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=1 / epoch)
        trial.report(exports=1)
        time.sleep(60 if trial.attempt == 1 else 0)
        trial.report(last=epoch)

    def interrupt(event, uplink):
        uplink.interrupt = Interrupt(1) if isinstance(event, Summarized) else uplink.interrupt

    trial = bench.run(train, resume=bench.run(train, on_event=interrupt))

    assert (trial.status, trial.summary["last"], trial.score) == ("completed", 4, 0.25)
    assert trial.incidents[-1].outcome.startswith("restarting from epoch 3")


def test_a_variable_that_is_never_set_still_fails_the_trial(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=1 / epoch)
            if epoch == 99:
                found = 1
        crash_once(trial)
        trial.report(found=found)

    trial = bench.run(train)

    assert (trial.status, trial.cause, trial.attempts) == ("failed", "exception", 4)


def test_a_function_whose_folder_must_be_new_gets_clean_ones(bench):
    def train(config, trial):
        (trial.dir / "samples").mkdir()
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            if epoch == 3:
                crash_once(trial)
            trial.report(loss=1 / epoch)

    trial = bench.run(train)

    assert (trial.status, trial.attempts, trial.score) == ("completed", 3, 0.25)


def test_a_path_in_a_forks_state_leads_to_its_own_files(bench, root):
    source = """
        import os
        def train(config, trial):
            state = {}
            for epoch in trial.epochs(state=state):
                state.setdefault("paths", [os.path.abspath("best"), str(trial.dir / "best")])
                trial.report(loss=state["paths"] != [os.path.abspath("best"), str(trial.dir / "best")])
    """
    write(root, {"train.py": source})
    bench.run(code := held(root), epochs=2)
    bench.recorder.append(TrialCreated(1, {}, {}, seed=7, parent=0, start=2))

    fork = bench.run(code, resume=bench.recorder.record.trials[1])

    assert (fork.start, losses(fork)) == (2, {1: 0, 2: 0, 3: 0, 4: 0})


def test_a_score_from_after_the_loop_has_the_state_that_gave_it(bench):
    def train(config, trial):
        state = {}
        for epoch in trial.epochs(state=state):
            trial.report(loss=(state.update(loss=epoch), epoch)[1])
        state["loss"] = 0.5
        return state["loss"]

    trial = bench.run(train, score="last")

    bench.result(trial).restore(state=(state := {}))
    assert trial.score == state["loss"] == 0.5
    assert trial.restart_points[-1].position == 4


@pytest.mark.slow
def test_lightnings_own_best_checkpoint_is_known_after_a_restart(bench_with):
    def train(config, trial):
        import lightning
        import torch

        import tunekit

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(1))

            def training_step(self, batch):
                if self.current_epoch == 2:
                    crash_once(trial)
                self.log("loss", float(self.current_epoch), on_step=False, on_epoch=True)
                return self.weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        data = torch.utils.data.DataLoader([0])
        best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
        logger = lightning.pytorch.loggers.CSVLogger(trial.dir)
        lightning.Trainer(max_epochs=4, logger=logger, callbacks=[best, tunekit.LightningCallback()]).fit(Model(), data)
        trial.report(own_best=best.best_model_score, is_there=Path(best.best_model_path).exists())

    trial = bench_with(*FRAMEWORKS).run(train)

    assert (trial.attempts, trial.summary) == (2, {"own_best": 0, "is_there": 1}), trial.incidents[0].message


@pytest.mark.parametrize("way", ["given nothing", "never changed", "bound anew"])
def test_a_state_that_cannot_be_the_scores_is_not_offered(bench, way):
    def train(config, trial):
        params = {"w": 1.0}
        for epoch in trial.epochs(**{} if way == "given nothing" else {"params": params}):
            if way == "bound anew":
                params = {"w": params["w"] / 2}
            trial.report(loss=params["w"] / epoch)

    trial = bench.run(train)

    assert (trial.status, trial.checkpoints) == ("completed", [])
    assert [warning.kind for warning in trial.warnings] == ["unsaved_state"]


def test_a_state_that_is_saved_in_the_background_keeps_its_gradients_and_survives_inference_mode(torch_bench):
    def train(config, trial):
        import torch

        params = {"w": torch.ones(2100, 2100, requires_grad=True)}
        for epoch in trial.epochs(params=params):
            if epoch == 4:
                crash_once(trial)
            (gradient,) = torch.autograd.grad(params["w"].sum(), params["w"])
            params["w"] = (params["w"] - gradient).detach().requires_grad_()
            with torch.inference_mode(epoch == 1):
                trial.report(loss=params["w"][0, 0].item())

    trial = torch_bench.run(train)

    assert (trial.status, trial.score, trial.attempts, trial.history[1].attempt) == ("completed", -3, 2, 1)


@pytest.mark.parametrize("gains_a_group", [False, True])
def test_a_training_that_unfreezes_a_layer_restarts_to_the_same_losses(torch_bench, gains_a_group):
    def train(config, trial):
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1))
        optimizer = torch.optim.Adam((model[1] if gains_a_group else model).parameters(), lr=0.1)
        for epoch in trial.epochs(model=model, optimizer=optimizer):
            if epoch == 2:
                model[0].requires_grad_()
                if gains_a_group:
                    optimizer.add_param_group({"params": model[0].parameters()})
            if epoch == config["crashes_in"]:
                crash_once(trial)
            optimizer.zero_grad()
            (loss := model(torch.ones(2)).square().sum()).backward()
            optimizer.step()
            trial.report(loss=loss)

    unbroken, restarted = (torch_bench.run(train, config={"crashes_in": epoch}, epochs=6) for epoch in (None, 4))

    assert (losses(restarted), restarted.attempts) == (losses(unbroken), 2)


def test_an_interrupt_between_two_questions_of_a_step_still_saves(bench):
    def train(config, trial):
        state = {"steps": 0}
        for _ in trial.steps(state=state):
            state["steps"] += 1
            trial.report(loss=state["steps"])

    def interrupt(event, uplink):
        if isinstance(event, Reported) and event.position % 50 == 0:
            threading.Timer(event.position / 100_000, setattr, [uplink, "interrupt", Interrupt(30)]).start()

    trial, settings = (
        None,
        {"epochs": None, "steps": 100_000, "score": "recent", "checkpoints": Checkpoints(every=10**6)},
    )
    for _ in range(8):
        trial = bench.run(train, resume=trial, on_event=interrupt, **settings)

        assert (trial.status, max(saved.position for saved in trial.restart_points)) == ("interrupted", trial.position)


def test_the_users_limit_holds_in_the_start_of_a_retry(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            time.sleep(600 * (epoch == 2))
            trial.report(loss=1 / epoch)

    trial = bench.run(train, hang=1)

    assert (trial.status, trial.attempts) == ("failed", 2)
    assert "watchdog.hang" in trial.incidents[-1].message


def test_any_error_on_a_full_disk_interrupts_the_trial(bench, monkeypatch):
    def train(config, trial):
        raise RuntimeError("unexpected pos 704 vs 598")  # This is how torch.save fails there.

    monkeypatch.setattr("tunekit.supervision.running_attempt.has_no_room", lambda folder: True)
    trial = bench.run(train)

    assert (trial.status, trial.incidents[-1].ends_search) == ("interrupted", "disk_full")


def test_objects_that_have_no_state_before_their_first_turn_restart(torch_bench):
    class Tracker:
        def state_dict(self):
            return {"last": self.last}

        def load_state_dict(self, state):
            self.last = state["last"]

    def train(config, trial):
        import torch

        model, tracker = torch.nn.LazyLinear(1), Tracker()
        for epoch in trial.epochs(model=model, tracker=tracker):
            if epoch == 3:
                crash_once(trial)
            tracker.last = model(torch.ones(2)).item()
            trial.report(loss=tracker.last / epoch)

    trial = torch_bench.run(train, interval=9)

    assert (trial.status, trial.attempts, trial.history[2].attempt, trial.warnings) == ("completed", 2, 1, [])


def test_a_variable_that_only_an_early_turn_sets_costs_a_start_from_scratch(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            if epoch == 1:
                best_epoch = epoch
            if epoch == 3:
                crash_once(trial)
            trial.report(loss=epoch)
        trial.report(best_epoch=best_epoch)

    trial = bench.run(train)

    assert (trial.status, trial.summary) == ("completed", {"best_epoch": 1})


def test_an_average_of_the_weights_that_was_not_given_is_noticed(torch_bench):
    def train(config, trial):
        import torch

        model, average = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        for _ in trial.epochs(model=model):
            model.bias.data += 1
            average.bias.data.lerp_(model.bias.data, 0.1)
            trial.report(loss=average(torch.ones(1)).item())

    [warning] = torch_bench.run(train).warnings

    assert "the loop changes `average`" in warning.message


@pytest.mark.parametrize(
    "habit", ["accumulates", "seeds once", "seeds each epoch", "seeds alike", "shares the generator"]
)
def test_what_no_state_dict_holds_comes_back_too(torch_bench, habit):
    def train(config, trial):
        import torch
        from torch.utils.data import DataLoader

        model, rows = torch.nn.Linear(2, 1), torch.randn(6, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def make_loader(seed):
            return DataLoader(rows, 2, shuffle=True, generator=torch.Generator().manual_seed(seed))

        loader = make_loader(0)
        validation = DataLoader(rows, 3, generator=loader.generator if habit == "shares the generator" else None)
        for epoch in trial.epochs(model=model, optimizer=optimizer):
            if epoch == config["crashes_in"]:
                crash_once(trial)
            seed = {"seeds each epoch": epoch, "seeds alike": 5}.get(habit)
            for index, batch in enumerate(make_loader(seed) if seed else loader, 1):
                model(batch).square().mean().backward()
                if habit != "accumulates" or index % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            trial.report(loss=sum(model(batch).square().sum().item() for batch in validation))

    unbroken, restarted = (torch_bench.run(train, config={"crashes_in": epoch}, epochs=6) for epoch in (None, 4))

    assert losses(restarted) == losses(unbroken)
    assert (restarted.attempts, restarted.history[3].attempt, restarted.warnings) == (2, 1, [])


def test_gradients_that_a_step_has_used_are_not_saved(torch_bench):
    def train(config, trial):
        import torch

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in trial.epochs(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := model(torch.ones(2)).square().sum()).backward()
            optimizer.step()
            trial.report(loss=loss)

    trial = torch_bench.run(train)

    assert trial.restart_points
    assert not list(torch_bench.folder.path.rglob("pending-gradients.pt"))


@pytest.mark.parametrize(("is_reset", "warnings"), [(True, []), (False, ["unsaved_state"])])
def test_a_trainer_class_goes_on_unless_its_meter_is_never_reset(bench, root, is_reset, warnings):
    source = f"""
        import os

        class Meter:
            total = 0
            def reset(self):
                self.total = 0

        class Trainer:
            def __init__(self):
                self.meter, self.done = Meter(), []

            def run_an_epoch(self):
                {"self.meter.reset()" * is_reset}
                self.done.append(self.epoch)
                self.meter.total += 1 / self.epoch

            def fit(self, trial):
                for epoch in trial.epochs(done=self.done):
                    self.epoch = epoch
                    if (epoch, trial.attempt) == (3, 1):
                        os._exit(1)
                    self.run_an_epoch()
                    trial.report(loss=self.meter.total)

        def train(config, trial):
            Trainer().fit(trial)
    """
    write(root, {"train.py": source})

    trial = bench.run(held(root), epochs=3, score="last")

    assert trial.score == (1 / 3 if is_reset else 1 + 1 / 2 + 1 / 3)
    assert [warning.kind for warning in trial.warnings] == warnings


@pytest.mark.parametrize("goes_back_first", [False, True])
def test_a_break_saves_the_state_of_the_last_score_unless_that_is_gone(bench, goes_back_first):
    def train(config, trial):
        state = {}
        for epoch in trial.epochs(state=state):
            state["epoch"] = epoch
            trial.report(loss=epoch)
            if epoch == 3:
                state["epoch"] = 1 if goes_back_first else 3
                break

    trial = bench.run(train, epochs=9, score="last", checkpoints=Checkpoints(every=5))

    assert (trial.score, bool(trial.best_checkpoint)) == (3, not goes_back_first)
    assert trial.checkpoints[-1].position == 3


def test_the_summary_says_that_a_restarted_script_may_have_saved_a_later_model(project, warm_server):
    script = """
        import os, pathlib
        latest = pathlib.Path("latest")
        for epoch in range(int(latest.read_text()) + 1 if latest.exists() else 1, 5):
            latest.write_text(str(epoch))
            print(f"epoch {epoch} loss={epoch}", flush=True)
            if epoch == 2:
                os._exit(os.kill(os.getpid(), 9))
    """
    project.write(script, trainable=None, command="python train.py", space={}, trials=1, mlflow=False)

    assert "it was restarted after epoch 1, and a script" in " ".join(project.search().stdout.split())


def reseeding(loader):
    for count in range(99):
        loader.generator.manual_seed(count)
        yield from loader


@pytest.mark.parametrize("habit", ["takes its batch first", "seeds each pass", "has an iterator", "takes a logarithm"])
def test_a_place_or_a_value_that_cannot_come_back_is_named_and_changes_no_result(torch_bench, habit):
    def train(config, trial):
        import torch

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = torch.utils.data.DataLoader(torch.randn(6, 2), 2, shuffle=True, generator=torch.Generator())
        batches = reseeding(loader) if habit == "seeds each pass" else (rows for _ in range(99) for rows in loader)
        held, weight = {"rates": iter(range(1, 99)) if habit == "has an iterator" else None}, 1.0
        steps = trial.steps(model=model, optimizer=optimizer)
        for pair in zip(*[steps, batches][:: -1 if habit == "takes its batch first" else 1], strict=False):
            step, rows = pair[::-1] if habit == "takes its batch first" else pair
            if step == config["crashes_in"]:
                crash_once(trial)
            weight *= 0.9 if habit == "takes a logarithm" else 1
            optimizer.zero_grad()
            (weight * torch.log(1 + model(rows).square().mean())).backward()
            optimizer.step()
            trial.report(loss=model(rows).square().mean() * (next(held["rates"]) if held["rates"] else 1))

    unbroken, restarted = (torch_bench.run(train, config={"crashes_in": step}, steps=12) for step in (None, 9))

    assert (losses(restarted), [warning.kind for warning in restarted.warnings]) == (
        losses(unbroken),
        ["unsaved_state"],
    )


def test_an_attribute_that_each_turn_sets_anew_does_not_hide_another_objects_of_that_name(bench):
    def train(config, trial):
        args, stopper, state = SimpleNamespace(count=0), SimpleNamespace(count=0), {"weight": 0}
        for epoch in trial.epochs(state=state):
            args.count = epoch
            state["weight"] += args.count
            stopper.count += 1
            trial.report(loss=state["weight"] / stopper.count)

    [warning] = bench.run(train, epochs=3).warnings

    assert "the loop changes `stopper`, which it was not given" in warning.message
