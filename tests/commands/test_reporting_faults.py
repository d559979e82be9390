import fcntl
import json
import os
import shutil
import subprocess
from contextlib import closing, suppress

import psutil
import pytest

from support.outages import LockableDatabase, Relay, mlflow_server
from support.project import TUNEKIT
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("reporting")]

GATED = """
    import time
    from pathlib import Path

    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            while (trial.id, epoch) == (0, 3) and not Path("PROJECT/go").exists():
                trial.heartbeat()
                time.sleep(0.05)
            trial.report(loss=config["x"] + 1 / epoch)
"""
SERIAL = {"concurrency": 1, "scheduler": "none"}


@pytest.fixture(scope="module")
def server_port(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    with mlflow_server(folder, shutil.copy(empty_database, folder)) as port:
        yield port


@pytest.fixture(params=["down", "frozen", "locked"])
def store(request, tmp_path, empty_database, server_port):
    if request.param == "locked":
        made = LockableDatabase(shutil.copy(empty_database, tmp_path))
    else:
        made = Relay(server_port, request.param)
    with closing(made):
        yield made


def warnings(text):
    return [line for line in text.splitlines() if line.startswith("warning: ")]


def wait_until_mlflow_has_two_epochs(project):
    project.wait_for(lambda record: record.trials and record.trials[0].epochs == 2)
    lines = project.folder.read().lines
    tracking = project.folder.tracking
    assert wait_until(lambda: tracking.exists() and json.loads(tracking.read_text())["lines"] >= lines, 120)


def assert_all_trials_completed(status, trials=3):
    assert status["state"] == "finished"
    assert [(t["status"], t["epochs"], t["attempts"]) for t in status["trials"]] == [("completed", 4, 1)] * trials


def assert_sync_catches_up(project, store):
    [warning] = warnings(project.output())
    assert f"MLflow at {store.uri} does not take data" in warning
    assert "catch up with: tunekit sync runs/exp" in project.output()
    status = project.status()
    assert_all_trials_completed(status)
    assert (status["mlflow"]["uri"], status["mlflow"]["complete"]) == (store.uri, False)
    assert status["mlflow"]["lag"] > 0
    assert status["mlflow"]["error"]

    store.recover()
    assert "is up to date" in project.run("sync", "exp.yaml").stdout
    status = project.status()
    assert (status["mlflow"]["complete"], status["mlflow"]["lag"], status["mlflow"]["error"]) == (True, 0, None)
    project.assert_mlflow_matches(status)


def test_a_search_ends_though_mlflow_fails_from_the_start(project, store):
    store.fail()
    (project.root / "go").touch()
    search = project.write(GATED, mlflow={"uri": store.uri}, **SERIAL).start()
    assert search.wait(150) == 0, project.output()
    assert_sync_catches_up(project, store)
    assert store.symptom in warnings(project.output())[0]


def test_a_search_ends_though_mlflow_fails_midway(project, store):
    search = project.write(GATED, mlflow={"uri": store.uri}, **SERIAL).start()
    wait_until_mlflow_has_two_epochs(project)
    store.fail()
    (project.root / "go").touch()
    assert search.wait(120) == 0, project.output()
    assert_sync_catches_up(project, store)


def test_status_shows_the_lag_and_mlflow_catches_up_once_it_is_back(project, server_port):
    with closing(Relay(server_port, "down")) as store:
        store.fail()
        search = project.write(GATED, mlflow={"uri": store.uri}, **SERIAL).start()
        project.wait_for(lambda record: record.trials and record.trials[0].epochs == 2)
        assert wait_until(lambda: warnings(project.output()), 60)
        status = project.status()
        assert (status["state"], status["mlflow"]["complete"]) == ("running", False)
        assert status["mlflow"]["lag"] > 0
        text = project.run("status", "exp.yaml").stdout
        [line] = [line for line in text.splitlines() if line.startswith("  MLflow")]
        assert "lags by " in line
        assert "Connection refused" in line

        store.recover()
        wait_until_mlflow_has_two_epochs(project)
        (project.root / "go").touch()
        assert search.wait(120) == 0, project.output()
        assert len(warnings(project.output())) == 1
        project.assert_mlflow_matches()

        store.fail()
        assert "is not up to date" in project.run("sync", "exp.yaml", expect=1).stderr


def sync_process(search):
    for child in psutil.Process(search.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "tunekit.tracking.worker" in " ".join(child.cmdline()):
                return child
    return None


def test_a_sync_process_that_is_killed_or_stopped_is_replaced_and_doubles_nothing(project, empty_database):
    uri = f"sqlite:///{shutil.copy(empty_database, project.root)}"
    search = project.write(GATED, mlflow={"uri": uri}, **SERIAL).start()
    wait_until_mlflow_has_two_epochs(project)
    first = sync_process(search)
    first.suspend()
    project.folder.tracking.unlink()  # As if it had died between sending and noting what it sent.
    first.kill()
    wait_until_mlflow_has_two_epochs(project)
    sync_process(search).suspend()
    (project.root / "go").touch()
    assert search.wait(120) == 0, project.output()
    assert warnings(project.output()) == ["warning: the MLflow sync process was killed by SIGKILL, and was restarted"]
    assert_all_trials_completed(project.status())
    project.assert_mlflow_matches()


def test_callbacks_that_block_or_raise_are_dropped_and_the_others_miss_nothing(project):
    (project.root / "go").touch()
    project.write(GATED, mlflow=False, **SERIAL)
    done = project.python("""
        import sys, time
        from ray import tune
        import tunekit

        def note(name, line):
            with open(name, "a") as file:
                print(line, file=file)

        def blocks(event):
            time.sleep(3600)

        def raises(event):
            raise ValueError("from a function")

        def exits(event):
            sys.exit("enough")

        def listens(event):
            if event.event == "report":
                note("function.txt", f"{event.trial}.{event.epoch}")

        class Blocks(tune.Callback):
            def on_trial_result(self, iteration, trials, trial, result, **info):
                time.sleep(3600)

        class Raises(tune.Callback):
            def on_trial_start(self, iteration, trials, trial, **info):
                raise ValueError("from a class")

        class Listens(tune.Callback):
            def on_trial_result(self, iteration, trials, trial, result, **info):
                note("class.txt", result["training_iteration"])

            def on_experiment_end(self, trials, **info):
                note("class.txt", f"end:{len(trials)}")

        tunekit.search("exp.yaml", callbacks=[blocks, raises, exits, listens, Blocks(), Raises(), Listens()])
    """)
    assert_all_trials_completed(project.status())
    told = warnings(done.stdout)
    reasons = {line.split()[3]: line for line in told}
    assert sorted(line.split()[3] for line in told) == ["Blocks", "Raises", "blocks", "exits", "raises"]
    assert "blocked" in reasons["blocks"]
    assert "blocked" in reasons["Blocks"]
    assert "raised ValueError: from a function" in reasons["raises"]
    assert "raised ValueError: from a class" in reasons["Raises"]
    assert "raised SystemExit: enough" in reasons["exits"]
    assert (project.root / "function.txt").read_text().split() == [f"{t}.{e}" for t in range(3) for e in (1, 2, 3, 4)]
    assert (project.root / "class.txt").read_text().split() == [*"1234" * 3, "end:3"]


@pytest.mark.parametrize("reader", ["gone", "never reads"])
def test_a_search_ends_though_nobody_takes_its_output(project, reader):
    (project.root / "go").touch()
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as unread, open(write_end, "wb", buffering=0) as pipe:
        if reader == "gone":
            unread.close()
        else:
            fill(pipe)
        search = project.write(GATED, mlflow=False, **SERIAL).start(stdout=pipe, stderr=subprocess.PIPE, text=True)
        _, errors = search.communicate(timeout=120)
    assert search.returncode == 0, errors
    [warning] = errors.splitlines()
    assert warning.startswith("warning: standard output was dropped")
    assert_all_trials_completed(project.status())


def fill(pipe):
    flags = fcntl.fcntl(pipe, fcntl.F_GETFL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, flags | os.O_NONBLOCK)
    while pipe.write(b"x" * 4096):
        pass
    fcntl.fcntl(pipe, fcntl.F_SETFL, flags)


def test_a_search_runs_with_all_its_standard_streams_closed(project):
    (project.root / "go").touch()
    project.write(GATED, mlflow=False, **SERIAL)
    done = subprocess.run(
        ["sh", "-c", 'exec "$0" search exp.yaml <&- >&- 2>&-', TUNEKIT], cwd=project.root, timeout=120
    )
    assert done.returncode == 0
    assert_all_trials_completed(project.status())
