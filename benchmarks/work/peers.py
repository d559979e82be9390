"""Run a tunekit experiment file with another tool: `peers.py ARM exp.json`. The training code is the same."""

import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path


class PeerTrial:
    """What the training code needs of `trial`. `report` is given the epoch, its metrics, and a way to save it."""

    def __init__(self, epochs, report):
        self._epochs, self._report, self._epoch = epochs, report, None

    def epochs(self, **objects):
        self._objects = objects
        for epoch in range(1, self._epochs + 1):
            self._epoch = epoch
            yield epoch
        self._epoch = None

    def report(self, **metrics):
        if self._epoch:
            self._report(self._epoch, metrics, self._save)

    def _save(self, folder):
        if not self._objects:
            return
        import torch

        states = {name: getattr(value, "state_dict", lambda v=value: v)() for name, value in self._objects.items()}
        torch.save(states, Path(folder, "checkpoint.pt"))


def load(experiment):
    file = Path(experiment["trainable"].rpartition(":")[0])
    sys.path.insert(0, str(file.parent))
    return import_module(file.stem).train


def with_ray(experiment, reuse_actors, with_mlflow):
    import ray
    from ray import tune
    from ray.tune.search.optuna import OptunaSearch

    def train(config):
        def report(epoch, metrics, save):
            with tempfile.TemporaryDirectory() as folder:
                save(folder)
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))

        load(experiment)(config, PeerTrial(experiment["epochs"], report))

    callbacks = []
    if with_mlflow:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callbacks.append(MLflowLoggerCallback(f"sqlite:///{Path('mlflow.db').resolve()}", experiment_name="peer"))
    domains = {"choice": lambda *values: tune.choice(values), "int": lambda low, high: tune.randint(low, high + 1)}
    space = {
        name: (domains.get(kind) or getattr(tune, kind))(*values)
        for name, form in experiment["space"].items()
        for kind, values in form.items()
    }
    asha = tune.schedulers.ASHAScheduler(max_t=experiment["epochs"], reduction_factor=3)
    tuning = tune.TuneConfig(
        metric=experiment["metric"],
        mode=experiment["mode"],
        num_samples=experiment["trials"],
        max_concurrent_trials=experiment["concurrency"],
        search_alg=OptunaSearch(points_to_evaluate=experiment.get("start_with"), seed=0),
        scheduler=None if experiment.get("scheduler") == "none" else asha,
        reuse_actors=reuse_actors,
    )
    ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
    running = tune.RunConfig(storage_path=str(Path("tune").resolve()), callbacks=callbacks, verbose=0)
    results = tune.Tuner(train, param_space=space, tune_config=tuning, run_config=running).fit()
    assert not results.errors
    return sum(result.metrics["training_iteration"] for result in results)


def suggested(trial, experiment):
    return {
        name: trial.suggest_float(name, *bounds, log=kind == "loguniform")
        for name, form in experiment["space"].items()
        for kind, bounds in form.items()
    }


def with_plain_optuna(experiment):
    import optuna

    train, done = load(experiment), []

    def objective(trial):
        scores = []

        def report(epoch, metrics, save):
            save(Path())
            scores.append(metrics[experiment["metric"]])

        train(suggested(trial, experiment), PeerTrial(experiment["epochs"], report))
        done.extend(scores)
        return scores[-1]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study().optimize(objective, experiment["trials"], n_jobs=experiment["concurrency"])
    return len(done)


def with_optuna(experiment):
    import mlflow
    import optuna

    train, client = load(experiment), mlflow.MlflowClient("sqlite:///mlflow.db")
    place, done = client.create_experiment("peer"), []

    def objective(trial):
        config = suggested(trial, experiment)
        run, scores = client.create_run(place).info.run_id, []
        client.log_batch(run, params=[mlflow.entities.Param(name, str(value)) for name, value in config.items()])
        folder = Path("checkpoints", str(trial.number))
        folder.mkdir(parents=True)

        def report(epoch, metrics, save):
            save(folder)
            for name, value in metrics.items():
                client.log_metric(run, name, value, step=epoch)
            scores.append(metrics[experiment["metric"]])
            trial.report(scores[-1], epoch)

        train(config, PeerTrial(experiment["epochs"], report))
        client.set_terminated(run)
        done.extend(scores)
        return scores[-1]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(storage="sqlite:///optuna.db", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, experiment["trials"], n_jobs=experiment["concurrency"])
    return len(done)


ARMS = {
    "optuna": with_optuna,
    "optuna-plain": with_plain_optuna,
    "ray-defaults": lambda experiment: with_ray(experiment, reuse_actors=False, with_mlflow=False),
    "ray": lambda experiment: with_ray(experiment, reuse_actors=True, with_mlflow=False),
    "ray-mlflow": lambda experiment: with_ray(experiment, reuse_actors=True, with_mlflow=True),
}

if __name__ == "__main__":
    Path("epochs").write_text(str(ARMS[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))))
