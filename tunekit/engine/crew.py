"""The processes that run a search. A notebook keeps them warm for its next one."""

import atexit
import os
import threading
from collections.abc import Sequence
from typing import ClassVar

from tunekit.engine.driver_process import DriverProcess
from tunekit.supervision.launcher import ForkServer
from tunekit.supervision.plan import Plan

_WARM_SECONDS = 1800.0


class Crew:
    _spare: ClassVar["Crew | None"] = None
    _lock: ClassVar = threading.Lock()

    def __init__(self, plan: Plan, address: str | None) -> None:
        self._surroundings = _surroundings(address)
        self._libraries: tuple[Sequence[str], int] = (plan.preload, plan.threads)
        self._expiry: threading.Timer | None = None
        self.fork_server = ForkServer(*self._libraries)
        try:
            self.driver = DriverProcess(address)
        except BaseException:
            self.fork_server.close()
            raise

    @classmethod
    def hire(cls, plan: Plan, address: str | None) -> "Crew":
        """The spare one, unless it was started in another environment or has lost a process."""
        crew = cls._swap(None)
        if crew and crew._surroundings == _surroundings(address) and crew.driver.is_well:
            crew._preload(plan)
            return crew
        if crew:
            crew.close()
        return cls(plan, address)

    def keep_warm(self) -> None:
        self._expiry = threading.Timer(_WARM_SECONDS, self.dismiss_spare)
        self._expiry.daemon = True
        self._expiry.start()
        if other := self._swap(self):
            other.close()

    @classmethod
    def dismiss_spare(cls) -> None:
        if crew := cls._swap(None):
            crew.close()

    def close(self) -> None:
        try:
            self.driver.close()
        finally:
            self.fork_server.close()

    def _preload(self, plan: Plan) -> None:
        libraries, threads = self._libraries
        missing = _packages(plan.preload) - _packages(libraries)
        if missing or threads != plan.threads or self.fork_server.helper.exit_code is not None:
            self.fork_server.close()
            self._libraries = (plan.preload, plan.threads)
            self.fork_server = ForkServer(*self._libraries)

    @classmethod
    def _swap(cls, new: "Crew | None") -> "Crew | None":
        with cls._lock:
            old, cls._spare = cls._spare, new
        if old and old._expiry:
            old._expiry.cancel()
        return old


def _surroundings(address: str | None) -> object:
    return address, os.getcwd(), dict(os.environ)


def _packages(modules: Sequence[str]) -> set[str]:
    """Without those that looking at a result imports, and that are quick to import in a trial that wants them."""
    return {name.partition(".")[0] for name in modules} - {"numpy", "pandas", "scipy"}


atexit.register(Crew.dismiss_spare)
