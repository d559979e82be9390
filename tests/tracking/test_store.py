import shutil

import pytest

from tunekit.tracking.target import Target, sqlite_uri

pytestmark = pytest.mark.slow


def opened(folder):
    from tunekit.tracking.store import open_store

    return open_store(Target(sqlite_uri(folder / "mlflow.db"), "exp"))


def artifacts(client, run):
    """The client's own calls remember where a run's artifacts were, for as long as the process lives."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(client.get_run(run).info.artifact_uri)


@pytest.fixture
def old(tmp_path, empty_database):
    """A store's folder, and its one run."""
    (folder := tmp_path / "old 100%").mkdir()
    shutil.copy(empty_database, folder)
    client, experiment = opened(folder)
    run = client.create_run(experiment).info.run_id
    client.log_text(run, "text", "before.txt")
    return folder, run


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_artifacts_follow_a_store_that_was_moved_or_copied(tmp_path, old, carry):
    folder, run = old
    carry(folder, between := tmp_path / "between")
    opened(between)
    carry(between, new := tmp_path / "né w")

    client, experiment = opened(new)
    for each in run, client.create_run(experiment).info.run_id:
        artifacts(client, each).log_artifact(__file__)

    assert [file.path for file in artifacts(client, run).list_artifacts()] == ["before.txt", "test_store.py"]
    assert [file.is_relative_to(new) for file in tmp_path.rglob("test_store.py")] == [True, True]


def test_a_database_that_was_moved_alone_keeps_its_artifacts_where_they_are(tmp_path, old):
    folder, run = old
    (tmp_path / "new" / "mlflow-artifacts").mkdir(parents=True)
    shutil.move(folder / "mlflow.db", tmp_path / "new")
    unmounted = folder.rename(tmp_path / "unmounted")

    client, _ = opened(tmp_path / "new")
    unmounted.rename(folder)

    assert [file.path for file in artifacts(client, run).list_artifacts()] == ["before.txt"]


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_store_that_left_before_its_first_artifact_takes_that_along(tmp_path, empty_database, carry):
    (folder := tmp_path / "old").mkdir()
    shutil.copy(empty_database, folder)
    opened(folder)
    carry(folder, tmp_path / "new")

    client, experiment = opened(tmp_path / "new")
    artifacts(client, client.create_run(experiment).info.run_id).log_artifact(__file__)

    assert [file.is_relative_to(tmp_path / "new") for file in tmp_path.rglob("test_store.py")] == [True]
