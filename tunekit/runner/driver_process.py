"""Start the driver process, and watch it. If it dies, freezes or never gets Ray started, the command says so."""

import os
import shutil
import time
from pathlib import Path

from tunekit.basics.errors import InputError
from tunekit.driver.messages import Alive, Done, Failed, StartSearch
from tunekit.protocol.attempt import STACK_SIGNAL
from tunekit.ray_backend.environment import PRELOADING_SUPERVISORS, ray_environment, ray_folder
from tunekit.scheduling.endings import Ending
from tunekit.system import processes
from tunekit.system.clock import WatchClock
from tunekit.system.files import make_scratch
from tunekit.system.machine import reachable_address

_START_SECONDS = 120.0
_LOOP_SECONDS = 90.0
_BYTES_KEPT_OF_A_LOG = 50_000


class DriverProcess:
    def __init__(
        self, address: str | None, takes_workers: bool = False, preloads: bool = False, runs_trials: bool = True
    ) -> None:
        """With `preloads`, Ray's workers import a supervisor's code before they are needed.

        Without `runs_trials`, this machine offers Ray no CPU and no GPU.
        """
        self._scratch = make_scratch()
        self._log = self._scratch / "driver.log"
        with self._log.open("ab") as log:
            self._helper = processes.Helper(
                "tunekit.ray_backend.driver",
                str(self._scratch),
                address or "",
                reachable_address() if takes_workers else "",
                "runs-trials" if runs_trials else "",
                env=ray_environment(address, takes_workers) | (PRELOADING_SUPERVISORS if preloads else {}),
                log=log,
                leads_a_session=True,
            )
        self._clock = WatchClock()
        self._suspension = processes.SuspensionWatch(self._helper.process)
        self._heard = 0.0
        self.is_searching = False
        self.snapshot = self._scratch / "code"
        """A private place for the snapshot of the code, which the driver removes if this process is killed."""

    @property
    def is_well(self) -> bool:
        """Whether it can run another search. Ask this only between two searches."""
        has_failed = any(isinstance(message, Failed) for message in self._helper.wire.drain())
        return not (has_failed or self._helper.wire.closed or self._helper.is_stopped)

    def run(self, order: StartSearch) -> None:
        self._heard, self.is_searching = self._clock.now(), False
        self._helper.wire.try_send(order)

    def stop(self, ending: Ending) -> None:
        self._helper.wire.try_send(ending)

    def poll(self, seconds: float) -> Done | Failed | None:
        """Return how the search has ended, or `None` while it runs. Raise `InputError` if the driver refuses it."""
        for message in self._helper.wire.drain(seconds):
            if isinstance(message, InputError):
                raise message
            if isinstance(message, Done | Failed):
                return message
            assert isinstance(message, Alive)
            self._heard, self.is_searching = self._clock.now(), True
        return self._death() or self._standstill()

    def _death(self) -> Failed | None:
        """Return a failure if the driver has exited, which it never does by itself while the command needs it.

        After an error, the last line of its log names the exception. After a signal, that line is unrelated.
        """
        code = self._helper.exit_code
        if code is None:
            if self._helper.wire.closed:
                time.sleep(0.01)  # It is about to exit, and a closed wire makes `poll` return at once.
            return None
        message = f"the driver {processes.describe_exit(code)}"
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
        has_an_error = code > 0 and last_line
        return Failed(f"{message}: {last_line}" if has_an_error else message)

    def _standstill(self) -> Failed | None:
        """Return a failure if the driver is alive but suspended or silent, so that the command never waits for ever."""
        now = self._clock.now()
        if self._suspension.is_overdue(now):
            return Failed("the driver was stopped by a signal, and not continued")
        if self.is_searching:
            limit = _LOOP_SECONDS
            message = f"the driver's loop has stood still for {limit:.0f} s; Ray may be frozen or lost"
        else:
            limit = _START_SECONDS
            message = f"Ray did not start, or could not be reached, within {limit:.0f} s"
        if now - self._heard <= limit:
            return None
        processes.send([self._helper.process], STACK_SIGNAL)  # It then writes its stacks to its log.
        time.sleep(0.2)
        return Failed(message)

    def save_logs(self, path: Path) -> None:
        """Copy the ends of the driver's and Ray's logs to `path`, so that the user can see why the driver has failed.

        The logs themselves are deleted with the scratch folder.
        """
        logs = ray_folder(self._scratch) / "session_latest" / "logs"
        with path.open("wb") as saved:
            for log in [self._log, *logs.glob("gcs_server.*"), *logs.glob("raylet.*")]:
                with log.open("rb") as file:
                    file.seek(max(0, os.fstat(file.fileno()).st_size - _BYTES_KEPT_OF_A_LOG))
                    saved.write(f"===== {log.name}\n".encode() + file.read())

    def close(self) -> None:
        """End the driver and all of Ray. Ray's processes are found by their session, even if the driver has died."""
        self._helper.dismiss()
        processes.kill_all(lambda: processes.session_of(self._helper.process), 5)
        shutil.rmtree(self._scratch, ignore_errors=True)
