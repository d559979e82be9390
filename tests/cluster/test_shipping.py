import zipfile

from tunekit.planning import shipping
from tunekit.workspace.project import Project


def pack(folder, *places):
    return shipping.pack(Project(str(folder), str(folder)), *places)


def make(root, **files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_ignore_files_count_from_the_top_of_the_repository_down(tmp_path):
    names = ["a.py", "a.log", "keep.log", "data/x", "lib/b.py", "lib/c.py", "env/pyvenv.cfg", "out/search.lock"]
    rules = {".git/HEAD": "", ".gitignore": "*.log\n/exp/data/", "exp/.gitignore": "!keep.log"}
    make(tmp_path, **rules, **{f"exp/{name}": "" for name in [*names, "mlflow.db", "store/x"]})
    make(tmp_path, **{"exp/lib/.rayignore": "c.py"})

    archive = pack(tmp_path / "exp", tmp_path / "code.zip", tmp_path / "exp" / "store").archive

    packed = [name for name in zipfile.ZipFile(archive).namelist() if not name.rpartition("/")[2].startswith(".")]
    assert packed == ["a.py", "keep.log", "lib/b.py"]


def test_an_experiment_that_its_repository_ignores_is_still_sent(tmp_path):
    make(tmp_path, **{".git/HEAD": "", ".gitignore": "scratch/", "scratch/a.py": ""})

    assert "a.py" in zipfile.ZipFile(pack(tmp_path / "scratch", tmp_path / "code.zip").archive).namelist()


def test_programs_stay_executable_and_links_to_folders_stay_links(tmp_path):
    make(tmp_path, **{"exp/run.sh": "", "exp/lib/a.py": "", "mounted/x": ""})
    (tmp_path / "exp/run.sh").chmod(0o755)
    (tmp_path / "exp/data").symlink_to("../mounted")
    (tmp_path / "exp/alias").symlink_to(tmp_path / "exp/lib")
    shipment, copy = pack(tmp_path / "exp", tmp_path / "code.zip"), tmp_path / "far" / "copy"

    zipfile.ZipFile(shipment.archive).extractall(copy)
    shipment.finish_unpacking(copy)

    assert (copy / "run.sh").stat().st_mode & 0o100
    assert [(copy / name).resolve() for name in ("data", "alias")] == [tmp_path / "mounted", copy / "lib"]


def test_a_folder_that_is_too_large_names_the_file(tmp_path):
    with (tmp_path / "data.bin").open("wb") as file:
        file.truncate(shipping.LARGEST + 1)

    shipment = pack(tmp_path, tmp_path / "code.zip")

    assert (shipment.archive, shipment.obstacle) == (None, "it holds over 100 MB, as of data.bin")


def test_the_whole_root_is_sent_unless_it_is_too_large(tmp_path):
    make(tmp_path, **{"project/exp/a.py": "", "project/exp/old.ckpt": "", "project/corpus": ""})
    project = Project(str(tmp_path / "project/exp"), str(tmp_path / "project"), ignore=("*.ckpt",))

    def sent():
        return zipfile.ZipFile(shipping.pack(project, tmp_path / "code.zip").archive).namelist()[1:]

    assert sent() == ["corpus", "exp/a.py"]
    with (tmp_path / "project/corpus").open("wb") as file:
        file.truncate(shipping.LARGEST + 1)
    assert sent() == ["a.py"]
