import json
from pathlib import Path

import pytest

from support.bench import losses
from tunekit.spec.command import Command
from tunekit.training.protocol import Code

CONFIG = {"lr": 1e-05, "on": True, "off": False, "model": {"sizes": [1, 2]}, "name": "a b; $(date)"}


def run(bench, script, *arguments, config=None, command=(), **settings):
    program = Command(run=["python", "-c", script, *arguments], **dict(command))
    return bench.run(Code(Path.cwd(), command=program), config=config, **settings)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ({}, ["--lr=1e-05", "--on", "--model.sizes=[1,2]", "--name=a b; $(date)"]),
        ({"style": "k=v"}, ["lr=1e-05", "on=true", "off=false", "model.sizes=[1,2]", "name=a b; $(date)"]),
        (
            {"style": "--k v", "false_flags": "no"},
            ["--lr", "1e-05", "--on", "--no-off", "--model.sizes", "1", "2", "--name", "a b; $(date)"],
        ),
    ],
)
def test_hyperparameters_arrive_as_arguments_untouched_by_any_shell(bench, command, words):
    trial = run(bench, "import json, sys; print(json.dumps(sys.argv[1:]))", config=CONFIG, command=command)

    assert json.loads(bench.folder.log(trial.id).read_text()) == words


def test_hyperparameters_arrive_as_a_json_file(bench):
    script = "import json, sys; _, path = sys.argv; print(json.dumps({'loss': json.load(open(path))['lr']}), end='')"

    assert losses(run(bench, script, "{config}", config=CONFIG)) == {1: 1e-5}


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("Epoch [3/10] train_loss=2, loss: 1.5e-1", {"epoch": 3, "train_loss": 2, "loss": 0.15}),
        ("{'loss': '0.5', 'epoch': 1.0}", {"loss": 0.5, "epoch": 1}),
        ('{"loss": 1, "val": {"acc": 2}, "note": "x"}', {"loss": 1, "val/acc": 2}),
        ("train_loss=3 and the loss is falling", None),
    ],
)
def test_lines_with_the_objective_are_reports(line, metrics):
    assert Command(run="x").metrics_in(line, "loss") == metrics


def test_a_pattern_names_the_metrics(bench):
    trial = run(bench, "print('error is 0.25!')", command={"pattern": r"error is (?P<loss>[\d.]+)"})

    assert losses(trial) == {1: 0.25}


def test_a_program_that_never_ends_is_stopped_with_its_finally_run(bench):
    script = "import time\ntry:\n while 1: print('loss=1'); time.sleep(0.1)\nfinally: print('cleaned up')"

    trial = run(bench, script)

    assert (trial.status, trial.epochs, trial.incidents) == ("completed", 4, [])
    assert "cleaned up" in bench.folder.log(trial.id).read_text()


@pytest.mark.parametrize(
    ("script", "cause", "said"),
    [
        ("1 / 0", "exception", "ZeroDivisionError"),
        ("import tunekit; tunekit.current_trial(); 1 / 0", "exception", "ZeroDivisionError"),
        ("raise SystemExit(2)", "crashed", "status 2"),
        ("print('loss=nan')", "diverged", "nan"),
        ("print('done')", "bad_report", "without any report"),
    ],
)
def test_a_programs_failure_has_its_cause(bench, script, cause, said):
    trial = run(bench, script, retries=0)

    assert (trial.status, trial.cause) == ("failed", cause)
    assert said in trial.incidents[0].message
