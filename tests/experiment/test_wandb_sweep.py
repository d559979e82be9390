"""W&B sweeps keep their meaning."""

import json
import math

import pytest

from tunekit.basics.errors import InputError
from tunekit.cli.init import convert_sweep
from tunekit.experiment.reader import read_experiment
from tunekit.importers.wandb_sweep import Conversion


def converted(parameter, **keys):
    return Conversion({"method": "random", "parameters": {"x": parameter}} | keys)


@pytest.mark.parametrize(
    ("parameter", "form"),
    [
        ({"value": [1, 2]}, {"value": [1, 2]}),
        ({"min": 1, "max": 4}, {"int": [1, 4]}),
        ({"min": "1e-3", "max": 4}, {"uniform": [0.001, 4]}),
        ({"min": 1, "max": 4.0}, {"uniform": [1, 4]}),
        ({"values": ["a", "b", "a"]}, {"choice": ["a", "b"], "weights": [2, 1]}),
        ({"values": [1, 2, 3], "probabilities": [0.75, 0, 0.25]}, {"choice": [1, 3], "weights": [0.75, 0.25]}),
        ({"distribution": "log_uniform", "min": -2, "max": 0}, {"loguniform": [math.exp(-2), 1]}),
        ({"distribution": "inv_log_uniform", "min": 0, "max": 2}, {"loguniform": [math.exp(-2), 1]}),
        ({"distribution": "inv_log_uniform_values", "min": 0.1, "max": 2}, {"loguniform": [0.1, 2]}),
        ({"distribution": "q_uniform", "min": 0.12, "max": 0.68, "q": 0.1}, {"uniform": [0.1, 0.7], "step": 0.1}),
        ({"distribution": "q_log_uniform_values", "min": 30, "max": 256, "q": 8}, {"logint": [32, 256], "step": 8}),
        ({"distribution": "q_normal", "mu": 5}, {"normal": [5, 1], "step": 1}),
        ({"parameters": {"y": {"min": 0, "max": 1}}}, {"y": {"int": [0, 1]}}),
    ],
)
def test_a_parameter_spans_what_it_does_there(parameter, form):
    assert converted(parameter).experiment["space"]["x"] == form


def test_a_grid_includes_the_top_of_whole_numbers_but_not_of_steps():
    steps = {"distribution": "q_uniform", "min": 0, "max": 0.3, "q": 0.1}

    assert converted({"min": 1, "max": 3}, method="grid").experiment["space"]["x"] == {"grid": [1, 2, 3]}
    assert converted(steps, method="grid").experiment["space"]["x"] == {"grid": [0, 0.1, 0.2]}


def test_hyperband_begins_at_its_first_band_and_ends_no_run_at_max_iter():
    experiment = converted({"value": 1}, early_terminate={"type": "hyperband", "max_iter": 27, "s": 2}).experiment

    assert (experiment["scheduler"]["grace"], experiment["epochs"] > 27) == (3, True)


def test_no_key_is_dropped_in_silence():
    keys = {"entity": "us", "metric": {"name": "m", "impute": "best"}, "command": ["${envvar:A}", "${what}", "${args}"]}
    keys["early_terminate"] = {"type": "hyperband", "min_iter": 1, "s": 2, "strict": False}
    remarks = "\n".join(converted({"distribution": "beta", "a": 2, "typo": 1}, **keys).remarks)

    for named in ("entity", "metric.impute", "envvar:A", "${what}", ".s:", ".strict", "x.typo", "x: beta", "run_cap"):
        assert named in remarks


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("${args}", ["--flag=False", "--lr=0.5"]),
        ("${args_no_hyphens}", ["flag=False", "lr=0.5"]),
        ("${args_no_equals}", ["--flag", "False", "--lr", "0.5"]),
        ("${args_no_boolean_flags}", ["--lr=0.5"]),
        ("${args_override_hydra}", ["++flag=False", "++lr=0.5"]),
        ("${args_json}", ['{"flag": false, "lr": 0.5}']),
        ("no-macro", ["no-macro"]),
    ],
)
def test_the_written_experiment_gives_the_program_the_same_words(tmp_path, macro, words):
    sweep = {"program": "t.py", "method": "bayes", "metric": {"name": "acc", "goal": "maximize"}}
    sweep |= {"parameters": {"flag": {"values": [False, True]}, "lr": {"min": 0.0, "max": 1.0}}}
    (tmp_path / "sweep.yaml").write_text(
        json.dumps(sweep | {"command": ["${env}", "python", "${program}", "{a}", macro]})
    )
    (tmp_path / "t.py").touch()
    with pytest.raises(InputError, match="tunekit init --from"):
        read_experiment(tmp_path / "sweep.yaml")

    convert_sweep(tmp_path / "sweep.yaml", tmp_path)

    experiment = read_experiment(tmp_path / "exp.yaml")
    assert (experiment.mode, experiment.score) == ("max", "last")
    assert experiment.command.line({"flag": False, "lr": 0.5}, {})[1:] == ["t.py", "{a}", *words]


def test_a_bad_sweep_is_refused_with_its_line(tmp_path):
    (tmp_path / "sweep.yaml").write_text("parameters:\n  x:\n    min: low\n    max: 1\n")

    with pytest.raises(InputError, match=r"sweep.yaml:3: parameters.x.min"):
        convert_sweep(tmp_path / "sweep.yaml", tmp_path)


def test_values_are_spelt_as_the_agent_spells_them_and_in_its_place(tmp_path):
    parameters = "{augment: {value: off}, text: {value: 'on'}, extra: {value: {a: [1, 2]}}, steps: {value: 3.0e+6}}"
    (tmp_path / "sweep.yaml").write_text(f"command: [python, t.py, '${{args}}', last]\nparameters: {parameters}")
    (tmp_path / "t.py").write_text("import wandb")

    convert_sweep(tmp_path / "sweep.yaml", tmp_path)

    experiment = read_experiment(tmp_path / "exp.yaml")
    words = ["--augment=False", "--text=on", "--extra={'a': [1, 2]}", "--steps=3000000", "last"]
    assert experiment.command.line(experiment.search_space.config({}), {})[2:] == words
    assert (experiment.command.style, experiment.command.metrics) == ("wandb", "wandb")
