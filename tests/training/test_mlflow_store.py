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


def test_questions_about_another_experiment_get_that_experiments_answers(bench_with, tmp_path):
    import mlflow

    client = mlflow.MlflowClient(uri := f"sqlite:///{tmp_path / 'store.db'}")
    client.create_run("0", run_name="scratch")
    client.create_run(other := client.create_experiment("pretraining", tags={"team": "a"}), run_name="backbone")

    def train(config, trial):
        import mlflow

        def names(**where):
            return [run.info.run_name for run in mlflow.search_runs(**where, output_format="list")]

        mlflow.set_tracking_uri(uri)
        assert names(experiment_names=["pretraining"]) == ["backbone"]
        assert mlflow.get_experiment_by_name("pretraining").experiment_id == other
        assert mlflow.MlflowClient().get_experiment(other).tags["team"] == "a"
        assert mlflow.get_experiment_by_name("missing") is None
        mlflow.set_experiment("pretraining")
        assert names() == ["backbone"]
        mlflow.set_experiment("new")
        with mlflow.start_run():
            mlflow.log_param("logged", 1)
        assert (names(), names(experiment_ids=["0"])) == ([], ["scratch"])
        trial.report(loss=0)

    bench = bench_with()
    trial = bench.run(train, spools=True, epochs=1)

    assert (trial.incidents, bench.folder.spool(trial.id).read(0)[0].params) == ([], {"logged": "1"})
    assert client.get_experiment_by_name("new") is None
