"""The driver and the fork server of a search. A notebook keeps them for its next search, which then starts sooner."""

import atexit
import os
import threading
from collections.abc import Sequence
from typing import ClassVar

from tunekit.attempts.launcher import ForkServer
from tunekit.protocol.plan import Plan
from tunekit.runner.driver_process import DriverProcess
from tunekit.system import gpus, machine

_WARM_SECONDS = 1800.0


class SearchProcesses:
    _idle: ClassVar["SearchProcesses | None"] = None
    _lock: ClassVar = threading.Lock()

    def __init__(self, plan: Plan, address: str | None) -> None:
        self._surroundings = _surroundings(plan, address)
        self._libraries: tuple[Sequence[str], int] = (plan.placement.preload, plan.placement.threads)
        self._expiry: threading.Timer | None = None
        self.fork_server = ForkServer(*self._libraries)
        try:
            takes_workers, is_local = plan.placement.takes_workers, plan.placement.runs_trials_locally
            self.driver = DriverProcess(address, takes_workers, _has_a_trial_on_each_cpu(plan), is_local)
        except BaseException:
            self.fork_server.close()
            raise

    @classmethod
    def acquire(cls, plan: Plan, address: str | None) -> "SearchProcesses":
        """Return the idle ones, or new ones if those were started in another environment or have lost a process."""
        processes = cls._swap(None)
        if processes and processes._surroundings == _surroundings(plan, address) and processes.driver.is_well:
            processes._renew_the_fork_server_if_needed(plan)
            return processes
        if processes:
            processes.close()
        return cls(plan, address)

    def keep_warm(self) -> None:
        """Leave them idle for the next search, and close them if none comes for a while."""
        self._expiry = threading.Timer(_WARM_SECONDS, self.close_idle)
        self._expiry.daemon = True
        self._expiry.start()
        if other := self._swap(self):
            other.close()

    @classmethod
    def close_idle(cls) -> None:
        if processes := cls._swap(None):
            processes.close()

    def close(self) -> None:
        """End both processes. The fork server is ended even if ending the driver fails."""
        try:
            self.driver.close()
        finally:
            self.fork_server.close()

    def _renew_the_fork_server_if_needed(self, plan: Plan) -> None:
        """Replace a kept fork server that has died, lacks one of this search's libraries, or has other threads.

        Libraries read their number of threads as they are imported, so a running server cannot change it.
        """
        libraries, threads = self._libraries
        missing = _packages(plan.placement.preload) - _packages(libraries)
        if missing or threads != plan.placement.threads or self.fork_server.helper.exit_code is not None:
            self.fork_server.close()
            self._libraries = (plan.placement.preload, plan.placement.threads)
            self.fork_server = ForkServer(*self._libraries)

    @classmethod
    def _swap(cls, new: "SearchProcesses | None") -> "SearchProcesses | None":
        """Make these the idle ones, and return those that were.

        A timer's thread may close the idle ones at any moment, so whoever takes them also cancels that timer.
        """
        with cls._lock:
            old, cls._idle = cls._idle, new
        if old and old._expiry:
            old._expiry.cancel()
        return old


def _has_a_trial_on_each_cpu(plan: Plan) -> bool:
    """Tell whether Ray's workers should import a supervisor's code in advance.

    Ray starts a worker for each CPU, so that pays only if each is going to be a supervisor.
    """
    placement, cpus = plan.placement, machine.cpus()
    takes_one_cpu = placement.threads == placement.ranks == 1 and not placement.nested
    is_limited_by_gpus = placement.gpu > 0 and gpus.count() > 0
    return takes_one_cpu and not is_limited_by_gpus and (plan.rules.concurrency or cpus) >= cpus


def _surroundings(plan: Plan, address: str | None) -> object:
    """Return what the processes took on at their start, and cannot change."""
    return address, plan.placement.takes_workers, os.getcwd(), dict(os.environ)


def _packages(modules: Sequence[str]) -> set[str]:
    """Return the packages that are worth a new fork server.

    Looking at a result imports the ones left out, so a notebook gains them between any two searches.
    """
    return {name.partition(".")[0] for name in modules} - {"numpy", "optuna", "pandas", "scipy"}


atexit.register(SearchProcesses.close_idle)
