"""Find the processes that a test has started, however they were orphaned."""

import threading

import psutil

from tunekit.system import processes
from tunekit.system.clock import wait_until


class Leftovers:
    def __init__(self):
        processes.adopt_orphans()
        self._before = set(psutil.Process().children(recursive=True))

    def alive(self):
        now = psutil.Process().children(recursive=True)
        return [process for process in now if process not in self._before and processes.is_alive(process)]

    def assert_none(self, within=0, besides=()):
        self._before.update(besides)
        for thread in threading.enumerate():
            if thread.name == "tunekit-unmount":  # It waits for a killed process, whose mounts the kernel is undoing.
                thread.join(10)
        wait_until(lambda: not self.alive(), within)
        left = [f"{process.pid} {process.as_dict(['cmdline'])['cmdline']}" for process in self.alive()]
        processes.kill_all(self.alive, 10)
        assert not left, left
