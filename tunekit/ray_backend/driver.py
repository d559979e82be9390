"""The driver process, which owns Ray and the journal.

It is a child of the command or notebook, because Ray takes over signal handlers and environment variables,
and ends its own process when the head is lost. The parent stays clean, and alive to say what happened.
"""

import faulthandler
import os
import queue
import shutil
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

from tunekit.basics.errors import InputError, TunekitError, refusal
from tunekit.driver.messages import Alive, Done, Failed, StartSearch
from tunekit.driver.search import run_search, storage_of
from tunekit.experiment.experiment import Experiment
from tunekit.planning.shipping import Shipment, pack
from tunekit.protocol.attempt import STACK_SIGNAL
from tunekit.ray_backend import node_check, ray_start
from tunekit.ray_backend.cluster import Cluster
from tunekit.ray_backend.environment import token_file
from tunekit.ray_backend.node_check import NodeCheck
from tunekit.ray_backend.ray_private import has_tokens
from tunekit.ray_backend.tuner import TuneBackend
from tunekit.scheduling.endings import Ending
from tunekit.store.invitation import Invitation, inviting
from tunekit.store.remote import Place
from tunekit.system import processes
from tunekit.system.files import DISK
from tunekit.system.wire import Wire

_TOKENS = "install 'ray[tune]>=2.52', which has tokens"
_OPEN_TO_OTHER_USERS = f"other users of this machine can run code in this search's Ray; to keep them out, {_TOKENS}"


def main() -> None:
    """Run the driver process. It dumps its stacks on a signal, so that the command can show where it froze."""
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, all_threads=True)
    sys.setswitchinterval(0.0005)  # A trial waits for the thread that answers it, and that for Tune's loop.
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    scratch, address, host, runs_trials = sys.argv[2:]
    Driver(processes.wire_to_parent(), Path(scratch), address or None, host or None, bool(runs_trials)).serve()


class Driver:
    def __init__(
        self, owner: Wire, scratch: Path, address: str | None, host: str | None = None, runs_trials: bool = True
    ) -> None:
        """It joins the Ray at `address`, or else starts one, which workers can join if it has a `host`."""
        self._owner = owner
        self._scratch = scratch
        self._address, self._host, self._runs_trials = address, host, runs_trials
        self._orders: queue.Queue[StartSearch] = queue.Queue()
        self._stop: Ending | None = None
        self._ray_processes: dict[str, psutil.Process] = {}
        self._next_check_in = 0.0

    def serve(self) -> None:
        """Run each search that the command orders. A notebook may order several."""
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
        """Queue the command's searches, keep its interrupt, and tell it if Ray's head dies. Exit once it is gone.

        This has a thread of its own, so that it works even while the search's loop is stuck in Ray. Before the exit, it
        kills all processes below the driver.
        """
        while not self._owner.closed:
            for order in self._owner.drain(0.5):
                if isinstance(order, StartSearch):
                    self._stop = None
                    self._orders.put(order)
                else:
                    self._stop = order
            # The loop may be waiting for the disk, and the command must not take that for a freeze.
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
        """Run one search, and tell the command when it is done.

        Whoever can reach a Ray without tokens can run code in it. So such a Ray takes no workers, and on one machine it
        earns a warning.
        """
        if self._host and not has_tokens():
            raise refusal(f"Ray {ray.__version__} would let anyone in", _TOKENS, ("ray", "workers"))
        if not (self._address or has_tokens()):
            order = replace(order, warnings=[*order.warnings, _OPEN_TO_OTHER_USERS])
        with ExitStack() as cleanup:
            run_search(order, partial(self._make_backend, order, cleanup), self._check_in)
        self._owner.try_send(Done())

    def _make_backend(
        self, order: StartSearch, cleanup: ExitStack, experiment: Experiment, callbacks: list[Any], mark: Place | None
    ) -> TuneBackend:
        """Return the backend for this search's Ray: its own with workers, a cluster that it joins, or this machine."""
        check = NodeCheck(order.plan, order.configs, Shipment(), order.plan.placement.folder.holder(), mark)
        cluster = None
        if self._host:
            cluster = self._invite_workers(order, check, experiment, cleanup)
        elif self._address:
            cluster = self._join_the_cluster(order, check, self._address)
        return TuneBackend(self._scratch / "tune", order.bundles, cluster, callbacks)

    def _invite_workers(
        self, order: StartSearch, check: NodeCheck, experiment: Experiment, cleanup: ExitStack
    ) -> Cluster:
        """Put Ray's address and token into the search folder while the search runs, for `tunekit worker` to find."""
        assert order.plan.code.project
        address, token = ray.get_runtime_context().gcs_address, token_file(self._scratch).read_text()
        invitation = Invitation(address, token, node_check.build(), experiment.watchdog.sigterm)
        folder, own_snapshot = order.plan.placement.folder, order.plan.code.project.snapshot
        snapshot = cleanup.enter_context(inviting(folder, invitation, own_snapshot))
        return Cluster(replace(check, snapshot=snapshot), order.bundles[0])

    def _join_the_cluster(self, order: StartSearch, check: NodeCheck, address: str) -> Cluster:
        """Send the project there, and refuse the search if a node cannot run it."""
        assert order.plan.code.project
        shipment = pack(order.plan.code.project, self._scratch / "code.zip", storage_of(order))
        ray_start.join_ray(address, shipment.archive)
        cluster = Cluster(replace(check, shipment=shipment), order.bundles[0])
        cluster.check_nodes(lambda: not self._check_in())
        return cluster

    def _start_private_ray(self) -> None:
        """Start a Ray for this search alone, and note the processes of its head, so that `_listen` sees them die."""
        ray_start.start_ray(self._scratch, self._host if has_tokens() else None, self._runs_trials)
        named = {processes.name_of(child): child for child in psutil.Process().children()}
        self._ray_processes = {name: named[name] for name in ("gcs_server", "raylet") if name in named}

    def _check_in(self) -> Ending | None:
        """Tell the command that the search's loop is alive, and return its interrupt if it has sent one."""
        # After Ctrl-Z the owner reads nothing, and that must not block Tune's loop.
        if time.monotonic() >= self._next_check_in and self._owner.has_room:
            self._next_check_in = time.monotonic() + 0.5
            self._owner.try_send(Alive())
        return self._stop
