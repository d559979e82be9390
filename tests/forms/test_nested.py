"""Training code that uses Ray itself."""

import pytest

pytestmark = pytest.mark.ray

WITH_AN_ACTOR = """
    import time
    import ray

    @ray.remote(num_cpus=0.5)
    class Helper:
        def double(self, number):
            return 2 * number

    def train(config, trial):
        helpers = [Helper.remote() for _ in range(config["helpers"])]
        for epoch in trial.epochs():
            with trial.allow("2m" if epoch == 1 else "1s"):
                doubled = ray.get(helpers[0].double.remote(epoch))
            if epoch == 2:
                ray.get([helper.double.remote(epoch) for helper in helpers])
            trial.report(loss=doubled)
"""


def test_actors_run_in_their_reservation_and_those_beyond_it_are_named(project):
    project.write(
        WITH_AN_ACTOR,
        space={"helpers": {"grid": [1, 3]}},
        resources={"cpu": 0.5, "extra": [{"cpu": 0.5}]},
        watchdog={"hang": "6s"},
        trials=None,
        mlflow=False,
    ).search()

    fits, too_many = project.status()["trials"]
    assert (fits["status"], fits["incidents"], fits["score"]) == ("completed", [], 2)
    assert (too_many["status"], too_many["cause"], too_many["attempts"]) == ("failed", "hung", 1)
    assert "its actors need 1.5 CPU, but 0.5 CPU is reserved" in too_many["incidents"][0]["message"]
    assert "resources.extra" in too_many["incidents"][0]["fix"]


def test_a_forked_trial_never_starts_a_ray_of_its_own(tune_bench):
    def train(config):
        import ray

        ray.put(1)

    assert "set `isolation: ray`" in tune_bench.run(train).incidents[0].message


RLLIB = """
    import time
    import tunekit
    from ray.rllib.algorithms.ppo import PPO

    class Flawed(PPO):
        def setup(self, config):
            self.case = config["env_config"].pop("case")
            super().setup(config)

        def step(self):
            if (self.case, self.iteration, tunekit.current_trial().attempt) == ("hangs", 2, 1):
                time.sleep(600)
            with tunekit.current_trial().allow("2m"):
                result = super().step()
            return result | {"worth": -1 if self.case == "poor" else 1}
"""
SMALL_PPO = {"env": "CartPole-v1", "train_batch_size_per_learner": 128, "minibatch_size": 64, "num_epochs": 1}


@pytest.mark.timeout(600)
def test_rllib_completes_resumes_and_is_pruned(project):
    project.write(
        RLLIB,
        trainable="train.py:Flawed",
        metric="worth",
        mode="max",
        space=SMALL_PPO | {"num_env_runners": 0, "env_config": {"case": {"grid": ["hangs", "poor"]}}},
        watchdog={"hang": "8s"},
        concurrency=1,
        trials=None,
        mlflow=False,
    ).search(timeout=590)

    resumed, pruned = project.status()["trials"]
    assert (resumed["status"], resumed["attempts"], pruned["status"], pruned["epochs"]) == ("completed", 2, "pruned", 1)
    assert [entry["metrics"]["num_env_steps_sampled_lifetime"] for entry in resumed["history"]] == [128, 256, 384, 512]
    assert resumed["incidents"][0]["location"].startswith("train.py:12")


def test_an_algorithm_that_needs_more_cpus_than_exist_is_refused_with_the_sum(project):
    space = SMALL_PPO | {
        "num_env_runners": {"choice": [0, 999]},
        "rollout_fragment_length": 1,
        "train_batch_size_per_learner": 999,
    }

    done = project.write(trainable="PPO", space=space).search(expect=2)

    assert "one trial needs 1000 CPU (1 CPU + 999 x 1 CPU)" in done.stderr
    assert not project.folder.path.exists()
