"""A user's project folder, driven through the installed command."""

import json
import math
import subprocess
import sys
import sysconfig
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

from support import warm
from support.leftovers import Leftovers
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView
from tunekit.system.clock import wait_until
from tunekit.views.status import status_json

TUNEKIT = str(Path(sysconfig.get_path("scripts"), "tunekit"))
RUN_STATUS = {"completed": "FINISHED", "pruned": "FINISHED", "finished": "FINISHED", "interrupted": "KILLED"}


class Project:
    def __init__(self, root, is_warm=False):
        """If it `is_warm`, `run` and `search` need no Ray (see `warm`). `start` and `python` still use it."""
        self.root, self.is_warm = root, is_warm
        self.folder = SearchFolder(root / "runs" / "exp")

    def write(self, code=None, **settings):
        """Writes `train.py`, and `exp.yaml` from small defaults. A setting of `None` is left out.

        `PROJECT/` in the code becomes the project's path, for the files through which a test and its trials talk.
        """
        if code is not None:
            (self.root / "train.py").write_text(textwrap.dedent(code).lstrip("\n").replace("PROJECT/", f"{self.root}/"))
        defaults = {"trainable": "train.py:train", "metric": "loss", "mode": "min", "epochs": 4, "trials": 3}
        written = defaults | {"space": {"x": {"uniform": [0, 1]}}} | settings
        (self.root / "exp.yaml").write_text(json.dumps({k: v for k, v in written.items() if v is not None}, indent=1))
        return self

    def run(self, *arguments, expect=0, timeout=170, **options):
        words = [*map(str, arguments)]
        if self.is_warm and not options:
            done = warm.run(words, self.root, timeout)
        else:
            done = subprocess.run(
                [TUNEKIT, *words], cwd=self.root, capture_output=True, text=True, timeout=timeout, **options
            )
        assert done.returncode == expect, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def search(self, *arguments, **options):
        return self.run("search", "exp.yaml", *arguments, **options)

    def python(self, code, timeout=170):
        """A user's script, run to its end."""
        (self.root / "script.py").write_text(textwrap.dedent(code).lstrip("\n"))
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=self.root, capture_output=True, text=True, timeout=timeout
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def start(self, *arguments, **options):
        """A search in the background. Unless told otherwise, its output goes where `output` reads it."""
        with (self.root / "output.txt").open("w") as output:
            streams = {"stdout": output, "stderr": subprocess.STDOUT}
            return subprocess.Popen([TUNEKIT, "search", "exp.yaml", *arguments], cwd=self.root, **streams | options)

    def output(self):
        return (self.root / "output.txt").read_text()

    def status(self):
        """As the command prints it, without the cost of its process."""
        return json.loads(json.dumps(status_json(SearchView.read(self.folder.path)), allow_nan=False))

    def printed_status(self):
        def refuse(word):
            raise AssertionError(f"{word} is not strict JSON")

        return json.loads(self.run("status", self.folder.path, "--json").stdout, parse_constant=refuse)

    def wait_for(self, condition, seconds=120):
        """Until `condition` holds for the journal's record of the search."""
        assert wait_until(lambda: condition(self.folder.read()) or time.sleep(0.1), seconds), self.output()

    def assert_mlflow_matches(self, status=None):
        """One run per trial, with the journal's statuses, causes, params, epochs and values, each once."""
        from mlflow import MlflowClient

        status = status or self.status()
        client = MlflowClient(status["mlflow"]["uri"])
        parent = client.get_run(status["mlflow"]["parent_run_id"])
        assert parent.info.status == RUN_STATUS.get(status["state"], "FAILED")
        query = f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'"
        runs = client.search_runs([status["mlflow"]["experiment_id"]], query)
        trials = status["trials"] + status["confirmation_runs"] + status["repeat_runs"]
        started = {trial["id"]: trial for trial in trials if trial["attempts"] or trial["cause"]}
        assert sorted(int(run.data.tags["tunekit.trial"]) for run in runs) == sorted(started)
        for run in runs:
            trial = started[int(run.data.tags["tunekit.trial"])]
            assert run.info.status == RUN_STATUS.get(trial["status"], "FAILED")
            assert run.data.tags["tunekit.status"] == trial["status"]
            assert run.data.tags.get("tunekit.cause") == trial["cause"]
            for name, value in trial["config"].items():
                read = float if isinstance(value, float) else str
                assert isinstance(value, dict | list) or read(run.data.params[name]) == read(value)
            for name in {name for entry in trial["history"] for name in entry["metrics"]}:
                logged = client.get_metric_history(run.info.run_id, name.replace("@", "_at_"))
                found = [(m.step, m.value if math.isfinite(m.value) and abs(m.value) < 1e308 else None) for m in logged]
                expected = [
                    (math.ceil(e["position"]), e["metrics"][name]) for e in trial["history"] if name in e["metrics"]
                ]
                assert sorted(found, key=lambda pair: pair[0]) == expected
        return client, {int(run.data.tags["tunekit.trial"]): run for run in runs}


@contextmanager
def shared_project(root):
    """Like the `project` fixture, for a search that several tests look at."""
    leftovers = Leftovers()
    try:
        yield Project(root)
    finally:
        leftovers.assert_none()
