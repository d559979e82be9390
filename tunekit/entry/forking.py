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


@dataclass(frozen=True)
class ReaperReady:
    pid: int
    scratch: Path


def main() -> None:
    owner = processes.wire_to_parent()
    listener = socket.socket(fileno=int(sys.argv[2]))
    scratch = Path(sys.argv[3])
    processes.adopt_orphans()
    try:
        gc.disable()
        forget_the_slurm_task()
        for index, name in enumerate(sys.argv[4:], 4):
            if owner.drain() or owner.closed:
                return
            known = len(sys.modules)
            # If the code really needs it, its own import fails the same way, and says so.
            with suppress(Exception):
                preload.load(name)
            if len(sys.modules) > known and not _can_children_use_cuda():
                _start_again_without(index, owner)
        # Or each attempt would take torch's operators apart as it exits, which is most of the time that takes.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        sys.path_importer_cache.clear()  # Each attempt would go through it, and then have every entry read again.
        gc.freeze()  # Or each child's first collection would copy every page of every library.
        gc.enable()
        _serve(owner, listener, scratch)
    finally:
        processes.kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _can_children_use_cuda() -> bool:
    """An import can initialise CUDA, as transformers does if torchao is installed."""
    is_in_a_bad_fork = getattr(sys.modules.get("torch._C"), "_cuda_isInBadFork", None)
    if gpus.is_cuda_initialized():
        return False
    return not is_in_a_bad_fork or os.waitpid(_fork(lambda: os._exit(is_in_a_bad_fork()), []), 0)[1] == 0


def _start_again_without(offender: int, owner: Wire) -> None:
    """And without the later names of its package, which would each cost another start."""
    package = sys.argv[offender].partition(".")[0]
    later = [name for name in sys.argv[offender:] if name.partition(".")[0] != package]
    os.set_inheritable(owner.fileno(), True)
    os.execv(sys.executable, [*processes.python_command(__name__), *sys.argv[1:offender], *later])


def _serve(owner: Wire, listener: socket.socket, scratch: Path) -> None:
    reapers: set[int] = set()
    while not owner.closed:
        if listener.fileno() in wait_readable([owner, listener], 0.5):
            connection, _ = listener.accept()
            with connection:
                reapers.add(_fork(lambda: _serve_supervisor(Wire(connection), scratch), [owner, listener]))  # noqa: B023
        owner.drain()
        if reapers & (ended := set(processes.reap())):
            reapers -= ended
            processes.kill_all(lambda: _orphans(reapers), 5)  # noqa: B023


def _orphans(reapers: set[int]) -> list[psutil.Process]:
    """What a killed reaper has left to us."""
    return [child for child in psutil.Process().children() if child.pid not in reapers]


def _serve_supervisor(supervisor: Wire, server_scratch: Path) -> None:
    processes.adopt_orphans()
    scratch = server_scratch / str(os.getpid())
    scratch.mkdir()
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    launched: dict[int, Launch] = {}
    try:
        supervisor.try_send(ReaperReady(os.getpid(), scratch))
        while not supervisor.closed:
            if woken.fileno() in wait_readable([supervisor, woken], 5):
                woken.recv(4096)
            for launch in supervisor.drain():
                launched[_fork(lambda: _become(launch), [supervisor, woken, waker])] = launch  # noqa: B023
            for pid, code in processes.reap().items():
                if pid in launched:
                    ended = launched.pop(pid)
                    supervisor.try_send(Exited(ended.folder, code, ended.rank))
    finally:
        processes.kill_descendants()
        for folder in filter(None, [scratch, *(launch.staging for launch in launched.values())]):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # Only if the server is dead and we are the last.
            server_scratch.rmdir()


def _become(launch: Launch) -> None:
    os.setpgid(0, 0)
    processes.die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    enter(launch)
    if launch.command:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A search in the background has it ignored.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.SIGTERM)
        processes.allow_tracing_by(launch.tracer)
        os.execvp(launch.command[0], launch.command)
    run_attempt(partial(code_server.load_and_serve, launch))


def _fork(work: Callable[[], None], not_for_the_child: list[Wire | socket.socket]) -> int:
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
