"""When workers are launched, launched again, dismissed and given up. Shell commands stand in for Slurm and Ray."""

import shlex
from types import SimpleNamespace

import psutil
import pytest

from support.coordination import experiment_of
from tunekit.basics.errors import InputError
from tunekit.experiment.settings import Ray
from tunekit.runner.launching import launch, launched_worker
from tunekit.runner.launching.launched_worker import LaunchedWorker
from tunekit.runner.launching.launcher import Launcher
from tunekit.runner.launching.launcher_process import LauncherProcess
from tunekit.store.folder import SearchFolder
from tunekit.store.live import LIVE, Demand, Live, Machine
from tunekit.system import processes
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
    assert wait_until(lambda: not any(worker.is_running for worker in made), 60)


def reaches(worker, state, live, seconds=60):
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
    assert (worker.is_running, worker.failure) == (False, "")


def test_an_idle_worker_leaves_by_itself_and_returns_when_there_is_work(make, folder, monkeypatch):
    monkeypatch.setattr(launch, "SECONDS_TO_LEAVE", 60.0)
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
    [
        ("sh -c 'echo no such partition; exit 3'", "    no such partition"),
        ("no-such-srun", "could not be started"),
        ("true", "it must last as long as the worker"),
    ],
)
def test_a_launch_that_keeps_failing_is_given_up_with_its_output(make, command, shown):
    worker = make(command)
    assert reaches(worker, "given up", NEEDED)
    worker.tend(NEEDED)
    assert (worker.status.launches, worker.failure.count(shown)) == (3, 1)


def test_a_secret_in_the_command_reaches_the_worker_and_is_never_shown(make, folder):
    worker = make("env API_KEY=abcdef123 sh -c 'env | grep API_KEY; exit 1'")
    assert reaches(worker, "given up", NEEDED)
    assert "API_KEY=abcdef123" in (folder.launches / "0.log").read_text()
    assert "abcdef123" not in worker.failure + worker.status.command


def test_a_command_that_outlives_its_lost_worker_is_ended_and_run_again(make, folder, monkeypatch):
    monkeypatch.setattr(launched_worker, "_SECONDS_AFTER_ITS_NODE_IS_LOST", 0.0)
    worker = make(STAYS_WHILE_PERMITTED)
    assert reaches(worker, "waiting", NEEDED)
    assert reaches(worker, "joined", joined(folder, [0]))
    assert reaches(worker, "waiting", NEEDED)
    assert worker.status.launches == 2


@pytest.mark.parametrize(("has_a_fitting_machine", "reasons"), [(True, []), (False, ["launch_failed"])])
def test_failed_launches_end_a_search_only_if_it_has_no_other_machine(make, folder, has_a_fitting_machine, reasons):
    sent = []
    LIVE.write(folder.live, Live(demand=Demand(lacks_machines=True, has_a_fitting_machine=has_a_fitting_machine)))
    launcher = Launcher(folder, ["no-such-srun"] * 2, folder.path, SimpleNamespace(try_send=sent.append))
    for _ in range(3):
        launcher.tend()
    warning, *endings = sent
    assert "is given up after 3 launches" in warning
    assert [ending.reason for ending in endings] == reasons


def test_a_launcher_that_is_killed_takes_its_commands_along_and_ends_the_search(folder):
    launcher = LauncherProcess(folder, ["sh -c 'echo $PPID $$ > new; mv new pids; exec sleep 600'"], folder.path, print)
    try:
        LIVE.write(folder.live, NEEDED)
        assert wait_until((folder.path / "pids").exists, 60)
        its_process, command = (psutil.Process(int(pid)) for pid in (folder.path / "pids").read_text().split())
        its_process.kill()
        assert wait_until(lambda: not processes.is_alive(command), 60)
        endings = []
        assert wait_until(lambda: endings.append(launcher.poll()) or endings[-1], 60)
        assert "was killed by SIGKILL" in endings[-1].message
    finally:
        launcher.close()


def test_a_worker_that_can_hold_no_trial_is_given_up(make, folder):
    worker = make(WAITS_IN_A_QUEUE)

    def is_given_up():
        names = [permit.stem for permit in folder.workers.iterdir()]
        worker.tend(Live(demand=Demand(lacks_machines=True, too_small=names)))
        return worker.failure

    assert wait_until(is_given_up, 60)
    assert "too few CPUs or GPUs" in worker.failure


def test_a_launch_that_ignores_sigterm_is_killed(make, folder, monkeypatch):
    monkeypatch.setattr(launch, "SECONDS_AFTER_SIGTERM", 0.1)
    worker = make("""sh -c 'trap "" TERM; touch ready; sleep 60'""")
    assert reaches(worker, "waiting", NEEDED)
    assert wait_until((folder.path / "ready").exists, 60)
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


@pytest.mark.parametrize(
    ("workers", "fix"),
    [
        ("srun", "{launch: srun, count: 4}"),
        ({"count": 2}, "needs a `launch` command"),
        ({"launch": ["a", "b"], "count": 3}, "remove `count`"),
        ({"launch": []}, "write one like"),
        ({"launch": "ssh 'host"}, "close the quote"),
        ({"lanch": "srun"}, "launch"),
    ],
)
def test_a_mistake_in_the_setting_is_refused_once_and_with_its_fix(workers, fix):
    with pytest.raises(InputError) as refused:
        experiment_of(trials=1, ray={"workers": workers})
    [problem] = refused.value.problems
    assert fix in str(problem)


def test_a_worker_that_is_set_aside_finishes_its_trials_and_is_launched_only_once_more(make, folder, monkeypatch):
    monkeypatch.setattr(launched_worker, "_PAUSES_ONCE_IT_HAS_WORKED", (0.0,) * 4)
    worker = make(STAYS_WHILE_PERMITTED)
    for next_state in "retrying", "given up":
        assert reaches(worker, "waiting", NEEDED)
        [permit] = folder.workers.iterdir()
        demand = {"lacks_machines": True, "set_aside": [permit.stem]}
        assert not reaches(worker, "leaving", joined(folder, [0], **demand), 0.1)
        assert reaches(worker, next_state, joined(folder, [], **demand))
    assert "whose hardware was set aside" in worker.failure


def test_a_search_whose_workers_only_get_bad_hardware_ends_for_that_reason(make, folder):
    sent = []
    launcher = Launcher(folder, [WAITS_IN_A_QUEUE], folder.path, SimpleNamespace(try_send=sent.append))

    def has_ended():
        names = [permit.stem for permit in folder.workers.iterdir()]
        LIVE.write(folder.live, Live(demand=Demand(lacks_machines=True, set_aside=names)))
        launcher.tend()
        return sent

    assert wait_until(has_ended, 60)
    assert sent[-1].reason == "hardware"
