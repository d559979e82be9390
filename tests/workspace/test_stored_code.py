"""Trials run the code as it was when the snapshot was taken."""

import os
import py_compile
import shutil
import subprocess
import sys
import venv
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.bench import losses
from support.sources import experiment, held, write
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build, provenance, shipping
from tunekit.planning.closures import fingerprint
from tunekit.workspace import source_collector, sources

CODE = {
    "train.py": """
        import multiprocessing, pathlib, subprocess, sys
        sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))
        import helper
        def in_child():
            import lazy
            sys.exit(lazy.VALUE * 1)
        def loss():
            import above
            from package.inner import VALUE
            (child := multiprocessing.get_context("spawn").Process(target=in_child)).start()
            child.join()
            other = subprocess.check_output([sys.executable, "-m", "package"])
            data = float(pathlib.Path(__file__).with_name("data.txt").read_text()) * float(open("data.txt").read())
            return helper.VALUE * above.VALUE * VALUE * child.exitcode * float(other) * data * 1
        def train(config):
            return {"loss": loss()}
        if __name__ == "__main__":
            print("loss =", loss())
    """,
    "helper.py": "VALUE = 1 * 1",
    "lazy.py": "VALUE = 1 * 1",
    "../above.py": "VALUE = 1 * 1",
    "package/__init__.py": "",
    "package/inner.py": "VALUE = 1 * 1",
    "package/__main__.py": "from .inner import VALUE; print(VALUE * 1)",
    "bin/run.sh": '#!/bin/bash\ncd "$(dirname "${BASH_SOURCE[0]}")/.."\n# * 1\n' + f"{sys.executable} train.py",
    "data.txt": "1",
    ".gitignore": "helper.py",
}


def edit(root):
    for file in root.parent.rglob("*.py"):
        file.write_text(file.read_text().replace("* 1", "* 7"))
        py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    (root / "bin/run.sh").write_text("echo loss = 7")


def delete(root):
    shutil.rmtree(root / "package")
    for file in [*root.parent.rglob("*.py"), root / "bin/run.sh"]:
        file.unlink()


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("change", [edit, delete])
@pytest.mark.parametrize(
    ("code", "settings"),
    [
        ({"trainable": "train.py:train"}, {}),
        ({"trainable": "train:train"}, {"spawn": True}),
        ({"command": "python train.py"}, {}),
        ({"command": "python -m train"}, {}),
        ({"command": "bash -e bin/run.sh"}, {}),
        ({"command": "./bin/run.sh"}, {}),
    ],
    ids=str,
)
def test_no_change_reaches_a_trial(bench, root, code, settings, change):
    write(root, CODE)
    code = held(root, **code)
    change(root)

    trial = bench.run(code, epochs=1, **settings)

    assert losses(trial) == {1: 1}, bench.folder.log(0).read_text()


@pytest.mark.slow
def test_no_edit_reaches_the_workers_of_torchrun(bench, root):
    write(root, CODE)
    options = "--nproc-per-node 1 --master-addr 127.0.0.1 --master-port 0"
    code = held(root, command=f"python -m torch.distributed.run {options} train.py")
    edit(root)

    assert losses(bench.run(code, epochs=1)) == {1: 1}, bench.folder.log(0).read_text()


@pytest.mark.parametrize("code", [{"trainable": "train.py:train"}, {"command": "python train.py"}], ids=str)
def test_a_traceback_has_the_users_path_and_the_text_that_ran(bench, root, code):
    write(root, {"train.py": "def train(config):\n    assert 'as it ran' == ''\nif __name__ == '__main__': train(0)"})
    code = held(root, **code)
    write(root, {"train.py": "pass\n'as it is now'\n"})

    [incident] = bench.run(code, retries=0).incidents

    assert incident.location == "train.py:2 in train"
    assert "assert 'as it ran'" in incident.stack
    assert "sitecustomize" not in incident.stack


@pytest.mark.parametrize("is_left_over", [False, True])
def test_a_module_that_trials_generate_is_read_as_they_wrote_it(bench, root, is_left_over):
    source = """
        import sys
        sys.dont_write_bytecode = True
        def train(config):
            with open("generated.py", "w") as file:
                file.write(f"VALUE = {config['x']}")
            import generated
            return {"loss": generated.VALUE}
    """
    write(root, {"train.py": source} | ({"generated.py": "VALUE = 9"} if is_left_over else {}))
    code = held(root)

    assert [bench.run(code, config={"x": x}, epochs=1).score for x in (1, 2)] == [1, 2]


@pytest.mark.parametrize("place", ["env", "project/exp/.venv"])
def test_another_environments_python_and_scripts_run_from_that_environment(bench, root, place):
    venv.create(environment := root.parents[1] / place, symlinks=True)
    [packages] = environment.glob("lib/python*/site-packages")
    write(packages, {"only_there.py": "print('loss = 3')"})
    write(environment, {"bin/launch": '#!/bin/sh\nexec "$(dirname "$0")/python" "$@"'})
    write(root, {"train.py": "import only_there"})

    for program in "python", "launch":
        shutil.rmtree(root.parents[1] / "snapshot", ignore_errors=True)
        code = held(root, command={"run": [f"{environment}/bin/{program}", "train.py"]})

        assert bench.run(code, epochs=1).score == 3
        assert list(code.project.stored_files()) == [str(root / "train.py")]


def test_another_python_keeps_its_own_sitecustomize(bench, root):
    write(root, {"train.py": "import sitecustomize as s; print('loss =', s.WHO)", "own/sitecustomize.py": "WHO = 3"})
    python = shutil.which("python3", path=os.defpath) or sys.executable
    code = held(root, command={"run": [python, "train.py"], "env": {"PYTHONPATH": "own"}})
    write(root, {"train.py": "print('loss = 2')"})

    assert bench.run(code, epochs=1).score == 3
    assert code.project.snapshot.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("command", ["python train.py", "python -I train.py"])
def test_settings_files_are_those_of_the_start(bench, root, command):
    source = "print('loss =', int(open('conf/model.yaml').read()[-1]) * int(open('../base.toml').read()[-1]))"
    write(root, {"train.py": source, "conf/model.yaml": "depth: 2", "../base.toml": "a = 3"})
    code = held(root, command=command)
    write(root, {"train.py": "print('loss = 0')", "conf/model.yaml": "depth: 5", "../base.toml": "a = 7"})

    assert bench.run(code, epochs=1).score == 6


def test_an_editable_install_does_not_win_over_the_copy(bench, root, tmp_path, monkeypatch):
    source = "import my_package\ndef train(config): return {'loss': my_package.VALUE}"
    write(root, {"train.py": source, "../../elsewhere/src/my_package/__init__.py": "VALUE = 1"})
    monkeypatch.syspath_prepend(tmp_path / "elsewhere" / "src")
    code = held(root)
    write(tmp_path, {"elsewhere/src/my_package/__init__.py": "VALUE = 77"})

    assert bench.run(code, epochs=1).score == 1


def test_the_projects_own_package_hides_one_that_is_installed(root, tmp_path, monkeypatch):
    write(root, {"train.py": "import helpers\ndef train(): pass", "helpers/__init__.py": ""})
    write(tmp_path, {"other/helpers/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "other")

    assert all(path.is_relative_to(root) for path in sources.read_sources(experiment(root)))


def test_the_commit_is_recorded_without_a_write_to_the_repository(root):
    write(root, {"train.py": "def train(): pass", "notes": "1"})
    subprocess.run(
        "git init -q && git add -A && git -c user.name=a -c user.email=a@b commit -qm 1", shell=True, cwd=root
    )
    os.utime(root / "train.py", (1, 1))
    index = (root / ".git/index").read_bytes()

    clean = build.describe(experiment(root))["source"]["git"]
    write(root, {"notes": "22"})

    assert (len(clean), build.describe(experiment(root))["source"]["git"]) == (40, f"{clean}-dirty")
    assert (root / ".git/index").read_bytes() == index


def test_a_library_in_any_folder_is_no_code(root, tmp_path, monkeypatch):
    write(root, {"train.py": "import a_library\ndef train(): pass"})
    write(tmp_path, {"libs/a_library/__init__.py": "", "libs/a_library-1.0.dist-info/METADATA": ""})
    monkeypatch.syspath_prepend(tmp_path / "libs")

    assert list(sources.read_sources(experiment(root))) == [root / "train.py"]


@pytest.mark.usefixtures("warm_server")
def test_a_file_that_trials_read_is_code_and_one_that_they_only_write_is_not(project):
    source = """
        import json
        def train(config):
            open("out/config.yaml", "w").write(str(config))
            return json.load(open("params.json"))["scale"] * float(open("rate.txt").read())
    """
    files = {"params.json": '{"scale": 2}', "rate.txt": "3", "out/config.yaml": "by hand"}
    write(project.root, files)
    project.write(source, epochs=1, trials=1, mlflow=False).search()

    write(project.root, {"out/config.yaml": "by hand again"})
    project.search("--set", "trials=2")
    write(project.root, {"params.json": '{"scale": 5}', "rate.txt": "7"})
    refused = project.search("--set", "trials=3", expect=2)
    project.search("--set", "trials=3", "--code", "old")

    assert "(params.json, rate.txt)" in refused.stderr
    assert [trial["score"] for trial in project.status()["trials"]] == [6, 6, 6]


def test_in_the_project_an_edit_is_noticed(root):
    write(root, {"train.py": "def train(): pass"})
    code = held(root, workdir="project")
    write(root, {"train.py": "def train(): pass  # A comment."})
    assert sources.edited_in_place(code.project) == ""

    write(root, {"train.py": "def train(): return 1"})
    assert sources.edited_in_place(code.project) == "train.py"


def test_a_resume_names_the_edited_files_but_not_for_comments(root):
    write(root, CODE)
    record = SearchRecord(experiment=build.describe(experiment(root)), trials={0: SimpleNamespace(scores=[1])})

    def changes():
        return provenance.code_edits(record, build.describe(experiment(root)), experiment(root))

    write(root, {"helper.py": "# It's new.\n\nVALUE = 1 * 1  # So is this.\n", "plot.py": "pass"})
    assert changes() == ""
    write(root, {"../above.py": "VALUE = '#2'"})
    (root / "lazy.py").unlink()
    assert changes() == "../above.py, lazy.py"


def test_settings_that_have_a_key_of_an_experiment_are_code_and_experiments_are_not(root):
    settings = {"model.yaml": "encoder:\n  trainable: false", "job.yaml": "command: fit\nmetric: acc"}
    write(root, {"train.py": "def train(): pass", "exp.yaml": "trainable: a:b\nmetric: m\nmode: min"} | settings)

    assert {path.name for path in sources.read_sources(experiment(root))} == {"train.py", *settings}


def test_an_objects_private_settings_are_code_and_its_caches_are_not():
    class Objective:
        def __init__(self, rate, cache):
            self._rate, self._cache = rate, cache

    assert fingerprint(Objective(0.1, {})) == fingerprint(Objective(0.1, {1: 2})) != fingerprint(Objective(0.2, {}))


def test_what_a_search_puts_into_mlflow_is_no_code(root):
    artifact = "runs/mlflow-artifacts/1/run/artifacts/best-config.json"
    write(root, {"train.py": "def train(): pass", "config.json": "{}", artifact: "{}"})

    assert set(sources.read_sources(experiment(root))) == {root / "train.py", root / "config.json"}


def test_a_large_folder_is_bounded_and_gives_what_is_imported_first(root, monkeypatch):
    monkeypatch.setattr(source_collector, "MOST_FILES", 10)
    clutter = {f"a{number}.py": "" for number in range(20)} | {"env/pyvenv.cfg": "", "env/tool.py": ""}
    write(root, {"train.py": "import z\ndef train(): pass", "z/__init__.py": ""} | clutter)

    found = sources.read_sources(experiment(root))

    assert len(found) == 10
    assert {root / "train.py", root / "z/__init__.py"} <= set(found)


@pytest.mark.parametrize("is_too_large", [False, True])
def test_a_node_gets_the_same_code(bench, root, tmp_path, monkeypatch, is_too_large):
    monkeypatch.setattr(shipping, "MOST_FILES", 1 if is_too_large else 100)
    write(root, CODE | {".gitignore": "", "train.py": CODE["train.py"].replace("import above", "import lazy as above")})
    code = held(root)
    edit(root)

    packed = shipping.pack(code.project, tmp_path / "code.zip")
    zipfile.ZipFile(packed.archive).extractall(copy := tmp_path / "node")
    packed.finish_unpacking(copy)
    shutil.rmtree(code.project.snapshot)
    shipped = None if packed.obstacle else (packed.folder, str(copy))
    code = code.on_a_node(replace(code.project, snapshot=copy / shipping.SNAPSHOT, shipped=shipped, survey=None))

    assert bool(packed.obstacle) == is_too_large
    assert losses(bench.run(code, epochs=1)) == {1: 1}, bench.folder.log(0).read_text()


@pytest.mark.ray
def test_a_search_holds_its_code_for_ray_tasks_too_and_a_resume_applies_the_edit(project):
    source = """
        import os, time, ray
        @ray.remote(num_cpus=0)
        def scale():
            import helper
            return helper.SCALE
        def train(config, trial):
            done = []
            for epoch in trial.epochs(done=done):
                done.append(epoch)
                while epoch == 2 and not os.path.exists("data/go"):
                    time.sleep(0.05)
                trial.report(loss=config["x"] * (ray.get(scale.remote()) if epoch == 2 else 100))
    """
    write(project.root, {"helper.py": "SCALE = 1", "data/empty": ""})
    settings = {"epochs": 2, "trials": None, "mlflow": False, "scheduler": "none", "concurrency": 1}
    with project.write(source, space={"x": {"grid": [1]}}, **settings).start() as search:
        try:
            project.wait_for(lambda record: record.best)
            write(project.root, {"helper.py": "SCALE = 0.25"})
        finally:
            (project.root / "data" / "go").touch()
        assert search.wait(120) == 0

    done = project.write(space={"x": {"grid": [1, 2]}}, **settings).search("--code", "new")

    first, second = project.status()["trials"]
    assert (first["score"], second["score"]) == (1, 0.5)
    assert None not in (first["code"], second["code"])
    assert first["code"] != second["code"]
    assert "the training code has changed (helper.py)" in done.stdout + done.stderr
