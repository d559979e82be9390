import threading
import time

import pytest

from tunekit.model.events import Reported
from tunekit.own_tuner import stepper
from tunekit.system.clock import wait_until


def test_heartbeats_come_only_while_tune_is_awaited_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(stepper, "_HEARTBEAT_SECONDS", 0.01)
    beats, in_steps = [], []

    def beats_in_a_while():
        before = len(beats)
        time.sleep(0.3)
        return len(beats) - before

    def supervise(judge):
        in_steps.append(beats_in_a_while())
        judge(Reported(0, 1, 1, {}))
        monkeypatch.setattr(stepper, "_PATIENCE_WITH_TUNE", 0.0)
        judge(Reported(0, 1, 2, {}))

    steps = stepper.Stepper(supervise, lambda: beats.append(threading.current_thread()))

    assert wait_until(beats_in_a_while, 30)
    assert (steps.step().position, in_steps) == (1, [0])
    assert wait_until(beats_in_a_while, 30)
    assert (steps.step().position, beats_in_a_while()) == (2, 0)
    assert (steps.step(), steps.step()) == (None, None)
    steps.close(may_go_on=False)
    assert not beats[0].is_alive()


def test_the_supervisors_error_is_raised_in_tunes_step():
    steps = stepper.Stepper(lambda judge: 1 / 0, lambda: None)

    with pytest.raises(ZeroDivisionError):
        steps.step()
    steps.close(may_go_on=False)
