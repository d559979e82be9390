"""Real trials under the default limits, watched by a clock that runs fast once they have gone silent."""

import http.server
import sys
import threading
import time
import urllib.request

import pytest

from support.bench import line_of
from tunekit.experiment.command import Command
from tunekit.protocol.attempt import Code
from tunekit.supervision import running_attempt
from tunekit.system.clock import WatchClock

pytestmark = pytest.mark.slow


@pytest.fixture
def fast_from(monkeypatch, tmp_path):
    """While the returned file exists, a second counts as `speed`. The gap that a clock charges stays two seconds."""

    def start(speed):
        switch, last = tmp_path / "fast", [time.monotonic(), 0.0]

        def source():
            now = time.monotonic()
            last[:] = now, last[1] + min(now - last[0], 0.3) * (speed if switch.exists() else 1)
            return last[1]

        monkeypatch.setattr(running_attempt, "WatchClock", lambda: WatchClock(source, longest_gap=speed))
        return switch

    return start


def stepping(switch, then):
    def exchange(stuck):
        if stuck:
            switch.touch()
        while stuck and then == "spinning":
            pass
        time.sleep(600 if stuck and then == "idle" else 0.001)  # here

    def validate():
        switch.touch()
        time.sleep(6)
        switch.unlink()

    def train(config, trial):
        import torch

        switch.unlink(missing_ok=True)
        model = torch.nn.Linear(2, 1)
        optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            for step in range(300):
                model(torch.ones(2)).backward()
                exchange(step == 250 and trial.attempt == 1 and then != "validation")
                for optimizer in optimizers:
                    optimizer.step()
                if step == 250 and then == "validation":
                    validate()
            trial.report(loss=1)

    return train, exchange


@pytest.mark.parametrize(("how", "limit"), [("idle", 90), ("spinning", 275)])
def test_a_hang_in_a_step_of_the_very_first_epoch_is_found_by_the_step(torch_bench, fast_from, how, limit):
    train, exchange = stepping(fast_from(50), how)

    trial = torch_bench.run(train, epochs=1, checkpoints=None)

    [incident] = trial.incidents
    assert (trial.status, incident.cause, incident.evidence["limit"]) == ("completed", "hung", limit)
    assert incident.location.endswith("in exchange")
    assert how == "spinning" or line_of(exchange, "# here") in incident.location


def test_a_first_validation_is_left_alone_with_an_early_warning(torch_bench, fast_from):
    trial = torch_bench.run(stepping(fast_from(50), "validation")[0], epochs=1, checkpoints=None)

    assert (trial.status, trial.incidents) == ("completed", [])
    assert trial.warnings[0].message.endswith("in validate")


SCRIPT = """
import pathlib, sys, time
switch, tried = pathlib.Path(sys.argv[1]), pathlib.Path("tried")
switch.unlink(missing_ok=True)
for step in range(300):
    print("batch", step)
    if step == 250 and not tried.exists():
        tried.touch(), switch.touch(), time.sleep(600)
    time.sleep(0.002)
print("loss=1")
"""


def test_a_program_gets_its_pace_from_its_output(bench, fast_from):
    (bench.folder.path / "train.py").write_text(SCRIPT)
    command = Command(run=[sys.executable, "train.py", str(fast_from(50))])

    trial = bench.run(Code(bench.folder.path, command=command), epochs=1)

    assert (trial.status, [incident.evidence["limit"] for incident in trial.incidents]) == ("completed", [90])


def in_epoch_4(switch, work):
    def train(config, trial):
        switch.unlink(missing_ok=True)
        for epoch in trial.epochs(state={}):
            if epoch == 4:
                switch.touch()
                work(trial)
                switch.unlink()
            trial.report(loss=epoch)

    return train


def test_a_stretch_that_was_killed_once_is_learned_for_later_trials(bench, fast_from):
    train = in_epoch_4(fast_from(20), lambda trial: time.sleep(3))

    first, second = bench.run(train), bench.run(train)

    assert [(trial.status, trial.attempts) for trial in (first, second)] == [("completed", 2), ("completed", 1)]


@pytest.mark.parametrize("ends_in", ["a kill", "an error"])
def test_a_silence_that_ends_badly_teaches_nothing(bench, fast_from, ends_in):
    def work(trial):
        time.sleep(600 if ends_in == "a kill" else 2)
        raise RuntimeError("the collective has timed out")

    trial = bench.run(in_epoch_4(fast_from(10), work), retries=0)

    assert (trial.status, bench.recorder.record.timings.silences) == ("failed", {})


@pytest.mark.parametrize("sign", ["output", "file", "download"])
def test_a_quiet_stretch_with_signs_of_life_is_left_alone(bench, fast_from, sign):
    class Slowly(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(60):
                self.wfile.write(b"x" * 20_000)
                time.sleep(0.1)

    server = http.server.HTTPServer(("127.0.0.1", 0), Slowly)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"

    def work(trial):
        if sign == "download":
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
            return
        with (trial.dir / "export").open("w", buffering=1) as file:
            for _ in range(60):
                print("more", file=file if sign == "file" else sys.stdout)
                time.sleep(0.1)

    try:
        trial = bench.run(in_epoch_4(fast_from(10), work))
    finally:
        server.shutdown()
        server.server_close()

    assert (trial.status, trial.incidents) == ("completed", [])


def test_a_loop_that_prints_for_ever_ends(bench, fast_from):
    def work(trial):
        while True:
            print("retrying")
            time.sleep(0.01)

    [incident] = bench.run(in_epoch_4(fast_from(200), work), retries=0).incidents

    assert (incident.cause, incident.evidence["limit"]) == ("hung", 900)
    assert "despite signs of life" in incident.message


def test_forward_calls_of_another_thread_do_not_hide_a_deadlock(torch_bench):
    def train(config, trial):
        import torch

        def serve():
            while True:
                torch.nn.ReLU()(torch.ones(1))
                trial.heartbeat()
                time.sleep(0.1)

        threading.Thread(target=serve, daemon=True).start()
        trial.report(loss=1)
        threading.Event().wait()

    [incident] = torch_bench.run(train, hang=2, retries=0).incidents

    assert line_of(train, "Event().wait") in incident.location


@pytest.mark.parametrize("hangs", [1, 2])
def test_a_hang_after_the_loop_is_retried_and_can_be_run_again(bench, hangs):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=epoch)
        time.sleep(600 if trial.attempt <= hangs else 0)
        trial.report(test=1)

    trial = bench.run(train, hang=2)

    assert (trial.status, trial.attempts) == ("completed", 2)
    assert (trial.summary, trial.can_be_retried) == (({"test": 1}, False) if hangs == 1 else ({}, True))
    assert hangs == 1 or trial.restart_points[-1].position == 4


def test_being_watched_changes_nothing_for_compile_and_export(torch_bench):
    def train(config, trial):
        import torch
        from torch._dynamo.utils import counters

        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(1)
        loss_of = torch.compile(lambda batch: model(batch).sum(), backend="eager", fullgraph=True)
        for step in range(250):
            time.sleep(1.2 if step in (0, 100) else 0)  # The forward probe is then set.
            loss_of(batch).backward()
            optimizer.step()
        graphs, frames = counters["stats"]["unique_graphs"], counters["frames"]["total"]
        time.sleep(1.2)
        torch.export.export(model, (batch,), strict=True)
        trial.report(loss=1, graphs=graphs, frames=frames, breaks=len(counters["graph_break"]))

    trial = torch_bench.run(train, epochs=1)

    assert trial.incidents == []
    assert trial.history[1].metrics | {"frames": 1} == {"loss": 1, "graphs": 1, "frames": 1, "breaks": 0}
    assert trial.history[1].metrics["frames"] <= 1
