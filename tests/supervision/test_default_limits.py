"""The watchdog with no settings, in real time. The cases sleep side by side, as each outlasts the shortest limit."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.bench import Bench
from tunekit.attempts.launcher import Launcher
from tunekit.experiment.settings import Checkpoints
from tunekit.watchdog.limits import IDLE_FLOOR

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("default limits")]

LONG = IDLE_FLOOR + 4
USUAL = {"slow first epoch": LONG / 100, "slow config": LONG / 50, "slow machine": 3.0}
CASES = [*USUAL, "long validation", "silent validation", "long checkpoint", "allowed", "hang"]


def run_case(case, path):
    usual = USUAL.get(case, 0.1)

    def peer(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            time.sleep(usual)
            trial.report(loss=epoch)

    def train(config, trial):
        def work(seconds, step=lambda: None):
            """Takes a fifth of a core, as on a crowded machine."""
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                sum(range(200_000))
                step()
                time.sleep(0.01)

        class Model:
            def state_dict(self):
                work(LONG if (case, epoch) == ("long checkpoint", 3) else 0)
                return {}

            def load_state_dict(self, state):
                pass

        for epoch in trial.epochs(model=Model()):
            time.sleep(LONG if case == "slow config" or (case, epoch) == ("slow first epoch", 1) else usual)
            if epoch == 3 and trial.attempt == 1:
                if case in ("slow machine", "silent validation"):
                    work(LONG)
                elif case == "long validation":
                    for _ in range(int(LONG)):
                        time.sleep(1)
                        trial.heartbeat()
                elif case == "allowed":
                    with trial.allow("20m"):
                        time.sleep(LONG)
                elif case == "hang":
                    time.sleep(600)
            trial.report(loss=epoch)

    launcher = Launcher([], threads=1)
    bench = Bench(path, launcher)
    try:
        bench.run(peer, epochs=1)
        return bench.run(train, epochs=1 if case == "slow config" else 3, checkpoints=Checkpoints())
    finally:
        bench.recorder.close()
        launcher.close()


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with ThreadPoolExecutor(len(CASES)) as pool:
        running = {case: pool.submit(run_case, case, tmp_path_factory.mktemp("case")) for case in CASES}
    return {case: future.result() for case, future in running.items()}


@pytest.mark.parametrize("case", CASES[:-1])
def test_healthy_work_is_left_alone(trials, case):
    assert (trials[case].status, trials[case].attempts, trials[case].incidents) == ("completed", 1, [])


def test_an_idle_hang_meets_the_shortest_limit(trials):
    [incident] = trials["hang"].incidents
    assert (incident.cause, incident.evidence["limit"], trials["hang"].status) == ("hung", IDLE_FLOOR, "completed")
