"""An Optuna objective runs unchanged."""

import functools
import json
import math
import os

import pytest

import tunekit
from support.bench import losses
from tunekit.experiment.optuna_objective import is_objective
from tunekit.model.suggested_space import widened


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


@pytest.mark.usefixtures("warm_server")
def test_the_sampler_learns_a_conditional_space_and_a_search_of_it_is_extended(project):
    code = """
        def train(trial):
            if trial.suggest_categorical("kind", ["flat", "bowl"]) == "flat":
                return 5 + trial.suggest_float("noise", 0, 1)
            return (trial.suggest_float("x", -2, 2) - 1) ** 2
    """
    project.write(code, space={}, trials=20, epochs=1, concurrency=1, mlflow=False).search()
    project.search("--set", "trials=40")

    result = tunekit.load(project.folder.path)
    late = result.trials[20:]
    assert list(result.trials.status) == ["completed"] * 40
    assert (late["config.kind"] == "bowl").sum() >= 17
    assert result.best.config == {"kind": "bowl", "x": pytest.approx(1, abs=0.1)}
    assert result.to_optuna().best_params == result.best.config
    assert f"{result.best.score:.4g}" in project.run("rerun", "exp.yaml", "best").stdout


@pytest.mark.parametrize("axis", [{"epochs": 4}, {"epochs": 1}, {"steps": 4}, {"epochs": 4, "patience": 1}])
@pytest.mark.parametrize("steps", [[0, 1, 2, 3] * 3, range(50), [7, 3, 3, 900], [0], [5, 6]])
def test_the_returned_value_is_the_score_whatever_was_reported(bench, steps, axis):
    def objective(trial):
        for index, step in enumerate(steps):
            trial.report(math.nan if index == 1 else index, step)
        return 77

    trial = run(bench, objective, **axis)

    assert (trial.status, trial.score, trial.incidents) == ("completed", 77, [])
    assert not {warning.kind for warning in trial.warnings} - {"own_count"}


def test_one_that_returns_although_it_should_prune_is_complete(bench):
    def objective(trial):
        told = [trial.report(1, step) or trial.should_prune() for step in range(4)]
        return sum(told)

    trial = run(bench, objective, prune_at=2)

    assert (trial.status, trial.score) == ("completed", 3)


def passes_on(function):
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


class Callable:
    def __call__(self, t):
        return t.suggest_float("x", 1, 1)


def shifted(t, offset):
    return t.suggest_float("x", 0, 0) + offset


@pytest.mark.parametrize(
    "objective", [lambda t: shifted(t, 1), functools.partial(shifted, offset=1), Callable(), passes_on(Callable())]
)
def test_it_is_recognised_however_it_is_written(objective):
    assert is_objective(objective)


@pytest.mark.parametrize(
    ("text", "is_one"),
    [
        ("train = lambda t: t.suggest_float('x', 1, 1)", True),
        ("import functools\ntrain = functools.partial(lambda t, x: t.suggest_float('x', x, x), x=1)", True),
        ("def train(optuna_trial, x=1):\n    return optuna_trial.suggest_float('x', x, x)", True),
        ("@lambda f: lambda *a: f(*a)\ndef train(t):\n    return t.suggest_float('x', 1, 1)", True),
        ("def train(config):\n    return config.get('x', 1)", False),
        ("def train(c, trial):\n    return c.get('x', 1)", False),
    ],
)
def test_named_code_is_recognised_too(bench, text, is_one):
    (bench.folder.path / "tune.py").write_text(text)

    assert is_objective("tune.py:train", bench.folder.path) == is_one
    assert run(bench, "tune.py:train").score == 1


def test_a_range_keeps_its_step_while_its_bounds_vary_on_one_grid():
    assert widened({"int": [32, 992], "step": 32}, {"int": [64, 1024], "step": 32}) == {"int": [32, 1024], "step": 32}
    assert widened({"int": [32, 992], "step": 32}, {"int": [33, 97], "step": 32}) == {"int": [32, 992]}


@pytest.mark.slow
def test_optunas_own_mlflow_decorator_runs(bench):
    script = """
from optuna_integration import MLflowCallback
@MLflowCallback(mlflow_kwargs={"nested": True}).track_in_mlflow()
def objective(trial):
    return trial.suggest_float("x", 2, 2)
"""
    (bench.folder.path / "tune.py").write_text(script)

    assert run(bench, "tune.py:objective", spools=True).score == 2


@pytest.mark.ray
def test_infinity_is_a_result_and_objects_come_back_to_the_process_that_searched(project, mlflow_store):
    done = project.python("""
        import fractions, math, tunekit

        def objective(t):
            half = t.suggest_categorical("half", [fractions.Fraction(1, 2)])
            t.suggest_categorical("clip", [math.inf])
            t.set_user_attr("model", {"weight": half})
            return math.inf if t.number % 2 else t.suggest_float("x", 0, 1)

        result = tunekit.search(objective, name="exp", metric="loss", mode="min", epochs=1, trials=10)
        assert (result.best.config["half"], result.best.config["clip"]) == (0.5, math.inf)
        assert result.best.user_attrs == {"model": {"weight": 0.5}}
        assert result.to_optuna().best_trial.number == result.best.id
        result.report()
    """)

    trials = json.loads(project.run("status", project.folder.path, "--json").stdout)["trials"]
    assert {each["status"] for each in trials} == {"completed"}
    assert [(each["score"], each["rank"]) for each in trials[1::2]] == [(math.inf, rank) for rank in range(6, 11)]
    assert "`attr.model` is a dict, and is recorded as text" in done.stdout
    assert "config.clip" not in done.stdout
    with pytest.warns(UserWarning, match="`model` is text here"):
        assert tunekit.load(project.folder.path).best.user_attrs == {"model": {"weight": "Fraction(1, 2)"}}
