"""The code that runs in the fork server and in its reapers.

The server imports the heavy libraries once, and forks a reaper for each supervisor that connects. A reaper
forks that supervisor's attempts. It adopts their orphans, so an attempt's processes are exactly the reaper's
descendants, and it kills them all if the supervisor goes away. Neither runs user code or any computation:
one parallel torch operation here would make every child hang.
"""

import gc
import os
import shutil
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tunekit.entry import code_server, preload
from tunekit.entry.launch import Exited, Launch, enter, forget_the_slurm_task
from tunekit.entry.main import run_attempt
from tunekit.system import gpus, processes
from tunekit.system.wire import Wire, wait_readable

_FIRST_LIBRARY_ARGUMENT = 4


@dataclass(frozen=True)
class ReaperReady:
    pid: int
    scratch: Path


def main() -> None:
    """Be the fork server: import the libraries that the arguments name, and serve until the owner goes away."""
    owner = processes.wire_to_parent()
    listener = socket.socket(fileno=int(sys.argv[2]))
    scratch = Path(sys.argv[3])
    processes.adopt_orphans()
    try:
        gc.disable()
        forget_the_slurm_task()
        if _import_the_libraries(owner):
            _make_forks_cheap()
            gc.enable()
            _serve(owner, listener, scratch)
    finally:
        processes.kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _import_the_libraries(owner: Wire) -> bool:
    """Import each library in turn. Return false if the owner dismisses the server meanwhile."""
    for index, name in enumerate(sys.argv[_FIRST_LIBRARY_ARGUMENT:], _FIRST_LIBRARY_ARGUMENT):
        if owner.drain() or owner.closed:
            return False
        modules_before = len(sys.modules)
        # If the code really needs it, its own import fails the same way, and says so.
        with suppress(Exception):
            preload.load(name)
        if len(sys.modules) > modules_before and not _can_children_use_cuda():
            _start_again_without(index, owner)
    return True


def _make_forks_cheap() -> None:
    """Do away with work that each attempt would otherwise repeat on what it inherits."""
    # At its exit, an attempt would take torch's operators apart, which is most of the time that exiting takes.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # It would go through this cache, and then have every entry read again.
    sys.path_importer_cache.clear()
    # Its first garbage collection would copy every page of every library.
    gc.freeze()


def _can_children_use_cuda() -> bool:
    """Tell whether a fork could still use CUDA. An import can spoil that, as transformers does beside torchao."""
    if gpus.is_cuda_initialized():
        return False
    is_in_a_bad_fork = getattr(sys.modules.get("torch._C"), "_cuda_isInBadFork", None)
    if is_in_a_bad_fork is None:
        return True
    _, status = os.waitpid(_fork(lambda: os._exit(is_in_a_bad_fork()), []), 0)
    return status == 0


def _start_again_without(offender: int, owner: Wire) -> None:
    """Replace this process by a new server that leaves out the library at this index of the arguments.

    The later modules of its package are left out too, as each would cost another start.
    """
    package = sys.argv[offender].partition(".")[0]
    later = [name for name in sys.argv[offender:] if name.partition(".")[0] != package]
    os.set_inheritable(owner.fileno(), True)
    os.execv(sys.executable, [*processes.python_command(__name__), *sys.argv[1:offender], *later])


def _serve(owner: Wire, listener: socket.socket, scratch: Path) -> None:
    """Fork a reaper for each supervisor that connects, and kill whatever a reaper leaves behind."""
    reapers: set[int] = set()
    while not owner.closed:
        if listener.fileno() in wait_readable([owner, listener], 0.5):
            connection, _ = listener.accept()
            with connection:
                reapers.add(_fork(partial(_be_a_reaper, connection, scratch), [owner, listener]))
        owner.drain()
        ended = reapers & processes.reap().keys()
        if ended:
            reapers -= ended
            processes.kill_all(partial(_orphans, reapers), 5)


def _orphans(reapers: set[int]) -> list[psutil.Process]:
    """Return the children that the server has inherited from a reaper that was killed."""
    return [child for child in psutil.Process().children() if child.pid not in reapers]


def _be_a_reaper(connection: socket.socket, server_scratch: Path) -> None:
    """Serve one supervisor. When that goes away, kill its attempts and remove their temporary folders."""
    supervisor = Wire(connection)
    processes.adopt_orphans()
    scratch = server_scratch / str(os.getpid())
    scratch.mkdir()
    launched: dict[int, Launch] = {}
    try:
        supervisor.try_send(ReaperReady(os.getpid(), scratch))
        _fork_attempts(supervisor, launched)
    finally:
        processes.kill_descendants()
        for folder in filter(None, [scratch, *(launch.staging for launch in launched.values())]):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # This succeeds only if the server is dead and no other reaper is left.
            server_scratch.rmdir()


def _fork_attempts(supervisor: Wire, launched: dict[int, Launch]) -> None:
    """Fork a process for each launch that comes, and announce each exit. `launched` holds those that run, by pid."""
    # A child's exit writes to this pair of sockets, which ends the wait below at once.
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    while not supervisor.closed:
        if woken.fileno() in wait_readable([supervisor, woken], 5):
            woken.recv(4096)
        for launch in supervisor.drain():
            launched[_fork(partial(_become, launch), [supervisor, woken, waker])] = launch
        for pid, code in processes.reap().items():
            if ended := launched.pop(pid, None):
                supervisor.try_send(Exited(ended.folder, code, ended.rank))
    signal.set_wakeup_fd(-1)


def _become(launch: Launch) -> None:
    """Turn this new fork into the attempt: by running its command, or else by running the training code here."""
    os.setpgid(0, 0)
    processes.die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    enter(launch)
    if launch.command:
        # A command inherits signals that are ignored or blocked. It must find them as it would in a shell.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.SIGTERM)
        processes.allow_tracing_by(launch.tracer)
        os.execvp(launch.command[0], launch.command)
    run_attempt(partial(code_server.load_and_serve, launch))


def _fork(work: Callable[[], None], not_for_the_child: list[Wire | socket.socket]) -> int:
    """Run `work` in a child that then exits, and return its pid. The child closes the connections of its parent."""
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        for connection in not_for_the_child:
            connection.close()
        work()
    except BaseException:  # noqa: BLE001 - the child must never return into its parent's loop
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
