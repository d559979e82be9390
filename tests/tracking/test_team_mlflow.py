"""A real MLflow server behind a gateway that limits its clients, and models that trials log."""

import http.client
import http.server
import itertools
import math
import re
import shutil
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.browser import chromium, wait_for_text
from support.outages import mlflow_server
from support.project import shared_project
from tunekit.store.folder import SearchFolder
from tunekit.system.clock import wait_until
from tunekit.tracking.target import Target


def gateway(upstream, seen):
    """Answers every seventh request with 429, and a body of over a megabyte with 413."""
    numbers = itertools.count(1)

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            status, answer = (413, b"too large") if len(body) > 1e6 else (429, b"{}")
            if status == 429 and next(numbers) % 7:
                with closing(http.client.HTTPConnection("127.0.0.1", upstream, timeout=60)) as connection:
                    connection.request(self.command, self.path, body, {"Content-Type": "application/json"})
                    response = connection.getresponse()
                    status, answer = response.status, response.read()
            seen.append((time.monotonic(), status, self.path))
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = forward

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


@pytest.fixture(scope="module")
def served(tmp_path_factory, empty_database, warm_server):
    """A search with a conditional space that has logged through the gateway, and its server's own address."""
    folder, seen = tmp_path_factory.mktemp("server"), []
    with (
        mlflow_server(folder, shutil.copy(empty_database, folder)) as port,
        shared_project(tmp_path_factory.mktemp("team")) as project,
    ):
        server = gateway(port, seen)
        try:
            uri = f"http://127.0.0.1:{server.server_port}"
            space = {"kind": {"grid": ["a", "b", "c"]}, "x": {"uniform": [0, 1]}}
            space["y"] = {"uniform": [0, 1], "when": {"kind": "a"}}
            project.write("def train(config): return config['x']", space=space, epochs=1, mlflow={"uri": uri})
            output, links = project.search().stdout, project.run("ui", "exp.yaml").stdout
        finally:
            server.shutdown()
            server.server_close()
        yield project, output, seen, re.findall(r"http://\S+", links.replace(uri, f"http://127.0.0.1:{port}"))


@pytest.mark.ray
@pytest.mark.timeout(400)
@pytest.mark.xdist_group("team_mlflow")
def test_the_leaderboard_of_a_server_charts_every_trial_and_a_trial_leads_back_to_it(served):
    project, _, _, (leaderboard, plain) = served
    with chromium() as browser:
        browser.get(leaderboard)
        wait_for_text(browser, "3 matching runs", "tunekit.role", "winner")
        browser.find_element("css selector", "input[value=CHART]").find_element("xpath", "./ancestor::label").click()
        assert wait_until(lambda: browser.find_elements("css selector", ".parcoords .dimension"), 60)
        axes = [each.text for each in browser.find_elements("css selector", ".parcoords .dimension .label")]
        assert axes == ["kind", "x", "best_loss"]

        browser.get("about:blank")
        browser.get(plain)
        wait_for_text(browser, "3 matching runs", "trial 0", "trial 1", "trial 2")  # The rows come after the count.
        browser.find_element("partial link text", f"trial {project.status()['best']['id']}").click()
        wait_for_text(browser, "The leaderboard")
        assert browser.find_element("link text", "The leaderboard").get_attribute("href") == leaderboard


@pytest.mark.ray
@pytest.mark.timeout(400)
@pytest.mark.xdist_group("team_mlflow")
def test_limits_of_a_gateway_are_honoured_and_block_nothing(served):
    project, output, seen, _ = served

    assert project.status()["mlflow"]["complete"]
    assert "refused report.html" in output
    assert "does not take data" not in output
    # MLflow never repeats its questions about the server's version and features.
    writes = [(at, status) for at, status, path in seen if "/api/2.0/" in path]
    pauses = [later - earlier for (earlier, status), (later, _) in itertools.pairwise(writes) if status == 429]
    assert min(pauses) >= 1


LUCKY = """
    import random

    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            luck = random.Random(trial.seed).random() if trial.seed > 99 else 0
            trial.report(loss=config["lr"] * 1e4 + luck + 1 / epoch, size=config["lr"])
"""


@pytest.mark.ray
@pytest.mark.timeout(400)
@pytest.mark.xdist_group("team_mlflow")
def test_a_search_that_is_synced_later_shows_every_score_and_what_explains_its_order(served, project):
    from mlflow import MlflowClient

    server = served[3][0].partition("/#")[0]
    client = MlflowClient(server)
    rates = [2.39173024e-05, 2.4e-05, 2.5e-05, 2.6e-05, 9e-05]
    keys = {"constraints": {"size": {"max": 5e-05}}, "score": "last", "scheduler": "asha", "concurrency": 1}
    project.write(LUCKY, space={"lr": {"grid": rates}}, trials=None, epochs=2, name="later", mlflow=False, **keys)
    project.folder = SearchFolder(project.root / "runs" / "later")
    project.search()
    project.run("sync", "exp.yaml", "--uri", server)
    experiments = [client.get_experiment_by_name("later").experiment_id]
    [loser] = client.search_runs(experiments, "tags.`tunekit.trial` = '0'")
    client.set_tag(loser.info.run_id, "mlflow.note.content", "my own words")
    project.search("--set", "epochs=3")
    project.run("confirm", "exp.yaml", "--top", "1", "--seeds", "2")
    leaderboard = re.search(r"http://\S+ShareKey\S+", project.run("ui", "exp.yaml").stdout)[0]

    status = project.status()
    runs = {run.data.tags.get("tunekit.trial"): run.data for run in client.search_runs(experiments)}
    parent, winner = runs.pop(None), runs[str(status["best"]["id"])]
    assert {"pruned", "completed"} == {run.tags["tunekit.status"] for run in runs.values()}
    assert all(math.isfinite(run.metrics["best_loss"]) for run in runs.values())
    assert (runs["0"].params["lr"], runs["0"].tags["mlflow.note.content"]) == ("0.0000239173024", "my own words")
    assert (parent.tags["epochs"], "epochs" in parent.params) == ("3", False)
    assert all(Path(parent.tags[f"best.{name}"]).is_dir() for name in ("dir", "workdir", "checkpoint"))
    mean = status["confirmed"][0]["mean"]
    assert winner.metrics["best_loss"] == parent.metrics["best_loss"] == mean
    assert f"loss {mean:.4g} as the mean over 2 fresh seeds" in project.run("status", "exp.yaml").stdout

    with chromium() as browser:
        browser.set_window_size(1280, 900)
        browser.get(leaderboard)
        wait_for_text(browser, "matching runs", "winner")
        for column in "tags.`tunekit.role`", "metrics.`best_loss`", "metrics.`size`":
            heading = browser.find_element("css selector", f".ag-header-cell[col-id='{column}']")
            assert heading.location["x"] + heading.size["width"] < 920  # The assistant's panel begins there.
        browser.find_element("partial link text", f"trial {status['best']['id']}").click()
        wait_for_text(browser, "This is the winner")
        browser.get(browser.find_element("link text", "Its checkpoint").get_attribute("href"))
        wait_for_text(browser, "done.json")


@pytest.mark.ray
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("mlflow_store")
def test_a_model_loads_by_the_uri_that_mlflow_returned_and_from_the_registry(project):
    code = """
        import mlflow

        class Model(mlflow.pyfunc.PythonModel):
            def predict(self, model_input):
                return 42

        def train(config, trial):
            options = {"pip_requirements": [], "registered_model_name": "net"}
            info = mlflow.pyfunc.log_model(name="model", python_model=Model(), **options)
            (trial.dir / "uri").write_text(info.model_uri)
            return 1
    """
    project.write(code, trials=1, epochs=1, mlflow=None).search()

    loaded = project.python(f"""
        import mlflow
        mlflow.set_tracking_uri("sqlite:///runs/mlflow.db")
        run = mlflow.MlflowClient().get_model_version("net", 1).run_id
        for uri in "{(project.folder.files(0) / "uri").read_text()}", "models:/net/1", f"runs:/{{run}}/model":
            print(mlflow.pyfunc.load_model(uri).predict(0))
    """)
    assert loaded.stdout.split() == ["42"] * 3
    assert [path.parent.name for path in project.root.rglob("mlflow.db")] == ["runs"]


def test_databricks_gets_a_workspace_path_as_the_experiments_name(tmp_path):
    described = {"name": "digits", "mlflow": {"uri": "databricks://team", "experiment": None}}

    assert Target.of(described, SearchFolder(tmp_path)).experiment == "/Shared/digits"
