"""A trial reads the project by relative paths, and what it writes by them is its own."""

import os
import shutil
import subprocess
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.bench import Bench, losses
from support.sources import FORMS, contents, held, many_files, script, write
from tunekit.basics.errors import InputError
from tunekit.protocol.plan import Placement
from tunekit.supervision.folder.working_folder import WorkingFolder
from tunekit.workspace import workdir as workdir_module
from tunekit.workspace.workdir import Workdir

pytestmark = pytest.mark.usefixtures("each_way")
GIT = "git -c user.name=a -c user.email=a@b"


def made(bench, trial):
    return contents(bench.folder.workdir(trial.id).path)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_relative_reads_work_also_above_and_through_the_file(bench, root, form):
    paths = "'a.txt', 'images/2', '../sets/b.txt', '../../c.txt', pathlib.Path(__file__).resolve().parents[1] / 'd.txt'"
    source = script(f"return sum(int(open(path).read()) for path in ({paths})) + len(os.listdir('images'))")
    files = {"a.txt": "1000", "../sets/b.txt": "20000", "../../c.txt": "300000", "../d.txt": "4000000"}
    write(root, {"train.py": source, **files})
    many_files(root / "images", 500)

    trial = bench.run(held(root, **form), epochs=1)

    assert (trial.score, made(bench, trial)) == (4321502, {})


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_writes_never_reach_the_users_files(bench, root, form):
    source = script(
        "os.makedirs('out/logs', exist_ok=True)",
        "open('out/0', 'w').write('new'); open('out/1', 'a').write('more'); os.remove('out/2')",
        "open('out/logs/tmp', 'w').write('log'); os.replace('out/logs/tmp', 'out/logs/a')",
        "open('large', 'w').write('small'); open('../above.txt', 'w').write('new'); shutil.rmtree('old')",
        "return 1",
    )
    write(root, {"train.py": source, "large": "x" * 100_000, "../above.txt": "old"})
    many_files(root / "out", 70)
    many_files(root / "old", 70)
    code, before = held(root, **form), contents(root.parent)

    trial = bench.run(code, epochs=1)

    assert trial.status == "completed", trial.incidents
    assert made(bench, trial) == {"out/0": "new", "out/1": "1more", "out/logs/a": "log", "large": "small"}
    assert contents(root.parent) == before


def test_libraries_that_write_by_themselves_reach_only_the_trials_copy(torch_bench, root):
    source = script(
        "import pickle, pandas, sqlite3, torch",
        "torch.save(torch.ones(1), 'out/0'); pandas.DataFrame({'a': [1]}).to_parquet(os.path.realpath('out/1'))",
        "sqlite3.connect('out/new.db').execute('create table rows (a)'); os.system('echo 1 > out/2')",
        "return float(pickle.loads(pickle.dumps(torch.save)) is torch.save)",
    )
    write(root, {"train.py": source})
    many_files(root / "out", 70)
    before = contents(root)

    trial = torch_bench.run(held(root), epochs=1)

    assert (trial.score, contents(root)) == (1, before)
    assert sorted(path.name for path in torch_bench.folder.made_by(trial.id)) == ["0", "1", "2", "new.db"]


@pytest.mark.parametrize("folder", ["images", "data"])
def test_a_change_to_the_data_by_another_process_fails_no_trial(bench, root, folder):
    change = f"echo 7 > {root}/{folder}/new; echo 7 > {root}/{folder}/0; rm -f {root}/{folder}/1"
    write(root, {"train.py": script(f"open('{folder}/' + '0').read()", f"os.system({change!r})", "return 1")})
    many_files(root / folder, 70)
    os.utime(root / folder / "0", (0, 0))

    trial = bench.run(held(root), epochs=1)

    assert (trial.status, trial.incidents, made(bench, trial)) == ("completed", [], {})


def test_a_trial_gets_the_whole_repository_and_git_changes_nothing_in_it(bench, root):
    source = script(
        "assert not subprocess.check_output('git status --porcelain', shell=True)",
        f"subprocess.run('echo 2 > ../tracked && {GIT} stash && git stash pop && {GIT} commit -am second', shell=True)",
        "return len(subprocess.check_output('git log --format=%s', shell=True).split())",
    )
    write(root, {"train.py": source, "../tracked": "1"})
    os.utime(root.parent / "tracked", (1, 1))  # git reads a file again whose time is too near that of its index.
    subprocess.run(f"git init -q && git add -A && {GIT} commit -q -m first", shell=True, cwd=root.parent, check=True)
    subprocess.run("git worktree add -q ../tree", shell=True, cwd=root.parent, check=True)
    subprocess.run("touch -d @1 tracked && git status", shell=True, cwd=root.parents[1] / "tree", check=True)
    files = [path for path in root.parent.rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]

    for folder in (root, root.parents[1] / "tree" / "exp"):
        trial = bench.run(held(folder, snapshot=folder.parent.with_suffix(".code")), epochs=1)

        assert trial.score == 2, bench.folder.log(trial.id).read_text()
        assert list(bench.folder.workdir(trial.id).entries()) == ["..", "../tracked"]
    assert [path.read_bytes() for path in root.parent.rglob("*") if path.is_file()] == before


def test_an_environment_is_not_copied_and_still_runs(bench, root, each_way):
    venv.create(root / ".venv", symlinks=True)
    [packages] = root.glob(".venv/lib/python*/site-packages")
    write(packages, {"only_there.py": "LOSS = 3", "large": "x" * 20_000_000})
    write(root, {"train.py": "import only_there as o; print('loss =', o.LOSS); open('.venv/note', 'w')"})
    if each_way != "no mounts":
        write(root, {"train.py": (root / "train.py").read_text() + "; open(o.__file__, 'w')"})
    code = held(root, command=".venv/bin/python train.py")

    assert bench.run(code, epochs=1).score == 3
    assert code.project.survey.size < 1000
    assert ((root / ".venv/note").exists(), (packages / "only_there.py").read_text()) == (False, "LOSS = 3")


def test_searches_are_hidden_but_a_file_that_is_named_in_one_is_there(tmp_path, root, bench):
    source = script("return len(os.listdir('runs')) + int(open('runs/first/trials/3/work/model').read())")
    earlier = {
        f"runs/{name}/{file}": "40" for name in ("first", "second") for file in ("search.lock", "trials/3/work/model")
    }
    write(root, {"train.py": source, **earlier})
    inside = Bench(root / "runs" / "exp", bench.launcher)

    try:
        assert inside.run(held(root), epochs=1).score == 41
    finally:
        inside.recorder.close()


def test_a_file_above_the_root_that_nothing_names_gets_the_fix_and_that_works(bench, root):
    write(root, {"train.py": script("return int(open('..' + chr(47) + 'corpus'[::1]).read())"), "../corpus": "5"})

    [incident] = bench.run(held(root), epochs=1).incidents
    shutil.rmtree(root.parents[1] / "snapshot")

    assert 'inputs=["../corpus"]' in incident.fix
    assert bench.run(held(root, inputs=["../corpus"]), epochs=1).score == 5


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("HERE = pathlib.Path(__file__).parent\n    kinds = ('', 'old', 'new'); print(config['old'])", []),
        ("TOP = pathlib.Path(__file__).parents[1]\n    open(TOP / 'old' / 'a')", ["old"]),
        ("open(os.path.join(os.pardir, 'old', 'a'))", ["old"]),
        ("open(f'../o{config}/a')", ["old"]),
    ],
)
def test_a_neighbour_is_there_only_if_the_code_names_it_as_a_path(root, line, named):
    write(root, {"train.py": script(line), "../old/a": "", "../new/b.py": ""})

    assert held(root).project.named == tuple(str(root.parent / name) for name in named)


def test_a_rename_that_a_mount_refuses_costs_a_restart_and_no_retry(bench, root, each_way):
    lines = (
        "os.rename('out', 'old')",
        "open('a', 'w').close(); os.replace('a', 'data/a')",
        "return len(os.listdir('old'))",
    )
    write(root, {"train.py": script(*lines), "out/model": "", "data/set": ""})

    trial = bench.run(held(root), epochs=1, retries=0)

    assert (trial.status, trial.score) == ("completed", 1), trial.incidents
    assert trial.attempts == (1 if each_way == "no mounts" else 2)
    assert set(contents(root)) == {"train.py", "out/model", "data/set", "data/a"}


@pytest.mark.parametrize("files", [3, 150])
def test_a_trial_can_remove_a_folder_above_the_root(bench, root, files):
    write(root, {"train.py": script("found = len(os.listdir('../old'))", "shutil.rmtree('../old')", "return found")})
    many_files(root.parent / "old", files)

    assert bench.run(held(root), epochs=1).score == len(os.listdir(root.parent / "old")) == files


def test_a_trial_that_removes_a_shared_folder_is_told_so(bench, root):
    write(root, {"train.py": script("shutil.rmtree('cache')"), "cache/a": ""})

    [incident] = bench.run(held(root, shared=["cache"]), epochs=1).incidents

    assert "`cache` is shared" in incident.fix


def test_a_path_through_the_default_shared_folder_stays_in_the_trial(bench, root):
    lines = (
        "open('data/../a', 'w').write('1')",
        "(pathlib.Path('data/set/x').resolve().parents[2] / 'b').write_text('2')",
    )
    write(root, {"train.py": script(*lines, "return 1"), "data/set/x": "", "a": "mine", "b": "mine"})

    trial = bench.run(held(root), epochs=1)

    assert (made(bench, trial), (root / "a").read_text(), (root / "b").read_text()) == (
        {"a": "1", "b": "2"},
        "mine",
        "mine",
    )


def test_half_a_download_of_a_failed_trial_stays_its_own(bench, root):
    write(root, {"train.py": script("os.makedirs('data/set'); open('data/set/half', 'w')", "raise ValueError")})

    trial = bench.run(held(root), epochs=1)

    assert (made(bench, trial), (root / "data").exists()) == ({"data/set/half": ""}, False)


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"root": "sub"}, "one above it"),
        ({"ignore": ["*.py"]}, '"!train.py"'),
        ({"ignore": ["# nothing"]}, "as in .gitignore"),
        ({"inputs": ["models/missing.pt"]}, "paths start at"),
        ({"shared": [".."]}, "`workdir: project`"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(root, keys, fix):
    write(root, {"train.py": "def train(): pass", "sub/a": ""})

    with pytest.raises(InputError, match=fix):
        held(root, **keys)


def test_two_trials_at_once_each_load_the_file_that_they_saved(bench, root, tmp_path):
    source = f"""
        import os, time
        def train(config):
            open("best.pt", "w").write(str(config["x"]))
            open("{tmp_path}/saved-%d" % config["x"], "w").close()
            while not os.path.exists("{tmp_path}/saved-%d" % (3 - config["x"])):
                time.sleep(0.01)
            return float(open("best.pt").read())
    """
    write(root, {"train.py": source})
    code = held(root)

    with ThreadPoolExecutor() as pool, bench.beside() as other:
        trials = pool.map(lambda each, x: each.run(code, config={"x": x}, epochs=1), [bench, other], [1, 2])
        assert [trial.score for trial in trials] == [1, 2]


def test_its_files_survive_a_restart_and_trial_dir_starts_empty(bench, root):
    source = """
        import os
        def train(config, trial):
            if trial.attempt == 1:
                assert not os.listdir(trial.dir)
                open("out/a", "w").write("5")
                open("notes.txt", "a").write("6")
                os.remove("gone")
                os._exit(3)
            assert not os.path.exists("gone")
            return float(open("out/a").read() + open("notes.txt").read())
    """
    write(root, {"train.py": source, "out/a": "9", "notes.txt": "0", "gone": ""})

    assert losses(bench.run(held(root), epochs=1)) == {1: 506}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("shared", "path"), [({}, "data"), ({"shared": "../cache"}, "../cache")])
def test_a_shared_path_is_written_once_for_all(bench, root, shared, path, exists):
    source = script(
        f"os.makedirs('{path}/set', exist_ok=True)",
        f"open('{path}/set/downloads', 'a').write('1')",
        f"return len(open('{path}/set/downloads').read())",
    )
    write(root, {"train.py": source} | ({f"{path}/other": ""} if exists else {}))
    code = held(root, **shared)

    trials = [bench.run(code, epochs=1) for _ in range(2)]

    assert [(trial.score, made(bench, trial)) for trial in trials] == [(1, {}), (2, {})]
    assert (root / path / "set/downloads").read_text() == "11"


def test_a_download_that_each_trial_repeats_is_noticed(bench, root):
    write(root, {"train.py": script("os.mkdir('cache')", "open('cache/set', 'w').write('x' * 6_000_000)", "return 1")})
    code = held(root)

    first, second = (bench.run(code, epochs=1) for _ in range(2))

    assert not first.warnings
    assert "the same `cache`" in second.warnings[0].message
    assert not (root / "data").exists()


def test_under_workdir_project_it_writes_there(bench, root):
    write(root, {"train.py": script("open('out.txt', 'w').write(os.getcwd())", "return 1")})

    bench.run(held(root, workdir="project"), epochs=1)

    assert (root / "out.txt").read_text() == str(root)


def test_the_stuck_line_is_the_users_own(bench, root):
    write(root, {"train.py": script("time.sleep(99)")})

    [incident] = bench.run(held(root), epochs=1, startup=1, retries=0).incidents

    assert incident.location == "train.py:3 in train"
    assert "sandbox" not in incident.stack


def opened(code, trial_folder):
    """Return the folder, and the experiment's folder as its attempt sees it."""
    folder = WorkingFolder(code, Placement(None), Workdir(trial_folder))
    inside = folder.open()
    return folder, Path(f"/proc/{inside.holder}/root{inside.directory}" if inside.holder else inside.directory)


def change_and_abandon(code, trial_folder):
    """Leave a sandbox as a killed supervisor does."""
    folder, inside = opened(code, trial_folder)
    write(inside, {"out/a": "new", "../above": "own"})
    (inside / "out/b").unlink()
    shutil.rmtree(inside / "old")
    if folder.sandbox.holder:
        folder.sandbox._namespace.close()


PROJECT = {"train.py": "def train(): pass", "out/a": "old", "out/b": "old", "old/c": "old", "kept": "old"}
AFTER_THE_CHANGE = {"train.py": "def train(): pass", "out/a": "new", "kept": "old"}


def assert_the_change_holds(code, trial_folder):
    folder, inside = opened(code, trial_folder)
    try:
        assert (contents(inside), (inside / "../above").read_text()) == (AFTER_THE_CHANGE, "own")
    finally:
        folder.close(has_ended_well=True)
    assert set(contents(trial_folder)) == {"work/out/a", "above/_parent_/above", "workdir.json"}


@pytest.mark.parametrize("command", ["mv", "cp -a", "cp -r"])
def test_what_a_killed_trial_made_and_deleted_stays_so_when_the_project_is_moved_or_copied(root, tmp_path, command):
    write(root, PROJECT)
    change_and_abandon(held(root), root / "runs/exp/trials/0")
    subprocess.run(f"{command} project other", shell=True, cwd=tmp_path, check=True)
    before = contents(tmp_path / "project")

    other = tmp_path / "other/exp"
    assert_the_change_holds(held(other, snapshot=tmp_path / "other-code"), other / "runs/exp/trials/0")

    assert contents(tmp_path / "project") == before


def test_a_kill_at_any_step_of_clearing_loses_nothing(root, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def countdown(function):
        def counted(*arguments, **keywords):
            if next(steps_left, None) is None:
                raise Killed
            return function(*arguments, **keywords)

        return counted

    write(root, PROJECT)
    code = held(root)
    for steps in range(1000):
        change_and_abandon(code, trial := tmp_path / f"search/trials/{steps}")
        steps_left = iter(range(steps))
        try:
            with monkeypatch.context() as patch:
                for name in ("rename", "replace", "unlink", "rmdir"):
                    patch.setattr(workdir_module.os, name, countdown(getattr(os, name)))
                Workdir(trial).take_files_out()
        except Killed:
            assert_the_change_holds(code, trial)
        else:
            break

    assert steps > 10


def test_a_path_in_a_checkpoint_leads_into_a_copied_project_and_not_into_the_original(root, tmp_path, bench):
    source = """
        import os
        def train(config, trial):
            state = {"paths": [str(trial.dir / "model"), os.path.abspath("model")]}
            for epoch in trial.epochs(state=state):
                for path in state["paths"]:
                    open(path, "w").write(str(epoch))
                trial.report(loss=1 / epoch)
    """
    write(root, {"train.py": source})
    first = Bench(root / "runs", bench.launcher)
    first.run(held(root), epochs=1)
    first.recorder.close()
    other = shutil.copytree(root, tmp_path / "other")
    second = Bench(other / "runs", bench.launcher)

    second.run(held(other, snapshot=tmp_path / "other-code"), epochs=2, resume=second.recorder.record.trials[0])
    second.recorder.close()

    models = [[path.read_text() for path in folder.glob("runs/trials/0/*/model")] for folder in (root, other)]
    assert models == [["1", "1"], ["2", "2"]]
