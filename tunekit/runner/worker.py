"""Lend this machine to a search, as a node of that search's own Ray."""

import shutil
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import InputError, Problem, TunekitError, refusal
from tunekit.basics.units import count, format_duration
from tunekit.ray_backend import worker_folder
from tunekit.ray_backend.environment import ray_environment
from tunekit.ray_backend.node_check import build
from tunekit.ray_backend.worker_folder import WorkerFolder
from tunekit.store.folder import SearchFolder
from tunekit.store.invitation import Invitation, read_invitation
from tunekit.system import gpus, processes
from tunekit.system.clock import Deadline, wait_until
from tunekit.system.files import make_scratch

_POLL_SECONDS, _SECONDS_BETWEEN_READS = 0.25, 2.0
_SECONDS_TO_JOIN = 120.0
_SECONDS_FOR_AN_EXTENSION = 30.0
_SECONDS_TO_END = 5.0
_MOST_FAILED_JOINS = 3


class Worker:
    def __init__(self, folder: SearchFolder, cpus: int, wait: float, say: Callable[[str], None]) -> None:
        """`wait` is how long the search may take to start, or to be resumed."""
        self.signals: list[int] = []
        """For a signal handler to add to. After a single SIGTERM, trials get time to save."""
        self._folder, self._cpus, self._wait, self._say = folder, cpus, wait, say
        self._has_joined = False

    def run(self) -> None:
        failures = 0
        while invitation := self._await_invitation():
            if invitation.build != build():
                message = f"tunekit is {build()} here, but {invitation.build} in the search"
                raise refusal(message, "use the same installation on every machine")
            with ExitStack() as cleanup:
                failure = self._serve(invitation, cleanup)
            failures = failures + 1 if failure and read_invitation(self._folder) == invitation else 0
            if failures == _MOST_FAILED_JOINS:
                fix = "let the machines reach each other's TCP ports"
                raise TunekitError(f"cannot join the search at {invitation.address}: {failure}; {fix}")

    def _await_invitation(self) -> Invitation | None:
        """`None` once the search is over, or after a signal."""
        folder, deadline, next_read = self._folder, Deadline(self._wait), Deadline(0)
        # A search that had ended before this worker began may be about to be extended.
        extension, has_said = Deadline(0 if self._has_joined else _SECONDS_FOR_AN_EXTENSION), False
        while not self.signals:
            if invitation := read_invitation(folder):
                return invitation
            if next_read.passed:
                record, next_read = folder.read(), Deadline(_SECONDS_BETWEEN_READS)
                is_running = bool(record.experiment) and record.state == "running"
                if is_running and not record.experiment.get("ray", {}).get("workers"):
                    raise refusal("this search takes no workers", "add `ray: {workers: true}`, and start it again")
                is_over = record.state in ("finished", "aborted") or record.reason == "stopped"
                if is_over and extension.passed and not folder.is_held:
                    self._say(f"The search has ended: {record.message}.")
                    return None
                if not (has_said or folder.is_held):
                    has_said = True
                    self._say(f"Waiting up to {format_duration(self._wait)} for a search in {shown_path(folder.path)}.")
            if deadline.passed:
                message = f"no search has taken workers in {folder.path} for {format_duration(self._wait)}"
                raise TunekitError(f"{message}; start or resume it with `ray: {{workers: true}}`, or raise --wait")
            time.sleep(_POLL_SECONDS)
        return None

    def _serve(self, invitation: Invitation, cleanup: ExitStack) -> str:
        """Until the search, the node or this worker is to end. Returns why it could not join, if so."""
        head, _, port = invitation.address.rpartition(":")
        try:
            with socket.create_connection((head, int(port)), timeout=10) as connection:
                host = connection.getsockname()[0]
        except OSError as error:
            time.sleep(_SECONDS_TO_END)
            return str(error)
        scratch = WorkerFolder(make_scratch())
        cleanup.callback(shutil.rmtree, scratch.path, ignore_errors=True)
        node = processes.Helper(
            "tunekit.ray_backend.worker_node",
            *[str(scratch.path), invitation.address, host, str(self._cpus)],
            env=ray_environment(None, True)
            | {"RAY_AUTH_TOKEN": invitation.token, worker_folder.VARIABLE: str(scratch.path)},
            log=(log := cleanup.enter_context((scratch.path / "log").open("w+b"))),
            leads_a_session=True,
        )
        cleanup.callback(processes.kill_all, lambda: processes.session_of(node.process), _SECONDS_TO_END)
        cleanup.callback(node.dismiss)
        is_up, deadline = False, Deadline(_SECONDS_TO_JOIN)
        while not self.signals and read_invitation(self._folder) == invitation:
            if node.wire.drain(_POLL_SECONDS):
                is_up = self._has_joined = True
                self._say(
                    f"Joined the search at {head}, with {count(self._cpus, 'CPU')} and {count(gpus.count(), 'GPU')}."
                )
            if scratch.problem.exists():
                raise InputError(Problem((), scratch.problem.read_text()))
            if node.wire.closed or (deadline.passed and not is_up):
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
                return "" if is_up else last_words or "Ray did not start"
        if self.signals == [signal.SIGTERM]:
            self._say(
                f"Leaving, as it got SIGTERM. Trials get up to {format_duration(invitation.seconds_to_save)} to save."
            )
            wait_until(
                lambda: not self._tell_trials_to_save(node, scratch), invitation.seconds_to_save + _SECONDS_TO_END
            )
        return ""

    def _tell_trials_to_save(self, node: processes.Helper, scratch: WorkerFolder) -> bool:
        """Returns whether any is still to be waited for."""
        busy = scratch.supervisors()
        supervisors = [each for each in processes.descendants(node.process) if each.pid in busy]
        processes.send(supervisors, signal.SIGTERM)
        return bool(supervisors) and len(self.signals) == 1
