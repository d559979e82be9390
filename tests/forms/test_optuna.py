"""An Optuna objective runs unchanged."""

import os

import pytest

import tunekit
from support.bench import losses


def run(bench, objective, **settings):
    return bench.run(objective, score="last", **settings)


def test_its_returned_value_is_its_score_and_a_retry_gets_the_same_values(bench, tmp_path):
    def objective(trial):
        layers = trial.suggest_int("layers", 1, 3)
        sizes = [trial.suggest_int(f"size{n}", 4, 4000, log=True) for n in range(layers)]
        kind = trial.suggest_categorical("kind", [None, "a", 1.5])
        with (tmp_path / "seen").open("a+") as seen:
            print(sizes, kind, file=seen, flush=True)
            if seen.tell() == len(f"{sizes} {kind}\n"):
                os._exit(1)
        for step in range(4):
            trial.report(9 - step, step)
            assert not trial.should_prune()
        trial.set_user_attr("note", "fine")
        return 100 + len(trial.params)

    trial = run(bench, objective)

    first, second = (tmp_path / "seen").read_text().splitlines()
    assert (trial.status, trial.attempts, first) == ("completed", 2, second)
    assert (trial.score, losses(trial)) == (102 + trial.config["layers"], {1: 9, 2: 8, 3: 7, 4: 6})
    assert trial.user_attrs == {"note": "fine"}


@pytest.mark.parametrize(("asks", "status", "epochs"), [(True, "pruned", 2), (False, "completed", 4)])
def test_it_is_only_pruned_if_it_asks(bench, asks, status, epochs):
    def objective(trial):
        import optuna

        for step in range(4):
            trial.report(1, step)
            if asks and trial.should_prune():
                raise optuna.TrialPruned
        return 0

    trial = run(bench, objective, prune_at=2)

    assert (trial.status, trial.epochs, trial.incidents) == (status, epochs, [])


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("raise optuna.TrialPruned()", "pruned", None),
        ("return 1, 2", "failed", "not supported"),
        ("return trial.study.best_value", "failed", "`study.best_value` is not supported"),
        ("trial.report(1, 0); return float('nan')", "failed", "returned nan"),
        ("return 1", "completed", None),
    ],
)
def test_a_script_without_a_main_guard_and_its_ways_to_end(bench, body, status, said):
    script = f"import optuna\ndef objective(t: optuna.Trial):\n    trial = t; {body}\n"
    (bench.folder.path / "tune.py").write_text(script + "optuna.create_study().optimize(lambda trial: 1 / 0)\n")

    trial = run(bench, "tune.py:objective")

    assert (trial.status, len(trial.incidents)) == (status, bool(said))
    assert not said or said in trial.incidents[0].message


@pytest.mark.slow
def test_optunas_lightgbm_callback_prunes(bench):
    def objective(trial):
        import lightgbm
        import numpy as np
        from optuna_integration import LightGBMPruningCallback

        data = lightgbm.Dataset(np.arange(200.0).reshape(-1, 1), np.arange(200.0))
        valid = data.create_valid(np.ones((5, 1)), np.ones(5))
        lightgbm.train({"verbose": -1}, data, 4, [valid], callbacks=[LightGBMPruningCallback(trial, "l2")])
        return 0

    trial = run(bench, objective, prune_at=2)

    assert (trial.status, trial.epochs) == ("pruned", 2)


@pytest.mark.ray
def test_the_sampler_learns_a_conditional_space_and_a_search_of_it_is_extended(project):
    code = """
        def train(trial):
            if trial.suggest_categorical("kind", ["flat", "bowl"]) == "flat":
                return 5 + trial.suggest_float("noise", 0, 1)
            return (trial.suggest_float("x", -2, 2) - 1) ** 2
    """
    project.write(code, space={}, trials=20, epochs=1, concurrency=1).search()
    project.search("--set", "trials=40")

    result = tunekit.load(project.folder.path)
    late = result.trials[20:]
    assert list(result.trials.status) == ["completed"] * 40
    assert (late["config.kind"] == "bowl").sum() >= 17
    assert result.best.config == {"kind": "bowl", "x": pytest.approx(1, abs=0.1)}
    assert result.to_optuna().best_params == result.best.config
    assert f"{result.best.score:.4g}" in project.run("rerun", "exp.yaml", "best").stdout
