"""Start a fork server, and get a reaper from one."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import psutil

from tunekit.attempts.code_server_handle import CodeServerHandle, Start
from tunekit.basics.errors import TunekitError
from tunekit.entry.forking import ReaperReady
from tunekit.entry.launch import Exited, Launch
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Placement
from tunekit.system import gpus, processes
from tunekit.system.clock import Deadline
from tunekit.system.files import make_scratch
from tunekit.system.wire import Readable, Wire, WireClosed, listen

_IMPORT_SECONDS = 600.0
_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
# Or JAX and TensorFlow take most of a GPU at their start.
_MEMORY_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_DEFAULT_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # The order of a set of strings must repeat too.
    "PYTHONUNBUFFERED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or a `Trainable` looks up its route to the internet.
    "TOKENIZERS_PARALLELISM": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def trial_environment(threads: int) -> dict[str, str]:
    """Set before any library is imported, as most read these only once."""
    defaults = {name: os.environ.get(name, value) for name, value in _DEFAULT_ENVIRONMENT.items()}
    return defaults | {f"{library}_NUM_THREADS": str(threads) for library in _THREAD_VARIABLES}


def attempt_environment(placement: Placement) -> dict[str, str]:
    """What depends on the trial's GPUs. Ray hides none from a trial that has reserved none."""
    if not placement.gpu:
        return dict.fromkeys(gpus.VISIBILITY_VARIABLES, "") if placement.gpu_rule and gpus.count() else {}
    on_demand = {name: os.environ.get(name, value) for name, value in _MEMORY_ON_DEMAND.items()}
    return trial_environment(placement.threads) | (on_demand if placement.shared_gpus else {})


class ForkServer:
    """One server can serve every supervisor on its machine, so the libraries are imported and held once."""

    def __init__(self, preload: Sequence[str], threads: int) -> None:
        self._scratch = make_scratch()
        self.address = self._scratch / "server"
        # Listening starts here, so that a supervisor can connect while the imports still run.
        with listen(self.address) as listener:
            self.helper = processes.Helper(
                "tunekit.entry.forking",
                *[str(listener.fileno()), str(self._scratch), *preload],
                env=trial_environment(threads),
                log=subprocess.DEVNULL,
                descriptors=[listener.fileno()],
            )
        self.address.with_suffix(".pid").write_text(str(self.helper.process.pid))

    def close(self) -> None:
        self.helper.dismiss()
        shutil.rmtree(self._scratch, ignore_errors=True)


class Host(Protocol):
    """Starts an attempt's processes, and knows which they are."""

    scratch: Path

    def launch(self, launch: Launch) -> None: ...

    def sources(self) -> list[Readable]:
        """Readable when `exits` has news."""

    def exits(self) -> list[Exited]: ...

    def processes(self) -> list[psutil.Process]: ...

    def unmet_needs(self) -> str:
        """What the attempt waits for from Ray, if anything."""

    def release(self, is_orderly: bool) -> None:
        """The attempt is over. Unless `is_orderly`, its exit was never announced."""


class Hosts(Protocol):
    def host(self, keep_waiting: Callable[[], bool], code: Code) -> Host | None:
        """`None` once `keep_waiting`, which is called a few times a second, says no."""

    def close(self) -> None: ...


class Reaper:
    """A supervisor's handle on the process that forks its attempts."""

    def __init__(self, wire: Wire, ready: ReaperReady) -> None:
        self.scratch = ready.scratch
        self.process = psutil.Process(ready.pid)
        self.code_server = CodeServerHandle(self.scratch)
        self._wire = wire
        self._forker = wire
        """To the process that has forked the present attempt."""
        self._launched: list[Launch] = []
        self._known: list[psutil.Process] = []

    @property
    def is_well(self) -> bool:
        self._wire.drain()
        return not self._wire.closed and not processes.is_stopped(self.process)

    def launch(self, launch: Launch) -> None:
        self._launched.append(launch)
        is_forked = self.code_server.start is Start.IS_FORKED
        self._forker = self.code_server.wire if is_forked and self.code_server.wire else self._wire
        self._forker.try_send(launch)

    def sources(self) -> list[Readable]:
        return [] if self._forker.closed else [self._forker]

    def exits(self) -> list[Exited]:
        exits: list[Exited] = self._forker.drain()
        if self._forker.closed and not exits:
            # Its children die with it.
            return [Exited(launch.folder, -signal.SIGKILL, launch.rank) for launch in self._launched]
        return exits

    def processes(self) -> list[psutil.Process]:
        # With the reaper killed, nobody holds the tree together any more.
        roots = [] if processes.is_alive(self.process) else self._known
        self._known = processes.with_descendants(roots) or processes.descendants(self.process)
        return [process for process in self._known if process != self.code_server.process]

    def unmet_needs(self) -> str:
        return ""

    def release(self, is_orderly: bool) -> None:
        self._launched = []
        if not is_orderly:
            self.kill()  # It is frozen, and might still launch the attempt later.

    def kill(self) -> None:
        self.code_server.stop()
        processes.kill_all(lambda: processes.with_descendants([self.process]), 5)
        self._wire.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


class Launcher:
    """Keeps one reaper alive: from the shared server if that answers, else from a server of its own."""

    def __init__(self, preload: Sequence[str], threads: int, shared: Path | None = None) -> None:
        self._preload = preload
        self._threads = threads
        self._shared = shared
        self._server: ForkServer | None = None
        self._reaper: Reaper | None = None

    @classmethod
    def of(cls, placement: Placement) -> "Launcher":
        return cls(placement.preload, placement.threads, placement.fork_server)

    def host(self, keep_waiting: Callable[[], bool] = lambda: True, code: Code | None = None) -> Reaper | None:
        if self._reaper and self._reaper.is_well:
            return self._reaper
        self.close()
        if self._shared:
            try:
                self._reaper = _connect(self._shared, keep_waiting)
            except (OSError, WireClosed):
                self._shared = None  # It is dead or frozen.
            else:
                return self._reaper
        self._server = ForkServer(self._preload, self._threads)
        try:
            self._reaper = _connect(self._server.address, keep_waiting)
        except (OSError, WireClosed) as error:
            libraries = ", ".join(dict.fromkeys(name.split(".")[0] for name in self._preload))
            message = f"the fork server failed while importing {libraries} ({error}); try `isolation: spawn`"
            raise TunekitError(message) from error
        return self._reaper

    def close(self) -> None:
        if self._reaper:
            self._reaper.kill()
        if self._server:
            self._server.close()
        self._reaper = self._server = None


def _connect(address: Path, keep_waiting: Callable[[], bool]) -> Reaper | None:
    wire = Wire.connect(address)
    deadline = Deadline(_IMPORT_SECONDS)
    while not wire.closed and not deadline.passed:
        for ready in wire.drain(0.2):
            return Reaper(wire, ready)
        if _is_frozen(address):
            break
        if not keep_waiting():
            wire.close()
            return None
    wire.close()
    raise WireClosed("it did not answer")


def _is_frozen(address: Path) -> bool:
    server = processes.find(int(address.with_suffix(".pid").read_text()))
    return server is None or processes.is_stopped(server)
