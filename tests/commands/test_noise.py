"""Smoothed scores, repeats and PBT in whole searches."""

import pytest

import tunekit
from tunekit.model.events import Reported
from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView
from tunekit.views.summary import summary_text

EPISODES = """
    import sys
    skill = int(sys.argv[1].partition("=")[2])
    for episode in range(1, 41):
        print(f"step {episode * 100} loss={-skill + (90 if (episode + skill // 100) % 2 == 0 else -90)}", flush=True)
"""
DESCENT = """
    import torch

    def train(config, trial):
        weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = torch.optim.SGD([weight], lr=config["x"])
        for _ in trial.epochs(model=torch.nn.ParameterList([weight]), optimizer=optimizer):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            trial.report(loss=weight.item())
"""


def test_recent_is_the_mean_of_the_latest_tenth_and_forgets_a_huge_value():
    trial = TrialRecord(0, Objective("loss", "min", "recent"), unit="step")
    for step in range(1, 101):
        trial.apply(Reported(0, 1, step, {"loss": 1e30 if step == 1 else float(step)}))
    trial.apply(Reported(0, 1, 100, {}, further=(155.0,)))

    assert [score.compared for score in trial.scores[8:11]] == [9, 10, 10.5]
    assert trial.score == (sum(range(91, 101)) + 155) / 11


@pytest.mark.parametrize(("rule", "score"), [("best", 1), ("last", 9), ("mean", 4.8), ("recent", 7)])
def test_episodes_that_end_at_one_step_all_count(bench, rule, score):
    def train(config, trial):
        for step, value in (4, 6), (8, 3), (8, 1), (16, 5), (16, 9):
            trial.report(loss=value, step=step)
        return {}

    trial = bench.run(train, steps=16, score=rule)

    assert (trial.status, trial.score, trial.warnings) == ("completed", score, [])


@pytest.mark.usefixtures("warm_server")
def test_the_summary_says_when_one_report_decides_and_recent_mends_it(project):
    settings = {"trainable": None, "command": "python train.py", "epochs": None, "steps": 4000, "trials": None}
    project.write(EPISODES, **settings, space={"x": {"grid": [100, 200]}}, score="last", scheduler="none", mlflow=False)

    assert "under `score: recent` trial 1 wins, with -200" in project.search().stdout
    assert project.status()["best"]["id"] == 0
    project.search("--fresh", "--set", "score=recent")
    assert (project.status()["best"]["id"], project.status()["best"]["score"]) == (1, -200)


def test_a_program_is_repeated_on_its_folds(project, mlflow_store, warm_server):
    code = "import sys\nprint('loss=', {'--x=a': [1, 9, 8], '--x=b': [3, 5, 4]}[sys.argv[2]][int(sys.argv[1])])"
    space = {"x": {"grid": ["a", "b"]}}
    project.write(code, trainable=None, command="python train.py {repeat}", space=space, epochs=1, repeats=3)

    assert "3 of 3: 3, 5, 4; mean 4 (95%: 1.516 to 6.484)" in project.search().stdout
    best = project.status()["best"]
    assert (best["config"], best["score"], best["repeats"]) == ({"x": "b"}, 4, [3, 5, 4])
    assert project.assert_mlflow_matches()[1][1].data.metrics["best_loss"] == 4


@pytest.mark.usefixtures("warm_server")
def test_a_fork_trains_with_its_own_rate_and_retrain_follows_the_schedule(project):
    scheduler = {"type": "pbt", "population": 4, "interval": 2}
    project.write(DESCENT, epochs=12, scheduler=scheduler, score="last", mlflow=False, checkpoints={"keep": 1}).search()
    retraining = project.run("retrain", project.folder.path)

    result = tunekit.load(project.folder.path)
    schedule = result.best.schedule
    ends = [*(each["position"] for each in schedule[1:]), 12]
    travelled = sum((end - each["position"]) * each["config"]["x"] for each, end in zip(schedule, ends, strict=True))
    assert len(schedule) > 1
    assert f"schedule   {len(schedule) - 1} change" in retraining.stdout
    assert result.best.score == pytest.approx(-travelled)
    assert tunekit.load(f"{project.folder.path}-trial-{result.best.id}").best.score == result.best.score
    assert len(list(project.folder.path.glob("trials/*/checkpoints/*"))) == 1
    assert "The winner&#39;s schedule" in result.report().read_text()
    assert "48 run\n" in summary_text(SearchView.read(project.folder.path)) + "\n"


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize("loop", ["range(4)", "trial.epochs()"])
def test_pbt_stops_at_code_that_saves_nothing(project, loop):
    code = f"def train(config, trial):\n    for _ in {loop}:\n        trial.report(loss=1)"
    project.write(code, scheduler="pbt", mlflow=False)

    assert "PBT needs a checkpoint" in project.search(expect=1).stdout


@pytest.mark.ray
def test_a_population_keeps_its_supervisors_over_a_selection(project):
    code = """import os
def train(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        trial.report(loss=config["x"], reaper=os.getppid())
"""
    scheduler = {"type": "pbt", "population": 4, "interval": 1}
    project.write(code, epochs=4, scheduler=scheduler, concurrency=2, resources={"cpu": 0.5}, mlflow=False).search()

    trials = project.folder.read().trials.values()
    reapers = [{each.history[at].metrics["reaper"] for each in trials if at in each.history} for at in (1, 4)]
    assert reapers[1] >= reapers[0]
    assert len(reapers[1]) <= 2
