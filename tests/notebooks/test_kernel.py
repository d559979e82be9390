"""Searches in a real Jupyter kernel. The tests share one, in this order, as a user's cells do."""

import os
import signal

import psutil
import pytest

import tunekit
from support.kernel import errors_in, kernel_in, last_display
from support.leftovers import Leftovers
from tunekit.store.folder import SearchFolder
from tunekit.system.clock import wait_until
from tunekit.system.processes import name_of

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("kernel")]

PRELUDE = """
    import os, signal, sys, threading, time
    import numpy
    import tunekit

    sys.path.append("library")
    import offsets

    small = {"space": {"x": {"uniform": [0, 1]}}, "metric": "loss", "mode": "min", "epochs": 3, "trials": 2}
    small |= {"scheduler": "none", "mlflow": False}

    def hangs_until_told(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            while epoch == 2 and not os.path.exists(config["gate"]):
                time.sleep(1000)
            trial.report(loss=1 / epoch)

    def gated(name):
        return small | {"name": name, "space": small["space"] | {"gate": os.path.abspath(name)}}

    def surroundings():
        return dict(os.environ), [str(signal.getsignal(number)) for number in signal.valid_signals()], os.getcwd()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "library").mkdir()
    (folder / "library" / "offsets.py").write_text("OFFSET = 10\n")
    return folder


@pytest.fixture(scope="module")
def kernel(folder):
    with kernel_in(folder) as kernel:
        kernel.run(PRELUDE)
        yield kernel


def raylets(kernel):
    children = psutil.Process(kernel.value("os.getpid()")).children(True)
    return [child for child in children if name_of(child) == "raylet"]


def wait_for_a_hang(folder, name):
    search = SearchFolder(folder / "runs" / name)
    assert wait_until(lambda: any(trial.epochs == 1 for trial in search.read().trials.values()), 90)


def test_code_from_cells_runs_under_one_display_and_leaves_the_kernel_as_it_was(kernel):
    kernel.run("""
        data = numpy.ones(5_000_000)

        class Model:
            def loss(self, x):
                return offsets.OFFSET + data.sum() * x

        def train(config, trial):
            done = []
            for epoch in trial.epochs(done=done):
                done.append(epoch)
                print("chatter")
                time.sleep(0.4)
                trial.report(loss=Model().loss(config["x"]))

        before = surroundings()
    """)
    outputs = kernel.run("result = tunekit.search(train, **small)")

    assert kernel.value("result.best.score == 10 + 5e6 * result.best.config['x']")
    assert kernel.value("surroundings() == before and 'ray' not in sys.modules")
    assert [kind for kind, _ in outputs if kind != "update_display_data"] == ["display_data"]
    assert len({content["transient"]["display_id"] for _, content in outputs}) == 1
    assert any("last report" in content["data"].get("text/html", "") for _, content in outputs)
    assert "search train finished" in last_display(outputs)["text/plain"]
    assert "<script" not in last_display(outputs)["text/html"]


def test_a_second_search_starts_warm(kernel):
    kernel.run("tunekit.search(lambda config: config['x'], name='one', **small)")
    [raylet] = raylets(kernel)
    kernel.run("result = tunekit.search(lambda config: -config['x'], name='two', **small)")

    assert kernel.value("result.best.score < 0 and len(result.trials) == 2")
    assert raylets(kernel) == [raylet]


def test_changed_code_data_or_space_is_never_silently_mixed_and_nothing_is_deleted(kernel, folder):
    define = "scale = numpy.ones(3)\ndef scaled(config):\n    return config['x'] * scale.sum()"
    kernel.run(f"{define}\ntunekit.search(scaled, **small)")
    journal = (folder / "runs" / "scaled" / "journal.jsonl").read_bytes()

    outputs = kernel.run(f"# The same, in another cell.\n{define}\n_ = tunekit.search(scaled, **small)")
    assert "Nothing is left to run" in last_display(outputs)["text/plain"]
    outputs = kernel.run("_ = tunekit.search(scaled, **small | {'space': {'x': {'uniform': [0, 2]}}})")
    assert '`x` was {"uniform": [0.0, 1.0]} and is now' in last_display(outputs)["text/plain"]
    assert "was absent" in kernel.error_of("tunekit.search(scaled, **small | {'space': small['space'] | {'y': 1}})")
    for edit in ("scale[0] = 2", define.replace("sum", "mean")):
        assert "the code has changed since" in kernel.error_of(f"{edit}\ntunekit.search(scaled, **small)")

    kernel.run("tunekit.search(scaled, fresh=True, **small)")
    assert (folder / "runs" / "scaled.1" / "journal.jsonl").read_bytes() == journal


def test_an_object_that_cannot_be_pickled_is_named_before_anything_starts(kernel, folder):
    error = kernel.error_of("""
        class Loader:
            def __init__(self):
                self.parts = {"guard": threading.Lock()}

        loader = Loader()
        tunekit.search(lambda config: len(loader.parts), name="locked", **small)
    """)
    assert "`loader.parts['guard']`, a lock, cannot be sent" in error
    assert not (folder / "runs" / "locked").exists()


def test_an_interrupt_stops_hung_trials_and_the_cell_resumes(kernel, folder):
    cell = "result = tunekit.search(hangs_until_told, fresh=True, **gated('interrupted'))"
    request = kernel.send(cell)
    wait_for_a_hang(folder, "interrupted")
    kernel.manager.interrupt_kernel()

    outputs = kernel.collect(request)
    assert (errors_in(outputs), len(dict(outputs)["error"]["traceback"])) == (["KeyboardInterrupt: "], 1)
    assert "make the same call again, but without `fresh=True`" in last_display(outputs)["text/plain"]
    so_far = tunekit.load(folder / "runs" / "interrupted")
    assert (so_far.state, so_far.best.score) == ("interrupted", 1.0)

    (folder / "interrupted").touch()
    kernel.run(cell.replace("fresh=True, ", ""))
    assert not (folder / "runs" / "interrupted.1").exists()
    assert kernel.value("result.history.epoch.tolist()") == [1, 2, 3] * 2


def test_start_runs_in_the_background_and_is_steered_until_it_is_stopped(kernel, folder):
    kernel.run("running = tunekit.start(hangs_until_told, **gated('background'))")
    wait_for_a_hang(folder, "background")

    assert kernel.value("running.done") is False
    assert kernel.error_of("running.wait(0.1)").startswith("TimeoutError")
    kernel.run("running.add(x=0.25); running.set(trials=3); running.stop(0)")
    assert "there is no trial 9" in kernel.error_of("running.stop(9)")
    search = folder / "runs" / "background"
    assert wait_until(lambda: 0.25 in list(tunekit.load(search).trials["config.x"]), 60)
    assert tunekit.load(search).trial(0).status == "pruned"
    assert kernel.value("running.stop().state, running.done".join("()")) == ("interrupted", True)


def test_a_killed_kernel_leaves_no_process(tmp_path):
    (tmp_path / "offsets.py").touch()
    leftovers = Leftovers()
    with kernel_in(tmp_path) as kernel:
        kernel.run(PRELUDE)
        pid = kernel.value("os.getpid()")
        kernel.send("tunekit.search(hangs_until_told, **gated('killed'))")
        wait_for_a_hang(tmp_path, "killed")
        os.kill(pid, signal.SIGKILL)
        leftovers.assert_none(within=30)
    assert tunekit.load(tmp_path / "runs" / "killed").reason == "driver_died"


def test_a_refusal_has_no_traceback(kernel):
    request = kernel.send("tunekit.search(hangs_until_told, **small | {'mode': 'low'})")
    [shown] = (content["traceback"] for kind, content in kernel.collect(request) if kind == "error")

    assert (shown[0].startswith("InputError: mode"), len(shown) <= 2) == (True, True)


def test_what_was_said_while_waiting_is_gone_at_the_end(kernel):
    cell = """
from tunekit.views.notebook import NotebookDisplay
view = tunekit.search(lambda config: 1, name="waiting", quiet=True, **small)._view
display = NotebookDisplay()
display.update(view, [])
display.say_for_now("Waiting for MLflow.")
display.finish(view)
"""
    outputs = kernel.collect(kernel.send(cell))

    shown = [content["data"]["text/html"] for kind, content in outputs if kind == "update_display_data"]
    assert ["Waiting for MLflow" in page for page in shown] == [True, False]
