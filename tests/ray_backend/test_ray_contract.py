"""The private names of Ray's that tunekit relies on. A failure here means that a Ray release has changed one."""

import re

import pytest

from support.own_ray import seen_by

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("ray_contract")]

# This Ray is started by hand, so it relies on the test session's home folder to make no outside request.
OBSERVE = """
    import os, sys

    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")

    import psutil
    import ray
    from ray import tune
    from ray._private.node import Node

    from support.own_ray import observing
    from tunekit.ray_backend import ray_private
    from tunekit.ray_backend.ray_private import actor_of
    from tunekit.system.clock import wait_until

    seen = {}

    class Actor(tune.Trainable):
        def step(self):
            return {"worker": os.getpid(), "environment": list(ray.get_runtime_context().runtime_env), "done": True}

        def whoami(self):
            return os.getpid()

    class Observer(tune.Callback):
        def on_step_begin(self, iteration, trials, **info):
            if trials and trials[0].status == "PENDING":
                seen.setdefault("actor while pending", actor_of(trials[0]))

        def on_trial_start(self, iteration, trials, trial, **info):
            seen["actor at the start"] = ray.get(actor_of(trial).whoami.remote(), timeout=60)

        def on_trial_result(self, iteration, trials, trial, result, **info):
            seen["name"], seen["error"] = ray_private.tuner_name(trial), ray_private.error_of(trial)
            seen["actor that stepped"] = result["worker"]
            seen["actor's environment"] = result["environment"]

    def idle_workers():
        return [child.pid for child in raylet.children() if "ray::IDLE" in " ".join(child.cmdline())]

    original = Node.start_api_server
    with observing(seen) as scratch:
        with ray_private.without_api_server():
            ray.init(address="local", num_cpus=1, resources={"TPU": 0}, include_dashboard=False, _temp_dir=str(scratch))
        seen["restored"] = Node.start_api_server is original
        seen["programs"] = [" ".join(child.cmdline()[:3]) for child in psutil.Process().children()]
        [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
        wait_until(idle_workers, 60)
        seen["prestarted"] = idle_workers()
        seen["programs"] += [" ".join(child.cmdline()[:3]) for child in raylet.children()]
        seen["uses the temp folder"] = (scratch / "session_latest" / "logs").is_dir()
        run_config = tune.RunConfig(
            name="contract",
            storage_path=str(scratch / "tune"),
            callbacks=[Observer()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        with ray_private.without_tunes_overhead():
            tune.Tuner(Actor, run_config=run_config).fit()
        seen["imported mlflow"] = "mlflow" in sys.modules
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return seen_by(OBSERVE, tmp_path_factory.mktemp("contract"))


def test_without_the_api_server_a_head_starts_no_dashboard_process(seen):
    assert any("gcs_server" in program for program in seen["programs"])
    assert [program for program in seen["programs"] if "dashboard.py" in program] == []
    assert seen["restored"]


def test_a_head_has_no_monitors_and_no_metrics_agent(seen):
    assert [program for program in seen["programs"] if re.search("monitor.py|(?i:dashboard.?agent)", program)] == []


def test_without_the_callback_census_a_tuner_does_not_import_mlflow(seen):
    assert not seen["imported mlflow"]


def test_without_an_environment_a_trials_actor_takes_a_prestarted_worker(seen):
    assert seen["actor's environment"] == []
    assert seen["actor that stepped"] in seen["prestarted"]


def test_a_head_keeps_its_files_in_the_folder_that_it_is_given(seen):
    assert seen["uses the temp folder"]


def test_a_tune_trial_has_no_actor_while_pending_and_then_the_one_that_steps_it(seen):
    assert seen["actor while pending"] is None
    assert seen["actor at the start"] == seen["actor that stepped"]


def test_a_tune_trial_knows_its_tuners_name_and_its_error(seen):
    assert (seen["name"], seen["error"]) == ("contract", None)


def test_the_names_that_the_commands_process_reads():
    import ray
    from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

    from tunekit.experiment import ray_private

    assert [ray_private.has_several_brackets(ASHAScheduler(brackets=number)) for number in (1, 2)] == [False, True]
    rules = [MedianStoppingRule(hard_stop=is_hard) for is_hard in (True, False)]
    assert list(map(ray_private.pauses_instead_of_stopping, rules)) == [False, True]
    pickles = [ray.cloudpickle.dumps(code) for code in (lambda: 1, ray.remote(lambda: 1))]
    assert list(map(ray_private.refers_to_ray, pickles)) == [False, True]


def test_rays_own_functions_go_through_the_session_that_tunekit_installs(tune_bench):
    def train(config):
        import os
        import tempfile
        from pathlib import Path

        from ray import tune

        # Not `tune.report`, which tunekit replaces: Ray's integrations hold the original.
        from ray.tune.trainable.trainable_fn_utils import report

        if checkpoint := tune.get_checkpoint():
            context = tune.get_context()
            with checkpoint.as_directory() as folder:
                saved = Path(folder, "state").read_text()
            facts = [context.get_trial_id(), context.get_trial_name(), context.get_experiment_name(), saved]
            Path(context.get_trial_dir(), "facts").write_text(" ".join(facts))
            report({"loss": context.get_trial_resources().required_resources["CPU"]})
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text("saved")
            report({"loss": 2.0}, checkpoint=tune.Checkpoint.from_directory(folder))
        os._exit(1)

    trial = tune_bench.run(train)
    assert (trial.status, trial.attempts) == ("completed", 2), trial.incidents
    assert [report.metrics for report in trial.history.values()] == [{"loss": 2.0}, {"loss": 1.0}]
    assert tune_bench.file(trial, "facts") == "0 trial_0 tunekit saved"
