"""The training API, in real attempts."""

import json
import os
import random
import time

import pytest

import tunekit
from support.bench import losses
from tunekit.experiment.settings import Checkpoints
from tunekit.model.axis import Axis
from tunekit.model.events import CheckpointSaved, Decision, Reported
from tunekit.model.objective import Objective
from tunekit.protocol.plan import Rules
from tunekit.protocol.uplink import Interrupt
from tunekit.store.storage import checkpoints_in
from tunekit.system.clock import wait_until


def counting(trial_is_told=lambda trial, epoch: None):
    def train(config, trial):
        state = {"epochs": 0}
        try:
            for epoch in trial.epochs(state=state):
                trial_is_told(trial, epoch)
                trial.report(loss=abs(epoch - 2) + random.random() / 10)
                state["epochs"] += 1
            trial.report(test=state["epochs"])
        finally:
            (trial.dir / "finally").write_text("ran")

    return train


def restored(bench, trial, **keywords):
    state = {}
    bench.result(trial).restore(state=state, **keywords)
    return state


def test_pruning_ends_the_loop_normally(bench):
    trial = bench.run(counting(), prune_at=3, epochs=9)

    assert (trial.status, trial.epochs, trial.summary) == ("pruned", 3, {"test": 3})
    assert bench.judged == [1, 2, 3]
    assert bench.file(trial, "finally") == "ran"


def test_the_best_epochs_checkpoint_is_kept_as_it_was_at_its_report(bench):
    trial = bench.run(counting(), epochs=6)

    assert (trial.best_epoch, [saved.position for saved in trial.checkpoints]) == (2, [2, 6])
    assert restored(bench, trial) == {"epochs": 1}


@pytest.mark.parametrize("wrapped", [False, True])
def test_break_completes_the_trial_and_saves_before_what_follows(bench, wrapped):
    def train(config, trial):
        state = {}
        for epoch in (number for number in trial.epochs(state=state)) if wrapped else trial.epochs(state=state):
            state["epoch"] = epoch
            trial.report(loss=-epoch)
            if epoch == 2:
                break
        state["epoch"] = "spoilt"
        return {"test": 5}

    trial = bench.run(train)

    assert (trial.status, trial.epochs, trial.summary) == ("completed", 2, {"test": 5})
    assert restored(bench, trial) == {"epoch": 2}


def test_two_reports_in_one_epoch_merge_and_an_epoch_may_have_none(bench):
    def train(config, trial):
        for epoch in trial.epochs():
            if epoch % 2 == 0:
                trial.report(train_loss=epoch)
                trial.report(loss=epoch, train_loss=0)

    trial = bench.run(train, epochs=5)

    assert [report.metrics for report in trial.history.values()] == [
        *({}, {"loss": 2, "train_loss": 2}),
        *({}, {"loss": 4, "train_loss": 4}),
        {},
    ]
    assert bench.judged == [1, 2, 3, 4, 5]


def test_patience_completes_a_trial(bench):
    trial = bench.run(counting(), patience=2, epochs=20)

    assert (trial.status, trial.epochs) == ("completed", 4)


def test_a_trial_stops_itself_at_the_target_with_its_checkpoint(bench):
    trial = bench.run(counting(), target=0.5, checkpoints=Checkpoints(every=10))

    assert (trial.status, trial.epochs, trial.summary) == ("interrupted", 2, {})
    assert restored(bench, trial) == {"epochs": 1}


def test_an_interrupted_trial_resumes_with_the_same_random_stream(bench):
    def interrupt(event, uplink):
        if isinstance(event, Reported) and event.position == 2:
            uplink.interrupt = Interrupt(3)

    straight = bench.run(counting())
    trial = bench.run(counting(), on_event=interrupt)
    assert (trial.status, trial.epochs, bench.file(trial, "finally")) == ("interrupted", 2, "ran")

    bench.run(counting(), resume=trial)
    assert (trial.status, trial.summary, trial.incidents) == ("completed", {"test": 4}, [])
    assert losses(trial) == losses(straight)


def test_an_interrupt_reaches_a_trial_in_mid_epoch(bench):
    def interrupt(event, uplink):
        if isinstance(event, Reported):
            uplink.heartbeat = lambda vitals: setattr(uplink, "interrupt", Interrupt(60))

    trial = bench.run(counting(lambda trial, epoch: time.sleep(600 * (epoch - 1))), on_event=interrupt)

    assert (trial.status, trial.epochs, bench.file(trial, "finally")) == ("interrupted", 1, "ran")


@pytest.mark.parametrize("noise", [0, 0.1])
def test_an_epoch_that_runs_again_is_scored_by_the_attempt_whose_state_is_kept(bench, noise):
    def train(config, trial):
        state = {}
        for epoch in trial.epochs(state=state):
            state["attempt"] = trial.attempt
            trial.report(loss=abs(epoch - 2) + trial.attempt * noise)
            if (epoch, trial.attempt) == (2, 1):
                os._exit(1)

    trial = bench.run(train)

    assert losses(trial) == {1: 1 + noise, 2: 2 * noise, 3: 1 + 2 * noise, 4: 2 + 2 * noise}
    assert (restored(bench, trial), trial.rewinds) == ({"attempt": 2}, noise > 0)


def test_a_restart_that_ends_sooner_drops_what_the_dead_attempt_reported_later(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=1 / epoch)
            if (epoch, trial.attempt) == (3, 1):
                os._exit(1)
            if trial.attempt == 2:
                break

    trial = bench.run(train, checkpoints=Checkpoints(every=2), epochs=5)
    again = bench.run(train, checkpoints=Checkpoints(every=9), epochs=5)

    assert (trial.position, again.position, again.score) == (3, 1, 1)


@pytest.mark.parametrize("way", ["plain", "length", "schedule", "break"])
def test_a_checkpoint_says_whether_a_longer_training_could_go_on_from_it(bench, way):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(**{"scheduler" if way == "schedule" else "state": done}):
            done.append(epoch)
            trial.report(loss=trial.length if way == "length" else 4)
            if way == "break" and epoch == 4:
                break

    trial = bench.run(train)

    can_go_on = trial.depends_on_length is False and trial.restart_points[-1].position == 4
    assert (trial.score, can_go_on) == (4, way == "plain")


def test_a_paused_trial_waits_at_its_next_checkpoint_and_loses_nothing(bench):
    def pause(event, uplink):
        uplink.ask = lambda *arguments: Decision.PAUSE

    straight = bench.run(counting())
    trial = bench.run(counting(), on_event=pause, checkpoints=Checkpoints(every=10))
    assert (trial.status, trial.position, trial.summary) == ("paused", 2, {})

    bench.run(counting(), resume=trial)
    assert (trial.status, losses(trial), trial.rewinds) == ("completed", losses(straight), 0)


def test_new_rules_reach_a_running_trial(bench):
    def harden(event, uplink):
        uplink.rules = Rules(Objective("loss"), Axis(4), target=-1)

    assert bench.run(counting(), target=0.5, on_event=harden).status == "completed"


def test_code_that_fetches_no_checkpoint_starts_over(bench):
    def train(config):
        trial = tunekit.current_trial()
        for epoch in range(1, 5):
            if (epoch, trial.attempt) == (3, 1):
                os._exit(1)
            yield {"loss": 10 * trial.attempt + epoch}

    trial = bench.run(train)

    assert losses(trial) == {1: 21, 2: 22, 3: 23, 4: 24}
    assert trial.incidents[0].outcome.startswith("starting over")
    assert bench.judged == [1, 2, 3, 4]


@pytest.mark.parametrize("damage", ["flipped", "cut", "killed"])
def test_a_damaged_or_unfinished_checkpoint_is_passed_over(bench, damage):
    def train(config, trial):
        class State(dict):
            def state_dict(self):
                if (damage, epoch, trial.attempt) == ("killed", 3, 1):
                    os._exit(1)
                return dict(self)

            load_state_dict = dict.update

        state = State(total=0)
        for epoch in trial.epochs(other={}, state=state):
            if (epoch, trial.attempt) == (4, 1):
                wait_until(lambda: any(trial.dir.parent.glob("checkpoints/epoch-0003*")), 30)
                [file] = trial.dir.parent.glob("checkpoints/epoch-0003*/state.json")
                file.write_text(json.dumps({"total": 9}) if damage == "flipped" else "")
                os._exit(1)
            state["total"] += epoch
            trial.report(loss=-state["total"])

    trial = bench.run(train)
    bench.recorder.close()

    assert (trial.status, losses(trial)[4]) == ("completed", -10)
    assert [warning.kind for warning in trial.warnings] == ([] if damage == "killed" else ["damaged_checkpoint"])
    assert [path.name[:10] for path in checkpoints_in(bench.folder.path, 0).iterdir()] == ["epoch-0004"]


@pytest.mark.parametrize(("checkpoints", "epochs"), [({"every": 3}, [3, 6, 7]), ({"every": "1h"}, [7]), (None, [])])
def test_checkpoints_are_saved_when_asked(bench, checkpoints, epochs):
    saved = []

    def note(event, uplink):
        saved.extend([event.position] if isinstance(event, CheckpointSaved) else [])

    bench.run(counting(), epochs=7, checkpoints=checkpoints and Checkpoints(**checkpoints), on_event=note)

    assert saved == epochs


def test_an_attempt_has_its_own_process_group_seed_threads_and_flushed_files(torch_bench):
    def train(config, trial):
        import numpy
        import torch

        torch.keep_open = (trial.dir / "unclosed").open("w")
        torch.keep_open.write("kept")
        return {
            "loss": torch.rand(1) + numpy.random.rand() + random.random(),
            "leads_group": os.getpgrp() == os.getpid(),
            "threads": torch.get_num_threads(),
            "on_cpu": trial.device.type == "cpu",
        }

    first, second = torch_bench.run(train, threads=2), torch_bench.run(train, threads=2, spawn=True)

    assert first.history[1].metrics == second.history[1].metrics
    assert first.history[1].metrics | {"loss": 0} == {"loss": 0, "leads_group": 1, "threads": 2, "on_cpu": 1}
    assert torch_bench.file(first, "unclosed") == "kept"


def test_a_torch_loop_resumes_to_the_same_weights(torch_bench):
    def train(config, trial):
        import numpy
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: numpy.cos(epoch / 5))
        extra = {"generator": numpy.random.default_rng(1), "means": {"x": numpy.zeros(2)}}
        for epoch in trial.epochs(model=model, optimizer=optimizer, schedule=schedule, **extra):
            if config and (epoch, trial.attempt) == (3, 1):
                os._exit(1)
            extra["means"]["x"] += extra["generator"].random(2) + numpy.random.rand()
            model(torch.randn(8, 4) + extra["means"]["x"].sum()).pow(3).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            trial.report(loss=model[0].weight.sum())
            schedule.step()

    straight, resumed = torch_bench.run(train), torch_bench.run(train, config={"crash": True})

    assert (straight.attempts, resumed.attempts, resumed.status) == (1, 2, "completed")
    assert losses(straight) == losses(resumed)


def test_an_object_that_could_not_be_restored_fails_at_the_first_save(bench):
    def train(config, trial):
        state = {"file": object()}
        for epoch in trial.epochs(state=state):
            state["epoch"] = epoch
            trial.report(loss=1)

    trial = bench.run(train)

    assert (trial.cause, trial.epochs) == ("exception", 1)
    assert "cannot checkpoint `state`" in trial.incidents[0].message


def test_a_plain_tune_function_reports_and_resumes(tune_bench):
    def train(config):
        import tempfile
        from pathlib import Path

        from ray import tune

        checkpoint = tune.get_checkpoint()
        start = int(Path(checkpoint.path, "epoch").read_text()) if checkpoint else 0
        for epoch in range(start + 1, 100):
            if epoch == 3 and not checkpoint:
                os._exit(1)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                identity = int(tune.get_context().get_trial_id())
                tune.report({"loss": start + identity}, checkpoint=tune.Checkpoint.from_directory(folder))

    def older(config):
        from ray import tune

        tune.report(loss=3)

    assert losses(tune_bench.run(train)) == {1: 0, 2: 0, 3: 2, 4: 2}
    assert losses(tune_bench.run(older)) == {1: 3}


def test_there_is_no_current_trial_outside_one():
    with pytest.raises(tunekit.TunekitError, match="no trial is running"):
        tunekit.current_trial()


def test_a_trial_with_a_gpu_sees_only_its_supervisors_and_gets_it_as_its_device(torch_bench, monkeypatch):
    def train(config, trial):
        (trial.dir / "seen").write_text(f"{os.environ['CUDA_VISIBLE_DEVICES']} {trial.device}")
        return 1.0

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    trial = torch_bench.run(train, gpu=True, epochs=1)

    assert torch_bench.file(trial, "seen") == "3 cuda:0"


def done_in_a_loop(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        trial.report(loss=-epoch, done=epoch == 3)


def done_after_the_score(config, trial):  # No save was due at the score, so its state is not known.
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        trial.report(loss=-epoch)
        trial.report(done=epoch == 3)


def done_yielded(config):
    for epoch in range(1, 99):
        yield {"loss": -epoch, "done": epoch == 3}


def done_in_tune(config, trial):
    from ray import tune

    for epoch in range(1, 99):
        checkpoint = tune.Checkpoint.from_directory(trial.dir) if epoch == 3 else None
        tune.report({"loss": -epoch, "done": epoch == 3}, checkpoint=checkpoint)


@pytest.mark.parametrize(
    ("train", "saved"), [(done_in_a_loop, [3]), (done_after_the_score, []), (done_yielded, []), (done_in_tune, [3])]
)
def test_done_completes_the_trial_with_its_checkpoint_and_is_no_metric(tune_bench, train, saved):
    trial = tune_bench.run(train, epochs=8, checkpoints=Checkpoints(every=10))

    assert (trial.status, trial.warnings) == ("completed", [])
    assert [report.metrics for report in trial.history.values()] == [{"loss": -1}, {"loss": -2}, {"loss": -3}]
    assert [checkpoint.position for checkpoint in trial.checkpoints if checkpoint.scored] == saved


def test_a_trainable_class_that_is_done_keeps_its_last_checkpoint(tune_bench):
    from ray import tune

    class Short(tune.Trainable):
        def step(self):
            return {"loss": -self.iteration, "done": self.iteration == 2}

        def save_checkpoint(self, checkpoint_dir):
            return {"iteration": self.iteration}

    trial = tune_bench.run(Short, epochs=8, checkpoints=Checkpoints(every=10))

    assert (trial.status, trial.epochs, trial.best_checkpoint.position) == ("completed", 3, 3)
