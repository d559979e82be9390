"""Ask whether an MLflow store answers, without writing to it. A server is asked from a process of its own."""

import os
import sqlite3
import subprocess
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tunekit.system.clock import Deadline
from tunekit.system.processes import Helper, describe_exit, wire_to_parent
from tunekit.tracking.sync import ENVIRONMENT, Progress
from tunekit.tracking.target import Target

_IMPORT_SECONDS, _ANSWER_SECONDS, _LOCK_SECONDS = 60.0, 10.0, 5.0


def trouble_with(target: Target, keep_waiting: Callable[[], bool]) -> str | None:
    """`None` if it answers, or is a database that the search can create."""
    if target.database:
        return _trouble_with_database(target.database)
    helper = Helper(__name__, env=ENVIRONMENT, log=subprocess.DEVNULL)
    try:
        helper.wire.try_send(target)
        deadline = Deadline(_IMPORT_SECONDS)
        while keep_waiting() and not deadline.passed and not helper.wire.closed:
            for message in helper.wire.drain(0.1):
                if isinstance(message, str | None):
                    return message
                deadline = Deadline(_ANSWER_SECONDS)
        if helper.wire.closed:
            return f"the process that asked it {describe_exit(helper.exit_code)}"
        return f"no answer within {deadline.seconds:.0f} s"
    finally:
        helper.kill()


def _trouble_with_database(path: Path) -> str | None:
    """MLflow's own client would create the file, or its tables."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        return f"cannot write to {nearest}"
    if nearest != path:
        return None
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=_LOCK_SECONDS, uri=True)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master")
    except sqlite3.Error as error:
        return str(error)
    return None


def main() -> None:
    from tunekit.tracking.worker import reason

    owner = wire_to_parent()
    target: Target = owner.receive(_IMPORT_SECONDS)
    owner.try_send(Progress())  # The imports are done, so from here on a wait is the store's.
    try:
        owner.try_send(_ask(target))
    except Exception as error:  # noqa: BLE001 - MLflow's stores raise anything
        owner.try_send(reason(error))


def _ask(target: Target) -> str | None:
    if "://" not in target.uri.removeprefix("file://") and not target.uri.startswith("databricks"):
        return "MLflow no longer writes to a plain folder; use sqlite:///mlflow.db or a server"
    if target.uri.startswith(("postgresql", "mysql", "mssql")):
        import sqlalchemy

        sqlalchemy.create_engine(target.uri).connect().close()  # MLflow's client would create its tables.
        return None
    from mlflow import MlflowClient

    experiment = MlflowClient(target.uri).get_experiment_by_name(target.experiment)
    if experiment and experiment.lifecycle_stage == "deleted":
        return f"the experiment {target.experiment!r} is deleted; restore it, or set mlflow.experiment"
    return None
