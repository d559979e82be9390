"""Open an MLflow store, creating the database and the experiment if need be."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tunekit.tracking.target import Target, sqlite_uri

_LOCK_SECONDS = 10.0
_ARTIFACTS = "mlflow-artifacts"
_LOCATIONS = ".tunekit-locations"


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
        # Or a local store would put artifacts into the working directory.
        artifacts = _note_location(database.with_name(_ARTIFACTS)) if database else None
        try:
            return client, client.create_experiment(target.experiment, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            experiment = client.get_experiment_by_name(target.experiment)
    if experiment.lifecycle_stage == "deleted":
        raise MlflowException(f"the experiment {target.experiment!r} is deleted; restore it, or set mlflow.experiment")
    return client, experiment.experiment_id


def _check_readable(path: Path) -> None:
    """MLflow would retry a locked database for minutes, and say nothing."""
    with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as connection:
        connection.execute("SELECT count(*) FROM sqlite_master")


def _note_location(artifacts: Path) -> str:
    """The folder lists each place at which it has been, which is the proof that it has moved. Returns its URI."""
    artifacts.mkdir(exist_ok=True)
    if artifacts.as_uri() not in _locations(artifacts):
        with (artifacts / _LOCATIONS).open("a") as file:
            file.write(f"{artifacts.as_uri()}\n")
    return artifacts.as_uri()


def _locations(artifacts: Path) -> set[str]:
    path = artifacts / _LOCATIONS
    return set(path.read_text().split()) if path.exists() else set()


def _follow_a_move(path: Path) -> None:
    """MLflow holds absolute paths to artifacts, and has no call that changes them."""
    here = path.with_name(_ARTIFACTS)
    earlier = _locations(here) - {here.as_uri()}
    with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as connection, connection:
        if not earlier or not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
            return
        for old in earlier & {row[0] for row in connection.execute("SELECT artifact_location FROM experiments")}:
            move = {"old": old, "new": _note_location(here)}
            connection.execute("UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old", move)
            connection.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1)"
                " WHERE instr(artifact_uri, :old || '/') = 1",
                move,
            )


def _create_database(path: Path) -> None:
    """Under another name first: MLflow cannot open a database whose creation was killed or raced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft-{os.getpid()}")  # Mirrors and shipping know it by its start.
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
