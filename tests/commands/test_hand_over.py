"""`best`, `compare`, `clean`, and a warm start from Optuna."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import optuna
import pytest
from ruamel.yaml import YAML

from support.project import TUNEKIT, shared_project
from support.serial import experiment
from tunekit.basics.errors import InputError
from tunekit.model.search_record import SearchRecord
from tunekit.planning.build import warm_start_configs
from tunekit.store.cleaning import DiskForecast

PROGRAM = """
    import os, sys
    from pathlib import Path

    values = dict(word.lstrip("-").split("=", 1) for word in sys.argv[2:])
    Path(sys.argv[1], "model").write_text(str(os.getpid()) + "x" * 10**5)
    print(f"loss={float(values['x']) + len(values['words']) + int(os.environ['SEED']) % 7!r}")
"""
SPACE = {"x": {"loguniform": [1e-6, 1e-5]}, "words": "it's $HOME", "api_key": "hunter2hunter2"}


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    with shared_project(tmp_path_factory.mktemp("hand over")) as project:
        command = {"run": "python train.py {dir}", "env": {"SEED": "{seed}"}}
        settings = {"epochs": 1, "trials": 4, "mlflow": False, "confirm": {"top": 1, "seeds": 3}}
        project.write(PROGRAM, trainable=None, command=command, space=SPACE, **settings).search()
        yield project


def into_a_file(project, *words):
    with (project.root / "printed").open("w") as file:
        subprocess.run([TUNEKIT, *words], cwd=project.root, stdout=file, check=True, timeout=60)
    return (project.root / "printed").read_text()


@pytest.mark.ray
@pytest.mark.xdist_group("hand_over")
class TestOneSearch:
    def test_best_has_every_digit_and_its_secret_only_in_a_file(self, search):
        config = search.folder.read().best.config

        assert YAML(typ="safe").load(into_a_file(search, "best", "exp.yaml")) == config
        assert json.loads(search.run("best", "exp.yaml", "--format", "json").stdout) == config | {"api_key": "***"}
        assert "hunter2" not in search.run("best", "exp.yaml", "--format", "command").stdout

    def test_its_command_line_gives_the_score_again_and_spares_the_trials_files(self, search):
        best = search.folder.read().best
        model = (search.folder.files(best.id) / "model").read_text()
        line = into_a_file(search, "best", "exp.yaml", "--format", "command")

        printed = subprocess.run(["sh", "-c", line], cwd="/", capture_output=True, text=True, timeout=60)

        assert printed.stdout == f"loss={best.score!r}\n", printed.stderr
        assert (search.folder.files(best.id) / "model").read_text() == model

    def test_compare_says_what_differs_and_what_the_scores_cannot_show(self, search):
        def edited_copy(name, old, new):
            journal = shutil.copytree(search.folder.path, search.folder.path.with_name(name)) / "journal.jsonl"
            journal.write_text(journal.read_text().replace(old, new))

        edited_copy("wider", '"loguniform":[1e-6,', '"loguniform":[1e-7,')
        compared = json.loads(search.run("compare", "runs", "--json").stdout)
        assert (compared["comparable"], list(compared["differences"]["space"])) == (True, ["x"])
        assert compared["notes"] == ["The confirmed winners of runs/exp and runs/wider cannot be told apart."]

        edited_copy("upward", '"mode":"min"', '"mode":"max"')
        shown = search.run("compare", "runs/exp", "runs/upward").stdout
        assert "not comparable, as these differ: mode" in shown
        assert "hunter2" not in shown

    def test_clean_lists_then_frees_and_leaves_the_winner_and_the_journal(self, search):
        def models():
            return sorted(int(path.parts[-3]) for path in search.folder.path.glob("trials/*/files/model"))

        journal, best = search.folder.journal.read_bytes(), search.folder.read().best.id
        assert "--yes would free 601 kB of 6 trials" in search.run("clean", "exp.yaml", "--keep", 1).stdout
        with search.folder.held():
            assert "is running" in search.run("clean", "exp.yaml", "--yes", expect=2).stderr
        assert models() == list(range(7))

        assert "Freed 601 kB" in search.run("clean", "exp.yaml", "--keep", 1, "--yes").stdout
        assert (models(), search.folder.journal.read_bytes()) == ([best], journal)


@pytest.mark.usefixtures("warm_server")
def test_a_leader_that_was_cleaned_starts_over_when_it_trains_longer(project):
    code = """
        def train(config, trial):
            state = {"sum": 0}
            for epoch in trial.epochs(state=state):
                state["sum"] += 1
                trial.report(loss=config["x"] / state["sum"])
    """
    project.write(code, epochs=2, trials=2, scheduler="none", mlflow=False).search()
    project.run("clean", "exp.yaml", "--keep", 1, "--yes")
    assert [bool(trial.checkpoints) for trial in project.folder.read().standing.ranking] == [True, False]

    project.search("--set", "epochs=3")

    forks = project.folder.read().forks
    assert [(fork.start, fork.score * 3, fork.incidents) for fork in forks] == [
        (start, pytest.approx(fork.config["x"]), []) for start, fork in zip((2, 0), forks, strict=True)
    ]


def test_files_that_will_fill_the_disk_are_foreseen_once(project, monkeypatch):
    project.folder.files(0).mkdir(parents=True)
    (project.folder.files(0) / "model").write_bytes(bytes(1000))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    forecast, trial = DiskForecast(project.folder), SimpleNamespace(id=0)

    enough, too_many, again = (forecast.warning_after(trial, left) for left in (5, 6, 6))

    assert (enough, again) == (None, None)
    assert "after about 5 more" in too_many
    assert "tunekit clean" in too_many


def test_a_warm_start_leaves_out_what_breaks_the_studys_constraint():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_constraint("at_least_half", 0.5 - x)
        return x

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, 12)

    starts = warm_start_configs(experiment({"x": {"uniform": [0, 1]}}, warm_start=study), SearchRecord())

    assert starts[0] == study.best_params
    assert min(start["x"] for start in starts) >= 0.5 > min(trial.value for trial in study.trials)


def test_an_optuna_study_gives_its_best_configs_and_is_only_read(tmp_path):
    def starts(source):
        return warm_start_configs(experiment({"x": {"uniform": [0, 1]}}, warm_start=source), SearchRecord())

    url = f"sqlite:///{tmp_path}/my study.db"
    study = optuna.create_study(storage=url, study_name="first", direction="maximize")
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 12)
    best = [{"x": x} for x in sorted((trial.value for trial in study.trials), reverse=True)[:10]]
    assert starts(url) == starts(study) == best

    optuna.create_study(storage=url, study_name="second")
    saved = (tmp_path / "my study.db").read_bytes()
    assert starts(f"{url}#first") == best
    (tmp_path / "other.db").write_text("no database" * 99)
    for source, words in (
        (url, "#NAME"),
        (f"{url}x", "no SQLite file"),
        (f"sqlite:///{tmp_path}/other.db", "cannot read"),
    ):
        with pytest.raises(InputError, match=words):
            starts(source)
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "my study.db").read_bytes()) == (
        ["my study.db", "other.db"],
        saved,
    )
