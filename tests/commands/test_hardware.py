"""Whole searches on hardware that fails."""

import pytest

ECC = "CUDA error: uncorrectable ECC error encountered"
SETTINGS = {"scheduler": "none", "trials": None, "epochs": 3, "watchdog": {"retries": 0}}
CODE = f"""
    import os

    def train(config, trial):
        state = {{"n": 0}}
        for epoch in trial.epochs(state=state):
            if os.path.exists("PROJECT/broken") or (config["x"], epoch, trial.attempt) == (1, 2, 1):
                raise RuntimeError("{ECC}")
            state["n"] += 1
            trial.report(loss=config["x"] / state["n"])
"""


@pytest.mark.usefixtures("warm_server")
def test_a_trial_goes_on_after_an_ecc_error_without_a_retry_and_wins(project):
    output = project.write(CODE, space={"x": {"grid": [1, 2]}}, mlflow=False, **SETTINGS).search().stdout

    best = project.folder.read().best
    assert (best.config, best.score) == ({"x": 1}, 1 / 3)
    assert [(each.cause, each.action) for each in best.incidents] == [("hardware", "restart")]
    assert "restarting from epoch 1, on other hardware if there is any, which uses up no retry" in output


@pytest.mark.usefixtures("warm_server", "mlflow_store")
def test_a_search_with_no_good_hardware_aborts_says_so_in_every_view_and_can_be_resumed(project):
    (project.root / "broken").touch()
    output = project.write(CODE, space={"x": {"grid": [2, 3, 4]}}, concurrency=1, **SETTINGS).search(expect=1).stdout

    status = project.status()
    assert (status["state"], status["reason"]) == ("aborted", "hardware")
    assert {trial["status"] for trial in status["trials"]} == {"interrupted"}
    [warning] = (each["message"] for each in status["warnings"] if each["kind"] == "set_aside")
    client, runs = project.assert_mlflow_matches()
    note = client.get_run(status["mlflow"]["parent_run_id"]).data.tags["mlflow.note.content"]
    for view in (" ".join(output.split()), note):
        assert warning in view
        assert status["message"] in view
    headline = f"trial 0 met a hardware fault (hardware) at start-up, before it reported epoch 1: RuntimeError: {ECC}"
    assert headline in output
    assert headline in runs[0].data.tags["mlflow.note.content"]

    (project.root / "broken").unlink()
    project.search()
    assert [trial["status"] for trial in project.status()["trials"]] == ["completed"] * 3
