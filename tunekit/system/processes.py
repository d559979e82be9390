"""Find and end process trees.

Signals go through `psutil.Process`, which remembers a process's start time and so never hits a reused pid.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from tunekit.system.clock import wait_until
from tunekit.system.wire import Wire

SIGTERM = {signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def find(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def name_of(process: psutil.Process) -> str:
    """Return the process's name, by which Ray's own processes are picked out. It is empty if the process has ended."""
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def is_alive(process: psutil.Process) -> bool:
    """Tell whether any thread of the process still runs, and so may hold its memory and GPUs."""
    try:
        if not process.is_running():
            return False
        # The main thread turns zombie while the others are still releasing memory and GPUs.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def is_stopped(process: psutil.Process) -> bool:
    """Tell whether a signal such as SIGSTOP has suspended the process.

    Such a process is alive, but answers nothing, so there is no point in waiting for it.
    """
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


class SuspensionWatch:
    """Tells when a process that a signal has stopped is not going to be continued.

    A suspended job's processes are stopped and continued one after another, so a short stop means nothing.
    """

    def __init__(self, process: psutil.Process, seconds: float = 8.0) -> None:
        self._seconds = seconds
        self._process = process
        self._since: float | None = None

    def is_overdue(self, now: float) -> bool:
        """Tell whether the process has been found stopped at every call for too long. `now` is from a `WatchClock`."""
        if not is_stopped(self._process):
            self._since = None
        elif self._since is None:
            self._since = now
        return self._since is not None and now - self._since > self._seconds


def descendants(root: psutil.Process) -> list[psutil.Process]:
    """Return all processes below `root`, parents before their children."""
    if not root.is_running():
        return []
    if not _KERNEL_LISTS_CHILDREN:
        with suppress(psutil.NoSuchProcess):
            return root.children(recursive=True)
        return []
    # psutil would read every process on the machine, which is too costly to do each second.
    pids = _children(root.pid)
    for pid in pids:  # The loop also reaches the pids that it appends.
        pids.extend(_children(pid))
    return list(filter(None, map(find, pids)))


def with_descendants(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return these processes and all below them, each only once."""
    members = []
    for root in roots:
        members += [root, *descendants(root)]
    return list(dict.fromkeys(members))


def session_of(leader: psutil.Process) -> list[psutil.Process]:
    """Return the processes of the leader's session, with their descendants.

    Unlike the tree below the leader, a session can still be found after the leader's death.
    """
    is_pid_reused = find(leader.pid) not in (None, leader)
    if is_pid_reused:
        return []  # A pid is not reused while its session has a member.
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader.pid and (member := find(pid)):
                members.append(member)
    return with_descendants(members)


def _children(pid: int) -> list[int]:
    """Return the pids of a process's children, which the kernel lists by the thread that has started them."""
    pids: list[int] = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with (
                suppress(FileNotFoundError, ProcessLookupError),
                open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing,
            ):
                pids.extend(map(int, listing.readall().split()))
    return pids


def send(processes: Iterable[psutil.Process], *signals: int) -> None:
    """Send the signals to each process, passing over those that have ended or may not be signalled."""
    for process in processes:
        # One that has changed its user cannot be signalled; `kill_all` names it as a survivor.
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            for number in signals:
                process.send_signal(number)


def kill_all(members: Callable[[], Iterable[psutil.Process]], seconds: float) -> list[psutil.Process]:
    """Kill `members()` until none is left, new ones included, and return those that are alive after `seconds`.

    The members are listed anew in each round, since one may start another just before it dies.
    """
    known: set[psutil.Process] = set()

    def kill_those_left() -> bool:
        """Kill every member that was ever seen and is still alive, and tell whether there was none."""
        known.update(members())
        known.difference_update([process for process in known if not is_alive(process)])
        send(known, signal.SIGKILL)
        return not known

    wait_until(kill_those_left, seconds)
    return list(known)


def reap() -> dict[int, int]:
    """Collect each child that has ended, without waiting for any, and return their exit codes by pid.

    A child that is not collected stays behind as a zombie.
    """
    ended = {}
    with suppress(ChildProcessError):  # No child is left.
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            ended[pid] = os.waitstatus_to_exitcode(status)
    return ended


def kill_descendants() -> None:
    """Kill and collect all processes below this one, so that none is left running when it ends."""
    me = psutil.Process()
    kill_all(lambda: descendants(me), 10)
    reap()


def describe_exit(code: int | None) -> str:
    """Say in words how a process has ended. As in `subprocess`, a negative `code` stands for a signal."""
    if code is None:
        return "died"
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def _prctl(option: int, value: int) -> None:
    """Set an option of this process in the Linux kernel. On another system, do nothing."""
    if _LIBC:
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def terminate_with_parent() -> None:
    """Let SIGTERM through to this process, and have the kernel send it one when its parent dies."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGTERM)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def wake_when_orphaned() -> None:
    """Have the kernel continue this process when its parent dies, since it could not clean up while stopped."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that none escapes through `setsid`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def allow_tracing_by(pid: int) -> None:
    """Let that process and its children read our stacks where Yama restricts ptrace to ancestors."""
    _prctl(_PR_SET_PTRACER, pid)


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Block SIGTERM until the block ends. A process that is started meanwhile keeps it blocked, as do its children.

    Slurm sends SIGTERM to all of a job's processes, and tunekit's own must live on until the trials have saved.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGTERM)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def take_blocked_sigterm() -> bool:
    """Tell whether a blocked SIGTERM has come since the last call, and clear it."""
    return signal.SIGTERM in signal.sigpending() and bool(signal.sigwait(SIGTERM))


class Helper:
    """A module of tunekit that runs as a child process, with a wire that closes when either side dies.

    It and its descendants, Ray among them, have SIGTERM blocked: Slurm sends that to all of a job's processes.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        log: IO[bytes] | int,
        env: Mapping[str, str] | None = None,
        descriptors: Iterable[int] = (),
        leads_a_session: bool = False,
    ) -> None:
        """Start `module.main()` in a child process, which writes to `log` and inherits the `descriptors`."""
        ours, theirs = socket.socketpair()
        with theirs, sigterm_blocked():
            self._popen = subprocess.Popen(
                [*python_command(module), str(theirs.fileno()), *arguments],
                pass_fds=[theirs.fileno(), *descriptors],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                # Either way, Ctrl-C in a terminal reaches only the command, which orders the end.
                start_new_session=leads_a_session,
                process_group=None if leads_a_session else 0,
            )
        self.wire = Wire(ours)
        self.process = psutil.Process(self._popen.pid)

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    @property
    def is_stopped(self) -> bool:
        return is_stopped(self.process)

    def dismiss(self) -> None:
        """Close the wire, which tells the helper to end and collect its children. Kill it if it dawdles."""
        self.wire.close()
        wait_until(lambda: self.exit_code is not None or self.is_stopped, 0.7)
        self.kill()

    def kill(self) -> None:
        """Kill the helper and all processes below it, collect it, and close the wire."""
        kill_all(lambda: [*descendants(self.process), self.process], 5)
        self._popen.poll()
        self.wire.close()


def python_command(module: str) -> list[str]:
    """Return a command that runs `module.main()` from this very copy of tunekit, whatever its folder holds.

    With `python -m`, a file of the user's in the current folder could hide a module that tunekit imports.
    """
    home = str(Path(__file__).parents[2])
    # Imports make no garbage, yet looking for it takes a third of their time.
    load = f"gc.disable(); from {module} import main; gc.freeze(); gc.enable()"
    code = f"import gc, sys; sys.path.append({home!r}); {load}; main()"
    return [sys.executable, "-P", "-c", code]


def wire_to_parent() -> Wire:
    """Return, in a helper process, the other end of its parent's `Helper.wire`.

    The helper's own children do not inherit it, or they would keep it open after the helper's death.
    """
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    return Wire(connection)
