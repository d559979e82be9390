"""A large project gets an overlay, or else a refusal whose lines work when they are pasted."""

import ast
import os
import re
import subprocess

import pytest
from ruamel.yaml import YAML

from support.sources import contents, held, many_files, script, write
from tunekit.basics.errors import InputError
from tunekit.protocol.plan import Placement
from tunekit.supervision.folder.working_folder import WorkingFolder
from tunekit.workspace import too_large, way
from tunekit.workspace.workdir import Workdir

COUNTS = script("return sum(len(files) for top in ('images', '../old') for _, _, files in os.walk(top))")


@pytest.fixture
def low_bound(monkeypatch):
    """A copy may have 100 files, and a survey stops after 500."""
    for module in (way, too_large):
        monkeypatch.setattr(module, "MOST_FILES", 100)
    monkeypatch.setattr(way, "SMALL_FILES", 20)
    monkeypatch.setattr(way, "_MOST_ENTRIES_SURVEYED", 500)


def large_project(root):
    write(root, {"train.py": COUNTS, "images/prepare.py": ""})
    for name in range(20):
        many_files(root / "images" / str(name), 40)
    many_files(root.parent / "old", 150)


@pytest.mark.usefixtures("low_bound", "with_mounts")
def test_an_overlay_shows_every_file_and_places_next_to_none(bench, root, tmp_path):
    large_project(root)
    code = held(root)
    folder = WorkingFolder(code, Placement(None), Workdir(tmp_path / "other/trials/0"))

    folder.open()
    placed = sum(len(files) for _, _, files in os.walk(tmp_path / "other"))
    folder.close(has_ended_well=True)

    assert placed < 10
    assert bench.run(code, epochs=1).score == 951


@pytest.mark.usefixtures("low_bound", "with_mounts")
@pytest.mark.parametrize(("line", "seen"), [("3", 891), ("images/*/3", 931), ("images/19/39", 950), ("../old", 801)])
def test_ignore_holds_beyond_what_the_survey_has_listed(bench, root, line, seen):
    large_project(root)

    assert bench.run(held(root, ignore=[line]), epochs=1).score == seen


@pytest.mark.usefixtures("low_bound")
@pytest.mark.parametrize(("key", "seen"), [("shared", 951), ("ignore", 0)])
def test_without_an_overlay_it_is_refused_and_the_lines_work_in_python(bench, root, key, seen):
    large_project(root)
    with pytest.raises(InputError, match=r"images: (over )?\d+ files") as refusal:
        held(root, snapshot=root.parents[1] / "refused", workdir="copy")

    pasted = ast.literal_eval(re.search(f"`{key}=(.*?)`", str(refusal.value))[1])

    assert bench.run(held(root, workdir="copy", **{key: pasted}), epochs=1).score == seen


@pytest.mark.usefixtures("low_bound")
def test_a_large_repository_around_the_experiment_can_be_left_out(bench, root):
    write(root, {"train.py": script("return 1")})
    many_files(root.parent / "others", 150)
    subprocess.run(["git", "init", "-q"], cwd=root.parent, check=True)

    with pytest.raises(InputError, match=r'`root="\."`'):
        held(root, snapshot=root.parents[1] / "refused", workdir="copy")
    assert bench.run(held(root, workdir="copy", root="."), epochs=1).score == 1


@pytest.mark.usefixtures("warm_server", "with_mounts")
def test_check_says_which_way_and_why_and_a_refusal_works_in_the_file(project):
    name = "weights: [1], 'é' #1"
    project.write(script(f"return os.path.getsize({name!r})"), epochs=1, trials=1, mlflow=False)
    (project.root / name).touch()
    assert "a copy of the project, as it is small" in project.run("check", "exp.yaml").stdout
    with (project.root / name).open("w") as file:
        file.truncate(too_large.MOST_BYTES + 1)
    assert "an overlay on the project, as it has" in project.run("check", "exp.yaml").stdout

    refused = project.search("--set", "workdir=copy", expect=2).stderr
    assert not project.folder.path.exists()
    for key, status in (("shared", 0), ("ignore", 1)):
        pasted = YAML(typ="safe").load(re.search(f"`({key}: .*?)`", refused)[1])
        project.write(epochs=1, trials=1, mlflow=False, workdir="copy", **pasted).search("--fresh", expect=status)
    assert "`ignore` hides" in project.run("explain", "exp.yaml").stdout


@pytest.mark.ray
@pytest.mark.usefixtures("with_mounts")
def test_ray_tasks_ranks_and_rerun_all_work_in_the_overlay(project):
    source = """
        import os, ray
        def count():
            open("images/0", "w").close()
            return len(os.listdir("images"))
        def train(config):
            return ray.get(ray.remote(num_cpus=0)(count).remote(), timeout=60) + count()
    """
    many_files(project.root / "images", way.SMALL_FILES)
    before = contents(project.root / "images")
    project.write(source, epochs=1, trials=1, mlflow=False).search()
    assert project.status()["best"]["score"] == 2 * way.SMALL_FILES

    source = """
        import os, time
        def train(config, trial):
            open(f"images/rank-{trial.rank}", "w").close()
            while not (os.path.exists("images/rank-0") and os.path.exists("images/rank-1")):
                time.sleep(0.01)
            trial.report(loss=len(os.listdir("images")))
    """
    project.write(source, epochs=1, trials=1, mlflow=False, ranks=2).search("--fresh")

    assert f"loss={way.SMALL_FILES + 2}" in project.run("rerun", "exp.yaml", 0).stdout
    assert (project.status()["best"]["score"], contents(project.root / "images")) == (way.SMALL_FILES + 2, before)
