import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from support.serial import experiment
from tunekit.basics.errors import InputError
from tunekit.experiment.document import parse_document
from tunekit.experiment.schema import as_written, json_schema
from tunekit.experiment.validation import build_experiment

ROOT = Path(__file__).parents[2]
BASICS = {"trainable": "m:f", "metric": "loss", "mode": "min", "epochs": 9, "trials": 9}
EDITOR = Draft202012Validator(json_schema())


def with_line(line):
    return BASICS | parse_document(line, "line").value


def test_the_manual_and_the_published_schema_are_current():
    files = runpy.run_path(ROOT / "docs" / "generate.py")["generated"]()

    assert [path.name for path, text in files.items() if path.read_text("utf-8") != text] == [], "run `make docs`"


def test_the_examples_and_the_starter_pass():
    Draft202012Validator.check_schema(json_schema())
    files = [*ROOT.glob("experiments/*/*.yaml"), *ROOT.glob("tunekit/cli/templates/*.yaml")]

    assert len(files) > 1
    assert [file for file in files if not EDITOR.is_valid(parse_document(file.read_text(), "file").value)] == []


@pytest.mark.parametrize(
    "line",
    [
        "mode: Maximize",
        "time_budget: 1h30m",
        "patience: off",
        "resources: {cpu: 0.5, memory: 2 GB, extra: [{gpu: 1}]}",
        "watchdog: {hang: 90 min, stale: auto, shutdown: 5, timeout: none, memory: 512MiB}",
        "watchdog:",
        "sampler: TPE",
        "scheduler: {type: asha, grace: 2}",
        "checkpoints: {every: 10m}",
        "mlflow: false",
        "mlflow: off",
        "space: {a: {choice: [x, [1]], weights: [1, 2]}, b: [{int: [1, 5], step: 2}], c: {value: {int: 1}}, d: {e: 1}}",
    ],
)
def test_what_people_type_passes_both_the_schema_and_the_reader(line):
    experiment = build_experiment({"name": "n", **with_line(line)}, ROOT)
    spelt_out = as_written(experiment.describe() | {"space": experiment.space})

    assert EDITOR.is_valid(with_line(line))
    assert build_experiment(spelt_out, ROOT).describe() == experiment.describe()


@pytest.mark.parametrize(
    "line",
    [
        "trails: 5",
        "mode: low",
        "epochs: 0",
        "ranks: 1000",
        "time_budget: soon",
        "resources: {cpu: 0}",
        "watchdog: {hung: 5m}",
        "sampler: best",
        "space: {a: {loguniform: [0, 1]}}",
        "space: {a: {b: {int: [1, 2, 3]}}}",
        "space: {a: {grid: [1], step: 1}}",
    ],
)
def test_a_mistake_passes_neither(line):
    assert not EDITOR.is_valid(with_line(line))
    with pytest.raises(InputError):
        build_experiment({"name": "n", **with_line(line)}, ROOT)


def test_an_empty_list_that_is_not_the_default_is_kept():
    assert as_written(experiment({"x": 1}, shared=[]).describe())["shared"] == []
