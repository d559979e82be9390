"""Secrets by their common names and shapes."""

import os

import pytest
from ruamel.yaml import YAML

from tunekit.spec.secrets import masked, masked_source, masked_text, secrets_in
from tunekit.spec.validation import build_experiment, doubts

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

    [doubt] = doubts(build_experiment(written | {"space": {"token": {"grid": ["a", "b"]}}}, tmp_path))
    assert "shown as ***" in doubt
