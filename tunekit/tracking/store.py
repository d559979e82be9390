"""Open an MLflow store, creating the database and the experiment if need be.

A SQLite store keeps its artifacts in a folder beside it. That folder lists every place at which it has been. So if the
database points to one of those, the two were moved together, and the database's paths can safely be corrected.
"""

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
    """Return a client for the store, and the id of the search's MLflow experiment."""
    database = target.database
    if database and not database.exists():
        _create_database(database)
    elif database:
        _check_readable(database)
        _follow_a_move(database)
    client = MlflowClient(target.uri)
    return client, _experiment_id(client, target)


def _experiment_id(client: MlflowClient, target: Target) -> str:
    """Return the id of the target's experiment, which is created if it does not exist."""
    experiment = client.get_experiment_by_name(target.experiment)
    if experiment is None:
        artifact_location = None
        if target.database:  # By default, a local store would put artifacts into the working directory.
            artifact_location = _record_the_location(target.database.with_name(_ARTIFACTS))
        try:
            return str(client.create_experiment(target.experiment, artifact_location))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            experiment = client.get_experiment_by_name(target.experiment)  # Another search has just created it.
    if experiment.lifecycle_stage == "deleted":
        raise MlflowException(target.deleted_experiment_message)
    return str(experiment.experiment_id)


def _check_readable(database: Path) -> None:
    """Raise if the database is locked or damaged. MLflow itself would retry for minutes, and say nothing."""
    with closing(sqlite3.connect(database, timeout=_LOCK_SECONDS)) as connection:
        connection.execute("SELECT count(*) FROM sqlite_master")


def _record_the_location(artifacts: Path) -> str:
    """Add the folder's present URI to its list of the places at which it has been, and return that URI.

    `_follow_a_move` knows by that list which paths in the database once meant this folder.
    """
    artifacts.mkdir(exist_ok=True)
    if artifacts.as_uri() not in _recorded_locations(artifacts):
        with (artifacts / _LOCATIONS).open("a") as file:
            file.write(f"{artifacts.as_uri()}\n")
    return artifacts.as_uri()


def _recorded_locations(artifacts: Path) -> set[str]:
    """Return every URI that this folder of artifacts has had, by which a move of the store is recognised."""
    path = artifacts / _LOCATIONS
    if not path.exists():
        return set()
    return set(path.read_text().split())


def _follow_a_move(database: Path) -> None:
    """Correct the absolute paths of artifacts after the store was moved. That takes SQL, as MLflow has no such call."""
    artifacts = database.with_name(_ARTIFACTS)
    earlier_locations = _recorded_locations(artifacts) - {artifacts.as_uri()}
    if not earlier_locations:
        return
    with closing(sqlite3.connect(database, timeout=_LOCK_SECONDS)) as connection, connection:
        has_tables = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone()
        if not has_tables:
            return
        in_use = {location for (location,) in connection.execute("SELECT artifact_location FROM experiments")}
        for old in earlier_locations & in_use:
            move = {"old": old, "new": _record_the_location(artifacts)}
            connection.execute("UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old", move)
            connection.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1)"
                " WHERE instr(artifact_uri, :old || '/') = 1",
                move,
            )


def _create_database(path: Path) -> None:
    """Create the database under another name first, as MLflow cannot open one whose creation was killed or raced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The draft's name begins like the database's, so `planning/shipping.py` leaves it out as well.
    draft = path.with_name(f"{path.name}.draft-{os.getpid()}")
    try:
        draft.unlink(missing_ok=True)
        MlflowClient(sqlite_uri(draft)).search_experiments(max_results=1)  # Any first request creates the tables.
        with suppress(FileExistsError):  # Another search was quicker. Unlike a rename, a link does not replace that.
            path.hardlink_to(draft)
    except PermissionError:  # This filesystem has no hard links.
        if not path.exists():
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
