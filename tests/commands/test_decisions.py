"""From a search to a decision: steer it, go on, confirm, retrain, and start the next one from it."""

import json
import sys

import pytest

import tunekit
from support.gated import epochs_run_again, open_gate, start_to_gate, write_gated

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

LUCKY = """
    import random

    def train(config, trial):
        luck = random.random() / 100 - (5 if trial.id == 2 else 0)
        state = {}
        for epoch in trial.epochs(state=state):
            with open("PROJECT/epochs.txt", "a") as ran:
                ran.write(f"{trial.id} {epoch}\\n")
            state["x"] = config["x"]
            trial.report(loss=config["x"] + luck + 1 / epoch, size=10 - config["x"])
"""


@pytest.mark.usefixtures("warm_server")
def test_a_live_search_is_steered_and_a_resume_keeps_what_was_set(project):
    receiver = [sys.executable, "-c", "import sys; open('told.jsonl', 'a').write(sys.stdin.read().strip() + '\\n')"]
    write_gated(project, trials=2, notify={"command": receiver})
    search, folder = start_to_gate(project), project.folder.path
    assert "queued" in project.run("add", folder, "x=0.25").stdout
    assert "trials is 4" in project.run("set", folder, "trials=4").stdout
    assert "cannot change" in project.run("set", folder, "metric=other", expect=2).stderr
    assert "there is no trial 9" in project.run("stop", folder, 9, expect=2).stderr
    project.run("stop", folder, 1)
    project.wait_for(lambda record: record.trials[1].is_final)
    open_gate(project)
    assert search.wait(120) == 0, project.output()
    status = project.status()
    assert [trial["status"] for trial in status["trials"]] == ["completed", "pruned", "completed", "completed"]
    assert status["trials"][2]["config"] == {"x": 0.25}
    [told] = map(json.loads, (project.root / "told.jsonl").read_text().splitlines())
    assert "finished" in told["text"]
    project.run("add", folder, "x=0.75")
    assert "`trials` stays 4" in (resumed := project.search()).stdout + resumed.stderr
    assert [trial["config"]["x"] for trial in project.status()["trials"][4:]] == [0.75]


@pytest.mark.usefixtures("warm_server")
@pytest.mark.usefixtures("mlflow_store")
def test_a_lucky_winner_is_found_out_and_the_true_one_is_retrained_and_taught(project):
    project.write(LUCKY, space={"x": {"grid": [1, 2, 3]}}, trials=None, scheduler="none", epochs=2).search()
    folder = project.folder.path
    assert project.status()["best"]["id"] == 2
    assert "trial 0: mean" in project.run("confirm", folder, "--top", 3, "--seeds", 2).stdout
    status, result = project.printed_status(), tunekit.load(folder)
    assert [entry["trial"] for entry in status["confirmed"]] == [0, 1, 2]
    for entry in status["confirmed"]:
        low, high = entry["interval"]
        assert low < entry["mean"] < high
        assert entry["scores"] == pytest.approx([entry["config"]["x"] + 0.5] * 2, abs=0.01)
    assert (status["best"]["id"], result.best.id, len(status["trials"])) == (0, 0, 3)
    assert result.best.checkpoint.exists()

    project.run("retrain", folder, "--set", "epochs=3", "--set", "mlflow=false", "--output", "final")
    final = tunekit.load(project.root / "final")
    assert (len(final.trials), final.best.config, final.best.epochs) == (1, {"x": 1}, 3)

    space = {"x": {"uniform": [1.5, 9]}, "new": {"uniform": [0, 1]}}
    project.write(name="next", space=space, warm_start=[str(folder)], trials=1, mlflow=False).search()
    assert tunekit.load(folder.parent / "next").trial(0).config["x"] == 1.5


def test_a_longer_training_goes_on_from_its_parents_checkpoint_and_files(project, warm_server):
    code = (
        LUCKY
        + """            with open(trial.dir / "log", "a") as log:
                log.write(str(epoch))
    """
    )
    settings = {"space": {"x": {"grid": [1, 2]}}, "trials": None, "scheduler": "none", "mlflow": False}
    project.write(code.replace("trial.id == 2", "False"), **settings, epochs=2).search()
    before = project.status()["trials"]
    project.search("--set", "epochs=4")

    status = project.status()
    assert [(trial["parent"], trial["epochs"]) for trial in status["trials"]] == [(None, 2), (None, 2), (0, 4), (1, 4)]
    assert [trial["checkpoint"] for trial in status["trials"][:2]] == [trial["checkpoint"] for trial in before]
    assert (status["best"]["id"], status["epochs_run"]) == (2, 8)
    assert [(project.folder.files(number) / "log").read_text() for number in (0, 2)] == ["12", "1234"]
    assert not epochs_run_again(project)


def test_a_function_of_a_script_is_confirmed_with_its_objects_and_its_code_as_they_were(project):
    script = """
        import fractions, tunekit
        scale = 1
        def train(config, trial):
            return {"loss": scale * float(config["x"].numerator) - 9 * (trial.id == 0)}
        space = {"x": {"grid": [fractions.Fraction(5), fractions.Fraction(1)]}}
        result = tunekit.search(train, metric="loss", mode="min", epochs=1, space=space, mlflow=False, quiet=True)
        scale = -1
        print([entry["mean"] for entry in result.confirm(seeds=2, quiet=True).confirmed])
        try:
            tunekit.load(result.folder).confirm(train, seeds=3)
        except tunekit.InputError as error:
            print(error)
    """
    means, refusal, *_ = project.python(script).stdout.splitlines()

    assert means == "[1.0, 5.0]"
    assert "cannot hold all of its values" in refusal


@pytest.mark.usefixtures("warm_server")
def test_each_retraining_trains_what_was_asked(project):
    code = "def train(trial):\n    return trial.suggest_float('x', 0, 1)"
    project.write(code, space=None, epochs=1, trials=1, mlflow=False).search()

    for x in (0.25, 2):
        project.run("retrain", "exp.yaml", "--set", f"space.x={x}")
        assert tunekit.load(project.root / "runs/exp-trial-0").best.score == x
    assert "another training" in project.run("retrain", "exp.yaml", "--output", "runs/exp", expect=2).stderr
    assert "not a hyperparameter" in project.run("retrain", "exp.yaml", "--set", "space.y=1", expect=2).stderr


@pytest.mark.usefixtures("warm_server")
def test_rules_constraints_and_a_front_decide_what_is_run_and_what_is_best(project):
    rules = {"require": ["x != 3"], "constraints": {"size": {"max": 8.5}}, "tradeoff": {"size": "min"}}
    code = LUCKY.replace("trial.id == 2", "False")
    project.write(code, space={"x": {"grid": [1, 2, 3, 4]}}, trials=None, epochs=2, mlflow=False, **rules).search()
    result = tunekit.load(project.folder.path)
    assert [trial["config"]["x"] for trial in project.status()["trials"]] == [1, 2, 4]
    assert result.best.config == {"x": 2}
    assert sorted(trial.config["x"] for trial in result.front) == [2, 4]
    assert all(trial.checkpoint.exists() for trial in result.front)
    assert len(result.plot.front().data) > 0


def test_steering_a_search_that_could_not_start_says_why(project):
    script = """
        import tunekit

        running = tunekit.start("exp.yaml", warm_start=["nowhere"], quiet=True)
        try:
            running.set(trials=4)
        except tunekit.InputError as error:
            print(error)
    """

    assert "nowhere" in project.write(LUCKY, mlflow=False).python(script).stdout


@pytest.mark.usefixtures("warm_server")
def test_a_confirmation_whose_seeds_failed_exits_with_1_and_runs_them_again_when_asked(project):
    code = "def train(config, trial): return float(open('PROJECT/outage').read()) + config['x'] + trial.seed % 7 / 99"
    (outage := project.root / "outage").write_text("1")
    project.write(code, epochs=1, trials=2, mlflow=False).search()
    outage.write_text("no number")

    failed = project.run("confirm", "exp.yaml", "--top", 1, "--seeds", 2, expect=1)
    outage.write_text("1")

    assert "--retry-failed" in failed.stdout
    assert "over 2 seeds" in project.search("--retry-failed").stdout


@pytest.mark.usefixtures("warm_server")
def test_a_population_that_dies_aborts_the_search(project):
    code = """
        def train(config, trial):
            (trial.dir / "plots").mkdir()
            state = {"w": 1.0}
            for _ in trial.epochs(state=state):
                state["w"] *= config["x"]
                trial.report(loss=state["w"])
    """
    project.write(code, trials=None, mlflow=False, scheduler={"type": "pbt", "population": 3, "interval": 2})

    project.search(expect=1)

    assert (project.status()["state"], project.status()["reason"]) == ("aborted", "population_died")
