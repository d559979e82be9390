import copy
import pickle
import threading
from contextlib import closing

import pytest

from tunekit.control.client import DriverUplink
from tunekit.control.server import ControlServer
from tunekit.model.axis import Axis
from tunekit.model.events import AttemptStarted, TrialCreated
from tunekit.model.limits import TrialLimits
from tunekit.model.objective import Objective
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Assignment, Placement, Plan, Rules
from tunekit.ray_backend.actor import SupervisorActor
from tunekit.system.clock import wait_until
from tunekit.system.wire import WireClosed

CODE = """
import time

def train(config, trial):
    (trial.dir / "begun").touch()
    time.sleep(3600)
"""


def test_a_supervisor_that_was_given_up_leaves_no_process_though_ray_never_ends_it(bench, leftovers, tmp_path):
    (tmp_path / "train.py").write_text(CODE)
    plan = Plan(Code(tmp_path, "train.py:train"), Rules(Objective("loss", "min"), Axis(4)), Placement(bench.folder))
    bench.recorder.append(TrialCreated(0, {}, {}, seed=7))
    assignment = Assignment(copy.deepcopy(bench.recorder.record.trials[0]), pickle.dumps({}))
    begun = bench.folder.files(0) / "begun"
    actor = SupervisorActor.__new__(SupervisorActor)  # Tune's constructor needs Ray.
    actor.setup({})

    with closing(ControlServer(bench.recorder, "127.0.0.1", TrialLimits())) as server:
        actor.assign([plan], assignment, server.lease(0).ticket, {})
        threading.Thread(target=lambda: (wait_until(begun.exists, 120), server.revoke(0)), daemon=True).start()
        with pytest.raises(WireClosed):
            actor.step()

    assert begun.exists()
    leftovers.assert_none()


def test_a_fork_gets_its_parents_files_as_they_were_before_the_parent_went_on(bench):
    for event in TrialCreated(0, {}, {}, 7), AttemptStarted(0, 1), TrialCreated(1, {}, {}, 7, parent=0, start=2):
        bench.recorder.append(event)
    bench.folder.files(0).mkdir(parents=True)
    (model := bench.folder.files(0) / "model").write_text("at the fork")

    for trial in 0, 1:  # Each under a driver of its own, as after a kill.
        with closing(ControlServer(bench.recorder, "127.0.0.1", TrialLimits())) as server:
            uplink = DriverUplink(server.lease(trial).ticket)
            uplink.wait_for_the_driver()
            uplink.close()
        model.write_text("later")

    assert (bench.folder.files(1) / "model").read_text() == "at the fork"
