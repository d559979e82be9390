import json
from pathlib import Path

import pytest

from support.bench import losses
from tunekit.experiment.command import Command
from tunekit.protocol.attempt import Code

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


PARSER = (
    "import argparse; p = argparse.ArgumentParser(); p.add_argument('--sizes', nargs='+', type=int); p.parse_args()"
)


def test_a_usage_error_is_shown_with_the_likely_style_and_not_retried(bench):
    trial = run(bench, PARSER, config={"sizes": [1, 2]})

    [incident] = trial.incidents
    assert (trial.status, trial.attempts) == ("failed", 1)
    assert "invalid int value" in incident.message
    assert "style: --k v" in incident.fix


def test_an_ambiguous_name_fails_the_trial_with_the_fix(bench):
    trial = run(bench, "print('Train loss: 1 Vali loss: 2')")

    assert (trial.cause, trial.history) == ("bad_report", {})
    assert "metric: Vali loss" in trial.incidents[0].fix


def test_the_pattern_that_is_offered_for_a_missing_objective_works(bench):
    script = "print('took 12 s'); print('step 5 | loss is 0.25, lr 0.1')"
    fix = run(bench, script).incidents[0].fix

    pattern = fix.partition("pattern: '")[2].rpartition("'")[0]
    assert losses(run(bench, script, command={"pattern": pattern})) == {1: 0.25}


def test_a_program_that_goes_on_far_past_the_end_is_stopped_with_a_warning(bench):
    trial = run(bench, "import time\nfor n in range(1, 999): print(f'epoch {n} loss={1 / n}'); time.sleep(0.1)")

    assert (trial.status, trial.epochs, trial.warnings[0].kind) == ("completed", 4, "past_the_end")


def test_a_log_is_followed_over_a_restart(bench):
    script = """
import os, sys
path = sys.argv[1] + "/log.jsonl"
done = len(open(path).readlines()) if os.path.exists(path) else 0
for epoch in range(done, 4):
    print("loss=99")
    with open(path, "a") as log:
        print('{"epoch": %d, "loss": %d}' % (epoch, 9 - epoch), file=log)
    if epoch == 1:
        os._exit(3)
"""
    trial = run(bench, script, "{dir}", command={"metrics": {"jsonl": "{dir}/log.jsonl"}})

    assert (trial.status, trial.attempts, losses(trial)) == ("completed", 2, {1: 9, 2: 8, 3: 7, 4: 6})
