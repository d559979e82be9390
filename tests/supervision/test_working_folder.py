"""A trial reads the project by relative paths, and what it writes by them is its own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.bench import losses
from support.sources import contents, held, write
from tunekit.store.workdir import Workdir
from tunekit.supervision.mirroring import Mirror
from tunekit.supervision.process.activity import ActivityMeter

FORMS = [{"trainable": "train.py:train"}, {"command": "python train.py"}]


def script(*lines):
    """As a function and as a program."""
    body = "".join(f"    {line}\n" for line in lines)
    head = "import os, pathlib, shutil, subprocess, time\ndef train(config):\n"
    return f"{head}{body}if __name__ == '__main__':\n    print('loss =', train(None))\n"


def many_files(folder, number):
    folder.mkdir(parents=True)
    for index in range(number):
        (folder / str(index)).write_text(str(index))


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


@pytest.mark.parametrize("left_over", [3, 500], ids=["a small folder", "a linked folder"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_writes_never_reach_the_users_files(bench, root, form, left_over):
    source = script(
        "os.makedirs('out/logs', exist_ok=True)",
        "open('out/0', 'w').write('new'); open('out/1', 'a').write('more'); os.remove('out/2')",
        "open('out/logs/tmp', 'w').write('log'); os.replace('out/logs/tmp', 'out/logs/a')",
        "open('large', 'w').write('small'); open('../above.txt', 'w').write('new'); shutil.rmtree('old')",
        "return 1",
    )
    write(root, {"train.py": source, "large": "x" * 17_000_000, "../above.txt": "old"})
    many_files(root / "out", left_over)
    many_files(root / "old", left_over)
    code, before = held(root, **form), contents(root.parent)

    trial = bench.run(code, epochs=1)

    assert trial.status == "completed", trial.incidents
    assert made(bench, trial) == {"out/0": "new", "out/1": "1more", "out/logs/a": "log", "large": "small"}
    assert contents(root.parent) == before


def test_torch_saves_into_its_own_copy_of_a_linked_folder(torch_bench, root):
    write(root, {"train.py": script("import torch", "torch.save(torch.ones(1), 'out/0')", "return 1")})
    many_files(root / "out", 500)

    trial = torch_bench.run(held(root), epochs=1)

    assert (trial.score, (root / "out/0").read_text()) == (1, "0")
    assert [path.name for path in torch_bench.folder.made_by(trial.id)] == ["0"]


def test_a_write_that_python_cannot_see_through_a_link_fails_the_trial_with_the_fix(bench, root):
    write(root, {"train.py": script("time.sleep(0.05)", "subprocess.run('echo 1 > out/new', shell=True)", "return 1")})
    many_files(root / "out", 500)

    trial = bench.run(held(root), epochs=1)

    assert (trial.status, trial.attempts) == ("failed", 1)
    assert trial.incidents[0].message.startswith("out changed")
    assert "`shared`" in trial.incidents[0].fix


def test_a_linked_folder_that_the_user_changes_fails_no_trial_that_left_it_alone(bench, root):
    edit = f"subprocess.run('echo 1 > {root}/figures/new', shell=True)"
    write(root, {"train.py": "import time; time.sleep(0.3)\n" + script(edit, "return 1")})
    many_files(root / "figures", 500)

    assert bench.run(held(root), epochs=1).status == "completed"


@pytest.mark.parametrize(
    "look",
    [lambda workdir: list(workdir.made()), lambda workdir: ActivityMeter(workdir.path).has_moved([], 0, 999, False)],
    ids=["its files", "its activity"],
)
def test_nor_does_it_once_tunekit_has_looked_into_the_working_folder(root, tmp_path, look):
    write(root, {"train.py": "def train(): pass"})
    many_files(root / "figures", 500)
    mirror = Mirror(held(root), trial := tmp_path / "search/trials/0")
    mirror.open()
    time.sleep(0.02)  # File times are this coarse.

    look(Workdir(trial))
    (root / "figures" / "new").touch()

    assert mirror.close(is_sound=True) == []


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
                os._exit(3)
            return float(open("out/a").read() + open("notes.txt").read())
    """
    write(root, {"train.py": source, "out/a": "9", "notes.txt": "0"})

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
    assert "mirror" not in incident.stack


def test_a_large_project_makes_no_larger_mirror(root, tmp_path):
    write(root, {"train.py": "def train(): pass"})
    for index in range(40):
        many_files(root / f"part{index}" / "inner", 60)
    many_files(root / "images", 3000)

    Mirror(held(root), tmp_path / "search/trials/0").open()

    assert sum(len(folders + files) for _, folders, files in os.walk(tmp_path / "search")) < 450


def test_a_file_that_grows_while_it_is_copied_is_not_the_trials(root, tmp_path, monkeypatch):
    write(root, {"train.py": "def train(): pass", "search.log": "a"})
    place, trial = Mirror._place, tmp_path / "search/trials/0"
    monkeypatch.setattr(Mirror, "_place", lambda self: (write(root, {"search.log": "ab"}), place(self)))
    mirror = Mirror(held(root), trial)

    mirror.open()
    mirror.close(is_sound=True)

    assert contents(trial) == {}


def test_a_mirror_that_a_kill_has_left_is_cleared_without_harm(root, tmp_path):
    write(root, {"train.py": "def train(): pass", "out/a": "old"})
    many_files(root / "images", 500)
    code, before, trial = held(root), contents(root), tmp_path / "search/trials/0"
    (Mirror(code, trial).open().root / "out/a").write_text("new")

    again = Mirror(code, trial)
    assert (again.open().root / "out/a").read_text() == "new"
    again.close(is_sound=True)

    assert (contents(trial), contents(root)) == ({"work/out/a": "new"}, before)
