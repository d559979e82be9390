import ipaddress
import json
import runpy
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import tunekit
from support.network_guard import NetworkGuard
from support.project import shared_project
from tunekit.experiment.reader import read_experiment
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build
from tunekit.system.processes import name_of
from tunekit.views.progress import progress_line

DIGITS = Path(__file__).parents[2] / "experiments" / "digits"
HEAVY = {"ray", "torch", "mlflow", "optuna", "pandas", "numpy"}


def histories(status):
    return {trial["id"]: [entry["metrics"] for entry in trial["history"]] for trial in status["trials"]}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    with shared_project(tmp_path_factory.mktemp("digits")) as project:
        small = ["--set", "trials=6", "--set", "epochs=4", "--set", "checkpoints.keep=2"]
        output = project.run("search", DIGITS / "exp.yaml", *small, "--output", "runs/exp").stdout
    return project, project.printed_status(), output


@pytest.mark.ray
@pytest.mark.xdist_group("digits")
class TestTorchSearch:
    def test_it_runs_every_trial_and_names_the_best(self, digits):
        _, status, output = digits
        assert (status["state"], len(status["trials"])) == ("finished", 6)
        for trial in status["trials"]:
            assert trial["status"] == ("completed" if trial["epochs"] == 4 else "pruned")
        best = status["best"]
        assert best["score"] == max(row["val_accuracy"] for rows in histories(status).values() for row in rows)
        assert f"trial {best['id']}, val_accuracy {best['score']:.4g} at epoch {best['epoch']}" in output
        assert Path(best["checkpoint"]).name in output
        assert "tunekit ui runs/exp" in output

    def test_the_dataframes_match_the_status(self, digits):
        project, status, _ = digits
        result = tunekit.load(project.folder.path)
        assert result.history.to_dict("records") == [
            {"trial": trial["id"], "epoch": entry["epoch"], "position": entry["position"], **entry["metrics"]}
            for trial in status["trials"]
            for entry in trial["history"]
        ]
        columns = ["id", "status", "score", "epoch", "epochs", "attempts"]
        assert result.trials[columns].to_dict("records") == [{c: t[c] for c in columns} for t in status["trials"]]
        assert list(result.trials["config.lr"]) == [trial["config"]["lr"] for trial in status["trials"]]
        assert result.incidents.empty

    def test_mlflow_is_complete_at_the_exit_and_has_only_the_users_metrics(self, digits):
        project, status, _ = digits
        assert status["mlflow"]["complete"]
        _, runs = project.assert_mlflow_matches(status)
        for trial in status["trials"]:
            metrics = runs[trial["id"]].data.metrics
            system = {"system/cpu_utilization_percentage", "system/memory_usage_megabytes"}
            assert set(metrics) == {"val_loss", "val_accuracy", "test_accuracy", "best_val_accuracy", *system}
            assert metrics["best_val_accuracy"] == trial["score"]
            assert metrics["test_accuracy"] == trial["summary"]["test_accuracy"]

    def test_the_restored_best_model_reproduces_its_score(self, digits):
        project, status, _ = digits
        code = runpy.run_path(str(DIGITS / "train.py"))
        best = tunekit.load(project.folder.path).best
        model = code["make_model"](best.config)
        best.restore(model=model)
        loss, accuracy = code["evaluate"](model, *code["load_splits"]()[1])
        assert accuracy == best.score == status["best"]["score"]
        assert loss == pytest.approx(histories(status)[best.id][best.epoch - 1]["val_loss"], rel=1e-4)

    def test_only_the_best_checkpoints_of_the_leaders_stay_on_disk(self, digits):
        project, status, _ = digits
        leaders = sorted(status["trials"], key=lambda trial: (-trial["score"], trial["id"]))[:2]
        on_disk = {str(path) for path in project.folder.path.glob("trials/*/checkpoints/*")}
        assert on_disk == {trial["checkpoint"] for trial in leaders}


@pytest.mark.usefixtures("warm_server")
def test_a_serial_search_with_a_seed_repeats_exactly(project):
    code = """
        import random
        import numpy

        def train(config, trial):
            for epoch in trial.epochs():
                trial.report(loss=config["x"] + 1 / epoch, python=random.random(), numpy=numpy.random.rand())
    """
    sampler = {"type": "tpe", "startup_trials": 3}
    project.write(code, trials=10, seed=5, concurrency=1, sampler=sampler, scheduler="asha", mlflow=False)

    def outcome(*arguments):
        project.search(*arguments)
        status = project.status()
        return [(trial["config"], trial["status"]) for trial in status["trials"]], histories(status)

    trials, reports = outcome()
    assert {status for _, status in trials} == {"completed", "pruned"}
    assert len({rows[0]["python"] for rows in reports.values()}) == 10
    assert len({rows[0]["numpy"] for rows in reports.values()}) == 10
    assert outcome("--fresh") == (trials, reports)
    assert (project.root / "runs" / "exp.1" / "journal.jsonl").exists()


@pytest.mark.ray
def test_python_searches_a_function_over_ray_domains(project):
    done = project.python("""
        import json
        from ray import tune
        import tunekit

        OFFSET = 10

        def train(config, trial):
            state = {}
            for epoch in trial.epochs(state=state):
                state["epoch"] = epoch
                trial.report(loss=OFFSET + config["lr"] + abs(epoch - 2))

        space = {"lr": tune.loguniform(1e-4, 1e-1), "net": {"depth": tune.randint(1, 3), "kind": tune.choice("ab")}}
        result = tunekit.search(
            train, space=space, metric="loss", mode="min", epochs=3, trials=6, name="exp", mlflow=False, quiet=True
        )
        state = {}
        result.best.restore(state=state)
        print(json.dumps([result.state, result.best.config, result.best.score, state, len(result.trials)]))
    """)
    configs = [trial["config"] for trial in project.status()["trials"]]
    best = min(configs, key=lambda config: config["lr"])
    assert json.loads(done.stdout) == ["finished", best, 10 + best["lr"], {"epoch": 2}, 6]
    assert done.stderr == ""
    for config in configs:
        assert 1e-4 <= config["lr"] <= 1e-1
        assert config["net"]["depth"] in (1, 2)
        assert config["net"]["kind"] in ("a", "b")


@pytest.mark.ray
def test_a_plain_tune_function_reports_and_resumes_from_its_checkpoint(project):
    code = """
        import os, tempfile
        from pathlib import Path
        from ray import tune

        def train(config):
            start = 0
            if checkpoint := tune.get_checkpoint():
                with checkpoint.as_directory() as folder:
                    start = int(Path(folder, "done").read_text())
            for done in range(start + 1, 100):
                if done == 3 and not start:
                    os._exit(7)
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "done").write_text(str(done))
                    tune.report({"loss": 1 / done, "start": start}, checkpoint=tune.Checkpoint.from_directory(folder))
    """
    project.write(code, trials=2, scheduler="none", mlflow=False).search()
    status = project.status()
    expected = [{"loss": 1 / done, "start": start} for done, start in [(1, 0), (2, 0), (3, 2), (4, 2)]]
    assert histories(status) == {0: expected, 1: expected}
    assert [(trial["status"], trial["attempts"]) for trial in status["trials"]] == [("completed", 2)] * 2
    assert Path(status["best"]["checkpoint"], "done").read_text() == "4"


@pytest.mark.ray
@pytest.mark.usefixtures("mlflow_store")
def test_a_target_and_then_a_time_budget_end_the_search_and_interrupt_its_trials(project):
    code = """
        import time
        from pathlib import Path

        def train(config, trial):
            try:
                for epoch in trial.epochs():
                    time.sleep(0.05)
                    trial.report(loss=0.01 if trial.id == 1 and Path("PROJECT/reported-0").exists() else 1.0)
                    Path(f"PROJECT/reported-{trial.id}").touch()
            finally:
                Path(f"PROJECT/finally-{trial.id}").touch()
    """
    settings = {"scheduler": "none", "concurrency": 2, "resources": {"cpu": 0.5}, "mlflow": False}
    output = project.write(code, epochs=100_000, trials=50, target=0.05, **settings).search().stdout
    status = project.status()
    assert (status["state"], status["reason"]) == ("finished", "target")
    assert (status["best"]["id"], status["best"]["score"]) == (1, 0.01)
    assert [trial["status"] for trial in status["trials"]] == ["interrupted"] * 2
    assert sorted(path.name for path in project.root.glob("finally-*")) == ["finally-0", "finally-1"]
    assert "reached the target of 0.05" in output

    budget = round(status["seconds"]) + 8
    project.search("--set", "target=0", "--set", f"time_budget={budget}", "--set", "mlflow=true")
    status = project.status()
    assert (status["state"], status["reason"]) == ("finished", "time_budget")
    assert status["seconds"] >= budget
    assert {trial["status"] for trial in status["trials"]} == {"interrupted"}
    assert status["best"]["id"] == 1
    project.assert_mlflow_matches(status)


def test_an_import_error_is_refused_with_its_line_and_leaves_no_folder(project):
    project.write("import os\nimport no_such_package\n\ndef train(config, trial): pass\n")
    line = (project.root / "exp.yaml").read_text().splitlines().index(' "trainable": "train.py:train",') + 1
    errors = project.search(expect=2).stderr
    assert f"exp.yaml:{line}: trainable: " in errors
    assert "train.py:2" in errors
    assert "No module named 'no_such_package'" in errors
    assert "fix: install that package" in errors
    assert not (project.root / "runs").exists()


@pytest.mark.parametrize(
    "arguments", [["-c", "import tunekit"], ["-m", "tunekit", "--help"], ["-m", "tunekit", "search", "--help"]]
)
def test_importing_and_asking_for_help_load_no_heavy_library(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "tunekit" in imported
    assert imported & HEAVY == set()


def test_the_network_guard_records_and_blocks(tmp_path):
    guard = NetworkGuard(tmp_path / "guard")
    # Only the audit event is raised: no socket is involved.
    command = [sys.executable, "-c", "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"]
    done = subprocess.run(command, env=guard.environment(), capture_output=True, text=True, timeout=60)
    assert "PermissionError: 192.0.2.1 is beyond loopback" in done.stderr
    assert len(guard.attempts()) == 1


@pytest.mark.ray
def test_a_search_keeps_to_loopback_its_own_folder_and_its_own_words(project, tmp_path_factory):
    code = """
        import time
        from pathlib import Path

        def train(config, trial):
            done = []
            for epoch in trial.epochs(done=done):
                done.append(epoch)
                while epoch == 2 and not Path("PROJECT/go").exists():
                    trial.heartbeat()
                    time.sleep(0.05)
                trial.report(loss=config["x"] / epoch)
    """
    home, guard = tmp_path_factory.mktemp("bare-home"), NetworkGuard(project.root / "guard")
    environment = guard.environment(HOME=str(home))
    # tunekit must switch these off by itself.
    del environment["RAY_USAGE_STATS_ENABLED"], environment["MLFLOW_DISABLE_TELEMETRY"]
    environment = {name: value for name, value in environment.items() if not name.startswith(("XDG_", "PYTEST_", "CI"))}
    search = project.write(code, trials=2, scheduler="none").start(env=environment)
    project.wait_for(lambda record: any(trial.epochs for trial in record.trials.values()))
    listeners = [
        (name_of(process), ipaddress.ip_address(connection.laddr.ip))
        for process in psutil.Process(search.pid).children(recursive=True)
        for connection in listening_sockets(process)
    ]
    outermost = {path: outermost_folder(path) for path in private_paths(psutil.Process(search.pid))}
    modes = {str(path): stat.filemode(folder.stat().st_mode) for path, folder in outermost.items()}
    (project.root / "go").touch()
    assert search.wait(120) == 0, project.output()

    assert {"raylet", "server", "socket"} <= {path.name for path in outermost}
    assert {path: mode for path, mode in modes.items() if mode != "drwx------"} == {}
    assert {"gcs_server", "raylet"} <= {name for name, _ in listeners}
    assert [(name, ip) for name, ip in listeners if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback] == []
    for part in (
        "tunekit.ray_backend.driver",
        "tunekit.tracking.worker",
        "runtime_env/agent/main.py",
    ):
        assert part in guard.guarded_commands()
    assert "dashboard/agent.py" not in guard.guarded_commands()
    assert guard.attempts() == []
    assert list(home.rglob("*")) == []
    own_words = ("search exp ", "trial ", "still running: ", "Waiting for MLflow", "  ")
    assert [line for line in project.output().splitlines() if line and not line.startswith(own_words)] == []


def private_paths(command):
    """The sockets on which the search's processes listen."""
    for process in command.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            yield from (Path(each.laddr) for each in process.net_connections("unix") if each.laddr.startswith("/"))


def outermost_folder(path):
    """The one directly in the machine's shared temporary folder."""
    return next(folder for folder in path.parents if folder.parent in (Path("/tmp"), Path(tempfile.gettempdir())))


def listening_sockets(process):
    try:
        return [connection for connection in process.net_connections() if connection.laddr and not connection.raddr]
    except psutil.NoSuchProcess:
        return []


def test_a_grid_without_a_budget_knows_how_far_it_has_come(project):
    project.write("def train(config): pass", trials=None, space={"a": {"grid": [1, 2, 3]}, "b": {"grid": [1, 2]}})

    record = SearchRecord(experiment=build.describe(read_experiment(project.root / "exp.yaml")))

    assert progress_line(record).startswith("0/6 trials")
