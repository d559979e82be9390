"""One real search with awkward names, secrets and a hang, seen through every view."""

import csv
import json
import math
import os
import pty
import re
import signal
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyte
import pytest

import tunekit
from support.browser import chromium, text_of, wait_for_text
from support.project import TUNEKIT, shared_project
from tunekit.system.clock import wait_until
from tunekit.system.processes import is_alive

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("views")]

TOKEN, PASSWORD = "hf_abcdef123456", "hunter2hunter2"
HOSTILE = "<img src=x onerror=document.title='run'>[bold]**`"
CODE = """
    import os, random, time
    from pathlib import Path

    def train(config, trial):
        print("using", config["hf_token"], config["database"])
        state = {}
        for epoch in trial.epochs(state=state):
            while epoch == 2 and not Path("PROJECT/go").exists():
                trial.heartbeat()
                time.sleep(0.05)
            if config["kind"] == "=1+1" and epoch == 3:
                time.sleep(1000)
            if os.environ.get("DEBUG"):
                breakpoint()
            state["epoch"] = epoch
            noise = random.random() / 1000 + int(os.environ["OMP_NUM_THREADS"]) - 1
            trial.report({"loss": config["x"] + abs(epoch - 2) + noise, "a@1": 1, "a_at_1": 2})
        if config["kind"] == "logs":
            with trial.allow("2m"):
                log_by_hand()
        if config["kind"].startswith("<"):
            raise ValueError(f"{config['kind']} was refused for {config['hf_token']}")

    def log_by_hand():
        mlflow = __import__("mlflow")
        mlflow.set_tracking_uri("http://127.0.0.1:1")
        mlflow.set_experiment("the user's own")
        with mlflow.start_run(run_name="mine"):
            mlflow.log_metric("batch_loss", 0.5, step=7)
            mlflow.log_metrics({"loss": 99, "best_loss": 99})
            mlflow.log_params({"optimizer": "sgd", "x": "other", "api_key": "sk-123456789"})
            mlflow.set_tags({"team": "vision", "note": "with hf_abcdef123456"})
            mlflow.log_text("hello", "notes/greeting.txt")
"""
SPACE = {
    "x": {"uniform": [0, 1]},
    "kind": {"grid": ["plain", "logs", HOSTILE, "=1+1"]},
    "hf_token": TOKEN,
    "database": f"postgresql://me:{PASSWORD}@db/main",
    "prompt": "word " * 2000,
}


class Terminal:
    """A command on an 80-column pseudo-terminal, as the screen shows it."""

    def __init__(self, project, *arguments, **environment):
        self._screen = pyte.Screen(80, 60)
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (60, 80))
        self.raw = b""
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        env |= {"TERM": "xterm-256color", **environment}
        self.process = subprocess.Popen([TUNEKIT, *arguments], cwd=project.root, env=env, **streams)
        os.close(slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        stream = pyte.ByteStream(self._screen)
        with suppress(OSError):  # How a pseudo-terminal ends.
            while data := os.read(self._master, 65536):
                self.raw += data
                stream.feed(data)

    def wait_for(self, pattern):
        seen = []
        found = wait_until(lambda: seen.append("\n".join(self._screen.display)) or re.search(pattern, seen[-1]), 90)
        assert found, seen[-1]
        return seen[-1]

    def type(self, line):
        os.write(self._master, f"{line}\n".encode())

    def finish(self):
        status = self.process.wait(120)
        self._reader.join(10)
        os.close(self._master)
        return status


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    with shared_project(tmp_path_factory.mktemp("views")) as project:
        watchdog = {"hang": 3, "retries": 0}
        project.write(CODE, space=SPACE, trials=4, epochs=3, scheduler="none", watchdog=watchdog, name="exp")
        for command in (["init"], ["add", "train.py"], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-mt"]):
            subprocess.run(["git", *command], cwd=project.root, check=True, capture_output=True, timeout=60)
        project.live = Terminal(project, "search", "exp.yaml")
        project.live_screen = project.live.wait_for(r"\d +1/3 +[\d.]+ s ago")
        project.watcher = Terminal(project, "status", "exp.yaml", "--watch", NO_COLOR="1")
        project.watched_screen = project.watcher.wait_for(r"\d +1/3 +[\d.]+ s ago")
        # The watcher misses the search's end, as on a busy machine, and must still print what has happened.
        project.watcher.process.send_signal(signal.SIGSTOP)
        (project.root / "go").touch()
        try:
            status = project.live.finish()
        finally:
            project.watcher.process.send_signal(signal.SIGCONT)
        assert (status, project.watcher.finish()) == (0, 0), project.live.raw
    project.json = project.status()
    project.by_kind = {trial["config"]["kind"]: trial for trial in project.json["trials"]}
    return project


@pytest.fixture(scope="module")
def mlflow(search):
    client, runs = search.assert_mlflow_matches(search.json | {"trials": [cut(t) for t in search.json["trials"]]})
    return client, client.get_run(search.json["mlflow"]["parent_run_id"]), runs


def cut(trial):
    history = [row | {"metrics": {"loss": row["metrics"]["loss"]}} for row in trial["history"]]
    return trial | {"config": trial["config"] | {"prompt": SPACE["prompt"][:5994] + " [cut]"}, "history": history}


def artifacts(run):
    return Path(run.info.artifact_uri.removeprefix("file://"))


@pytest.fixture
def browser():
    """One that stayed open would start helpers of its own later, which another test would take for its leftovers."""
    with chromium() as browser:
        yield browser


def test_the_live_view_fits_80_columns_and_a_watcher_sees_the_same_without_colour(search):
    for screen in (search.live_screen, search.watched_screen):
        assert re.search(r"exp .* 0/4 trials", screen)
        assert re.search(r"trial +loss +epochs +status +config", screen)
    colours = rb"\x1b\[(\d+;)*(3[0-8]|9[0-7])[;m]"
    assert re.search(colours, search.live.raw)
    assert not re.search(colours, search.watcher.raw)
    for terminal in (search.live, search.watcher):
        assert HOSTILE.encode() in terminal.raw
        assert b"stuck at train.py:12 in train" in terminal.raw
        assert b"search exp finished" in terminal.raw


def test_the_parent_run_has_the_answer_and_where_it_came_from(search, mlflow):
    _, parent, _ = mlflow
    best, tags = search.json["best"], parent.data.tags
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=search.root, text=True, timeout=60).strip()

    assert parent.data.metrics == {"best_loss": best["score"]}
    assert (tags["best.trial"], tags["best.config.x"]) == (str(best["id"]), str(best["config"]["x"]))
    assert (tags["trials.completed"], tags["trials.failed"]) == ("2", "2")
    assert (tags["mlflow.source.git.commit"], tags["version.tunekit"]) == (commit, tunekit.__version__)
    assert '"trainable": "train.py:train"' in (artifacts(parent) / "experiment.yaml").read_text()
    assert "Leaderboard" in (artifacts(parent) / "report.html").read_text()
    saved = artifacts(parent) / f"checkpoint-trial-{best['id']}-epoch-2" / "state.json"
    assert json.loads(saved.read_text()) == {"epoch": 2}


def test_a_trials_run_has_its_best_score_usage_log_and_a_note(search, mlflow):
    trial = search.by_kind["=1+1"]
    run = mlflow[2][trial["id"]]

    plain = search.by_kind["plain"]
    assert mlflow[2][plain["id"]].data.metrics["best_loss"] == plain["score"]
    assert math.isnan(run.data.metrics.get("best_loss", math.nan))  # It has failed, and must not sort first.
    assert run.data.metrics["system/memory_usage_megabytes"] > 0
    assert tunekit.load(search.folder.path).trial(trial["id"]).mlflow_run_id == run.info.run_id
    assert run.data.tags.get("tunekit.restarts") == ("1: hung" if trial["attempts"] > 1 else None)
    assert {run.data.metrics["a_at_1"], run.data.metrics["a_at_1_2"]} == {1, 2}
    assert re.match(r"(?s)\*\*Failed: hung.*stuck at train.py:12", run.data.tags["mlflow.note.content"])
    assert (artifacts(run) / "output.log").read_text().startswith("using ***")
    assert json.loads((artifacts(run) / "long-params.json").read_text()) == {"prompt": SPACE["prompt"]}


def test_the_codes_own_mlflow_calls_land_in_its_trials_run(search, mlflow):
    client, _, runs = mlflow
    trial = search.by_kind["logs"]
    run = runs[trial["id"]]

    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "batch_loss")] == [(7, 0.5)]
    assert [run.data.metrics[name] for name in ("logged/loss", "logged/best_loss")] == [99, 99]
    assert (run.data.metrics["best_loss"], run.data.tags["note"]) == (trial["score"], "with ***")
    assert [run.data.params[name] for name in ("optimizer", "logged/x", "api_key")] == ["sgd", "other", "***"]
    assert (run.data.tags["team"], run.info.run_name) == ("vision", f"trial {trial['id']}")
    assert (artifacts(run) / "notes" / "greeting.txt").read_text() == "hello"


def test_no_view_shows_a_secret_but_the_result_has_it(search):
    search.run("report", "exp.yaml", "--csv", "--output", "shared/report.html")
    runs = search.root / "runs"
    files = [runs / "mlflow.db", *runs.glob("mlflow-artifacts/**/*"), *search.root.glob("shared/*")]
    commands = [["status"], ["status", "--json"], ["explain"]]
    shown = [search.run(command[0], "exp.yaml", *command[1:]).stdout for command in commands]
    shown.append(search.run("explain", "exp.yaml", search.by_kind[HOSTILE]["id"]).stdout)
    result = tunekit.load(search.folder.path)
    shown += [repr(result.best), result._repr_html_()]

    assert "was refused for ***" in shown[2]
    for data in [search.live.raw, *map(str.encode, shown), *(file.read_bytes() for file in files if file.is_file())]:
        assert TOKEN.encode() not in data
        assert PASSWORD.encode() not in data
    assert result.best.config["hf_token"] == TOKEN


def test_tables_export_with_formulas_as_text(search, tmp_path):
    import pandas as pd

    result = tunekit.load(search.folder.path)
    trials, _, _ = result.export(tmp_path, "csv")
    with trials.open() as file:
        assert [row["config.kind"] for row in csv.DictReader(file)] == ["plain", "logs", HOSTILE, "'=1+1"]
    trials, history, _ = result.export(tmp_path, "parquet")
    assert list(pd.read_parquet(trials)["config.kind"]) == SPACE["kind"]["grid"]
    pd.testing.assert_frame_equal(pd.read_parquet(history), result.history)


def test_the_report_draws_offline_and_runs_none_of_the_users_text(search, browser):
    report = search.root / search.run("report", "exp.yaml").stdout.strip()
    browser.get(report.as_uri())
    count = "return [...document.querySelectorAll('.plot')].map(plot => plot.querySelector('svg') !== null)"
    assert wait_until(lambda: browser.execute_script(count) == [True] * 5, 60)

    assert f"{search.json['best']['score']:.4g}" in text_of(browser)[:200]
    assert f"ValueError: {HOSTILE} was refused" in text_of(browser)
    assert browser.title == "exp · tunekit"
    assert (
        browser.execute_script("return document.images.length + performance.getEntriesByType('resource').length") == 0
    )
    assert [line for line in browser.get_log("browser") if line["level"] == "SEVERE"] == []


def test_the_report_fits_a_phone(search, browser):
    report = search.root / search.run("report", "exp.yaml").stdout.strip()
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    try:
        browser.get(report.as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
        assert min(cell.size["width"] for cell in browser.find_elements("css selector", ".answer th")) > 200
        ends = "return [...document.querySelectorAll('.plot .main-svg')].map(svg => svg.getBoundingClientRect().right)"
        assert wait_until(lambda: len(browser.find_elements("css selector", ".js-plotly-plot")) == 5, 60)
        assert max(browser.execute_script(ends)) <= 390

        top = browser.execute_script("document.querySelector('.plot').scrollIntoView(); return scrollY")
        swipe = [("touchStart", 250), *(("touchMove", y) for y in range(240, 90, -10)), ("touchEnd", None)]
        for kind, y in swipe:
            touch = {"type": kind, "touchPoints": [{"x": 200, "y": y}] if y else []}
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
        assert wait_until(lambda: browser.execute_script("return scrollY") > top + 50, 30)
    finally:
        browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@contextmanager
def ui(search):
    output = search.root / "ui.txt"
    with output.open("w") as file:
        server = subprocess.Popen([TUNEKIT, "ui", "exp.yaml"], cwd=search.root, stdout=file, stderr=file)
    try:
        assert wait_until(lambda: "Ctrl-C" in output.read_text() or server.poll(), 150)
        yield re.findall(r"http://127\.0\.0\.1:\S+", output.read_text())
    finally:
        children = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 128 + signal.SIGINT, output.read_text()
        assert [child for child in children if is_alive(child)] == []


@pytest.mark.timeout(400)
def test_the_ui_opens_on_the_leaderboard(search, mlflow, browser):
    def rows():
        cells = browser.find_elements("css selector", ".ag-pinned-left-cols-container .ag-row")
        return [re.search(r"trial (\d+)", cell.text)[1] for cell in sorted(cells, key=lambda cell: cell.location["y"])]

    def by_the_breadcrumb():
        browser.find_element("partial link text", f"trial {ranked[0]}").click()
        wait_for_text(browser, "Model metrics", "The leaderboard")
        browser.find_elements("css selector", "[class*=breadcrumb] a")[-1].click()

    failures_last = sorted(search.json["trials"], key=lambda trial: (trial["status"] == "failed", trial["score"]))
    ranked = [str(trial["id"]) for trial in failures_last]
    place = f'MLflowLocalStorage-1.1-ExperimentPage-["{search.json["mlflow"]["experiment_id"]}"]-ReactComponentState'
    own_view = place, '{"selectedColumns": ["params.`x`"]}'
    browser.set_window_size(2400, 900)
    with ui(search) as (leaderboard, plain):
        browser.get(f"{leaderboard.partition('#')[0]}health")
        browser.execute_script("localStorage.setItem(...arguments)", *own_view)
        browser.get(leaderboard)
        wait_for_text(browser, "4 matching runs", "tunekit.status", "tunekit.cause", "hung", "=1+1")
        assert rows() == ranked
        browser.find_element("partial link text", f"trial {ranked[0]}").click()
        wait_for_text(browser, "Model metrics", "The leaderboard")
        assert browser.find_element("link text", "The leaderboard").get_attribute("href") == leaderboard
        for way_back in browser.back, browser.refresh, by_the_breadcrumb:
            way_back()
            wait_for_text(browser, "4 matching runs", "tunekit.status", "best_loss", "hung", "=1+1")
            assert rows() == ranked
        assert browser.execute_script("return localStorage.getItem(arguments[0])", place) == own_view[1]
        browser.find_element("css selector", "input[value=CHART]").find_element("xpath", "./ancestor::label").click()
        assert wait_until(lambda: browser.find_elements("css selector", ".parcoords .dimension"), 60), text_of(browser)

        browser.get(f"{leaderboard.partition('?')[0]}/{mlflow[2][search.by_kind[HOSTILE]['id']].info.run_id}")
        wait_for_text(browser, "Failed: exception.", f"ValueError: {HOSTILE} was refused")
        browser.get(plain)
        wait_for_text(browser, "4 matching runs", *(f"trial {number}" for number in ranked))
        assert rows() == ranked
        browser.get("about:blank")


@pytest.mark.parametrize("hook", ["", "ray.util.rpdb._driver_set_trace"], ids=["from a shell", "after ray.init"])
def test_rerun_repeats_a_trial_under_a_debugger_and_leaves_the_record_alone(search, leftovers, hook):
    def on_disk():
        return {path: path.stat().st_mtime_ns for path in (search.root / "runs").rglob("*") if path.is_file()}

    trial, before = search.by_kind["plain"], on_disk()
    output = search.run("rerun", "runs/exp", trial["id"]).stdout
    for row in trial["history"]:
        assert f"epoch {row['epoch']}: loss={row['metrics']['loss']:.4g} a@1=1 a_at_1=2\n" in output

    terminal = Terminal(search, "rerun", "exp.yaml", str(trial["id"]), DEBUG="1", PYTHONBREAKPOINT=hook)
    terminal.wait_for(r"\(Pdb\)")
    terminal.type("p os.environ.pop('DEBUG'), trial.seed")
    terminal.wait_for(rf"\('1', {trial['seed']}\)")
    terminal.type("continue")
    assert terminal.finish() == 0
    assert on_disk() == before
    assert "there is no trial 9" in search.run("rerun", "exp.yaml", 9, expect=2).stderr


def test_best_stands_for_the_best_trials_number(search):
    best = search.status()["best"]["id"]

    assert search.run("explain", "exp.yaml", "best").stdout == search.run("explain", "exp.yaml", best).stdout
    assert "give a trial's number, or `best`" in search.run("rerun", "exp.yaml", "worst", expect=2).stderr
