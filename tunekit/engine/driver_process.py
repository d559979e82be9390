"""Start the driver process, and watch it."""

import os
import secrets
import shutil
import time
from pathlib import Path

from tunekit.engine.orders import Alive, Done, Failed, Run
from tunekit.spec.errors import InputError
from tunekit.system import processes
from tunekit.system.clock import WatchClock
from tunekit.system.files import make_scratch
from tunekit.training.protocol import STACK_SIGNAL
from tunekit.watchdog.endings import Ending

_START_SECONDS = 120.0
_LOOP_SECONDS = 90.0

_FOR_ANY_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The journal does the job of Tune's snapshots.
    "MLFLOW_DISABLE_TELEMETRY": "true",  # A user's callback may import it.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_FOR_A_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps every listener on loopback.
    "RAY_AUTH_MODE": "token",
    "RAY_memory_monitor_refresh_ms": "0",  # Ray's monitor kills the newest worker, not the leaking trial.
    "RAY_health_check_failure_threshold": "1000",  # A suspended machine is not a lost node.
    "RAY_worker_niceness": "0",  # Trials wait for their supervisors, which Ray would run at a lower priority.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # Nothing reads these without a dashboard.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}


def ray_environment(address: str | None) -> dict[str, str]:
    # A token of its own keeps other users of the machine out, and Ray out of the home folder.
    return _FOR_ANY_RAY | ({} if address else _FOR_A_PRIVATE_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})


class DriverProcess:
    def __init__(self, address: str | None) -> None:
        self._scratch = make_scratch()
        self._log = self._scratch / "driver.log"
        with self._log.open("ab") as log:
            self._helper = processes.Helper(
                "tunekit.engine.driver",
                str(self._scratch),
                address or "",
                env=ray_environment(address),
                log=log,
                leads_a_session=True,
            )
        self._clock = WatchClock()
        self._stop_watch = processes.StopWatch(self._helper.process)
        self._heard = 0.0
        self.is_searching = False

    @property
    def is_well(self) -> bool:
        """Between searches."""
        has_failed = any(isinstance(message, Failed) for message in self._helper.wire.drain())
        return not (has_failed or self._helper.wire.closed or self._helper.is_stopped)

    def run(self, run: Run) -> None:
        self._heard, self.is_searching = self._clock.now(), False
        self._helper.wire.offer(run)

    def stop(self, ending: Ending) -> None:
        self._helper.wire.offer(ending)

    def poll(self, seconds: float) -> Done | Failed | None:
        """Raises `InputError` if the driver refuses the search."""
        wire = self._helper.wire
        for message in wire.drain(seconds):
            if isinstance(message, InputError):
                raise message
            if not isinstance(message, Alive):
                assert isinstance(message, Done | Failed)
                return message
            self._heard, self.is_searching = self._clock.now(), True
        now = self._clock.now()
        if (code := self._helper.exit_code) is not None:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2][-300:] if code > 0 else ""
            return Failed(f"the driver {processes.describe_exit(code)}{f': {last_words}' if last_words else ''}")
        if wire.closed:
            time.sleep(0.01)
        if self._stop_watch.is_overdue(now):
            return Failed("the driver was stopped by a signal, and not continued")
        if now - self._heard > (_LOOP_SECONDS if self.is_searching else _START_SECONDS):
            processes.send([self._helper.process], STACK_SIGNAL)
            time.sleep(0.2)
            if self.is_searching:
                return Failed(f"the driver's loop has stood still for {_LOOP_SECONDS:.0f} s; Ray may be frozen or lost")
            return Failed(f"Ray did not start, or could not be reached, within {_START_SECONDS:.0f} s")
        return None

    def save_logs(self, path: Path) -> None:
        """The ends of the driver's and Ray's logs, which are otherwise deleted."""
        logs = self._scratch / "session_latest" / "logs"
        with path.open("wb") as saved:
            for log in [self._log, *logs.glob("gcs_server.*"), *logs.glob("raylet.*")]:
                with log.open("rb") as file:
                    file.seek(max(0, os.fstat(file.fileno()).st_size - 50_000))
                    saved.write(f"===== {log.name}\n".encode() + file.read())

    def close(self) -> None:
        self._helper.dismiss()
        processes.kill_all(lambda: processes.session_of(self._helper.process), 5)
        shutil.rmtree(self._scratch, ignore_errors=True)
