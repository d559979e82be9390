"""Each trial imports the code. Under `import_once` it still has its own process, seeds and files."""

import os
import signal
import textwrap

import pytest

from support.project import Project as UsersProject
from tunekit.model.events import Reported
from tunekit.protocol.attempt import Code
from tunekit.protocol.uplink import Interrupt
from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.workspace import project as workspace
from tunekit.workspace import way

TOP = """
import os, random, time
from pathlib import Path
with open({imports!r}, "a") as _file:
    _file.write("x")
time.sleep({seconds})
"""
PLAIN = """
def train(config, trial):
    for _ in trial.epochs():
        trial.report(loss=1)
"""


class Project:
    def __init__(self, root, bench):
        self.root, self.bench, self._imports = root, bench, root.with_name("imports")
        root.mkdir()

    def write(self, *parts, seconds=0):
        top = TOP.format(imports=str(self._imports), seconds=seconds)
        (self.root / "train.py").write_text(top + "".join(map(textwrap.dedent, parts)))

    def run(self, epochs=1, workdir="private", import_once=True, **options):
        code = Code(
            self.root, "train.py:train", project=workspace.Project(str(self.root), str(self.root), workdir, ("data",))
        )
        return self.bench.run(code, epochs=epochs, import_once=import_once, **options)

    @property
    def imports(self):
        return len(self._imports.read_text())

    def made(self, trial):
        work = self.bench.folder.workdir(trial.id)
        return {str(file.relative_to(work.path)): file.read_text() for file in work.made()}


@pytest.fixture
def project(tmp_path, bench):
    return Project(tmp_path / "project", bench)


def test_by_default_no_trial_shares_what_the_top_of_the_file_makes(project):
    project.write("""
        import uuid
        RUN, START = uuid.uuid4().int % 10**9, time.monotonic()

        def train(config):
            return {"loss": RUN, "start": START}
    """, seconds=0.3)  # fmt: skip

    trials = [project.run(import_once=False) for _ in range(3)]

    assert project.imports == len({trial.score for trial in trials}) == 3
    assert all(trial.attempt_log.import_seconds >= 0.3 for trial in trials)


@pytest.mark.parametrize("workdir", ["private", "project"])
def test_trials_share_an_import_but_no_process_state_or_random_stream(project, workdir):
    project.write("""
        SPLIT, SEEN = random.random(), []
        DATA = open("data.txt", "rb", 0)

        def train(config, trial):
            SEEN.append(trial.id)
            is_seeded = random.random() == random.Random(trial.seed).random()
            trial.report(loss=len(SEEN), split=SPLIT, pid=os.getpid(), seeded=int(is_seeded), id=trial.id)
            assert DATA.read() == b"rows"
            assert not Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    """)
    (project.root / "data.txt").write_text("rows")

    trials = [project.run(workdir=workdir, score="last") for _ in range(3)]

    metrics = [trial.history[1].metrics for trial in trials]
    assert project.imports == 1
    assert [trial.status for trial in trials] == ["completed"] * 3
    assert [(each["loss"], each["seeded"], each["id"]) for each in metrics] == [(1, 1, 0), (1, 1, 1), (1, 1, 2)]
    assert (len({each["pid"] for each in metrics}), len({each["split"] for each in metrics})) == (3, 1)


@pytest.mark.parametrize("small", [300, 0], ids=["copy", "overlay"])
def test_paths_worked_out_at_import_lead_to_each_trials_own_files(project, monkeypatch, small):
    monkeypatch.setattr(way, "SMALL_FILES", small)
    project.write("""
        HERE, OUT = Path(__file__).resolve().parent, Path(os.getcwd(), "out")
        OUT.mkdir()
        (HERE / "many" / "1").unlink()
        (HERE / "cache").write_text("from the import")

        def train(config, trial):
            import helper
            assert not (OUT / "best").exists() and not Path("many/1").exists()
            assert Path("cache").resolve().relative_to(HERE) == Path("cache")
            (OUT / "best").write_text(str(trial.id))
            (HERE / "many" / "0").write_text(helper.WORD)
            trial.report(loss=int(Path("out/best").read_text()))
    """)
    (project.root / "helper.py").write_text("WORD = 'changed'")
    (project.root / "many").mkdir()
    for number in range(100):
        (project.root / "many" / str(number)).write_text("the user's")

    trials = [project.run() for _ in range(3)]

    assert project.imports == 1
    assert [trial.score for trial in trials] == [0, 1, 2]
    assert [project.made(trial) for trial in trials] == [
        {"out/best": number, "many/0": "changed", "cache": "from the import"} for number in "012"
    ]
    assert (project.root / "many" / "0").read_text() == "the user's"
    assert not list(project.bench.folder.path.glob(".sandbox-*"))


@pytest.mark.parametrize("small", [300, 0], ids=["copy", "overlay"])
def test_a_file_that_the_import_leaves_open_is_each_trials_own(project, monkeypatch, small):
    monkeypatch.setattr(way, "SMALL_FILES", small)
    project.write("""
        import logging
        logging.basicConfig(filename="log", format="%(message)s")
        logging.warning("top")
        ROWS = open("rows", "w")
        ROWS.write("header,")

        def train(config, trial):
            logging.warning(trial.id)
            print(trial.id, file=ROWS, flush=True)
            trial.report(loss=1)
    """)

    trials = [project.run() for _ in range(3)]

    assert project.imports == 1
    assert [project.made(trial) for trial in trials] == [
        {"log": f"top\n{number}\n", "rows": f"header,{number}\n"} for number in "012"
    ]


def test_a_path_in_a_checkpoint_still_leads_to_the_trials_file_after_others_have_run(project):
    project.write("""
        BEST = Path("best").resolve()

        def train(config, trial):
            state = {"path": str(BEST)}
            for epoch in trial.epochs(state=state):
                if epoch == 1:
                    BEST.write_text(str(trial.id))
                trial.report(loss=int(Path(state["path"]).read_text()))
                time.sleep(0.2)
    """)

    def interrupt(event, uplink):
        if isinstance(event, Reported) and event.position == 2:
            uplink.interrupt = Interrupt(30, 30)

    project.run(epochs=4)
    paused = project.run(epochs=4, on_event=interrupt)
    assert paused.status == "interrupted"
    project.run(epochs=4)
    project.run(epochs=4, resume=paused)

    assert (paused.status, [score.value for score in paused.scores]) == ("completed", [1] * 4)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("import threading; threading.Thread(target=time.sleep, args=[99], name='a', daemon=True).start()", "`a`"),
        ("import mmap; Path('m').write_text('0'); M = mmap.mmap(os.open('m', os.O_RDWR), 1)", "maps m into memory"),
        ("import subprocess; helper = subprocess.Popen(['sleep', '99'])", "a process"),
        ("import tempfile; out = tempfile.TemporaryDirectory()", "a temporary folder"),
        ("import tunekit; name = tunekit.current_trial().id", "uses its trial"),
    ],
)
def test_an_import_that_a_fork_would_not_repeat_is_made_again_with_the_reason(project, line, reason):
    project.write(line, PLAIN)

    trials = [project.run() for _ in range(2)]

    assert project.imports == 2
    assert [trial.status for trial in trials] == ["completed"] * 2
    [warning] = trials[0].warnings
    assert reason in warning.message
    assert not trials[1].warnings


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_only_an_openmp_pool_keeps_torch_and_parquet_from_being_shared(tmp_path, torch_bench, threads):
    project = Project(tmp_path / "project", torch_bench)
    project.write("""
        import io, numpy, pandas, torch, tqdm
        generator = numpy.random.default_rng(0)
        TABLE = pandas.read_parquet(io.BytesIO(pandas.DataFrame({"a": list(tqdm.trange(9))}).to_parquet()))
        DATA = torch.ones(500_000).exp()

        def train(config, trial):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for _ in trial.epochs(model=model):
                optimizer.step()
                trial.report(loss=DATA.log().mean())
    """)

    steps = []
    first = project.run(threads=threads)
    second = project.run(threads=threads, on_event=lambda *_: steps.extend(_steps_counted(torch_bench)))

    assert (project.imports, second.status, max(steps)) == (threads, "completed", 1)
    assert ["OpenMP" in warning.message for warning in first.warnings] == [True] * (threads - 1)


def _steps_counted(bench):
    return [file.read_bytes()[0] for file in bench.launcher.host().scratch.glob("*/beats")]


def test_faults_in_a_forked_attempt_name_the_users_line_and_a_kill_drops_the_server(project):
    project.write("""
        def train(config, trial):
            for epoch in trial.epochs(state={}):
                if trial.id == 1:
                    raise KeyError("typo")
                if (trial.id, trial.attempt, epoch) == (2, 1, 2):
                    time.sleep(1000)
                trial.report(loss=1 / epoch)
    """)

    _, raised, hung = (project.run(epochs=2, hang=2, startup=60) for _ in range(3))

    assert (raised.cause, raised.incidents[0].location) == ("exception", "train.py:11 in train")
    assert (hung.status, hung.incidents[0].location) == ("completed", "train.py:13 in train")
    assert project.imports == 2


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_is_killed_or_frozen_costs_only_an_import(project, fate):
    project.write(PLAIN)
    project.run()
    server = project.bench.launcher.host().code_server.process
    os.kill(server.pid, fate)
    assert wait_until(lambda: processes.is_stopped(server) or not processes.is_alive(server), 10)

    assert (project.run().status, project.run().attempts, project.imports) == ("completed", 1, 2)


def test_an_import_that_hangs_is_shown_and_its_folder_is_cleared(project):
    project.write(f"""
        if len(Path({str(project.root.with_name("imports"))!r}).read_text()) == 1:
            Path("note").write_text("kept")
            __import__("signal").signal(12, 1)  # It ignores the request to stop.
            time.sleep(1000)
    """, PLAIN)  # fmt: skip

    trial = project.run(startup=3)

    assert (trial.status, trial.incidents[0].location) == ("completed", "train.py:11 in <module>")
    assert project.made(trial) == {"note": "kept"}
    assert not [*project.bench.folder.path.glob(".sandbox-*"), *project.bench.folder.path.glob("trials/*/sandbox*")]


SLOW = "import time\ntime.sleep(1)\ndef train(config): return config['x']"


@pytest.mark.usefixtures("warm_server")
def test_check_and_the_summary_name_the_setting_and_it_then_holds(tmp_path, leftovers):
    user = UsersProject(tmp_path, is_warm=True).write(SLOW, epochs=1, trials=7, concurrency=1, mlflow=False)

    assert "`import_once: true` saves about" in user.run("check", "exp.yaml").stdout
    assert "`--set import_once=true` saves about" in user.search().stdout
    assert "import_once" not in user.search("--fresh", "--set", "import_once=true").stdout
    assert sum(bool(trial.attempt_log.import_seconds) for trial in user.folder.read().trials.values()) == 1


@pytest.mark.usefixtures("warm_server")
def test_the_import_keeps_the_first_seed_of_the_search(tmp_path, leftovers):
    source = "import random\nSPLIT = random.random()\ndef train(config): return SPLIT"
    user = UsersProject(tmp_path, is_warm=True).write(source, epochs=1, trials=1, mlflow=False)

    for seed in (0, 1, 2):
        user.search("--set", f"seed={seed}", "--set", f"trials={seed + 1}")

    first, *others = (trial["score"] for trial in user.status()["trials"])
    assert others == [first, first]
    assert "the search recorded" not in user.run("rerun", "exp.yaml", 2).stdout


@pytest.mark.ray
def test_a_function_from_a_script_has_its_arguments_and_pickle_finds_its_classes(tmp_path, leftovers):
    (tmp_path / "options.py").write_text("import sys\nSHIFT = int(sys.argv[1])")
    done = UsersProject(tmp_path).python("""
        import multiprocessing, pathlib, pickle, sys
        sys.argv[1:] = sys.argv[1:] or ["300"]
        import options, tunekit

        class Net:
            width = 20

        def double(number):
            return 2 * number

        def train(config):
            pathlib.Path(__file__).with_name("model").write_bytes(pickle.dumps(Net()))
            total = options.SHIFT + pickle.loads(open("model", "rb").read()).width
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    total += pool.apply(double, [1])
            return total

        if __name__ == "__main__":
            print(tunekit.search(train, metric="loss", mode="min", epochs=1, trials=1, mlflow=False).best.score)
    """)

    assert done.stdout.splitlines()[-1] == "324.0"
    assert not (tmp_path / "model").exists()
