"""Open an MLflow store, creating the database and the experiment if need be."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tunekit.tracking.target import Target, sqlite_uri

_LOCK_SECONDS = 10.0
_ARTIFACTS = "mlflow-artifacts"


def open_store(target: Target) -> tuple[MlflowClient, str]:
    """A client, and the experiment's id."""
    database = target.database
    if database and not database.exists():
        _create_database(database)
    elif database:
        _check_readable(database)
        _follow_a_move(database)
    client = MlflowClient(target.uri)
    experiment = client.get_experiment_by_name(target.experiment)
    if experiment is None:
        artifacts = _make_room_for_artifacts(database) if database else None
        try:
            return client, client.create_experiment(target.experiment, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            experiment = client.get_experiment_by_name(target.experiment)
    if experiment.lifecycle_stage == "deleted":
        raise MlflowException(f"the experiment {target.experiment!r} is deleted; restore it, or set mlflow.experiment")
    return client, experiment.experiment_id


def _make_room_for_artifacts(database: Path) -> str:
    """Or a local store would put them into the working directory."""
    (folder := database.with_name(_ARTIFACTS)).mkdir(exist_ok=True)
    return folder.as_uri()


def _check_readable(path: Path) -> None:
    """MLflow would retry a locked database for minutes, and say nothing."""
    with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as connection:
        connection.execute("SELECT count(*) FROM sqlite_master")


def _follow_a_move(path: Path) -> None:
    """MLflow holds absolute paths to artifacts, and has no call that changes them."""
    here = path.with_name(_ARTIFACTS)
    with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as connection, connection:
        if not here.is_dir() or not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
            return
        elsewhere = """
            SELECT artifact_location, run_uuid FROM experiments LEFT JOIN runs USING (experiment_id)
            WHERE artifact_location LIKE ? AND artifact_location != ?
        """
        runs = connection.execute(elsewhere, (f"file:%/{_ARTIFACTS}", here.as_uri())).fetchall()
        gone = {old for old, _ in runs if not os.path.exists(unquote(old.removeprefix("file://")))}
        for old in gone | {old for old, run in runs if run and (here / run).is_dir()}:
            move = {"old": old, "new": here.as_uri()}
            connection.execute("UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old", move)
            connection.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1)"
                " WHERE instr(artifact_uri, :old || '/') = 1",
                move,
            )


def _create_database(path: Path) -> None:
    """Under another name first: MLflow cannot open a database whose creation was killed or raced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.unlink(missing_ok=True)
        MlflowClient(sqlite_uri(draft)).search_experiments(max_results=1)
        with suppress(FileExistsError):  # Another search was quicker.
            path.hardlink_to(draft)
    except PermissionError:  # This filesystem has no hard links.
        if not path.exists():
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
