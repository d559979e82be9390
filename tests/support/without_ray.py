"""Run searches in this process. Only Ray is replaced: its Tuner by a loop, and its actors by threads.

The command, the driver, the coordinator, the control socket, the supervisors and the trials' processes are real.
"""

import pickle
import shutil
import signal
import threading
import uuid
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from types import SimpleNamespace

import pytest
import ray
from ray import tune

from tunekit.ray_backend import driver, ray_start, supervisors, tuner
from tunekit.ray_backend.actor import SupervisorActor
from tunekit.ray_backend.messages import StartSearch
from tunekit.runner import search
from tunekit.store.recorder import Recorder
from tunekit.supervision.process.launcher import ForkServer, Launcher
from tunekit.system.files import make_scratch


class Killed(BaseException):
    pass


class Run:
    """One command. After `lines` lines of the journal it gets the signal `by`, or `meanwhile` runs in a thread."""

    current = None

    def __init__(self, lines=None, by=signal.SIGKILL, meanwhile=None):
        Run.current = self
        self.is_killed = False
        self.servers, self.driver, self._signal = [], None, by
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


class Actor:
    def __init__(self, wake):
        self.supervisor = object.__new__(SupervisorActor)
        self.supervisor.setup({})
        self.assign = SimpleNamespace(remote=self._assign)
        self.thread, self.trial, self.error, self.is_done = None, None, None, False
        self._wake = wake

    def _assign(self, *arguments):
        """As through Ray, the supervisor gets its own copy of the trial's record."""
        self.supervisor.assign(*pickle.loads(pickle.dumps(arguments)))

    def start(self):
        self.is_done, self.thread = False, threading.Thread(target=self._step, daemon=True)
        self.thread.start()

    def _step(self):
        try:
            self.supervisor.step()
        except Exception as error:  # noqa: BLE001 - the Tuner raises it, unless the search was killed
            self.error = error
        self.is_done = True
        self._wake.set()


class Tuner:
    def __init__(self, trainable, tune_config, run_config):
        self._searcher, self._scheduler = tune_config.search_alg, tune_config.scheduler
        [self._loop] = run_config.callbacks
        self._wake, self._actors, self._trials = threading.Event(), [], []

    def fit(self):
        run = Run.current
        try:
            while not run.is_killed:
                # A request must find the search running, however quick its trials are.
                if not run.is_steered:
                    self._collect()
                    self._start_trials()
                self._loop.on_step_end(iteration=0, trials=self._trials)
                self._wake.wait(0.002 if run.is_steered else 0.02)
                self._wake.clear()
            raise Killed
        finally:
            for actor in self._actors:
                if actor.trial:
                    self._loop.supervisors.remove(actor.trial.trial_id)
            for actor in self._actors:
                actor.thread.join(30)
                actor.supervisor.cleanup()

    def _start_trials(self):
        while isinstance(self._searcher.suggest(name := uuid.uuid4().hex), dict):
            if not (actor := next((each for each in self._actors if not each.trial), None)):
                self._actors.append(actor := Actor(self._wake))
            actor.trial = SimpleNamespace(trial_id=name, temporary_state=SimpleNamespace(ray_actor=actor))
            self._trials.append(actor.trial)
            self._scheduler.on_trial_add(None, actor.trial)
            self._loop.on_trial_start(actor.trial, iteration=0, trials=self._trials)
            actor.start()

    def _collect(self):
        for actor in self._actors:
            if actor.trial and actor.is_done:
                if actor.error:
                    raise actor.error
                trial, actor.trial = actor.trial, None
                self._loop.on_trial_complete(trial, iteration=0, trials=self._trials)


class Processes:
    """Stands for `SearchProcesses`, for its driver's process, and for the driver's socket to the command."""

    is_searching = has_room = True

    def __init__(self, fork_server):
        self.fork_server, self.driver = fork_server, self
        self._scratch = make_scratch()
        self.snapshot = self._scratch / "code"
        self._outcome = None

    def run(self, order):
        if isinstance(order, StartSearch):
            try:
                Run.current.driver = driver.Driver(self, self._scratch, None)
                Run.current.driver._search(order)
            finally:
                Run.current.close()

    def try_send(self, message):
        self._outcome = message

    def poll(self, seconds):
        return self._outcome

    def close(self):
        shutil.rmtree(self._scratch, ignore_errors=True)


class NoSync:
    """`views` catches MLflow up itself, without the seconds that a process takes to import it."""

    def __init__(self, *arguments):
        self.cache = {}

    def __getattr__(self, name):
        return lambda *arguments: None


def add_a_gpu(patch):
    offer = {"CPU": 2, "GPU": 1}
    patch.setattr(ray_start, "living_nodes", lambda: [{"NodeID": "here", "Resources": offer}])
    patch.setattr("tunekit.ray_backend.actor._surroundings", lambda: ("here", offer, ("0",)))
    patch.setattr("tunekit.system.gpus.make_visible", lambda device: None)


def replace_the_tuner(patch):
    patch.setattr(ray_start, "living_nodes", lambda: [{"NodeID": "here", "Resources": {"CPU": 2}}])
    patch.setattr(tuner.ray_private, "without_tunes_overhead", nullcontext)
    patch.setattr(tune, "Tuner", Tuner)
    patch.setattr(ray, "kill", lambda actor: None)
    patch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")


@contextmanager
def ray_replaced():
    servers, launchers = {}, defaultdict(list)
    write, make_server, stop = Recorder._write, supervisors.ControlServer, search.Search.stop

    def acquire(plan, address):
        libraries = tuple(name for name in ("optuna", "torch", "torch._dynamo") if name in plan.placement.preload)
        if libraries not in servers:
            servers[libraries] = ForkServer(libraries, threads=1)
        return Processes(servers[libraries])

    def stop_the_driver_too(command, reason, message):
        stop(command, reason, message)
        if Run.current.driver:
            Run.current.driver._stop = command._stop

    def lend_launcher(plan):
        """Its reaper is kept from command to command."""
        idle = launchers[plan.placement.fork_server]
        try:
            launcher = idle.pop()
        except IndexError:
            launcher = Launcher.of(plan.placement)
        loan = ExitStack()
        loan.callback(idle.append, launcher)
        return SimpleNamespace(host=launcher.host, close=loan.close)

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
        patch.setattr("tunekit.ray_backend.actor.hosts_for", lend_launcher)
        patch.setattr(Recorder, "_write", counted_write)
        patch.setattr(supervisors, "ControlServer", listed_server)
        patch.setattr(tuner, "_SECONDS_BETWEEN_REQUESTS", 0.0)
        replace_the_tuner(patch)
        try:
            yield
        finally:
            for each in (*chain(*launchers.values()), *servers.values()):
                each.close()
