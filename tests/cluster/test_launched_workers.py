"""Whole searches that launch their own workers, on a host in a network namespace."""

import signal
import tempfile

import psutil
import pytest

from support.hosts import can_make_hosts, private_network
from support.project import TUNEKIT
from tunekit.model.events import TrialEnded
from tunekit.store.journal import JournalReader
from tunekit.system import processes
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.skipif(not can_make_hosts(), reason="needs root, for network namespaces")]

CODE = """
    import os, time
    from pathlib import Path

    def train(config, trial):
        token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
        has_token = any(token in text for text in [Path("/proc/self/environ").read_text(), *os.environ.values()])
        state = {"sum": 0}
        for epoch in trial.epochs(state=state):
            time.sleep(0.5)
            state["sum"] += 1
            trial.report(loss=1 / state["sum"], has_token=int(has_token), worker=int(os.environ["WORKER"]))
"""
FAILS_ON_A_BAD_WORKER = """
    import os

    def train(config, trial):
        if "BAD" in os.environ:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        trial.report(loss=1)
"""


@pytest.fixture
def start(project, monkeypatch):
    with tempfile.TemporaryDirectory(prefix="w") as scratch, private_network() as hosts:
        monkeypatch.setenv("TMPDIR", scratch)

        def start(launch, code=CODE, epochs=2000):
            workers = {"launch": launch, "local": False}
            project.write(code, epochs=epochs, trials=4, scheduler="none", mlflow=False, ray={"workers": workers})
            with (project.root / "output.txt").open("a") as output:
                return hosts.start(1, TUNEKIT, "search", "exp.yaml", cwd=project.root, stdout=output, stderr=output)

        yield start


@pytest.mark.timeout(300)
def test_a_worker_is_launched_again_and_all_end_with_a_killed_search(project, start, tmp_path_factory):
    pid_file = tmp_path_factory.mktemp("worker") / "pid"
    with_one_cpu = f"""env WORKER=7 SLURM_CPUS_ON_NODE=1 sh -c 'echo $$ > "$0"; exec "$@"' {pid_file}"""
    search = start([with_one_cpu, "sh -c 'exec sleep 600'"])
    project.wait_for(lambda record: record.trials and record.trials[0].position)
    metrics = project.folder.read().trials[0].history[1].metrics
    assert (metrics["has_token"], metrics["worker"]) == (0, 7)
    project.wait_for(lambda _: [launch["state"] for launch in project.status()["launches"]] == ["joined", "waiting"])
    assert sorted(machine["cpus"] for machine in project.status()["machines"]) == [0, 1]
    assert "waiting to start" in project.run("status", "exp.yaml").stdout

    worker = psutil.Process(int(pid_file.read_text()))
    # At a time limit, Slurm sends SIGTERM more than once.
    assert wait_until(lambda: processes.send([worker], signal.SIGTERM) or not processes.is_alive(worker), 120)
    events = JournalReader(project.folder.journal).read()
    assert [(event.trial, event.status) for event in events if isinstance(event, TrialEnded)] == [(0, "interrupted")]
    reports = sum(trial.position for trial in project.folder.read().trials.values())
    project.wait_for(lambda record: sum(trial.position for trial in record.trials.values()) > reports)

    everything = psutil.Process(search.pid).children(True)
    search.kill()
    assert wait_until(lambda: not any(map(processes.is_alive, everything)), 60)


@pytest.mark.timeout(300)
def test_a_search_ends_once_no_worker_can_be_launched(project, start):
    assert start("sh -c 'echo invalid $0; exit 1'").wait(200) == 1
    assert project.folder.read().reason == "launch_failed"
    assert "    invalid /" in project.output()


@pytest.mark.timeout(300)
def test_a_search_outlasts_its_only_worker_being_set_aside_and_leaving(project, start, tmp_path_factory):
    mark = tmp_path_factory.mktemp("worker") / "launched"
    bad_at_first = f"""env SLURM_CPUS_ON_NODE=1 sh -c 'mkdir "$0" && export BAD=1; exec "$@"' {mark}"""

    assert start(bad_at_first, FAILS_ON_A_BAD_WORKER, epochs=1).wait(200) == 0

    record = project.folder.read()
    assert [trial.status for trial in record.trials.values()] == ["completed"] * 4
    assert "set_aside" in [warning.kind for warning in record.warnings]
