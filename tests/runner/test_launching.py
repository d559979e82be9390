"""When workers are launched, launched again, dismissed and given up. Shell commands stand in for Slurm and Ray."""

import shlex

import pytest

from tunekit.experiment.settings import Ray
from tunekit.runner.launching import launch, launched_worker
from tunekit.runner.launching.launched_worker import LaunchedWorker
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Demand, Live, Machine
from tunekit.system.clock import wait_until

WAITS_IN_A_QUEUE = "sh -c 'exec sleep 60'"
# Among the worker's words, the fifth is the search folder and the seventh is the name of the launch.
STAYS_WHILE_PERMITTED = """sh -c 'while [ -e "$5/.workers/$7.permit" ]; do sleep 0.02; done; echo left'"""
NEEDED = Live(demand=Demand(lacks_machines=True))


@pytest.fixture
def folder(tmp_path):
    folder = SearchFolder(tmp_path / "a search")
    folder.workers.mkdir(parents=True)
    folder.launches.mkdir()
    return folder


@pytest.fixture
def make(folder, monkeypatch):
    monkeypatch.setattr(launched_worker, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(launched_worker, "PAUSES", (0.0, 0.0))
    made = []

    def make(command):
        made.append(LaunchedWorker(len(made), command, folder, folder.path))
        return made[-1]

    yield make
    for worker in made:
        worker.dismiss()
    assert wait_until(lambda: not any(worker.is_running for worker in made), 10)


def reaches(worker, state, live, seconds=10):
    return wait_until(lambda: worker.tend(live) or worker.status.state == state, seconds)


def joined(folder, trials, **demand):
    [permit] = folder.workers.iterdir()
    return Live(machines=[Machine("node", "", 1, 0, trials, permit.stem)], demand=Demand(**demand))


def test_a_worker_waits_in_its_queue_only_while_it_is_needed(make):
    worker = make(WAITS_IN_A_QUEUE)
    assert not reaches(worker, "waiting", Live(), 0.1)
    assert reaches(worker, "waiting", NEEDED)
    assert not reaches(worker, "leaving", NEEDED, 0.4)
    assert reaches(worker, "not needed", Live())
    assert not (worker.is_running or worker.failure)


def test_an_idle_worker_leaves_by_itself_and_returns_when_there_is_work(make, folder):
    worker = make(STAYS_WHILE_PERMITTED)
    assert reaches(worker, "waiting", NEEDED)
    assert not reaches(worker, "leaving", joined(folder, [0]), 0.4)
    assert not reaches(worker, "leaving", joined(folder, [], is_starting_a_trial=True), 0.4)
    assert reaches(worker, "not needed", joined(folder, []))
    assert (folder.launches / "0.log").read_text() == "left\n"
    assert reaches(worker, "waiting", NEEDED)


def test_a_worker_that_ends_after_a_trial_is_never_given_up(make, folder):
    worker = make(STAYS_WHILE_PERMITTED)
    for _ in range(6):
        assert reaches(worker, "waiting", NEEDED)
        assert reaches(worker, "joined", joined(folder, [0]))
        next(folder.workers.iterdir()).unlink()
    assert (worker.status.launches, worker.failure) == (6, "")


@pytest.mark.parametrize(
    ("command", "shown"),
    [("sh -c 'echo no such partition; exit 3'", "    no such partition"), ("no-such-srun", "could not be started")],
)
def test_a_launch_that_keeps_failing_is_given_up_with_its_output(make, command, shown):
    worker = make(command)
    assert reaches(worker, "given up", NEEDED)
    worker.tend(NEEDED)
    assert (worker.status.launches, worker.failure.count(shown)) == (3, 1)


def test_a_worker_that_can_hold_no_trial_is_given_up(make, folder):
    worker = make(WAITS_IN_A_QUEUE)

    def is_given_up():
        names = [permit.stem for permit in folder.workers.iterdir()]
        worker.tend(Live(demand=Demand(lacks_machines=True, too_small=names)))
        return worker.failure

    assert wait_until(is_given_up, 10)
    assert "too few CPUs or GPUs" in worker.failure


def test_a_launch_that_ignores_sigterm_is_killed(make, folder, monkeypatch):
    monkeypatch.setattr(launch, "SECONDS_AFTER_SIGTERM", 0.1)
    worker = make("""sh -c 'trap "" TERM; touch ready; sleep 60'""")
    assert reaches(worker, "waiting", NEEDED)
    assert wait_until((folder.path / "ready").exists, 10)
    assert reaches(worker, "not needed", Live())


def test_the_folder_arrives_as_one_word_also_through_the_shell_of_ssh(folder):
    assert str(folder.path) in launch.command_line("srun --gpus=1", folder, "a")
    assert str(folder.path) in shlex.split(" ".join(launch.command_line("ssh host", folder, "a")))


@pytest.mark.parametrize(
    ("workers", "commands"),
    [
        (True, []),
        ({"local": False}, []),
        ({"launch": "srun", "count": 2}, ["srun"] * 2),
        ({"launch": ["a", "b"]}, ["a", "b"]),
    ],
)
def test_each_form_of_the_setting_gives_its_commands(workers, commands):
    settings = Ray(workers=workers)
    assert settings.workers
    assert settings.launch_commands == commands
