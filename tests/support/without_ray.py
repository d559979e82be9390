"""Run searches in this process, on a backend of threads in place of Ray.

The command, the search's loop, the coordinator, the control socket, the supervisors and the trials' processes are real.
The driver's process is left out, so that a kill can be played at an exact line of the journal.
"""

import pickle
import shutil
import signal
import sys
import threading
from collections import defaultdict
from contextlib import closing, contextmanager
from itertools import chain
from types import SimpleNamespace

import pytest

from tunekit.attempts.launcher import ForkServer, Launcher
from tunekit.control.client import DriverUplink
from tunekit.driver import supervisors
from tunekit.driver.backend import Ended, Node
from tunekit.driver.messages import Done
from tunekit.driver.search import run_search
from tunekit.model.place import Place
from tunekit.runner import search
from tunekit.store.recorder import Recorder
from tunekit.supervision.supervisor import Supervisor
from tunekit.system.files import make_scratch


class Killed(BaseException):
    pass


class Run:
    """One command. After `lines` lines of the journal it gets the signal `by`, or `meanwhile` runs in a thread."""

    current = None

    def __init__(self, lines=None, by=signal.SIGKILL, meanwhile=None):
        Run.current = self
        self.is_killed = False
        self.servers, self.interrupt, self._signal = [], None, by
        self.user = threading.Thread(target=meanwhile) if meanwhile else None
        self._lines, self._recorder = lines, None

    def note_line(self, recorder):
        if self._lines is None or not recorder.record.uid:
            return
        self._lines -= 1
        if self._lines == 0 and self.user:
            self.user.start()
        elif self._lines == 0 and self._signal != signal.SIGKILL:
            signal.pthread_kill(threading.main_thread().ident, self._signal)
        elif self._lines == 0:
            # From here on it writes and deletes nothing.
            self.is_killed, self._recorder, recorder._out_of_room = True, recorder, True
            recorder._closing.set()

    @property
    def is_steered(self):
        return bool(self.user and self.user.is_alive())

    def close(self):
        for server in self.servers:
            server.close()
        if self.is_killed:
            self._recorder._tidier.join()
            self._recorder._journal.close()
            raise Killed


class ThreadBackend:
    """Implements `Backend`. Each trial's supervisor is a thread."""

    host, has_other_nodes = "127.0.0.1", False
    resources = {"CPU": 2}  # noqa: RUF012 - a test replaces it, and nothing changes it

    def __init__(self, idle_launchers):
        """`idle_launchers` has those of each fork server, which are kept from one search to the next."""
        self._idle_launchers, self._threads, self._ended, self._wake = idle_launchers, [], [], threading.Event()
        self._errors = []

    def nodes(self):
        return [Node("here", "here", self.host, self.resources)]

    def run(self, loop):
        self._loop, run = loop, Run.current
        try:
            while not run.is_killed and loop.turn():
                self._wake.wait(0.002 if run.is_steered else 0.02)
                self._wake.clear()
        finally:
            for server in run.servers if run.is_killed or sys.exc_info()[1] else ():
                server.close()
            for thread in self._threads:
                thread.join(30)
        if run.is_killed:
            raise Killed

    def start(self, slot):
        if work := self._loop.assign(slot):
            # As through Ray, the supervisor gets its own copy of the trial's record.
            arguments = pickle.loads(pickle.dumps((self._loop.plan, *work)))
            self._threads.append(threading.Thread(target=self._supervise, args=(slot, *arguments), daemon=True))
            self._threads[-1].start()

    def has_a_supervisor(self, slot):
        return True

    def poll(self):
        if Run.current.is_steered:
            return []  # A request must find the search running, however quick its trials are.
        if self._errors:
            raise self._errors[0]
        return [self._ended.pop(0) for _ in range(len(self._ended))]

    def kill(self, slot):
        """A thread cannot be killed, but its supervisor ends once its ticket is revoked."""
        if slot.lease:
            slot.lease.revoked = True

    def close(self):
        pass

    def _supervise(self, slot, plan, assignment, ticket):
        plan = plan.with_placement(place=Place("here"))
        plan = plan.with_its_gpus("here", self.resources, ("0",)) if assignment.has_gpu else plan.on_a_node({}, False)
        idle = self._idle_launchers[plan.placement.fork_server]
        try:
            launcher = idle.pop()
        except IndexError:
            launcher = Launcher.of(plan.placement)
        uplink = None
        try:
            with closing(DriverUplink(ticket)) as uplink:
                uplink.rules = plan.rules
                Supervisor(plan, assignment, launcher, uplink).run()
        except Exception as error:  # noqa: BLE001 - `poll` raises it, unless the driver has given this supervisor up
            if not slot.lease.revoked:
                self._errors.append(error)
        idle.append(launcher)
        if not (uplink and uplink.has_given_back):  # Such an actor stays until it is killed.
            self._ended.append(Ended(slot))
        self._wake.set()


class Processes:
    """Stands for `SearchProcesses` and for its driver's process."""

    is_searching = True

    def __init__(self, fork_server, idle_launchers):
        self.fork_server, self.driver, self._idle_launchers = fork_server, self, idle_launchers
        self._scratch = make_scratch()
        self.snapshot = self._scratch / "code"

    def run(self, order):
        try:
            run_search(order, lambda *_: ThreadBackend(self._idle_launchers), lambda: Run.current.interrupt)
        finally:
            Run.current.close()

    def poll(self, seconds):
        return Done()

    def close(self):
        shutil.rmtree(self._scratch, ignore_errors=True)


class NoSync:
    """`views` catches MLflow up itself, without the seconds that a process takes to import it."""

    def __init__(self, *arguments):
        self.cache = {}

    def __getattr__(self, name):
        return lambda *arguments: None


def add_a_gpu(patch):
    patch.setattr(ThreadBackend, "resources", {"CPU": 2, "GPU": 1})
    patch.setattr("tunekit.system.gpus.make_visible", lambda device: None)


@contextmanager
def ray_replaced():
    servers, launchers = {}, defaultdict(list)
    write, make_server, stop = Recorder._write, supervisors.ControlServer, search.Search.stop

    def acquire(plan, address):
        libraries = tuple(name for name in ("optuna", "torch", "torch._dynamo") if name in plan.placement.preload)
        if libraries not in servers:
            servers[libraries] = ForkServer(libraries, threads=1)
        return Processes(servers[libraries], launchers)

    def stop_the_driver_too(command, reason, message):
        stop(command, reason, message)
        Run.current.interrupt = command.interrupt.ending

    def counted_write(recorder, event):
        if is_written := write(recorder, event):
            Run.current.note_line(recorder)
        return is_written

    def listed_server(*arguments):
        Run.current.servers.append(server := make_server(*arguments))
        return server

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "SearchProcesses", SimpleNamespace(acquire=acquire))
        patch.setattr(search.Search, "stop", stop_the_driver_too)
        patch.setattr(search, "Sync", NoSync)
        patch.setattr(search, "probe", lambda *arguments: None)  # The code always imports.
        patch.setattr(Recorder, "_write", counted_write)
        patch.setattr(supervisors, "ControlServer", listed_server)
        try:
            yield
        finally:
            for each in (*chain(*launchers.values()), *servers.values()):
                each.close()
