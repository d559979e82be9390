"""Secrets by their common names and shapes."""

import os

import pytest
from ruamel.yaml import YAML

import tunekit
from support.sources import held, write
from tunekit.basics.secrets import by_reference, from_the_environment, masked, masked_source, masked_text, secrets_in
from tunekit.experiment.validation import build_experiment, likely_mistakes

SOURCE = """
space:
  openai_key: HIDDEN1
  hf_auth: HIDDEN2
  db_pass: HIDDEN3
  api_keys:
  - HIDDEN4
  headers: {Authorization: Bearer HIDDEN5, x-api-key: HIDDEN6}
  dsn: "host=db password=HIDDEN7 user=me"
  token: |
    HIDDEN8
    HIDDEN9
  password: HIDDEN two words
  # api_key: HIDDEN10
  wandb_token: 'HID''DEN HIDDEN'
  other: sk-HIDDEN0123456789abcdef
  sort_key: visible
"""


def test_no_secret_is_left_in_a_config_its_source_or_its_printed_form():
    config = YAML(typ="safe").load(SOURCE)["space"]
    secrets = set(secrets_in(config))

    for text in str(masked(config)), masked_source(SOURCE, secrets), masked_text(str(config), secrets):
        assert "HIDDEN" not in text
        assert "visible" in text


@pytest.mark.parametrize("name", ["sort_key", "max_tokens", "cache_key", "pad_token", "forward_pass", "tokenizer"])
def test_ordinary_hyperparameters_stay_readable(name):
    assert masked("sk-learn", name) == "sk-learn"


def test_a_secret_from_the_environment_is_not_logged(bench, monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", "HIDDEN123")

    trial = bench.run(lambda config: print("it is HIDDEN123 in", os.sep))

    assert bench.folder.log(trial.id).read_text() == "it is *** in /\n"


def test_a_range_whose_values_are_masked_is_said_to_be(tmp_path):
    written = {"name": "x", "trainable": "a.b:c", "metric": "loss", "mode": "min", "epochs": 1}

    [warning] = likely_mistakes(build_experiment(written | {"space": {"token": {"grid": ["a", "b"]}}}, tmp_path))
    assert "shown as ***" in warning


@pytest.mark.parametrize(
    "text",
    [
        "command: python train.py --token hunter2 --lr 3",
        "command: python train.py --password 'hunter2 too' --lr 3",
        'run: ["python", "--api-key", "hunter2", "--lr", "3"]',
        "run:\n  - --token\n  - hunter2\n  - --lr\n  - 3",
    ],
)
def test_the_value_after_a_secret_flag_is_masked(text):
    shown = masked_source(text, ())

    assert ("hunter2" in shown, "too" in shown, "3" in shown) == (False, False, True)


@pytest.mark.usefixtures("warm_server")
def test_a_secret_from_the_environment_is_not_written_and_still_reaches_each_training(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://bob:hunter2hunter2@127.0.0.1:1")
    monkeypatch.setenv("MINE", "hunter3hunter3")
    code = "import os\ndef train(config):\n    return config['x'] + (config['token'] != os.environ['MINE'])\n"
    project.write(code, epochs=1, trials=1).search("--set", "space.token=hunter3hunter3")
    project.run("confirm", project.folder.path, "--seeds", "2")

    record = project.folder.read()
    assert [trial.score < 1 for trial in record.trials.values()] == [True] * 3
    assert not [file for file in project.folder.path.rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    assert tunekit.load(project.folder.path).best.config["token"] == "hunter3hunter3"
    monkeypatch.delenv("MINE")
    assert tunekit.load(project.folder.path).best.config["token"] == "<env:MINE>"
    assert "MINE" in project.run("rerun", project.folder.path, "best", expect=2).stderr


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize("form", ["space", "objective"])
def test_nor_is_one_that_is_a_choice_or_a_part_of_one(project, monkeypatch, form):
    monkeypatch.setenv("MINE", "hunter3hunter3")
    code = """
        import os
        SECRET = os.environ["MINE"]

        def train(config):
            return 2 - (config["token"] == SECRET) - (config["judge"].get("api_key") == SECRET)

        def objective(trial):
            return 1 - (trial.suggest_categorical("token", [SECRET, "none"]) == SECRET)
    """
    settings = {"epochs": 1, "mlflow": False, "trials": 4}
    if form == "space":
        project.write(code, space=None, **settings)
        words = ["--set", "space.token={grid: [hunter3hunter3, none]}"]
        words += ["--set", "space.judge={grid: [{name: a}, {name: b, api_key: hunter3hunter3}]}"]
    else:
        project.write(code, trainable="train.py:objective", space=None, **settings)
        words = []
    project.search(*words)
    project.run("confirm", project.folder.path, "--seeds", "2")

    record = project.folder.read()
    assert {trial.score for trial in record.trials.values() if record.best.id in (trial.id, trial.parent)} == {0}
    assert not [file for file in project.folder.path.rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    assert tunekit.load(project.folder.path).best.config["token"] == "hunter3hunter3"
    assert "Nothing is left to run" in project.search(*words).stdout


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(
    "command", [{"run": "python train.py {config}"}, {"run": "python train.py base.json", "config": "base.json"}]
)
def test_a_secret_from_the_environment_reaches_a_programs_config_file_but_not_the_folder(project, monkeypatch, command):
    monkeypatch.setenv("MINE", "hunter3hunter3")
    code = """
        import json, os, pathlib, sys
        assert json.load(open(sys.argv[1]))["token"] == os.environ["MINE"]
        files = (pathlib.Path(top, name) for top, _, names in os.walk("PROJECT/runs") for name in names)
        configs = [file for file in files if file.match(pathlib.Path(sys.argv[1]).name) and not file.is_symlink()]
        print("loss =", sum(os.environ["MINE"] in file.read_text() for file in configs))
    """
    (project.root / "base.json").write_text("{}")
    project.write(code, trainable=None, command=command, epochs=1, trials=1, mlflow=False)

    project.search("--set", "space.token=hunter3hunter3")

    assert project.folder.read().best.score == 0
    assert not [file for file in project.folder.path.rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    assert "<env:MINE>" in (project.folder.trial(0) / "config.json").read_text()
    assert project.run("best", project.folder.path, "--format", "command").stdout.startswith("tunekit retrain")


def test_the_fix_for_refused_arguments_shows_no_secret(bench, root):
    write(root, {"train.py": "import argparse; argparse.ArgumentParser().parse_args()"})

    trial = bench.run(held(root, command="python train.py", space={"api_key": "abc"}), config={"api_key": "abc"})

    assert trial.incidents[-1].fix.endswith("train.py '--api_key=***'")


def test_a_secret_from_the_environment_is_referred_to_in_any_container(monkeypatch):
    monkeypatch.setenv("MINE", "hunter3hunter3")
    config = {"auth": ("me", "hunter3hunter3"), "labels": {0: "cat"}}

    assert by_reference(config) == {"auth": ("me", "<env:MINE>"), "labels": {0: "cat"}}
    assert from_the_environment(by_reference(config)) == config


@pytest.mark.parametrize("text", ["{'db': {'password': 'hunter2', 'port': 5}}", "db:\n  api_key: hunter2\n  port: 5"])
def test_a_secret_in_a_printed_config_is_masked_by_its_key(text):
    shown = masked_text(text, ())

    assert ("hunter2" in shown, "5" in shown) == (False, True)
