"""No link, and no walk up the folders, leads a trial out of its working folder or shows it less than the project."""

import subprocess

import pytest

from support.bench import Bench
from support.sources import held, many_files, script, write
from tunekit.workspace import way

pytestmark = pytest.mark.usefixtures("each_way")
GIT = "git -c user.name=a -c user.email=a@b"


@pytest.fixture
def bench_inside(bench, root):
    """Its search folder lies in the project, as it does by default."""
    (root / "runs").mkdir(parents=True)
    inside = Bench(root / "runs/exp", bench.launcher)
    yield inside
    inside.recorder.close()


def test_git_finds_the_trials_own_repository_also_above_the_root(bench_inside, root):
    source = script(
        "os.system('git reset -q --hard')", "return len(subprocess.check_output(['git', 'log', '--format=%H']))"
    )
    write(root, {"train.py": source, "../notes": "committed"})
    subprocess.run(f"git init -q && git add notes && {GIT} commit -qm first", shell=True, cwd=root.parent, check=True)
    write(root, {"../notes": "not committed"})

    trial = bench_inside.run(held(root, root="."), epochs=1)

    assert (trial.score, (root.parent / "notes").read_text()) == (41, "not committed")


@pytest.mark.parametrize("marker", [".project-root", "pyproject.toml", "MARKER"])
def test_a_walk_up_to_a_marker_ends_in_the_working_folder(bench_inside, root, marker):
    find = f"top = next(up for up in pathlib.Path(__file__).resolve().parents if up.joinpath({marker!r}).exists())"
    source = script(
        find,
        "start = int((top / 'logs' / 'start').read_text())",
        "(top / 'logs' / 'model').write_text('')",
        "return start",
    )
    write(root, {"train.py": source, f"../{marker}": "", "../logs/model": "by hand", "../logs/start": "7"})

    trial = bench_inside.run(held(root), epochs=1)

    assert (trial.score, (root.parent / "logs/model").read_text()) == (7, "by hand")


@pytest.mark.parametrize(("link", "is_an_environment"), [("latest", True), ("data/latest", False)])
def test_a_write_through_a_link_stays_the_trials_own(bench, root, link, is_an_environment):
    write(
        root,
        {
            "train.py": script(f"open({link!r}, 'w').write('trial')", "return 1"),
            "results/model": "by hand",
            "data/a": "",
        },
    )
    write(root, {"pyvenv.cfg": ""} if is_an_environment else {})
    (root / link).symlink_to("../" * link.count("/") + "results/model")

    trial = bench.run(held(root), epochs=1)

    assert (trial.score, (root / "results/model").read_text()) == (1, "by hand")


def test_a_link_and_an_ignored_file_that_appear_during_the_search_are_handled(bench, root):
    write(root, {"train.py": script("open('late/model', 'w').write('trial')", "return len(os.listdir('out'))")})
    write(root, {"out/a": "", "../elsewhere/model": "by hand"})
    code = held(root, ignore=["*.ckpt"])
    (root / "late").symlink_to(root.parent / "elsewhere")
    write(root, {"out/new.ckpt": ""})

    trial = bench.run(code, epochs=1)

    assert (trial.score, (root.parent / "elsewhere/model").read_text()) == (1, "by hand")


def test_a_linked_folder_with_a_settings_file_shows_all_its_files(bench, root):
    write(root, {"train.py": script("return len(os.listdir('../corpus'))")})
    many_files(root.parent / "disk/texts", 20)
    write(root, {"../disk/texts/meta.yaml": "a: 1"})
    (root.parent / "corpus").symlink_to("disk/texts")

    assert bench.run(held(root), epochs=1).score == 21


def test_relative_links_beyond_the_survey_do_not_dangle(bench, root, each_way, monkeypatch):
    write(root, {"train.py": script("return sum(os.path.exists(f'split/{name}') for name in os.listdir('split'))")})
    many_files(root.parent / "raw", 400)
    (root / "split").mkdir()
    for number in range(400):
        (root / "split" / str(number)).symlink_to(f"../../raw/{number}")
    if each_way == "overlay":
        monkeypatch.setattr(way, "_MOST_ENTRIES_SURVEYED", 500)

    assert bench.run(held(root), epochs=1).score == 400


def test_a_package_named_data_is_stored_code_and_its_other_files_are_shared(bench, root):
    source = script("from data.dataset import SCALE", "open('data/cache/rows', 'w').write('1')", "return SCALE")
    write(root, {"train.py": source, "data/__init__.py": "", "data/dataset.py": "SCALE = 1", "data/cache/old": ""})
    code = held(root)
    write(root, {"data/dataset.py": "SCALE = 2"})

    assert bench.run(code, epochs=1).score == 1
    assert (root / "data/cache/rows").exists()
    assert (root / "data/dataset.py").read_text() == "SCALE = 2"


@pytest.mark.parametrize("line", ["out/best/model.pt", "out/best/*.pt", "out/best/"])
def test_an_input_is_there_although_its_folder_is_ignored(bench, root, line):
    source = script("return int(os.listdir('out') == ['best']) + int(open('out/best/model.pt').read())")
    write(root, {"train.py": source, "out/best/model.pt": "10", "out/last.pt": "", "out/other/model.pt": ""})

    assert bench.run(held(root, ignore=["out"], inputs=[line]), epochs=1).score == 11
