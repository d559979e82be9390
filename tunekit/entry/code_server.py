"""Under `import_once`, import the training code once for each supervisor.

After its import, the first attempt leaves a copy of its process behind: the code server. That forks the supervisor's
later attempts. Their sandboxes all lie at one path, one after another, so the paths that a module has worked out lead
to each trial's own files.
"""

import gc
import importlib
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from tunekit.entry.fork_safety import obstacle_to_a_fork
from tunekit.entry.launch import Exited, Launch, enter
from tunekit.entry.loading import load_code
from tunekit.protocol.attempt import Imported
from tunekit.system import processes
from tunekit.system.wire import Wire, listen
from tunekit.training import preemption
from tunekit.training.session import Session
from tunekit.training.setup import let_the_supervisor_watch
from tunekit.workspace.paths import original

ADDRESS = "code-server"
"""The name of the server's socket in the reaper's scratch folder."""
NOTABLE_SECONDS = 0.25
"""A quicker import is not worth a look at whether it could be shared."""
_SECONDS_TO_CONNECT = 600.0


def load_and_serve(first: Launch, session: Session) -> Any:
    """Return the training code in the first attempt, and again in each one that the server forks.

    If no server is left, the supervisor still learns how long a slow import took and whether a fork could have worked,
    so that the user can be advised of `import_once`.
    """
    job = session.job
    began = time.monotonic()
    open_before = _open_files() if job.may_leave_a_server else {}
    trainable = load_code(job.code)
    seconds = time.monotonic() - began
    if job.only_load or (seconds < NOTABLE_SECONDS and not job.may_leave_a_server):
        return trainable
    obstacle = "uses its trial" if session.is_used else obstacle_to_a_fork()
    if obstacle or not job.may_leave_a_server:
        session.link.tell(Imported(seconds, obstacle=obstacle))
        return trainable

    directory = os.getcwd()
    left_open = [file for descriptor, file in _open_files().items() if descriptor not in open_before]
    address = first.folder.path.with_name(ADDRESS)
    later = _leave_a_server(address, lambda pid: session.link.ask(Imported(seconds, pid)), session)
    if later:
        # Only the variables that differ from the first attempt's are set, as the import may have changed the others.
        later = replace(later, env=dict(later.env.items() - first.env.items()))
        _become_a_later_attempt(later, directory, left_open, session)
    return trainable


def _open_files() -> dict[int, Any]:
    return {file.fd: file for file in psutil.Process().open_files()}


def _become_a_later_attempt(launch: Launch, directory: str, left_open: list[Any], session: Session) -> None:
    """Put a fork of the server into the state in which an import of its own would have left it."""
    os.setpgid(0, 0)
    processes.die_with_parent()
    enter(launch)
    os.chdir(directory)
    importlib.invalidate_caches()
    for file in left_open:
        _reopen_or_rewind(file)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        preemption.take_sigterm()
    session.join_another_attempt()
    let_the_supervisor_watch(session.link)


def _reopen_or_rewind(file: Any) -> None:
    """Put a file that the import left open back as it was then. A fork shares its open files with the first trial."""
    is_in_the_working_folder = original(file.path) != file.path
    if is_in_the_working_folder and os.path.exists(file.path):
        reopened = os.open(file.path, file.flags & (os.O_ACCMODE | os.O_APPEND))
        os.dup2(reopened, file.fd, inheritable=os.get_inheritable(file.fd))
        os.close(reopened)
    elif getattr(file, "mode", "") != "r":
        return  # All trials write to this file, one after the other.
    os.lseek(file.fd, file.position, os.SEEK_SET)


def _leave_a_server(address: Path, announce: Callable[[int], None], session: Session) -> Launch | None:
    """Fork the code server. This returns `None` in the first attempt, and returns again in each later one, its launch.

    It forks twice, so that the training code finds no child that it has not started.
    """
    address.unlink(missing_ok=True)
    with listen(address) as listener, processes.sigterm_blocked():
        if go_between := os.fork():
            os.waitpid(go_between, 0)
            return None
        try:
            if server := os.fork():
                announce(server)
                os._exit(0)
            os.setpgid(0, 0)
            session.link.close()
            return _serve(listener)
        except BaseException:  # noqa: BLE001 - it must never go on to train; its supervisor sees that it is gone
            os._exit(1)


def _serve(listener: socket.socket) -> Launch:
    """Fork an attempt for each launch that the supervisor sends, and report its exit. Only those forks return."""
    gc.freeze()  # Otherwise each attempt's first collection would copy every page of the data.
    listener.settimeout(_SECONDS_TO_CONNECT)
    supervisor = Wire(listener.accept()[0])
    while True:
        launch: Launch = supervisor.receive(None)
        pid = os.fork()
        if pid == 0:
            supervisor.close()
            return launch
        _, status = os.waitpid(pid, 0)
        supervisor.send(Exited(launch.folder, os.waitstatus_to_exitcode(status)))
