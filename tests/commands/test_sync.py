import shutil

import pytest

pytestmark = pytest.mark.usefixtures("warm_server")

CODE = """
    def train(config, trial):
        for epoch in trial.epochs():
            trial.report(loss=config["x"] + 1 / epoch)
"""


def test_a_search_keeps_its_store_until_a_copy_to_another_is_whole(project, mlflow_store, empty_database):
    project.write(CODE).search()
    own = project.status()["mlflow"]
    (project.root / "notes.db").write_text("This is no database, though it is named like one.")
    shutil.copy(empty_database, project.root / "other.db")

    assert "notes.db is not up to date" in project.run("sync", "exp.yaml", "--uri", "notes.db", expect=1).stderr
    assert project.status()["mlflow"] == own

    project.run("sync", "exp.yaml", "--uri", "other.db")
    assert project.status()["mlflow"]["uri"] == f"sqlite:///{project.root}/other.db"
    project.assert_mlflow_matches()
