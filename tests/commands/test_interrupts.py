"""A search that is hit from outside ends, says why, and can be resumed."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from support import gated
from support.gated import GATE_EPOCH, assert_whole, epochs_run_again, open_gate, start_to_gate, write_gated
from support.parts import family, find_part
from tunekit.driver.supervisors import SUPERVISOR_SILENCE
from tunekit.system import processes
from tunekit.system.clock import wait_until

# Most of these start Ray several times.
pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

SECONDS_TO_STOP = 10


def assert_ended(project, state, reason):
    status = project.status()
    assert (status["state"], status["reason"]) == (state, reason), project.output()
    assert [(trial["status"], trial["epochs"]) for trial in status["trials"]] == [("interrupted", GATE_EPOCH - 1)] * 2
    assert "Traceback" not in project.output()
    return status


def assert_resumes(project):
    open_gate(project)
    project.search()
    status = assert_whole(project)
    assert epochs_run_again(project) == {GATE_EPOCH}
    return status


@pytest.mark.usefixtures("mlflow_store")
def test_ctrl_c_sigterm_and_stop_end_a_search_promptly_and_it_resumes(project, leftovers):
    write_gated(project, mlflow=None)

    command = start_to_gate(project, process_group=0)
    wait_until(project.folder.tracking.exists, 120)
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(SECONDS_TO_STOP) == 128 + signal.SIGINT
    leftovers.assert_none()
    project.assert_mlflow_matches(assert_ended(project, "interrupted", "SIGINT"))
    assert "Ctrl-C" in project.output()

    command = start_to_gate(project, way="deaf")
    command.terminate()
    assert command.wait(SECONDS_TO_STOP) == 128 + signal.SIGTERM
    leftovers.assert_none()
    assert_ended(project, "interrupted", "SIGTERM")

    command = start_to_gate(project)
    refusal = project.search(expect=2).stderr
    assert "already running" in refusal
    assert f"process {command.pid} on {socket.gethostname()}" in refusal
    assert "already running" in project.search("--fresh", expect=2).stderr
    assert project.status()["state"] == "running"
    assert "Stopped" in project.run("stop", "exp.yaml").stdout
    assert command.wait(SECONDS_TO_STOP) == 128 + signal.SIGTERM
    leftovers.assert_none()
    assert_ended(project, "interrupted", "stopped")
    assert "No search is running" in project.run("stop", "exp.yaml").stdout

    status = assert_resumes(project)
    assert [trial["incidents"] for trial in status["trials"]] == [[], [], []]
    project.assert_mlflow_matches(status)


@pytest.mark.parametrize("part", ["driver", "raylet"])
def test_ctrl_c_while_ray_starts_leaves_nothing_running(project, part):
    command = write_gated(project).start(process_group=0)
    assert wait_until(lambda: find_part(project, command, part), 120)
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(SECONDS_TO_STOP) == 128 + signal.SIGINT
    assert "Traceback" not in project.output()
    assert project.folder.read().state == "interrupted"


@pytest.mark.usefixtures("mlflow_store")
def test_sigkill_of_the_command_or_its_driver_ends_the_trials_and_loses_nothing(project, leftovers):
    write_gated(project, mlflow=None)

    command = start_to_gate(project, way="deaf")
    assert wait_until(project.folder.tracking.exists, 120)
    sync = find_part(project, command, "sync")
    workers = [member for member in family(command) if member not in sync]
    command.kill()
    command.wait(SECONDS_TO_STOP)
    assert wait_until(lambda: not any(map(processes.is_alive, workers)), SECONDS_TO_STOP)
    leftovers.assert_none(within=30)  # The sync process stays to close the runs.
    project.assert_mlflow_matches(assert_ended(project, "interrupted", "driver_died"))
    assert "the driver is dead" in project.run("status", "exp.yaml").stdout

    command = start_to_gate(project, way="deaf")
    [driver] = find_part(project, command, "driver")
    driver.kill()
    assert command.wait(90) == 1
    leftovers.assert_none()
    status = assert_ended(project, "aborted", "driver_failed")
    assert "the driver was killed by SIGKILL" in status["message"]
    assert status["message"] in project.output()
    project.assert_mlflow_matches(status)

    project.assert_mlflow_matches(assert_resumes(project))


def test_a_driver_that_is_killed_as_its_workers_start_leaves_none_of_them(project):
    command = write_gated(project).start()
    assert wait_until(lambda: find_part(project, command, "worker"), 120)
    [driver] = find_part(project, command, "driver")
    driver.kill()
    assert command.wait(90) == 1


def test_a_frozen_driver_whose_command_is_killed_still_ends_its_ray(project, leftovers):
    command = write_gated(project).start()
    assert wait_until(lambda: find_part(project, command, "raylet"), 120)
    [driver] = find_part(project, command, "driver")
    driver.suspend()
    assert wait_until(lambda: processes.is_stopped(driver), 10)
    command.kill()
    command.wait(SECONDS_TO_STOP)
    leftovers.assert_none(within=SECONDS_TO_STOP)


def test_trials_of_a_killed_and_a_frozen_supervisor_are_requeued_from_their_checkpoints(project):
    command = start_to_gate(write_gated(project, watchdog={"retries": 0}))
    killed, frozen = find_part(project, command, "supervisor")
    killed.kill()
    frozen.suspend()
    project.wait_for(lambda record: all(record.trials[number].incidents for number in (0, 1)))
    open_gate(project)
    assert command.wait(120) == 0, project.output()

    incidents = [incident for trial in assert_whole(project)["trials"] for incident in trial["incidents"]]
    assert [(found["cause"], found["epoch"]) for found in incidents] == [("node_lost", GATE_EPOCH)] * 2
    assert all(f"requeued from epoch {GATE_EPOCH - 1}" in found["outcome"] for found in incidents)
    for words in ("supervisor died", "supervisor was stopped by a signal"):
        assert sum(words in found["message"] for found in incidents) == 1
        assert words in project.output()
    assert epochs_run_again(project) == {GATE_EPOCH}


def test_a_ray_that_cannot_be_reached_or_loses_its_head_gives_a_clear_error(project, leftovers):
    write_gated(project)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        on_loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        error = project.search("--set", f"ray.address={address}", expect=1, env=on_loopback).stderr
    assert f"nothing answers at {address}" in error
    leftovers.assert_none()

    command = start_to_gate(project)
    [head] = find_part(project, command, "gcs_server")
    head.kill()
    assert command.wait(60) == 1
    leftovers.assert_none()
    assert "Ray's head died" in assert_ended(project, "aborted", "driver_failed")["message"]
    assert "gcs_server" in project.folder.driver_log.read_text()

    assert_resumes(project)


@pytest.mark.usefixtures("mlflow_store")
def test_a_suspended_search_goes_on_without_an_incident(project):
    write_gated(project, mlflow=None, watchdog={"hang": "10s", "stale": "30s"})
    command = start_to_gate(project, process_group=0)  # The kernel hangs up on a stopped group that is orphaned.
    everyone = family(command)
    processes.send(everyone, signal.SIGSTOP)
    try:
        time.sleep(SUPERVISOR_SILENCE + 5)
    finally:
        for process in everyone:  # Watchers first, so that each finds its charge still stopped.
            processes.send([process], signal.SIGCONT)
            time.sleep(1.5 / len(everyone))
    open_gate(project)
    assert command.wait(120) == 0, project.output()

    status = assert_whole(project)
    assert [(trial["attempts"], trial["incidents"], trial["warnings"]) for trial in status["trials"]] == [
        (1, [], [])
    ] * 3
    assert "warning" not in project.output()
    project.assert_mlflow_matches(status)


@pytest.fixture
def small_disk(project):
    """A disk that can be filled, for the search folder."""
    disk = project.folder.path.parent
    disk.mkdir()
    if sys.platform != "linux" or not shutil.which("mount"):
        pytest.skip("needs Linux's tmpfs")
    mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk]
    if (done := subprocess.run(mount, capture_output=True, text=True, timeout=30)).returncode:
        pytest.skip(f"may not mount a tmpfs: {done.stderr.strip()}")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True, timeout=30)


def fill(disk, leaving):
    filler = disk / "filler"
    with filler.open("wb", buffering=0) as file:
        file.write(bytes(shutil.disk_usage(disk).free - leaving))  # Unbuffered, so it takes whatever still fits.
    return filler


BIG_CHECKPOINTS = gated.CODE.replace('{"total": 0}', '{"total": 0, "ballast": "x" * 400_000}')
# Each report is longer than the room that is left in the journal's last block.
BIG_REPORTS = gated.CODE.replace("report(loss", 'report({f"metric_{n}": n for n in range(500)}, loss')


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(
    ("code", "settings", "room"),
    [(BIG_CHECKPOINTS, {}, 100_000), (BIG_REPORTS, {"checkpoints": False}, 0)],
    ids=["checkpoint", "journal"],
)
def test_a_full_disk_stops_the_search_until_there_is_room(project, small_disk, code, settings, room):
    command = start_to_gate(write_gated(project, code, trials=12, **settings))
    if "checkpoints" not in settings:
        # Room that retention is about to free would let a checkpoint through.
        assert wait_until(lambda: len(list(project.folder.path.glob("trials/*/checkpoints/*"))) == 4, 60)
    earlier = project.folder.journal.read_bytes()
    filler = fill(small_disk, room)
    open_gate(project)
    assert command.wait(60) == 1, project.output()

    status = project.status()
    assert (status["state"], status["reason"]) == ("aborted", "disk_full")
    assert "No space left on device" in status["message"]
    assert "No space left on device" in project.output()
    assert "failed" not in {trial["status"] for trial in status["trials"]}
    assert project.folder.journal.read_bytes().startswith(earlier)
    assert not list(project.folder.path.glob("trials/*/checkpoints/.*"))

    filler.unlink()
    project.search()
    assert_whole(project, trials=12)
    if "checkpoints" not in settings:
        assert epochs_run_again(project) == {GATE_EPOCH}


@pytest.mark.usefixtures("mlflow_store")
@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_lets_a_slow_checkpoint_finish_unless_a_second_signal_follows(project, signals):
    code = """
        import time
        from pathlib import Path

        class Model:
            epoch = 0

            def state_dict(self):
                if self.epoch > 3:
                    Path("PROJECT/saving").touch()
                    time.sleep(12)
                return {"epoch": self.epoch}

            def load_state_dict(self, state):
                pass

        def train(config, trial):
            model = Model()
            for epoch in trial.epochs(model=model):
                model.epoch = epoch
                time.sleep(0.5)
                trial.report(loss=1 / epoch)
    """
    command = project.write(code, trials=1, epochs=1000, checkpoints={"every": 500}).start()
    project.wait_for(lambda record: any(trial.epochs > 3 for trial in record.trials.values()))
    command.terminate()
    assert wait_until((project.root / "saving").exists, 10), project.output()
    if signals == 2:
        command.terminate()

    assert command.wait(SECONDS_TO_STOP if signals == 2 else 40) == 128 + signal.SIGTERM
    [trial] = project.folder.read().trials.values()
    assert [saved.position for saved in trial.checkpoints] == [trial.position] * (signals == 1)
