"""Ask whether an MLflow store answers, without writing to it, for `tunekit check`.

A server is asked from a process of its own, which can be killed if MLflow's client hangs. That process sends a
`SyncProgress` once it has imported MLflow, and then its verdict: what is wrong, or `None`.
"""

import os
import sqlite3
import subprocess
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tunekit.system.clock import Deadline
from tunekit.system.processes import Helper, describe_exit, wire_to_parent
from tunekit.tracking.sync import ENVIRONMENT, SyncProgress
from tunekit.tracking.target import Target

_IMPORT_SECONDS = 60.0
_ANSWER_SECONDS = 10.0
_LOCK_SECONDS = 5.0


def trouble_with(target: Target, keep_waiting: Callable[[], bool]) -> str | None:
    """Return what is wrong with the store, or `None` if it answers or is a database that the search can create."""
    if target.database:
        return _trouble_with_database(target.database)
    helper = Helper(__name__, env=ENVIRONMENT, log=subprocess.DEVNULL)
    try:
        helper.wire.try_send(target)
        return _wait_for_the_verdict(helper, keep_waiting)
    finally:
        helper.kill()


def _wait_for_the_verdict(helper: Helper, keep_waiting: Callable[[], bool]) -> str | None:
    """Return the asking process's verdict, or why it gave none. The store's time only begins after the imports."""
    deadline = Deadline(_IMPORT_SECONDS)
    while keep_waiting() and not deadline.passed and not helper.wire.closed:
        for message in helper.wire.drain(0.1):
            if isinstance(message, str | None):
                return message
            deadline = Deadline(_ANSWER_SECONDS)
    if helper.wire.closed:
        return f"the process that asked it {describe_exit(helper.exit_code)}"
    return f"no answer within {deadline.seconds:.0f} s"


def _trouble_with_database(path: Path) -> str | None:
    """Check a SQLite store without MLflow's own client, which would create the file or its tables."""
    if not os.path.exists(path):
        nearest = next(parent for parent in path.parents if os.path.exists(parent))
        if os.access(nearest, os.W_OK) and nearest.is_dir():
            return None
        return f"cannot write to {nearest}"
    if not os.access(path, os.W_OK):
        return f"cannot write to {path}"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=_LOCK_SECONDS, uri=True)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master")
    except sqlite3.Error as error:
        return str(error)
    return None


def main() -> None:
    """Run the asking process."""
    from tunekit.tracking.worker import root_cause_text  # This also imports MLflow, before the store's time begins.

    owner = wire_to_parent()
    target: Target = owner.receive(_IMPORT_SECONDS)
    owner.try_send(SyncProgress())
    try:
        owner.try_send(_ask(target))
    except Exception as error:  # noqa: BLE001 - MLflow's stores raise anything
        owner.try_send(root_cause_text(error))


def _ask(target: Target) -> str | None:
    """Contact the store, and return why the search could not use it, if so. A store that does not answer raises."""
    is_a_folder = "://" not in target.uri.removeprefix("file://") and not target.uri.startswith("databricks")
    if is_a_folder:
        return "MLflow no longer writes to a plain folder; use sqlite:///mlflow.db or a server"
    if target.uri.startswith(("postgresql", "mysql", "mssql")):
        import sqlalchemy

        sqlalchemy.create_engine(target.uri).connect().close()  # MLflow's client would create its tables.
        return None
    from mlflow import MlflowClient

    experiment = MlflowClient(target.uri).get_experiment_by_name(target.experiment)
    if experiment and experiment.lifecycle_stage == "deleted":
        return target.deleted_experiment_message
    return None
