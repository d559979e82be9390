"""Pay for a slow import of the training code once for each supervisor.

After such an import, the attempt leaves a copy of its process behind: the code server. It forks the supervisor's later
attempts. The import runs with the trial's mirror moved to an *alias*, which is afterwards a link to the mirror of
whichever trial runs. So the paths that a module has worked out lead to each trial's own files.
"""

import gc
import importlib
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunekit.supervision.process.fork_safety import ImportEffects
from tunekit.supervision.process.launch import Exited, Launch, enter
from tunekit.system import processes
from tunekit.system.wire import Wire, listen
from tunekit.training import attempt, preemption, protocol
from tunekit.training.loading import load_code
from tunekit.training.session import Session
from tunekit.training.standalone import mirror

ADDRESS = "code-server"
"""Its socket, in the reaper's scratch folder."""
SLOW_SECONDS = 0.25
_SECONDS_TO_CONNECT = 600.0


def load_and_serve(first: Launch, session: Session) -> Any:
    """Returns the training code in the first attempt, and again in each one that the server forks."""
    code, top, alias = session.job.code, first.env.get(mirror.TOP), str(session.job.alias)
    if session.job.alias is None:
        return load_code(code)
    if top:
        reference = code.reference and code.reference.replace(top, alias)
        code = replace(code, root=Path(str(code.root).replace(top, alias)), reference=reference)
    effects, began = ImportEffects(top, alias), time.monotonic()
    with _moved(top, alias):
        trainable = load_code(code)
        seconds, directory = time.monotonic() - began, os.getcwd()
    effects.end()
    obstacle = "" if seconds < SLOW_SECONDS else "uses its trial" if session.is_used else effects.obstacle()
    if seconds < SLOW_SECONDS or obstacle:
        session.link.tell(protocol.Imported(seconds, obstacle=obstacle))
        return trainable
    address = first.folder.path.with_name(ADDRESS)
    if launch := _leave_a_server(address, lambda pid: session.link.tell(protocol.Imported(seconds, pid)), session):
        os.setpgid(0, 0)
        processes.die_with_parent()
        enter(replace(launch, env=dict(launch.env.items() - first.env.items())))  # The import may have set the others.
        os.chdir(directory)
        mirror.follow_to_another_trial()
        importlib.invalidate_caches()
        effects.repeat()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            preemption.take_sigterm()
        session.join_another_attempt()
        attempt.let_the_supervisor_watch(session.link)
    return trainable


@contextmanager
def _moved(top: str | None, alias: str) -> Iterator[None]:
    """A link would not do, as `os.getcwd` and `Path.resolve` see through it."""
    if top:
        os.rename(top, alias)
        os.symlink(alias, top)
        os.environ[mirror.ALIAS] = alias
    try:
        yield
    finally:
        if top:
            os.unlink(top)
            os.rename(alias, top)
            os.symlink(top, alias)


def _leave_a_server(address: Path, announce: Callable[[int], None], session: Session) -> Launch | None:
    """Returns `None` in this process, and its launch in each later attempt."""
    address.unlink(missing_ok=True)
    with listen(address) as listener, processes.sigterm_blocked():
        if parent := os.fork():  # Twice, so that the training code finds no child that it has not started.
            os.waitpid(parent, 0)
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
    gc.freeze()  # Or each attempt's first collection would copy every page of the data.
    listener.settimeout(_SECONDS_TO_CONNECT)
    supervisor = Wire(listener.accept()[0])
    while True:
        launch: Launch = supervisor.receive(None)
        if not (pid := os.fork()):
            supervisor.close()
            return launch
        supervisor.send(Exited(launch.folder, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
