"""The process that launches a search's workers. It learns what the search needs from the driver's live status.

It is a process of its own, so that it can still take workers out of their queues after the command has been killed.
It is the command's child and not the driver's, so that workers get the user's environment and not Ray's.
"""

from contextlib import suppress
from pathlib import Path

from tunekit.runner.launching.launch import SECONDS_AFTER_SIGTERM, SECONDS_TO_LEAVE
from tunekit.runner.launching.launched_worker import LaunchedWorker
from tunekit.scheduling.endings import Ending
from tunekit.store.folder import SearchFolder
from tunekit.store.live import LAUNCHES, LIVE, Launches, Live
from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.system.wire import Wire

SECONDS_TO_END = SECONDS_TO_LEAVE + SECONDS_AFTER_SIGTERM + 0.5
_POLL_SECONDS = 0.25
_NONE_LEFT = "no worker could be launched; mend `ray.workers.launch`, whose output is in launches/ in the search folder"
_ONLY_BAD_HARDWARE = "no worker with healthy hardware is left; keep `ray.workers.launch` off the bad one, and resume"


def main() -> None:
    """Tend the workers until the command closes the wire or dies, and then end them."""
    processes.wake_when_orphaned()
    owner = processes.wire_to_parent()
    path, commands, directory = owner.receive(60.0)
    launcher = Launcher(SearchFolder(path), commands, directory, owner)
    try:
        while not owner.closed:
            launcher.tend()
            owner.drain(_POLL_SECONDS)
    finally:
        launcher.end_all()


class Launcher:
    def __init__(self, folder: SearchFolder, commands: list[str], directory: Path, owner: Wire) -> None:
        """The `owner` is sent each warning as a text, and an `Ending` once no trial can run any more."""
        self._folder, self._owner = folder, owner
        self._workers = [LaunchedWorker(number, command, folder, directory) for number, command in enumerate(commands)]
        self._live = Live()
        self._written: Launches | None = None
        self._commands_warned_of: set[str] = set()

    def tend(self) -> None:
        with suppress(OSError):  # While the disk fails, the last status stands.
            self._live = LIVE.read(self._folder.live)
        for worker in self._workers:
            worker.tend(self._live)
            if worker.failure and worker.shown_command not in self._commands_warned_of:
                self._commands_warned_of.add(worker.shown_command)
                self._owner.try_send(worker.failure)
        demand = self._live.demand
        if demand.lacks_machines and not demand.has_a_fitting_machine and all(each.failure for each in self._workers):
            self._owner.try_send(self._ending_without_workers())
        self._write_the_status()

    def end_all(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        # Asking a dismissed worker also presses it to end, so none of them may be skipped.
        wait_until(lambda: not [worker for worker in self._workers if worker.is_running], SECONDS_TO_END)
        with suppress(OSError):
            self._folder.launch_status.unlink()

    def _ending_without_workers(self) -> Ending:
        if any(worker.has_only_bad_hardware for worker in self._workers):
            return Ending("aborted", "hardware", _ONLY_BAD_HARDWARE)
        return Ending("aborted", "launch_failed", _NONE_LEFT)

    def _write_the_status(self) -> None:
        launches = Launches([worker.status for worker in self._workers])
        if launches != self._written:
            with suppress(OSError):  # The file is only a hint.
                LAUNCHES.write(self._folder.launch_status, launches)
                self._written = launches
