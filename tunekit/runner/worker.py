"""Lend this machine to a search, as a node of that search's own Ray.

The worker finds the search through an invitation in its folder. It outlasts a resume, and leaves at the search's end.
One that the search has launched joins only once, as the search launches another when it needs one.
"""

import shutil
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import InputError, Problem, TunekitError, refusal
from tunekit.basics.units import count, format_duration
from tunekit.ray_backend import worker_folder
from tunekit.ray_backend.environment import ray_environment
from tunekit.ray_backend.node_check import build
from tunekit.ray_backend.worker_folder import WorkerFolder
from tunekit.runner.invitation_watch import InvitationWatch
from tunekit.store.folder import SearchFolder
from tunekit.store.invitation import Invitation
from tunekit.system import gpus, processes
from tunekit.system.clock import Deadline, wait_until
from tunekit.system.files import make_scratch

_POLL_SECONDS, _SECONDS_BETWEEN_READS = 0.25, 2.0
_SECONDS_TO_JOIN = 120.0
_SECONDS_FOR_AN_EXTENSION = 30.0
_SECONDS_TO_FIND_ITS_SEARCH = 70.0  # NFS may show a folder's old entries for a minute.
_SECONDS_TO_END = 5.0
_MOST_FAILED_JOINS = 3


class Worker:
    def __init__(
        self, folder: SearchFolder, cpus: int, wait: float, say: Callable[[str], None], launch: str = ""
    ) -> None:
        """`wait` is how long the search may take to start, or to be resumed.

        `launch` is the name that the search has given this worker, if it has launched it.
        """
        self.signals: list[int] = []
        """A signal handler adds to this. After SIGTERM trials get time to save, unless Ctrl-C comes too."""
        self._folder, self._cpus, self._wait, self._say = folder, cpus, wait, say
        self._launch, self._watch = launch, InvitationWatch(folder, launch)
        self._has_joined = self._has_said_that_it_waits = False

    def run(self) -> None:
        """Join the search again after each of its resumes, until it is over or a signal comes.

        Joins that keep failing with one invitation mean that the search cannot be reached. If the invitation has
        changed meanwhile, the search has only ended or started again, so that failure does not count.
        """
        failures = 0
        await_invitation = self._find_its_search if self._launch else self._await_invitation
        while invitation := await_invitation():
            if invitation.build != build():
                message = f"tunekit is {build()} here, but {invitation.build} in the search"
                raise refusal(message, "use the same installation on every machine")
            with ExitStack() as cleanup:
                failure = self._serve(invitation, cleanup)
            has_failed_to_join = failure and self._watch.still_stands(invitation)
            failures = failures + 1 if has_failed_to_join else 0
            if failures == _MOST_FAILED_JOINS:
                fix = "let the machines reach each other's TCP ports"
                raise TunekitError(f"cannot join the search at {invitation.address}: {failure}; {fix}")

    def _find_its_search(self) -> Invitation | None:
        """Return the invitation of the search that has launched this worker, or `None` if it is no longer needed."""
        deadline = Deadline(_SECONDS_TO_FIND_ITS_SEARCH)
        while not (self.signals or self._has_joined):
            if invitation := self._watch.find():
                return invitation
            if self._watch.is_dismissed:
                reason = self._watch.obstacle or f"no search in {self._folder.path} needs this worker"
                self._say(f"Leaving, as {reason}.")
                return None
            if deadline.passed:
                fix = "mount its folder at the same path, and let the machines reach each other's TCP ports"
                raise TunekitError(f"cannot find the search in {self._folder.path}: {self._watch.obstacle}; {fix}")
            time.sleep(_POLL_SECONDS)
        return None

    def _await_invitation(self) -> Invitation | None:
        """Wait until the search invites workers, as a worker may start before it or outlast an interrupt.

        Return `None` once the search is over, or after a signal.
        """
        deadline, next_read = Deadline(self._wait), Deadline(0)
        # A search that had ended before this worker began may be about to be extended.
        time_for_an_extension = Deadline(0 if self._has_joined else _SECONDS_FOR_AN_EXTENSION)
        self._has_said_that_it_waits = False
        while not self.signals:
            if invitation := self._watch.find():
                return invitation
            if next_read.passed:
                next_read = Deadline(_SECONDS_BETWEEN_READS)
                with suppress(OSError):  # A network disk fails now and then, and the deadline ends a long failure.
                    if not self._is_worth_waiting(may_be_extended=not time_for_an_extension.passed):
                        return None
            if deadline.passed:
                message = f"no search has taken workers in {self._folder.path} for {format_duration(self._wait)}"
                if self._watch.obstacle:
                    message += f" ({self._watch.obstacle})"
                raise TunekitError(f"{message}; start or resume it with `ray: {{workers: true}}`, or raise --wait")
            time.sleep(_POLL_SECONDS)
        return None

    def _is_worth_waiting(self, may_be_extended: bool) -> bool:
        """Tell from the journal whether the search may still invite workers, and say to the user how it stands.

        One that was preempted or killed is expected to be resumed. One that has ended, or that its user has stopped, is
        not.
        """
        folder, record = self._folder, self._folder.read()
        if record.state == "running" and not record.experiment.get("ray", {}).get("workers"):
            raise refusal("this search takes no workers", "add `ray: {workers: true}`, and start it again")
        if folder.is_held:
            return True
        is_over = record.state in ("finished", "aborted") or record.reason == "stopped"
        if is_over and not may_be_extended:
            self._say(f"The search has ended: {record.message}.")
            return False
        if not self._has_said_that_it_waits:
            self._has_said_that_it_waits = True
            self._say(f"Waiting up to {format_duration(self._wait)} for a search in {shown_path(folder.path)}.")
        return True

    def _serve(self, invitation: Invitation, cleanup: ExitStack) -> str:
        """Be a node until the search, the node or this worker is to end. Return why it could not join, if so."""
        try:
            host = _own_address_towards(invitation.address)
        except OSError as error:
            time.sleep(_SECONDS_TO_END)
            return str(error)
        scratch = WorkerFolder(make_scratch())
        cleanup.callback(shutil.rmtree, scratch.path, ignore_errors=True)
        node = self._start_a_node(invitation, host, scratch, cleanup)
        is_up, deadline = False, Deadline(_SECONDS_TO_JOIN)
        while not self.signals and self._watch.still_stands(invitation):
            if node.wire.drain(_POLL_SECONDS):
                is_up = self._has_joined = True
                head, offer = invitation.address.rpartition(":")[0], count(self._cpus, "CPU")
                self._say(f"Joined the search at {head}, with {offer} and {count(gpus.count(), 'GPU')}.")
            if scratch.problem.exists():
                raise InputError(Problem((), scratch.problem.read_text()))
            if is_up and node.wire.closed:
                return ""
            if not is_up and (node.wire.closed or deadline.passed):
                return _last_line_of(scratch.path / "log") or "Ray did not start"
        if self.signals and signal.SIGINT not in self.signals:
            self._let_the_trials_save(node, scratch, invitation.seconds_to_save)
        return ""

    def _start_a_node(
        self, invitation: Invitation, host: str, scratch: WorkerFolder, cleanup: ExitStack
    ) -> processes.Helper:
        """Start the process that holds this machine's Ray node, and have `cleanup` end all of Ray's processes.

        It leads a session, by which those processes are found even if it has died.
        """
        own_variables = {"RAY_AUTH_TOKEN": invitation.token, worker_folder.VARIABLE: str(scratch.path)}
        node = processes.Helper(
            "tunekit.ray_backend.worker_node",
            *[str(scratch.path), invitation.address, host, str(self._cpus), self._launch],
            env=ray_environment(None, has_workers=True) | own_variables,
            log=cleanup.enter_context((scratch.path / "log").open("wb")),
            leads_a_session=True,
        )
        cleanup.callback(processes.kill_all, lambda: processes.session_of(node.process), _SECONDS_TO_END)
        cleanup.callback(node.dismiss)
        return node

    def _let_the_trials_save(self, node: processes.Helper, scratch: WorkerFolder, seconds: float) -> None:
        """Pass SIGTERM on to each busy supervisor, so that its trial saves and can go on on another machine.

        This waits until none is left, or Ctrl-C comes. A second SIGTERM changes nothing, as Slurm sends two at a
        time limit.
        """

        def are_all_done() -> bool:
            busy = scratch.supervisors()
            supervisors = [each for each in processes.descendants(node.process) if each.pid in busy]
            processes.send(supervisors, signal.SIGTERM)
            return not supervisors or signal.SIGINT in self.signals

        self._say(f"Leaving, as it got SIGTERM. Trials get up to {format_duration(seconds)} to save.")
        wait_until(are_all_done, seconds + _SECONDS_TO_END)


def _own_address_towards(address: str) -> str:
    """Return the address of the interface by which this machine reaches the search.

    Ray's node is given that address, as on a machine with several interfaces the search may reach no other.
    """
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, int(port)), timeout=10) as connection:
        return str(connection.getsockname()[0])


def _last_line_of(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
