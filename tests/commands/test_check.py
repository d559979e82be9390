import re
import signal
import socket
import sqlite3
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.project import TUNEKIT
from tunekit.basics.errors import InputError
from tunekit.experiment.reader import read_experiment
from tunekit.local import estimates
from tunekit.local.check import Check
from tunekit.local.dry_run import Timing
from tunekit.model.events import SearchStarted
from tunekit.store.journal import JournalWriter
from tunekit.system.clock import wait_until
from tunekit.tracking.ping import trouble_with
from tunekit.tracking.target import Target

HEALTHY = """
    def train(config, trial):
        state = {"done": 0}
        for epoch in trial.epochs(state=state):
            state["done"] += 1
            print(epoch, file=open("ran", "a"))
            trial.report(loss=config["x"] / epoch)
        print("left with", state["done"], file=open("ran", "a"))
"""


def experiment(project, code=HEALTHY, **settings):
    return read_experiment(project.write(code, **settings).root / "exp.yaml")


def remarks(project, code=HEALTHY, **settings):
    found = Check(experiment(project, code, **settings)).run()
    return {remark.topic: f"{remark.verdict}: {remark.text}" for remark in found}


def test_a_check_runs_one_epoch_restores_it_and_leaves_no_trace(project):
    space = {"x": {"uniform": [0, 1]}, "batch_size": [16, 32], "api_key": "hunter2-hunter2"}
    project.write(HEALTHY, space=space, trials=30, shared=["ran"])

    output = project.run("check", "exp.yaml", "--set", "epochs=27").stdout

    for line in [
        r"epochs: 27",
        r"  api_key: \*\*\*",
        r"watchdog: \{startup: auto.*",
        r"warning +space +exp.yaml:\d+: space.batch_size: is a constant.*",
        r" +trial 4 +x=0\.\d+",
        r" +pruning +at epoch 1, 2, 3, 4, 6, 8, 11 of 27.*",
        r"ok +resources +\d+ trials? can run at once.*",
        r"ok +metric +loss is .* at epoch 1",
        r"ok +checkpoint +.* and restored in a new process",
        r"ok +MLflow +sqlite:///.*/runs/mlflow.db will be created",
        r" +time +about .* for 30 trials .*",
        r" +disk +about .* is free",
    ]:
        assert re.search(f"^{line}$", output, re.MULTILINE), (line, output)
    assert "hunter2" not in output
    assert (project.root / "ran").read_text() == "1\nleft with 1\nleft with 1\n"
    assert {path.name for path in project.root.iterdir()} - {"__pycache__"} == {"exp.yaml", "train.py", "ran"}


def test_a_metric_that_never_comes_fails_the_check(project):
    project.write(HEALTHY, metric="val_loss", epochs=100)

    output = project.run("check", "exp.yaml", expect=1).stdout

    assert "it never reported `val_loss`; it reported loss" in output
    assert "It was given 10 of its 100 epochs." in output
    assert output.endswith("The check failed: epoch.\n")


def test_a_metric_that_comes_late_is_waited_for(project):
    code = HEALTHY.replace('loss=config["x"] / epoch', '{"loss": config["x"]} if epoch == 3 else {}')

    assert remarks(project, code)["metric"].endswith("at epoch 3")


@pytest.mark.parametrize(("constrained", "verdict"), [("latency", "warning"), ("loss", "ok")])
def test_a_constraint_on_a_metric_that_is_not_reported_gets_a_warning(project, constrained, verdict):
    assert remarks(project, constraints={constrained: {"max": 5}})["metric"].startswith(verdict)


def test_a_hang_is_shown_with_its_line(project):
    code = "import time\ndef train(config):\n    time.sleep(600)\n"

    assert re.match(r"(?s)failed: trial 0 hung.*train.py:3", remarks(project, code, watchdog={"startup": 2})["epoch"])


def test_a_checkpoint_that_cannot_be_restored_fails_the_check(project):
    code = """
        class Model:
            epoch = 0

            def state_dict(self):
                return {"epoch": self.epoch}

            def load_state_dict(self, state):
                raise ValueError("wrong shape")

        def train(config, trial):
            model = Model()
            for epoch in trial.epochs(model=model):
                model.epoch = epoch
                trial.report(loss=config["x"])
    """

    assert re.match(r"failed: .* but on restoring it .*wrong shape", remarks(project, code)["checkpoint"])


@pytest.mark.parametrize(("epochs", "verdict"), [(1, ""), (4, "warning")])
def test_code_that_only_returns_a_score_needs_no_checkpoint(project, epochs, verdict):
    found = remarks(project, "def train(config):\n    return config['x']\n", epochs=epochs)

    assert found["metric"].startswith("ok: loss is")
    assert found["checkpoint"].startswith(f"{verdict}: the code saved none")


@pytest.mark.parametrize("after_the_loop", ["len(losses)", "loss"])
def test_code_after_the_loop_may_use_what_the_loop_has_made(project, after_the_loop):
    code = f"""
        def train(config, trial):
            losses = []
            for epoch in trial.epochs(losses=losses):
                loss = 1 / epoch
                losses.append(loss)
                trial.report(loss=loss)
            trial.report(final={after_the_loop})
    """

    assert remarks(project, code)["checkpoint"].startswith("ok")


def test_a_short_program_is_followed_to_its_end(project):
    code = "import time\ntime.sleep(1.1)\nfor epoch in range(4):\n    print(f'loss={0.5 + epoch}')\n"

    found = remarks(project, code, trainable=None, command="python train.py", space={})

    assert found["metric"] == "ok: loss is 0.5 at epoch 1"
    assert found["epoch"].startswith("ok: trial 0 ran 4 epochs")


@pytest.mark.parametrize(("lengths", "verdict"), [([2, 4], "ok"), ([3, 4], "warning")])
def test_a_program_may_end_early_at_a_swept_length(project, lengths, verdict):
    code = "import sys; print(*sys.argv); print('epoch 1/2 loss=2'); print('epoch 2/2 loss=1')"
    space = {"length": {"grid": lengths}}

    found = remarks(project, code, trainable=None, command="python train.py", epochs=4, space=space)

    assert found["count"].startswith(verdict)


@pytest.mark.parametrize(
    ("code", "settings", "said"),
    [
        ("import no_such_package\ndef train(config): ...", {}, r"exp.yaml:2: trainable: importing .* at train.py:1"),
        (HEALTHY, {"resources": {"cpu": 100_000}}, r"exp.yaml:\d+: resources: one trial needs 100000 CPU"),
        (HEALTHY, {"output": "."}, r"output: .* already holds files that are not a search"),
    ],
    ids=["import", "resources", "output"],
)
def test_what_a_search_would_refuse_is_refused(project, code, settings, said):
    with pytest.raises(InputError, match=said):
        remarks(project, code, **settings)


def test_a_clash_with_an_earlier_search_is_told_and_its_folder_untouched(project):
    project.folder.path.mkdir(parents=True)
    with closing(JournalWriter(project.folder.journal)) as journal:
        journal.append(SearchStarted(experiment(project, epochs=9).describe()))
    before = {path: path.read_bytes() for path in project.folder.path.iterdir()}

    assert re.match(r"(?s)warning: .* cannot be resumed.*epochs: was 9", remarks(project)["folder"])
    assert {path: path.read_bytes() for path in project.folder.path.iterdir()} == before


def test_an_interrupt_ends_the_trial(project):
    project.write("import time\ndef train(config):\n    open('PROJECT/began', 'w')\n    time.sleep(600)\n")
    with subprocess.Popen([TUNEKIT, "check", "exp.yaml"], cwd=project.root, stdout=subprocess.DEVNULL) as check:
        assert wait_until((project.root / "began").exists, 120)
        check.send_signal(signal.SIGINT)

        assert check.wait(60) == 128 + signal.SIGINT


@pytest.mark.ray
def test_code_that_uses_ray_gets_a_private_one(project):
    code = """
        import ray

        def train(config, trial):
            print("the trial's own output")
            return ray.get(ray.put(config["x"] * 0 + 0.25))
    """

    output = project.write(code, isolation="ray", epochs=1).run("check", "exp.yaml").stdout

    assert "loss is 0.25 at epoch 1" in output
    assert "own output" not in output


def test_a_database_is_only_read(tmp_path):
    def trouble(name):
        return trouble_with(Target(f"sqlite:///{tmp_path / name}", "exp"), lambda: True)

    with closing(sqlite3.connect(tmp_path / "sound.db")) as database:
        database.execute("CREATE TABLE runs (id)")
    (tmp_path / "text.db").write_text("not a database" * 100)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert (trouble("sound.db"), trouble("new/mlflow.db"), trouble("text.db")) == (None, None, "file is not a database")
    assert trouble("text.db/mlflow.db") == f"cannot write to {tmp_path / 'text.db'}"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_server_is_only_read(leftovers):
    asked = []

    class WithoutExperiments(BaseHTTPRequestHandler):
        def do_GET(self):  # Any other method gets an error.
            asked.append(self.path)
            self.send_response(404)
            self.end_headers()
            self.wfile.write(b'{"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "none"}')

    with HTTPServer(("127.0.0.1", 0), WithoutExperiments) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        trouble = trouble_with(Target(f"http://127.0.0.1:{server.server_port}", "exp"), lambda: True)
        server.shutdown()

    assert trouble is None
    assert asked[-1].endswith("/experiments/get-by-name?experiment_name=exp")


@pytest.mark.slow
def test_a_server_that_never_answers_is_given_up(leftovers, monkeypatch):
    monkeypatch.setattr("tunekit.tracking.ping._ANSWER_SECONDS", 1.0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        target = Target(f"http://127.0.0.1:{server.getsockname()[1]}", "exp")

        assert trouble_with(target, lambda: True) == "no answer within 1 s"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scheduler": "none"}, (10, 90, 100, 100)),
        ({"scheduler": "asha"}, (10, 10 * 1 + 4 * 2 + 2 * 6, 40, 100)),
        ({"scheduler": "none", "trials": None, "time_budget": 60}, (6, 54, 60, 60)),
        ({"scheduler": "none", "space": {"x": {"int": [1, 4]}}}, (4, 36, 40, 40)),
    ],
    ids=["no pruning", "asha", "time budget", "finite space"],
)
def test_the_forecast(project, settings, expected):
    planned = experiment(project, **{"epochs": 9, "trials": 10} | settings)

    forecast = estimates.forecast(planned, Timing(unit=1.5, overhead=2.0), saving=0.5, concurrency=2)

    assert forecast == estimates.Forecast(*expected)
