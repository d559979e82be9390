import copy
import pickle
import threading
from contextlib import closing

import pytest

from tunekit.control.server import ControlServer
from tunekit.ray_backend.actor import SupervisorActor
from tunekit.spec.axis import Axis
from tunekit.spec.events import TrialCreated
from tunekit.spec.objective import Objective
from tunekit.supervision.plan import Assignment, Placement, Plan, Rules
from tunekit.system.clock import wait_until
from tunekit.system.wire import WireClosed
from tunekit.training.protocol import Code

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

    with closing(ControlServer(bench.recorder, "127.0.0.1", lambda trial: True)) as server:
        actor.assign([plan], assignment, server.lease(0).ticket, {})
        threading.Thread(target=lambda: (wait_until(begun.exists, 120), server.revoke(0)), daemon=True).start()
        with pytest.raises(WireClosed):
            actor.step()

    assert begun.exists()
    leftovers.assert_none()
