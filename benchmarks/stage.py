"""A scratch folder in which a benchmark runs one experiment."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tunekit.store.folder import SearchFolder

TUNEKIT = [sys.executable, "-m", "tunekit"]


class Stage:
    def __init__(self, path, experiment):
        self.path = path
        self.folder = SearchFolder(path / "runs" / "exp")
        (path / "exp.json").write_text(json.dumps(experiment))
        # With this file in its home folder, a Ray that tunekit did not start makes no cloud metadata request.
        (path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MLFLOW_"))}
        self.environment = inherited | {
            "HOME": str(path),
            "FIRST_REPORTS": str(path / "first-reports"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(path),
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }

    def start(self, *command):
        with (self.path / "output").open("w") as output:
            return subprocess.Popen(command, cwd=self.path, env=self.environment, stdout=output, stderr=output)

    def wait(self, process):
        try:
            status = process.wait(3600)
        finally:
            process.kill()
        if status:
            sys.exit(f"{process.args} failed:\n{(self.path / 'output').read_text()[-3000:]}")

    def seconds(self, *command):
        start = time.monotonic()
        self.wait(self.start(*command))
        return time.monotonic() - start


@contextmanager
def staged(experiment):
    with tempfile.TemporaryDirectory(prefix="tb") as path:
        yield Stage(Path(path), experiment)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
