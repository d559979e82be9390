"""Training code that uses Ray itself."""

from pathlib import Path

import pytest

from tunekit.experiment.reader import read_experiment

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
        def step(self):
            trial = tunekit.current_trial()
            if (trial.id, trial.attempt, self.iteration) == (0, 1, 2):
                time.sleep(600)
            with trial.allow("2m"):
                before = self.weight()
                return super().step() | {"worth": -trial.id, "before": before, "after": self.weight()}

        def weight(self):
            return next(self.get_module().parameters()).sum().item()
"""
EXAMPLE = read_experiment(Path(__file__).parents[2] / "experiments/rllib/exp.yaml")
SMALL_PPO = EXAMPLE.space | {"train_batch_size_per_learner": 128, "minibatch_size": 64, "num_epochs": 1}


@pytest.mark.timeout(600)
def test_rllib_completes_resumes_and_is_pruned(project):
    project.write(
        RLLIB,
        trainable="train.py:Flawed",
        metric="worth",
        mode="max",
        space=SMALL_PPO,
        watchdog={"hang": "5s"},
        scheduler="asha",
        concurrency=1,
        trials=2,
        mlflow=False,
    ).search(timeout=590)

    resumed, pruned = project.status()["trials"]
    assert (resumed["status"], resumed["attempts"], pruned["status"], pruned["epochs"]) == ("completed", 2, "pruned", 1)
    [incident] = resumed["incidents"]
    assert (incident["cause"], incident["epoch"], incident["location"]) == ("hung", 3, "train.py:9 in step")
    epochs = [entry["metrics"] for entry in resumed["history"]]
    assert [epoch["num_env_steps_sampled_lifetime"] for epoch in epochs] == [128, 256, 384, 512]
    assert epochs[0]["after"] != epochs[1]["after"] == epochs[2]["before"]
    assert all(epoch[EXAMPLE.metric] > 0 for epoch in epochs)


def test_an_algorithm_that_needs_more_cpus_than_exist_is_refused_with_the_sum(project):
    space = SMALL_PPO | {
        "num_env_runners": {"choice": [0, 999]},
        "rollout_fragment_length": 1,
        "train_batch_size_per_learner": 999,
    }

    done = project.write(trainable="PPO", space=space).search(expect=2)

    assert "one trial needs 1000 CPU (1 CPU + 999 x 1 CPU)" in done.stderr
    assert not project.folder.path.exists()
