"""The wheel, built from the tracked files alone and used away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tunekit.experiment.schema import json_schema

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wheel")]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked():
    return [name for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in tracked():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    dist = tmp_path_factory.mktemp("dist")
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", dist, ".", cwd=source)
    shutil.rmtree(source)
    [built] = dist.glob("tunekit_ray-*-py3-none-any.whl")
    return built


@pytest.fixture
def environment(wheel, tmp_path_factory):
    """Has the wheel, and borrows the dependencies of this environment."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=folder)
    # Python does not read the .pth files of a folder that is added this way, so an editable tunekit stays out.
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


def test_it_holds_every_file_of_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert held == {name for name in tracked() if name.startswith("tunekit/")}
    assert {"tunekit/py.typed", "tunekit/cli/templates/exp.yaml", "tunekit/views/templates/report.html"} <= held


@pytest.mark.ray
def test_its_command_writes_the_starter_and_searches_it(environment, project):
    tunekit = environment / "bin" / "tunekit"
    run(tunekit, "init", cwd=project.root)
    assert json.loads((project.root / "experiment.schema.json").read_text()) == json_schema()
    with (project.root / "train.py").open("a") as code:
        code.write("\nimport tunekit\nprint('imported', tunekit.__file__)\n")

    run(tunekit, "search", "exp.yaml", "--set", "trials=2", cwd=project.root)

    status = json.loads(run(tunekit, "status", "exp.yaml", "--json", cwd=project.root))
    assert (status["state"], len(status["trials"])) == ("finished", 2)
    assert [trial["incidents"] for trial in status["trials"]] == [[], []]
    assert Path(status["best"]["checkpoint"], "model.pt").is_file()
    assert status["mlflow"]["parent_run_id"]
    assert f"imported {environment}/lib/" in project.folder.log(0).read_text()
    imported = run(environment / "bin" / "python", "-c", "import tunekit; print(tunekit.__file__)", cwd=project.root)
    assert Path(imported.strip()).is_relative_to(environment)
