"""Ray's folder, and the environment variables that must be set before Ray is imported."""

import os
import secrets
from pathlib import Path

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
# A node that has ended is noticed after five seconds, and one that is frozen after about a minute.
_WITH_WORKERS = {"RAY_health_check_failure_threshold": "5", "RAY_health_check_period_ms": "1000"}

PRELOADING_SUPERVISORS = {"RAY_preload_python_modules": "tunekit.ray_backend.actor"}
"""Ray starts a worker for each CPU. With this, they import a supervisor's code while they wait for work."""


def ray_environment(address: str | None, has_workers: bool = False) -> dict[str, str]:
    """Return the variables for a process that starts Ray, or that joins the user's own at `address`."""
    private = _FOR_A_PRIVATE_RAY | (_WITH_WORKERS if has_workers else {})
    # A token of its own keeps other users of the machine out, and Ray out of the home folder.
    return _FOR_ANY_RAY | ({} if address else private | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})


def move_the_token_to_a_file(scratch: Path) -> None:
    """Have Ray read its token from a private file, so that no process which it starts has it in its environment.

    Training code often logs its environment, and whoever has the token can run code as this user.
    """
    if token := os.environ.pop("RAY_AUTH_TOKEN", None):
        token_file(scratch).touch(0o600)
        token_file(scratch).write_text(token)
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(token_file(scratch))


def token_file(scratch: Path) -> Path:
    return scratch / "token"


def ray_folder(scratch: Path) -> Path:
    """Ray makes its folder writable for everyone. Inside the private scratch folder, nobody else can reach it."""
    return scratch / "ray"
