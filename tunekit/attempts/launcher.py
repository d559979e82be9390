"""Give a supervisor something that starts its attempts quickly.

A fork server imports the heavy libraries once. For each supervisor it forks a reaper, and that forks the attempts
(see `tunekit.entry.forking`). A server or reaper that is dead or frozen is replaced, and never waited for.
"""

import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import psutil

from tunekit.attempts.code_server_handle import CodeServerHandle, Start
from tunekit.attempts.environment import trial_environment
from tunekit.basics.errors import TunekitError
from tunekit.entry.forking import ReaperReady
from tunekit.entry.launch import Exited, Launch
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Placement
from tunekit.system import processes
from tunekit.system.clock import Deadline
from tunekit.system.files import make_scratch
from tunekit.system.wire import Readable, Wire, WireClosed, listen

_IMPORT_SECONDS = 600.0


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

    def launch(self, launch: Launch) -> None:
        """Start one process of the attempt."""

    def sources(self) -> list[Readable]:
        """Return what becomes readable when a process exits, for the supervisor to wait on."""

    def exits(self) -> list[Exited]:
        """Return the exits of the attempt's processes, without waiting."""

    def processes(self) -> list[psutil.Process]:
        """Return the attempt's processes, for the supervisor to measure and to kill."""

    def unmet_needs(self) -> str:
        """Describe the resources for which the attempt waits from Ray. The text is empty if it waits for none."""

    def release(self, is_orderly: bool) -> None:
        """Forget the attempt, which is over. `is_orderly` tells whether the host announced its exit."""


class Hosts(Protocol):
    def host(self, keep_waiting: Callable[[], bool], code: Code) -> Host | None:
        """Wait for a host. `keep_waiting` is called a few times a second; if it says no, the result is `None`."""

    def close(self) -> None: ...


class Reaper:
    """A supervisor's handle on the process that forks its attempts."""

    def __init__(self, wire: Wire, ready: ReaperReady) -> None:
        self.scratch = ready.scratch
        self.process = psutil.Process(ready.pid)
        self.code_server = CodeServerHandle(self.scratch)
        self._wire = wire
        self._forker = wire
        """The wire to the process that has forked the present attempt: the reaper, or the code server."""
        self._launched: list[Launch] = []
        self._known: list[psutil.Process] = []

    @property
    def is_well(self) -> bool:
        """Whether the reaper can still launch attempts. Reading its wire is what shows that it has died."""
        self._wire.drain()
        return not self._wire.closed and not processes.is_stopped(self.process)

    def launch(self, launch: Launch) -> None:
        """Ask for one process of an attempt: from the code server if that serves the attempt, or from the reaper."""
        self._launched.append(launch)
        self._forker = self._wire
        if self.code_server.start is Start.IS_FORKED and self.code_server.wire:
            self._forker = self.code_server.wire
        self._forker.try_send(launch)

    def sources(self) -> list[Readable]:
        return [] if self._forker.closed else [self._forker]

    def exits(self) -> list[Exited]:
        """Return the exits that the forking process has announced. A dead one announces none, so they are made up."""
        exits: list[Exited] = self._forker.drain()
        if self._forker.closed and not exits:
            # The process that forked them is gone, and its children die with it.
            return [Exited(launch.folder, -signal.SIGKILL, launch.rank) for launch in self._launched]
        return exits

    def processes(self) -> list[psutil.Process]:
        """Return the attempt's processes, for the supervisor to measure and to kill.

        They are the reaper's descendants other than the code server.
        """
        # Once the reaper is dead nothing holds the tree together, so those that were last seen are followed.
        orphans = [] if processes.is_alive(self.process) else processes.with_descendants(self._known)
        self._known = orphans or processes.descendants(self.process)
        return [process for process in self._known if process != self.code_server.process]

    def unmet_needs(self) -> str:
        return ""

    def release(self, is_orderly: bool) -> None:
        """Forget the attempt, which is over. If its exit was never announced, kill the reaper to have it replaced."""
        self._launched = []
        if not is_orderly:
            self.kill()  # The reaper is frozen, and might still launch the attempt later.

    def kill(self) -> None:
        """End the reaper, the code server and any attempt, and clean up, which a frozen reaper could not do itself."""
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
        """Return a working reaper, or `None` if `keep_waiting` says no while the libraries are still imported."""
        if self._reaper and self._reaper.is_well:
            return self._reaper
        self.close()
        if self._shared:
            try:
                self._reaper = _connect(self._shared, keep_waiting)
            except (OSError, WireClosed):
                self._shared = None  # The shared server is dead or frozen.
            else:
                return self._reaper
        self._reaper = self._from_a_server_of_its_own(keep_waiting)
        return self._reaper

    def _from_a_server_of_its_own(self, keep_waiting: Callable[[], bool]) -> Reaper | None:
        """Start a fork server for this supervisor alone, as on a node that has no shared one, and return its reaper."""
        self._server = ForkServer(self._preload, self._threads)
        try:
            return _connect(self._server.address, keep_waiting)
        except (OSError, WireClosed) as error:
            libraries = ", ".join(dict.fromkeys(name.split(".")[0] for name in self._preload))
            message = f"the fork server failed while importing {libraries} ({error}); try `isolation: spawn`"
            raise TunekitError(message) from error

    def close(self) -> None:
        """End the reaper, and the server if it is this launcher's own. A shared one still serves other supervisors."""
        if self._reaper:
            self._reaper.kill()
        if self._server:
            self._server.close()
        self._reaper = self._server = None


def _connect(address: Path, keep_waiting: Callable[[], bool]) -> Reaper | None:
    """Ask a fork server for a reaper, and wait while it imports. Raises `WireClosed` if it dies or never answers."""
    wire = Wire.connect(address)
    deadline = Deadline(_IMPORT_SECONDS)
    while not wire.closed and not deadline.passed:
        if messages := wire.drain(0.2):
            return Reaper(wire, messages[0])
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
