"""Fork the private Ray's workers from the driver's imports, which each would otherwise spend seconds repeating.

The raylet starts a stub in a worker's place. The stub passes its arguments and environment to the forker, and lives
as long as the fork does. It becomes an ordinary worker if it has a `runtime_env`, as all that run user code do, or if
the forker is gone. The raylet's own deadline for a worker's start covers a forker that is frozen.
"""

import json
import os
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from tunekit.ray_backend.ray_private import RUNTIME_ENV_FLAG, WORKER_SCRIPT
from tunekit.system import processes
from tunekit.system.clock import WatchClock
from tunekit.system.processes import SuspensionWatch
from tunekit.system.wire import Wire, listen, wait_readable

_STUB = f"""
import json, os, socket, sys

address, *command = sys.argv[1:]
forker = socket.socket(socket.AF_UNIX)
is_plain = any(word.endswith("{WORKER_SCRIPT}") for word in command) and "{RUNTIME_ENV_FLAG}" not in " ".join(command)
if not is_plain or forker.connect_ex(address):
    os.execv(command[0], command)
forker.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\\n")
forker.recv(1)
"""
_SECONDS_FOR_A_REQUEST = 30.0
_SECONDS_FROZEN = 15.0  # Longer than the driver waits, which can say more about it.


def start_worker_forker(scratch: Path, not_for_the_child: Wire) -> list[str]:
    """Call this before any thread or Ray is started. Returns what to put before the raylet's worker command."""
    if sys.platform != "linux":
        return []
    address, stub = scratch / "forker", scratch / "worker.py"
    stub.write_text(_STUB)
    with listen(address) as listener:
        if os.fork() == 0:
            not_for_the_child.close()
            _serve(listener)
    return [sys.executable, "-IS", str(stub), str(address)]


def _serve(listener: socket.socket) -> NoReturn:
    try:
        processes.die_with_parent()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the forks.
        clock, watches = WatchClock(), dict[psutil.Process, SuspensionWatch]()
        while True:
            if wait_readable([listener], 1.0):
                with listener.accept()[0] as stub:
                    if os.fork() == 0:
                        listener.close()
                        _be_a_worker(stub)
                        os._exit(0)
            # The driver cannot end a worker that freezes before Tune has a handle on it, and its trial would wait.
            workers = processes.children(psutil.Process())
            watches = {worker: watches.get(worker) or SuspensionWatch(worker, _SECONDS_FROZEN) for worker in workers}
            now = clock.now()
            processes.send([worker for worker, watch in watches.items() if watch.is_overdue(now)], signal.SIGKILL)
    except SystemExit:
        os._exit(0)
    except BaseException:  # noqa: BLE001 - a fork must never return into the driver's code
        traceback.print_exc()
        os._exit(1)


def _be_a_worker(stub: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    stub.settimeout(_SECONDS_FOR_A_REQUEST)
    command, environment = json.loads(stub.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    start = next(index for index, word in enumerate(command) if word.endswith(WORKER_SCRIPT))
    sys.argv = [word for word in command[start:] if not word.startswith("--language")]
    runpy.run_path(sys.argv[0], run_name="__main__")
