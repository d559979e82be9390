"""On real Tune, a supervisor that is slow to start is not discarded for one that has become free."""

import pytest

from support.own_ray import seen_by

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("ray_queue")]

SEARCHES = """
    import os
    from types import SimpleNamespace

    from tunekit.ray_backend.environment import ray_environment

    os.environ.update(ray_environment(None))

    from ray import tune

    from support.own_ray import observing
    from tunekit.driver.supervisors import Slot
    from tunekit.ray_backend import ray_start, tuner
    from tunekit.system.clock import wait_until

    REQUEST = [{"CPU": 0.5}]

    def supervisor_in(folder):
        class Supervisor(tune.Trainable):
            # The first starts once the second has begun to. That one is slow, and starts only when it is let.
            def setup(self, config):
                try:
                    (folder / "first").mkdir()
                except FileExistsError:
                    self.name = "later" if (folder / "slow").exists() else "slow"
                    (folder / "slow").touch()
                    wait_until((folder / "let").exists, 60)
                else:
                    self.name = "first"
                    wait_until((folder / "slow").exists, 60)

            def assign(self, plan, number, answers):
                (folder / f"trial-{number}").write_text(self.name)

            def step(self):
                return {"done": True}

            def reset_config(self, config):
                return True

        return Supervisor

    class Loop:
        # It keeps two trials started, and lets the slow supervisor start once five have ended.
        plan, supervisors_to_keep = SimpleNamespace(code=SimpleNamespace(pickled=None)), 0

        def __init__(self, backend, folder, trials):
            self.backend, self.folder, self.trials = backend, folder, trials
            self.started = self.ended = 0

        def names(self):
            return [file.read_text() for file in self.folder.glob("trial-*")]

        def turn(self):
            self.ended += len(self.backend.poll())
            if self.ended >= 5:
                (self.folder / "let").touch()
            has_seen_enough = {"slow", "later"} & set(self.names())
            while self.started < min(self.ended + 2, self.trials) and not has_seen_enough:
                self.started += 1
                self.backend.start(Slot(SimpleNamespace(id=self.started, position=0, config={}), REQUEST, 0))
            return self.ended < self.started

        def assign(self, slot):
            return (slot.trial.id,)

    def search(trials):
        folder = scratch / str(trials)
        folder.mkdir()
        tuner.SupervisorActor = supervisor_in(folder)
        backend = tuner.TuneBackend(folder, REQUEST, None, [])
        backend.run(loop := Loop(backend, folder, trials))
        (folder / "let").touch()
        return loop.names()

    with observing(seen := {}) as scratch:
        ray_start.machine.cpus = lambda: 2
        ray_start.start_ray(scratch)
        seen |= {"short": search(3), "long": search(300)}
"""


@pytest.fixture(scope="module")
def supervisors(tmp_path_factory):
    """The supervisor of each trial, in a short search and in a long one."""
    return seen_by(SEARCHES, tmp_path_factory.mktemp("queue"))


def test_a_supervisor_gets_to_start_though_many_trials_end_meanwhile(supervisors):
    assert set(supervisors["long"]) == {"first", "slow"}


def test_the_last_trial_does_not_wait_for_a_supervisor_to_start_while_one_is_free(supervisors):
    assert supervisors["short"] == ["first"] * 3
