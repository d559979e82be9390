import pytest

pytestmark = pytest.mark.slow


def test_autolog_and_logged_models_go_to_the_spool_and_never_to_a_store(bench_with, tmp_path):
    unused = tmp_path / "unused.db"

    def train(config, trial):
        import mlflow
        from sklearn.linear_model import Ridge

        mlflow.set_tracking_uri(f"sqlite:///{unused}")
        mlflow.sklearn.autolog(log_models=False)
        model = Ridge(alpha=0.25).fit([[0.0], [1.0], [2.0]], [0.0, 1.0, 2.0])
        with mlflow.start_run():
            mlflow.log_metric("late", 1.0, synchronous=False).wait()
            logged = mlflow.sklearn.log_model(model, name="ridge", pip_requirements=[])
        trial.report(loss=mlflow.sklearn.load_model(logged.model_uri).predict([[1.0]])[0])

    bench = bench_with()
    trial = bench.run(train, spools=True, epochs=1)

    assert (trial.incidents, trial.score) == ([], pytest.approx(1.0))
    spool = bench.folder.spool(trial.id)
    logged, _ = spool.read(0)
    assert logged.params["alpha"] == "0.25"
    assert {"training_r2_score", "late"} <= {name for name, *_ in logged.metrics}
    assert (spool.artifacts / "ridge" / "MLmodel").exists()
    assert not unused.exists()
    assert "WARNING mlflow.utils.autologging_utils" not in bench.folder.log(trial.id).read_text()
