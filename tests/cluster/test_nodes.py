"""Searches on a head and two workers. The tests share the cluster, and each leaves it with two workers."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest

import tunekit
from support.cluster import running_cluster
from support.gated import EPOCHS, assert_whole, is_recorded_up_to_the_gate
from support.project import Project
from tunekit.store.storage import checkpoints_in
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(300)]

# While the file `gate` exists, each attempt says where it is and waits in its fourth epoch.
CODE = """
    import json, os, socket, time
    from pathlib import Path

    from helper import OFFSET

    def train(config, trial):
        meeting, host, state = Path(config["meeting"]), socket.gethostname(), {"total": 0}
        with open(trial.dir / "hosts", "a") as file:
            file.write(f"{host}\\n")
        for epoch in trial.epochs(state=state):
            print(f"epoch {epoch} on {host}")
            if epoch == 4:
                facts = {"host": host, "pid": os.getpid(), "files": sorted(os.listdir())}
                facts["gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES")
                (meeting / f".{trial.id}").write_text(json.dumps(facts))
                (meeting / f".{trial.id}").rename(meeting / f"at-{trial.id}-{trial.attempt}")
                while (meeting / "gate").exists():
                    (trial.dir / "writer").write_text(str(trial.attempt))
                    trial.heartbeat()
                    time.sleep(0.05)
            state["total"] += epoch
            trial.report(loss=OFFSET + config["x"] + 1 / epoch, total=state["total"])
        (trial.dir / "writer").write_text(str(trial.attempt))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster"), "node-a", "node-b") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def no_trial_is_left(cluster):
    yield
    assert wait_until(lambda: not cluster.trial_processes(), 15), cluster.trial_processes()


class Search(Project):
    def __init__(self, cluster, root, offset=0, **settings):
        super().__init__(root)
        self.meeting = cluster.shared / f"meeting-{root.name}"
        for folder in root, self.meeting:
            folder.mkdir()
        (self.meeting / "gate").touch()
        (root / "helper.py").write_text(f"OFFSET = {offset}")
        space = {"x": {"uniform": [0, 1]}, "meeting": str(self.meeting)}
        defaults = {"epochs": EPOCHS, "scheduler": "none", "mlflow": False, "watchdog": {"retries": 0}}
        self.write(CODE, space=space, ray={"address": cluster.address}, **defaults | settings)

    def at_gate(self, trial, attempt=1):
        mark = self.meeting / f"at-{trial}-{attempt}"
        assert wait_until(mark.exists, 150), self.output()
        self.wait_for(lambda record: is_recorded_up_to_the_gate(record, trial))
        return json.loads(mark.read_text())

    def finish(self, command):
        (self.meeting / "gate").unlink()
        assert command.wait(120) == 0, self.output()


def test_nodes_that_share_no_storage_are_refused_before_training(cluster):
    search = Search(cluster, cluster.private / "unshared")

    without = search.search(expect=2).stderr
    unshared = search.search("--set", "storage=checkpoints", expect=2).stderr

    assert "on the node node-" in without
    assert "set `storage` to a folder or URI that all nodes share" in without
    assert "does not see what the driver wrote there" in unshared
    assert not search.folder.path.exists()
    assert list(search.meeting.glob("at-*")) == []


def test_a_library_that_a_node_lacks_is_named_before_training(cluster, monkeypatch):
    search = Search(cluster, cluster.private / "lacking", checkpoints=False)
    (library := cluster.private / "site-packages").mkdir()
    (search.root / "helper.py").rename(library / "helper.py")
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)

    error = search.search(expect=2).stderr

    assert "on the node node-" in error
    assert "train.py:4" in error
    assert "No module named 'helper'" in error


def test_with_s3_a_trial_moves_from_a_killed_node_to_a_new_one(cluster, s3):
    client, options = s3
    search = Search(cluster, cluster.private / "s3", storage=f"s3://bucket/my runs{options}", trials=2)
    for name in ".venv/pyvenv.cfg", "big.bin", "runs/old/search.lock":
        (search.root / name).parent.mkdir(parents=True, exist_ok=True)
        (search.root / name).touch()
    (search.root / ".gitignore").write_text("*.bin")
    command = search.start()
    first, second = search.at_gate(0), search.at_gate(1)
    assert first["host"] != second["host"]
    assert {first["host"], second["host"]} <= set(cluster.nodes)
    assert {"train.py", "helper.py"} <= set(first["files"])
    assert not {".venv", "big.bin", "runs"} & set(first["files"])
    assert wait_until(lambda: (search.folder.files(0) / "hosts").exists(), 60)

    cluster.remove(first["host"])
    cluster.add("node-c")
    assert search.at_gate(0, attempt=2)["host"] == "node-c"
    search.finish(command)

    status = assert_whole(search, trials=2)
    assert [incident["cause"] for trial in status["trials"] for incident in trial["incidents"]] == ["node_lost"]
    assert f"on {first['host']}" in status["trials"][0]["incidents"][0]["message"]
    log = search.folder.log(0).read_text()
    assert (log.count("epoch 3 on"), f"epoch 1 on {first['host']}" in log, "epoch 6 on node-c" in log) == (
        1,
        True,
        True,
    )
    assert (search.folder.files(0) / "hosts").read_text().split() == [first["host"], "node-c"]
    state = {}
    tunekit.load(search.folder.path).best.restore(state=state)
    assert state == {"total": 21}
    assert status["best"]["checkpoint"].startswith("s3://bucket/my runs/exp-")
    keys = [entry["Key"] for entry in client.list_objects_v2(Bucket="bucket")["Contents"] if entry["Size"]]
    assert sorted(Path(key).parent.name[:10] for key in keys) == ["epoch-0006"] * 6


def test_a_trial_that_comes_back_from_a_frozen_node_cannot_write_over_its_successor(cluster):
    search = Search(cluster, cluster.shared / "frozen", trials=1)
    command = search.start()
    before = search.at_gate(0)
    node = cluster.nodes[before["host"]]

    node.freeze()
    assert search.at_gate(0, attempt=2)["host"] != before["host"]
    search.finish(command)
    journal = search.folder.journal.read_bytes()
    (search.meeting / "gate").touch()
    # The trial first, so that Ray cannot end it before it writes.
    node.thaw(lambda process: process.pid == before["pid"])
    wait_until(lambda: (search.folder.files(0) / "writer").read_text() != "2", 2)
    node.thaw()

    assert wait_until(lambda: not cluster.trial_processes(), 30)
    assert (search.folder.files(0) / "writer").read_text() == "2"
    assert search.folder.journal.read_bytes() == journal
    status = assert_whole(search, trials=1)
    assert [incident["cause"] for incident in status["trials"][0]["incidents"]] == ["node_lost"]
    assert len(list(checkpoints_in(search.folder.path, 0).iterdir())) == 1
    cluster.remove(before["host"])
    cluster.add("node-d").wait_until_up()


def test_two_searches_get_their_own_code_and_gpus_and_one_stops_alone(cluster):
    storage = str(cluster.shared / "storage")
    whole = Search(cluster, cluster.private / "whole", 0, storage=storage, trials=1, resources={"cpu": 0.25, "gpu": 1})
    halves = Search(
        cluster, cluster.private / "halves", 100, storage=storage, trials=2, resources={"cpu": 0.25, "gpu": 0.5}
    )
    commands = whole.start(), halves.start()
    own, *shared = [(at["host"], at["gpus"]) for at in (whole.at_gate(0), halves.at_gate(0), halves.at_gate(1))]
    assert {gpus for _, gpus in (own, *shared)} <= {"0", "1"}
    assert own not in shared

    whole.run("stop", "exp.yaml")
    commands[0].wait(20)
    halves.finish(commands[1])

    assert all(100 < trial["score"] < 102 and not trial["incidents"] for trial in assert_whole(halves, 2)["trials"])
    assert whole.status()["state"] == "interrupted"
    whole.finish(whole.start())
    [trial] = assert_whole(whole, 1)["trials"]
    assert trial["score"] < 2
    assert Path(trial["checkpoint"]).is_relative_to(storage)
    assert [len(list(home.glob("trials/0/checkpoints/*"))) for home in Path(storage).iterdir()] == [1, 1]


FAILS_ON_ONE_NODE = """
    import os, socket, time

    def train(config, trial):
        meeting = config["meeting"]
        if socket.gethostname() == "BAD_NODE":
            open(f"{meeting}/failed-{trial.id}", "w").close()
            raise FileNotFoundError("No such file or directory: '/data/train'")
        # A trial that has moved here outlasts the next failure, or this node could run all the others.
        if trial.attempt > 1:
            open(f"{meeting}/moved-{trial.id}", "w").close()
        count = lambda word: sum(name.startswith(word) for name in os.listdir(meeting))
        with trial.allow("2m"):
            while count("failed") < min(count("moved") + 1, 3):
                time.sleep(0.1)
        trial.report(loss=config["x"])
"""


def test_a_node_that_fails_every_trial_is_set_aside_and_its_trials_complete_on_the_other(cluster):
    search = Search(cluster, cluster.private / "bad-node", checkpoints=False, epochs=1, trials=8)
    bad_node = min(cluster.nodes)  # Earlier tests replace nodes by others.
    (search.root / "train.py").write_text(textwrap.dedent(FAILS_ON_ONE_NODE).replace("BAD_NODE", bad_node))

    output = search.search().stdout

    assert f"{bad_node} is set aside" in output
    assert [trial["status"] for trial in search.status()["trials"]] == ["completed"] * 8


def test_a_node_that_joins_with_another_tunekit_ends_the_search_with_the_difference(cluster):
    search = Search(cluster, cluster.shared / "mixed", trials=1)
    other = cluster.shared / "other" / "tunekit"
    other.mkdir(parents=True)
    (other / "__init__.py").write_text(
        f"__path__ = {tunekit.__path__!r}\nfrom tunekit.system import version\nversion.VERSION = '0.0.1'"
    )
    command = search.start()
    search.at_gate(0)

    cluster.add("node-old", PYTHONPATH=os.fspath(other.parent))

    assert command.wait(120) == 1, search.output()
    cluster.remove("node-old")
    status = search.status()
    assert (status["reason"], status["trials"][0]["status"]) == ("unfit_node", "interrupted")
    assert "on the node node-old" in status["message"]
    assert "tunekit is 0.0.1 (" in status["message"]
    assert f"the driver's is {tunekit.__version__} (" in status["message"]


def test_trials_that_are_never_placed_fail_as_unschedulable_at_the_deadline(cluster, empty_database):
    uri = f"sqlite:///{shutil.copy(empty_database, cluster.private)}"
    search = Search(cluster, cluster.shared / "unplaced", mlflow={"uri": uri}, max_failed_trials=1, trials=1)

    output = search.search("--set", "resources.cpu=10000", "--set", "ray.wait=3s", expect=1).stdout

    status = search.status()
    assert (status["state"], status["reason"]) == ("aborted", "unschedulable")
    assert {(trial["status"], trial["cause"]) for trial in status["trials"]} == {("failed", "unschedulable")}
    assert "unschedulable" in output
    assert "ray.wait" in output
    assert "free or add some, or the search ends after 3 s" in output
    search.assert_mlflow_matches(status)

    search.finish(search.start("--retry-failed"))
    search.assert_mlflow_matches(assert_whole(search, trials=1))


FORMS = """
    import socket

    def ranked(config, trial):
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.tensor(1.0 + trial.rank))
        return {"loss": total, "is_on_a_worker": socket.gethostname().startswith("node-")}

    def nested(config):
        import ray

        total = ray.get(ray.remote(num_cpus=0)(lambda: 3).remote())
        return {"loss": total, "is_on_a_worker": socket.gethostname().startswith("node-")}

    if __name__ == "__main__":
        print(f"loss=3 is_on_a_worker={int(socket.gethostname().startswith('node-'))}")
"""


@pytest.mark.parametrize(
    "form",
    [
        {"trainable": "train.py:ranked", "ranks": 2, "resources": {"cpu": 0.5}},
        {"trainable": None, "command": "python train.py --x={config.x}"},
        {"trainable": "train.py:nested", "isolation": "ray"},
    ],
    ids=["ranks", "program", "nested"],
)
def test_every_way_to_start_an_attempt_works_on_other_nodes(cluster, form, request):
    (root := cluster.private / request.node.callspec.id).mkdir()
    settings = {"epochs": 1, "trials": 2, "checkpoints": False, "mlflow": False, "ray": {"address": cluster.address}}
    project = Project(root).write(FORMS, **settings | form)

    project.search()

    histories = [trial["history"][0]["metrics"] for trial in project.status()["trials"]]
    assert histories == [{"loss": 3, "is_on_a_worker": 1}] * 2
