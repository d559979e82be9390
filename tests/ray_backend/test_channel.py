import time
from contextlib import closing

from tunekit.control import channel
from tunekit.control.channel import ControlServer, DriverUplink
from tunekit.store.folder import SearchFolder
from tunekit.store.recorder import Recorder
from tunekit.system.clock import wait_until


def test_nothing_pulses_for_a_supervisor_that_is_stuck_in_a_step_or_long_forgotten_by_tune(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_WAITING_PULSE_SECONDS", 0.01)

    def pulses_in_a_while():
        uplink.settle(fully=True)
        before = lease.messages
        time.sleep(0.5)
        return lease.messages - before

    with (
        closing(Recorder(SearchFolder(tmp_path), keep=0)) as recorder,
        closing(ControlServer(recorder, "127.0.0.1")) as server,
    ):
        lease = server.lease(0)
        with closing(DriverUplink(lease.ticket)) as uplink:
            with uplink.stepping():
                assert pulses_in_a_while() <= 1  # One may have been on its way.
            assert wait_until(lambda: pulses_in_a_while() > 1, 30)

            with uplink.stepping():
                monkeypatch.setattr(channel, "_PATIENCE_WITH_TUNE", 0.0)
            assert pulses_in_a_while() <= 1
