"""A program gets the value that is recorded, or the user is told."""

import argparse
from contextlib import nullcontext

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tunekit.basics.errors import InputError
from tunekit.experiment.command import Command
from tunekit.experiment.validation import build_experiment, likely_mistakes

BASE = {"name": "x", "metric": "loss", "mode": "min", "epochs": 1, "trials": 2}
texts = st.text("ab1 ,[]{}'\"\\$=:&%é", max_size=8) | st.sampled_from(["true", "null", "1e3", "${a}"])
scalars = texts | st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9)


@given(st.recursive(scalars, st.lists, max_leaves=4) | st.just([{"size": 1}]), st.sampled_from(["x", "x k={config.k}"]))
def test_hydra_reads_back_every_value(value, run):
    [_, word] = Command(run=run, style="hydra").line({"k": value}, {})

    parsed = OverridesParser.create().parse_override(word).value()
    assert OmegaConf.to_container(OmegaConf.create({"k": parsed}), resolve=True) == {"k": value}


def test_argparse_reads_negative_numbers_and_an_empty_false():
    parser = argparse.ArgumentParser()
    for name, options in ("a", {"type": float, "nargs": "+"}), ("b", {}), ("c", {"type": bool}), ("d", {"type": bool}):
        parser.add_argument(f"--{name}", **options)
    config = {"a": [-1e-5, 2], "b": "-x", "c": False, "d": True}

    assert vars(parser.parse_args(Command(run="x", style="--k v", false_flags="empty").line(config, {})[1:])) == config


def test_python_literals_and_infinity_are_spelt_as_python_reads_them():
    line = Command(run="x", false_flags="python").line({"a": True, "b": False, "c": None, "d": float("inf")}, {})

    assert line == ["x", "--a=True", "--b=False", "--c=None", "--d=inf"]


def test_a_value_that_is_placed_is_not_appended_too():
    line = Command(run="x --size {config.model.size}").line({"model": {"size": 3, "depth": 2}}, {})

    assert line == ["x", "--size", "3", "--model.depth=2"]


@pytest.mark.parametrize(
    ("command", "said"),
    [("echo {config.nope}", "not in the space"), ({"run": "echo", "metrics": {"csv": "/tmp/m.csv"}}, "each other's")],
)
def test_a_command_that_cannot_work_is_refused(tmp_path, command, said):
    with pytest.raises(InputError, match=said):
        build_experiment(BASE | {"command": command}, tmp_path)


@pytest.mark.parametrize(
    ("source", "false_flags", "value", "outcome"),
    [
        ("p.add_argument('--on', action='store_true')", "omit", False, "runs"),
        ("p.add_argument('--on', default=True)", "omit", False, "refused"),
        ("flags.DEFINE_boolean('on', True, '')", "omit", False, "refused"),
        ("class Args:\n    on: bool = True", "omit", False, "refused"),
        ("class Args:\n    on: bool = field(default=True)", "omit", False, "refused"),
        ("class Args:\n    on: bool = True", "no", False, "runs"),
        ("p.add_argument('--on', type=bool)", "value", False, "refused"),
        ("p.add_argument('--on', type=bool, default=True)", "empty", False, "runs"),
        ("p.add_argument('--on', default=0.5)", "omit", None, "refused"),
        ("p.add_argument('--on')", "omit", None, "runs"),
        ("fire.Fire(main)", None, False, "refused"),
        ("fire.Fire(main)", None, None, "refused"),
        ("fire.Fire(main)", "python", None, "runs"),
        ("fire.Fire(main)", "omit", False, "warned"),
    ],
)
def test_a_false_or_null_that_will_not_arrive_is_refused(tmp_path, source, false_flags, value, outcome):
    (tmp_path / "train.py").write_text("import options")
    (tmp_path / "options.py").write_text(source)
    command = {"run": "python train.py"} | ({"false_flags": false_flags} if false_flags else {})
    written = {"command": command, "space": {"on": {"grid": [1, value]}}}

    with pytest.raises(InputError, match="false_flags") if outcome == "refused" else nullcontext():
        assert len(likely_mistakes(build_experiment(BASE | written, tmp_path))) == (outcome == "warned")
