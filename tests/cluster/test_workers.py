"""`tunekit worker`, on hosts in network namespaces."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.hosts import NETWORK, can_make_hosts, kill, private_network
from support.network_guard import NetworkGuard
from support.project import TUNEKIT
from tunekit.basics.errors import InputError
from tunekit.runner.invitation_watch import InvitationWatch
from tunekit.store.invitation import Invitation, inviting, read_invitation
from tunekit.system import machine

CODE = """
    import os, socket, time
    from pathlib import Path

    if socket.gethostname() == "host9":
        import a_package_that_host9_lacks

    def train(config, trial):
        state = {"sum": 0}
        for epoch in trial.epochs(state=state):
            time.sleep(0.5 if not Path("PROJECT/hurry").exists() else 0)
            state["sum"] += int(Path("data/one").read_text())
            trial.report(loss=config["x"] / state["sum"], sum=state["sum"], host=int(socket.gethostname()[4:]))
"""
WITHOUT_THE_TOKEN = """
import os, sys, urllib.error, urllib.request
os.environ["RAY_AUTH_TOKEN"] = "a guess"
from ray._raylet import GcsClient
try:
    GcsClient(sys.argv[1]).internal_kv_keys(b"", None, timeout=10)
except Exception as error:
    print(type(error).__name__)
try:
    urllib.request.urlopen(f"http://{sys.argv[2]}/get_runtime_envs_info", b"", 10)
except urllib.error.HTTPError as error:
    print(error.code)
"""
KILLED_WHILE_INVITING = """
import os, pathlib, sys
from tunekit.store.folder import SearchFolder
from tunekit.store.invitation import Invitation, inviting
with inviting(SearchFolder(pathlib.Path(sys.argv[1])), Invitation(sys.argv[2], "secret"), None):
    os._exit(0)
"""
CPUS = machine.cpus() + 1  # So that no trial fits the search's own machine.


@pytest.mark.ray
@pytest.mark.timeout(600)
@pytest.mark.skipif(not can_make_hosts(), reason="needs root, for network namespaces")
def test_workers_come_and_go_and_no_report_is_lost(project, tmp_path_factory, leftovers):
    settings = {"resources": {"cpu": CPUS}, "ray": {"workers": True}, "checkpoints": {"every": 1}, "mlflow": False}
    project.write(CODE, epochs=400, trials=4, scheduler="none", **settings)
    (project.root / "data").mkdir()
    (project.root / "data" / "one").write_text("1")
    (project.root / ".gitignore").write_text("data")
    guard = NetworkGuard(tmp_path_factory.mktemp("guard") / "site", NETWORK)

    def runs_on(*names):
        return lambda _: sorted(each["name"] for each in project.status()["machines"] if each["trials"]) == [*names]

    # A host that is killed leaves its scratch folders.
    with tempfile.TemporaryDirectory(prefix="w") as scratch, private_network() as hosts:

        def start(host, *words):
            with (project.root / ("output.txt" if host == 1 else f"{host}.txt")).open("a") as output:
                options = {"stdout": output, "stderr": output, "env": guard.environment(TMPDIR=scratch)}
                return hosts.start(host, TUNEKIT, *words, cwd=project.root, **options)

        def worker(host):
            return start(host, "worker", "exp.yaml", "--cpus", str(CPUS))

        early, search, unfit, *others = worker(2), start(1, "search", "exp.yaml"), worker(9), worker(3), worker(3)
        assert unfit.wait(200) == 2
        assert "a_package_that_host9_lacks" in (project.root / "9.txt").read_text()
        project.wait_for(runs_on("host2", "host3", "host3"))
        assert ask_without_the_token(project, hosts, search) == ["AuthenticationError", "401"]

        kill(others.pop(random.randrange(2)))
        project.wait_for(runs_on("host2", "host3"))
        [leaving] = (
            each["trials"][0] for each in project.status()["machines"] if each["name"] == "host3" and each["trials"]
        )
        project.wait_for(lambda record: record.trials[leaving].position)
        others[0].terminate()
        assert others[0].wait(60) == 128 + signal.SIGTERM
        trial = project.folder.read().trials[leaving]
        assert (trial.status, trial.restart_points[-1].position) == ("interrupted", trial.position)

        search.kill()
        search.wait()
        (project.root / "hurry").touch()
        assert start(1, "search", "exp.yaml").wait(300) == 0, project.output()
        assert early.wait(60) == 0
        leftovers.assert_none()

    record = project.folder.read()
    for trial in record.trials.values():
        assert (trial.status, trial.attempt_log.retries_used) == ("completed", 0)
        assert [report.metrics["sum"] for report in trial.history.values()] == list(range(1, 401))
    assert record.best.config["x"] == min(trial.config["x"] for trial in record.trials.values())
    assert guard.attempts() == []


def ask_without_the_token(project, hosts, search):
    address = json.loads((project.folder.workers / "ray.json").read_text())["address"]
    [agent] = (each for each in psutil.Process(search.pid).children(True) if "RuntimeEnv" in each.name())
    sockets = Path(f"/proc/{agent.pid}/net/tcp").read_text().splitlines()[1:]
    own = {os.readlink(file) for file in Path(f"/proc/{agent.pid}/fd").iterdir()}
    [port] = (int(row[1][-4:], 16) for row in map(str.split, sockets) if row[3] == "0A" and f"socket:[{row[9]}]" in own)
    command = [sys.executable, "-c", WITHOUT_THE_TOKEN, address, f"{NETWORK}1:{port}"]
    return hosts.start(5, *command, stdout=subprocess.PIPE, text=True).communicate(timeout=100)[0].split()


def test_the_token_is_for_the_owner_alone_and_only_while_the_search_runs(project):
    folder, invitation = project.folder, Invitation("10.0.0.1:1", "secret")
    with folder.held():
        with inviting(folder, invitation, None):
            assert read_invitation(folder) == invitation
            assert {path.stat().st_mode & 0o077 for path in (folder.workers, *folder.workers.iterdir())} == {0}
            folder.workers.chmod(0o770)
            with pytest.raises(InputError, match="this user's alone"):
                read_invitation(folder)
        assert read_invitation(folder) is None


def test_a_killed_searchs_invitation_is_void_while_its_resume_starts(project):
    folder = project.folder
    folder.path.mkdir(parents=True)
    with socket.socket() as dead_ray:
        dead_ray.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{dead_ray.getsockname()[1]}"
        subprocess.run([sys.executable, "-c", KILLED_WHILE_INVITING, folder.path, address], check=True, timeout=60)
        assert "secret" in (folder.workers / "ray.json").read_text()
        with folder.held():
            assert InvitationWatch(folder).find() is None


def test_a_worker_gives_up_on_a_search_that_never_starts(project):
    assert "raise --wait" in project.run("worker", "runs/exp", "--wait", "1s", expect=1).stderr
