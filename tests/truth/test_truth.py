"""`TUNEKIT_TRUTH_CASES=2000 pytest tests/truth` runs more cases, from the seed `TUNEKIT_TRUTH_SEED` on."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.without_ray import add_a_gpu, ray_replaced
from truth.case import Case
from truth.commands import Installed, InThisProcess
from truth.steps import hand_over, take_steps
from truth.user import User
from tunekit.views import pages

FIRST = int(os.environ.get("TUNEKIT_TRUTH_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("TUNEKIT_TRUTH_CASES", "120")))


@pytest.fixture(scope="module")
def quick_reports(tmp_path_factory):
    """Without the plots, and the megabytes of their library."""
    plotly = tmp_path_factory.mktemp("plotly")
    (plotly / "package_data").mkdir()
    (plotly / "package_data" / "plotly.min.js").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "_PLOTS", [])
        patch.setattr(pages, "find_spec", lambda name: SimpleNamespace(origin=plotly / "__init__.py"))
        patch.setattr("tunekit.analysis.importances.FEWEST_TRIALS", 1000)
        yield


@pytest.fixture(scope="module")
def without_ray():
    with ray_replaced():
        yield


@pytest.fixture
def play(request, quick_reports, monkeypatch):
    # In memory if possible, as every checkpoint is synced.
    home = Path(tempfile.mkdtemp(prefix="truth-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
    monkeypatch.setattr("sys.path", list(sys.path))  # The driver adds to it.
    monkeypatch.setenv("COLUMNS", "200")

    def play(seed, commands, steps=None, scheduler=None, **choices):
        case = Case(seed, home, **choices)
        if scheduler:
            case.settings["scheduler"] = scheduler
            case.settings.pop("target", None)
        if case.shares_a_gpu:
            add_a_gpu(monkeypatch)
        if case.settings["mlflow"]:
            shutil.copy(request.getfixturevalue("empty_database"), case.folder.parent)
        user = User(case, commands(case))
        try:
            take_steps(user, steps)
            if seed % 3 == 0:
                hand_over(user)
        except BaseException:
            print(f"TUNEKIT_TRUTH_SEED={seed} TUNEKIT_TRUTH_CASES=1, in {home}", *user.diary, sep="\n")
            raise
        shutil.rmtree(home)
        return user.truth

    return play


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_search_tells_the_truth(play, seed):
    play(seed, InThisProcess)


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize("scheduler", ["auto", "median", {"type": "asha", "reduction": 2}], ids=str)
def test_a_search_of_enough_trials_is_pruned_by_its_schedulers_rule(play, scheduler):
    truth = play(FIRST, InThisProcess, ["kill", "resume"], form="loop", is_large=True, scheduler=scheduler)

    assert "pruned" in [trial.status for trial in truth.own]


@pytest.mark.ray
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("form", "steps"),
    [
        ("loop", ["kill", "edit", "interrupt", "resume", "raise_length", "confirm"]),
        ("program with a file", ["crash", "kill", "raise_length", "retrain"]),
        ("objective", ["kill", "constrain", "confirm"]),
    ],
)
def test_the_installed_command_tells_the_truth(play, form, steps):
    play(FIRST, Installed, steps, form=form, mlflow=form == "loop", from_python=False)
