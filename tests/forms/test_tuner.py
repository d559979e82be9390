"""`tunekit.wrap` and `tunekit.Monitor` in a user's own Tuner."""

import json
import os
import pickle
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

import tunekit
from support.bench import Bench
from support.project import Project
from tunekit.model.axis import Axis
from tunekit.model.events import TrialCreated
from tunekit.model.limits import TrialLimits
from tunekit.model.objective import Objective
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Assignment, Placement, Plan, Rules
from tunekit.store.checkpoints import position_of
from tunekit.system import pickling
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("tuner")]


@pytest.fixture
def fit(users_ray, tmp_path, monkeypatch):
    from ray import tune

    monkeypatch.chdir(tmp_path)

    def fit(trainable, space, run=(), **tuning):
        tuning = tune.TuneConfig(metric="loss", mode="min", **{"reuse_actors": True} | tuning)
        run = tune.RunConfig(name="exp", storage_path=str(tmp_path / "tune"), verbose=0, **dict(run))
        return tune.Tuner(trainable, param_space=space, tune_config=tuning, run_config=run).fit()

    return fit


def test_trials_complete_resume_are_pruned_and_fail_in_tunes_results_and_the_monitors(fit, tmp_path):
    from ray import tune
    from visits import visit

    def train(config, trial):
        state = {"loss": 0}
        for epoch in trial.epochs(state=state):
            visit(config["case"], epoch)
            state["loss"] -= 1 / config["case"]["slowness"]
            trial.report(state if epoch != 2 else {})
        trial.report(test=epoch)

    cases = [{"slowness": 2}, {"slowness": 1, "hang_at": 3}, {"slowness": 9}, {"slowness": 0}]
    results = fit(
        tunekit.wrap(train, epochs=4, metric="loss", mode="min", watchdog={"hang": "2s"}),
        {"case": tune.grid_search(cases)},
        {"callbacks": [tunekit.Monitor()], "checkpoint_config": tune.CheckpointConfig(num_to_keep=2)},
        scheduler=tune.schedulers.ASHAScheduler(max_t=4, reduction_factor=2),
        max_concurrent_trials=1,
    )

    completed, resumed, pruned, failed = results
    assert [result.metrics["training_iteration"] for result in (completed, resumed, pruned)] == [4, 4, 1]
    assert (resumed.metrics["test"], list(resumed.metrics_dataframe["loss"])) == (4, [-1, -3, -4])
    assert json.loads(Path(results.get_best_result().checkpoint.path, "state.json").read_text()) == {"loss": -4}
    assert len(list(Path(resumed.path).glob("checkpoint_*"))) == 2
    assert [result.error is None for result in results] == [True, True, True, False]
    assert "exception: trial 3 raised" in str(failed.error)
    assert "ZeroDivisionError" in str(failed.error)

    project = Project(tmp_path)
    status = project.status()
    assert [(trial["status"], trial["attempts"], trial["summary"]) for trial in status["trials"]] == [
        ("completed", 1, {"test": 4}),
        ("completed", 2, {"test": 4}),
        ("pruned", 1, {"test": 1}),
        ("failed", 1, {}),
    ]
    assert (status["state"], status["best"]["id"]) == ("finished", 1)
    assert status["trials"][1]["incidents"][0]["location"].endswith("in visit")
    project.assert_mlflow_matches(status)


@pytest.mark.parametrize("form", ["function", "Class"])
def test_population_based_training_moves_checkpoints_between_trials(fit, form):
    import for_tune
    from ray import tune

    class Watcher(tune.Callback):
        """Tune's own result files lose rows when a trial is paused."""

        def on_trial_result(self, iteration, trials, trial, result, **info):
            if trial is trials[0]:
                slow[result["training_iteration"]] = result["loss"]

    monitored, slow = form == "function", {}
    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations={"rate": lambda: 100.0}, synch=True
    )
    results = fit(
        # In turn, as Ray's PBT ends a trial early if it exploits one whose pause is still being saved.
        tune.with_resources(tunekit.wrap(getattr(for_tune, form), epochs=5), {"cpu": 4}),
        {"rate": tune.grid_search([0.001, 100.0])},
        {"callbacks": [Watcher(), *[tunekit.Monitor(mlflow=False)] * monitored]},
        scheduler=scheduler,
    )

    assert (results.errors, [result.metrics["training_iteration"] for result in results]) == ([], [5, 5])
    # Three epochs of its own, at a mutated rate, could not get the slow trial this far.
    assert slow[2] > -1
    assert slow[3] <= -280
    assert all(result.checkpoint for result in results)
    if monitored:
        trials = tunekit.load("runs/exp").trials
        assert len(trials) > 2
        assert list(trials.status.unique()) in (["pruned", "completed"], ["completed", "pruned"])


def test_tune_gets_the_checkpoint_of_the_epoch_that_it_asks_for_though_saving_is_costly(fit):
    import for_tune
    from ray import tune

    class Costly(for_tune.Class):
        def save_checkpoint(self, checkpoint_dir):
            time.sleep(0.6)
            return super().save_checkpoint(checkpoint_dir)

    run = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=2)}
    [result] = fit(tunekit.wrap(Costly, epochs=4), {}, run)

    assert [position_of(folder) for folder in sorted(Path(result.path).glob("checkpoint_*"))] == [2, 4]


def test_the_last_actor_of_a_paused_trial_leaves_the_next_its_checkpoint(users_ray, tmp_path):
    """Tune starts the next actor without waiting for the last one to end."""
    import for_tune
    from ray import tune

    @users_ray.remote
    class Actor(tunekit.wrap(for_tune.function, epochs=3)):
        trial_resources = tune.PlacementGroupFactory([{"CPU": 1}])

    storage = tune.trainable.trainable.StorageContext(str(tmp_path), "exp", trial_dir_name="trial")
    last, following = (Actor.remote(storage=storage) for _ in range(2))

    def call(method, *arguments):
        return users_ray.get(method.remote(*arguments), timeout=120)

    call(last.train)
    call(following.restore, call(last.save))
    call(last.stop)

    assert call(following.step)["training_iteration"] == 2
    call(following.stop)
    assert [path.parts[-2] for path in tmp_path.rglob("state")] == ["checkpoint_000000"]


def test_a_supervisor_shows_that_it_is_alive_while_tune_moves_its_checkpoint(fit, tmp_path):
    import for_tune
    from ray import tune

    monitor, heard = tunekit.Monitor(mlflow=False), []

    class SlowStorage(tunekit.wrap(for_tune.function, epochs=1)):
        def save_checkpoint(self, checkpoint_dir):
            (tmp_path / "saving").touch()
            assert wait_until((tmp_path / "go").exists, 25)

    class Listener(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if (tmp_path / "saving").exists():
                heard.extend(slot.lease.messages for slot in monitor._tuner._supervisors.slots.values())
                if heard[-1] > heard[0] + 1:
                    (tmp_path / "go").touch()

    run = {"callbacks": [monitor, Listener()], "checkpoint_config": tune.CheckpointConfig(checkpoint_at_end=True)}
    [result] = fit(SlowStorage, {}, run)

    assert (result.error, (tmp_path / "go").exists()) == (None, True)


def test_tune_run_with_parameters_on_either_side_and_a_searcher(users_ray, tmp_path):
    import for_tune
    from ray import tune
    from ray.tune.search.optuna import OptunaSearch

    def run(trainable, **more):
        return tune.run(trainable, metric="loss", mode="min", storage_path=str(tmp_path), verbose=0, **more).best_trial

    inside = run(tunekit.wrap(tune.with_parameters(for_tune.function, step=3), epochs=2))
    outside = run(
        tune.with_parameters(tunekit.wrap(for_tune.function, epochs=2), step=5),
        config={"rate": tune.choice([1])},
        search_alg=OptunaSearch(),
    )

    assert (inside.last_result["loss"], outside.last_result["loss"], outside.last_result["note"]) == (-6, -10, "text")


def test_a_function_without_checkpoints_that_returns_early_keeps_its_resources(fit):
    from ray import tune

    def train(config):
        yield {"loss": int(os.environ["OMP_NUM_THREADS"]), "id": tune.get_context().get_trial_id()}

    [result] = fit(tunekit.wrap(tune.with_resources(train, {"cpu": 2}), epochs=9), {})

    assert (result.error, result.checkpoint, result.metrics["training_iteration"]) == (None, None, 1)
    assert (result.metrics["loss"], result.metrics["id"]) == (2, result.metrics["trial_id"])


def test_the_monitor_replaces_a_frozen_supervisor(fit):
    from ray import tune

    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            if (epoch, trial.attempt) == (3, 1):
                os.kill(trial._session.job.supervisor, signal.SIGSTOP)
                time.sleep(600)
            trial.report(loss=trial.attempt)

    run = {"callbacks": [tunekit.Monitor(mlflow=False)], "failure_config": tune.FailureConfig(max_failures=1)}
    [result] = fit(tunekit.wrap(train, epochs=4, metric="loss", mode="min"), {}, run)

    search = tunekit.load("runs/exp")
    assert (result.error, list(search.history.loss), list(search.incidents.cause)) == (
        None,
        [1, 1, 2, 2],
        ["node_lost"],
    )
    assert wait_until(lambda: not list(Path("runs/exp/trials/0").glob("turn-*")), 30)


def test_the_monitor_ends_a_tuner_whose_resources_never_come(fit):
    from ray import tune

    trainable = tune.with_resources(tunekit.wrap(lambda config: 1, epochs=1), {"cpu": 99})

    with pytest.raises(tunekit.TunekitError, match="no trial its resources within 2 s"):
        fit(trainable, {}, {"callbacks": [tunekit.Monitor(mlflow=False, wait="2s")]})
    assert tunekit.load("runs/exp").state == "aborted"


def test_search_takes_a_registered_name_on_the_users_ray(users_ray, tmp_path):
    import for_tune
    from ray import tune

    tune.register_trainable("mine", for_tune.function)

    result = tunekit.search("mine", metric="loss", mode="min", epochs=2, trials=1, output=tmp_path / "x", mlflow=False)

    assert (result.best.score, users_ray.is_initialized()) == (-2, True)


def test_the_managed_loop_runs_under_wrap_and_hands_tune_its_checkpoint(users_ray, tmp_path, monkeypatch):
    import torch
    from ray import tune

    class Line(tunekit.TorchTrainable):
        def setup(self, slope):
            self.slope = slope

        def make_model(self):
            return torch.nn.Linear(1, 1)

        def train_data(self):
            return [torch.linspace(-1, 1, 8)[:, None]] * 50

        def loss(self, model, batch):
            return (model(batch) - self.slope * batch).square().mean()

    monkeypatch.chdir(tmp_path)
    [result] = tune.Tuner(
        tune.with_parameters(tunekit.wrap(Line, epochs=3, metric="train_loss", mode="min"), slope=3),
        param_space={"lr": 0.1, "weight_decay": 0},
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()

    assert (result.error, result.metrics["training_iteration"], result.metrics["lr"]) == (None, 3, 0.1)
    weights = torch.load(Path(result.checkpoint.path, "model.pt"), weights_only=True)
    assert weights["weight"].item() == pytest.approx(3, abs=0.05)


def test_a_supervisor_shows_that_it_is_alive_while_it_waits_for_its_code(users_ray, tmp_path):
    """That can take long, as Ray may first ask a frozen node for it."""
    from tunekit.control.server import ControlServer
    from tunekit.ray_backend.actor import SupervisorActor

    def held_back(plan):
        assert wait_until((tmp_path / "go").exists, 120)
        return plan

    bench = Bench(tmp_path / "search", launcher=None)
    code = Code(tmp_path, pickled=pickling.dumps(lambda config: {"loss": 1.0}))
    plan = Plan(code, Rules(Objective("loss", "min"), Axis(1)), Placement(bench.folder))
    bench.recorder.append(TrialCreated(0, {}, {}, seed=0))
    trial = bench.recorder.record.trials[0]
    actor = users_ray.remote(SupervisorActor).remote()
    with closing(ControlServer(bench.recorder, "127.0.0.1", TrialLimits())) as server, closing(bench.recorder):
        lease = server.lease(trial.id)
        late = users_ray.remote(held_back).remote(plan)
        actor.assign.remote([late], Assignment(trial, pickle.dumps({})), lease.ticket, {})
        step = actor.step.remote()

        assert wait_until(lambda: lease.messages > 3, 60)
        assert trial.attempts == 0
        (tmp_path / "go").touch()

        assert users_ray.get(step, timeout=60) == {"done": True}
        assert (trial.status, trial.score) == ("completed", 1.0)
    users_ray.get(actor.stop.remote(), timeout=30)


def stop_forms():
    from ray import tune

    class All(tune.Stopper):
        is_over = False

        def __call__(self, trial_id, result):
            self.is_over = result["training_iteration"] >= 2
            return False

        def stop_all(self):
            return self.is_over

    return {
        "dict": {"training_iteration": 2},
        "function": lambda trial_id, result: result["training_iteration"] >= 2,
        "list": [tune.stopper.MaximumIterationStopper(2), tune.stopper.TimeoutStopper(600)],
        "stop_all": All(),
    }


@pytest.mark.parametrize("form", ["dict", "function", "list", "stop_all"])
def test_a_monitor_works_with_each_form_of_stop(fit, tmp_path, form):
    def train(config, trial):
        for epoch in trial.epochs():
            trial.report(loss=1 / epoch)

    run = {"stop": stop_forms()[form], "callbacks": [tunekit.Monitor(mlflow=False)]}
    [result] = fit(tunekit.wrap(train, epochs=50, metric="loss", mode="min"), {}, run)

    search = tunekit.load(tmp_path / "runs" / "exp")
    assert (result.error, result.metrics["training_iteration"]) == (None, 2)
    assert (search.state, list(search.trials["status"])) == ("finished", ["pruned"])
