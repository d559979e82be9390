"""Run a command in a fork of a process that has the libraries, on a backend of threads in place of Ray.

Ray's start is nearly all that a small search costs, so this is for tests whose subject is not Ray. The trials, their
fork server and MLflow's sync process are real.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "pytest",
    "tunekit.cli.search",
    "tunekit.driver.search",
    "tunekit.analysis.advice",
    "sklearn.ensemble",
]


def start_server():
    _FORKS.set_forkserver_preload(_PRELOADED)
    assert run(["--help"], Path(), 120).returncode == 0


def run(words, folder, timeout):
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("stdout", "stderr")]
        command = _FORKS.Process(target=_command, args=(words, folder, dict(os.environ), streams))
        command.start()
        command.join(timeout)
        if command.is_alive():
            command.kill()
            raise subprocess.TimeoutExpired(words, timeout)
        return subprocess.CompletedProcess(words, command.exitcode, *(stream.read_text() for stream in streams))


def _command(words, folder, environment, streams):
    from support.without_ray import Processes, Run
    from tunekit.attempts.launcher import ForkServer
    from tunekit.cli.main import main
    from tunekit.runner import search

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["tunekit", *words]
    with ExitStack() as cleanup:

        def acquire(plan, address):
            server = cleanup.enter_context(closing(ForkServer(plan.placement.preload, plan.placement.threads)))
            return Processes(server, defaultdict(list))

        search.SearchProcesses = SimpleNamespace(acquire=acquire)
        Run()
        main()
