"""The driver process, which owns Ray and the journal.

It is a child of the command or notebook, because Ray takes over signal handlers and environment variables,
and ends its own process when the head is lost. The parent stays clean, and alive to say what happened.
"""

import faulthandler
import os
import pickle
import queue
import shutil
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from tunekit.planning import build
from tunekit.planning.shipping import Shipment, pack
from tunekit.ray_backend import node_check, ray_start
from tunekit.ray_backend.capacity import Capacity
from tunekit.ray_backend.cluster import Cluster
from tunekit.ray_backend.messages import Alive, Done, Failed, StartSearch
from tunekit.ray_backend.node_check import NodeCheck, marked
from tunekit.ray_backend.ray_private import has_tokens
from tunekit.ray_backend.supervisors import WAIT_ON_A_CLUSTER
from tunekit.ray_backend.tuner import TuneLoop
from tunekit.scheduling.coordinator import Coordinator
from tunekit.scheduling.endings import Ending
from tunekit.spec.errors import InputError, TunekitError, refusal
from tunekit.spec.events import Warned
from tunekit.spec.experiment import Experiment
from tunekit.store.invitation import Invitation, inviting
from tunekit.store.recorder import Recorder
from tunekit.store.remote import place
from tunekit.store.storage import home_in_storage
from tunekit.system import processes
from tunekit.system.files import DISK
from tunekit.system.wire import Wire
from tunekit.training.protocol import STACK_SIGNAL

_WAIT_ON_A_PRIVATE_RAY = 180.0
_TOKENS = "install 'ray[tune]>=2.52', which has tokens"
_OPEN_TO_OTHER_USERS = f"other users of this machine can run code in this search's Ray; to keep them out, {_TOKENS}"


def main() -> None:
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, all_threads=True)
    sys.setswitchinterval(0.0005)  # A trial waits for the thread that answers it, and that for Tune's loop.
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    Driver(processes.wire_to_parent(), Path(sys.argv[2]), sys.argv[3] or None, sys.argv[4] or None).serve()


class Driver:
    def __init__(self, owner: Wire, scratch: Path, address: str | None, host: str | None = None) -> None:
        """It joins the Ray at `address`, or else starts one, which workers can join if it has a `host`."""
        self._owner = owner
        self._scratch = scratch
        self._address, self._host = address, host
        self._orders: queue.Queue[StartSearch] = queue.Queue()
        self._stop: Ending | None = None
        self._ray_processes: dict[str, psutil.Process] = {}
        self._next_check_in = 0.0

    def serve(self) -> None:
        listener = threading.Thread(target=self._listen, name="tunekit-orders", daemon=True)
        listener.start()
        while True:
            try:
                if not (self._address or ray.is_initialized()):
                    self._start_private_ray()  # Before the first order, while the training code is being imported.
                self._search(self._orders.get())  # For as long as the owner lives: `_listen` ends the process.
            except InputError as error:
                self._owner.try_send(error)
            except Exception as error:  # noqa: BLE001 - the owner records it as the reason for the abort
                traceback.print_exc()
                kind = "" if isinstance(error, TunekitError) else f"{type(error).__name__}: "
                doing = "the driver failed" if ray.is_initialized() else "Ray did not start"
                last_line = str(error).strip().rpartition("\n")[2]
                self._owner.try_send(Failed(f"{doing}: {kind}{last_line[:500]}"))
                listener.join()  # The next order may already be here, and must not be carried out.

    def _listen(self) -> None:
        while not self._owner.closed:
            for order in self._owner.drain(0.5):
                if isinstance(order, StartSearch):
                    self._stop = None
                    self._orders.put(order)
                else:
                    self._stop = order
            if DISK.is_slow:
                self._check_in()
            for name, process in list(self._ray_processes.items()):
                if not processes.is_alive(process):
                    del self._ray_processes[name]
                    self._owner.try_send(Failed(f"Ray's head died: its {name} process is gone"))
        processes.kill_descendants()
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(1)

    def _search(self, order: StartSearch) -> None:
        if self._host and not has_tokens():
            raise refusal(f"Ray {ray.__version__} would let anyone in", _TOKENS, ("ray", "workers"))
        sys.path[:0] = [path for path in order.plan.code.sys_path if path not in sys.path]
        experiment: Experiment
        experiment, callbacks = pickle.loads(order.pickled)
        storage = place(order.described["storage"], Path()) if order.described["storage"] else None
        shipment, project = Shipment(), order.plan.code.project
        assert project
        if self._address:
            shipment = pack(project, self._scratch / "code.zip", storage)
            ray_start.join_ray(self._address, shipment.archive)
        is_alone = not (self._address or self._host)
        capacity = Capacity(order.bundles, order.plan.placement, experiment.concurrency, is_alone)
        capacity.queues_for_nodes = bool(self._address and experiment.ray.wait)
        if not (capacity.queues_for_nodes or self._host):
            capacity.refuse_what_never_fits()
        with ExitStack() as cleanup:
            folder, cluster = order.plan.placement.folder, None
            mark = cleanup.enter_context(marked(storage if experiment.checkpoints else None))
            check = NodeCheck(order.plan, order.configs, shipment, folder.holder(), mark)
            if self._host:
                address, token = ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"]
                invitation = Invitation(address, token, node_check.build(), experiment.watchdog.sigterm)
                snapshot = cleanup.enter_context(inviting(folder, invitation, project.snapshot))
                cluster = Cluster(replace(check, snapshot=snapshot), capacity)
            elif self._address:
                cluster = Cluster(check, capacity)
                cluster.check_nodes(lambda: not self._check_in())
            self._run_trials(order, experiment, callbacks, capacity, cluster)
        self._owner.try_send(Done())

    def _start_private_ray(self) -> None:
        ray_start.start_ray(self._scratch, self._host if has_tokens() else None)
        named = {processes.name_of(child): child for child in psutil.Process().children()}
        self._ray_processes = {name: named[name] for name in ("gcs_server", "raylet") if name in named}

    def _run_trials(
        self,
        order: StartSearch,
        experiment: Experiment,
        callbacks: list[Any],
        capacity: Capacity,
        cluster: Cluster | None,
    ) -> None:
        recorder = Recorder.start_search(
            order.plan.placement.folder, experiment.checkpoints, order.described, build.versions()
        )
        is_open = not (self._address or has_tokens())
        for change in [*order.changes, _OPEN_TO_OTHER_USERS] if is_open else order.changes:
            recorder.append(Warned(None, change, change))
        if (experiment.concurrency or 0) > capacity.trials and not self._host:
            message = f"concurrency is {experiment.concurrency}, but the resources allow {capacity.trials}"
            recorder.append(Warned(None, "concurrency", f"{message}; lower resources.cpu to run more"))
        room = sys.maxsize if cluster else capacity.fit  # A cluster's nodes each say what they hold.
        plan = order.plan.with_placement(room=room, storage=home_in_storage(recorder.record))
        coordinator = Coordinator(experiment, recorder, order.retry_failed, order.only_confirms)
        wait = experiment.ray.wait or (WAIT_ON_A_CLUSTER if cluster else _WAIT_ON_A_PRIVATE_RAY)
        TuneLoop(coordinator, recorder, plan, capacity, cluster, wait, self._check_in, callbacks).run(
            self._scratch / "tune"
        )

    def _check_in(self) -> Ending | None:
        # After Ctrl-Z the owner reads nothing, and that must not block Tune's loop.
        if time.monotonic() >= self._next_check_in and self._owner.has_room:
            self._next_check_in = time.monotonic() + 0.5
            self._owner.try_send(Alive())
        return self._stop
