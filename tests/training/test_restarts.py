"""Code that was not written for restarts gets through one with the result of an unbroken training."""

import os
import time
from pathlib import Path

import pytest

from support.bench import losses
from support.frameworks import FRAMEWORKS
from support.sources import held, write
from tunekit.spec.events import Summarized, TrialCreated
from tunekit.supervision.plan import Interrupt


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
        for epoch in trial.epochs(state={}):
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
        for epoch in trial.epochs(state={}):
            trial.report(loss=1 / epoch)
            if epoch == 99:
                found = 1
        crash_once(trial)
        trial.report(found=found)

    trial = bench.run(train, resume=bench.run(train))

    assert (trial.status, trial.cause, trial.attempts) == ("failed", "exception", 3)


def test_a_function_whose_folder_must_be_new_gets_clean_ones(bench):
    def train(config, trial):
        (trial.dir / "samples").mkdir()
        for epoch in trial.epochs(state={}):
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
