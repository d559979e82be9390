"""The Tune actor: a supervisor that is reused from trial to trial, and never imports the user's code."""

import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, cast

import ray
from ray import tune

from tunekit.attempts.launcher import Hosts
from tunekit.basics.errors import TunekitError
from tunekit.control.client import DriverUplink
from tunekit.model.place import Place
from tunekit.protocol.driver import Ticket
from tunekit.protocol.plan import Assignment, Plan
from tunekit.ray_backend.cluster import read_answer
from tunekit.ray_backend.nested import hosts_for
from tunekit.ray_backend.node_check import NodeSetup
from tunekit.ray_backend.worker_folder import WorkerFolder
from tunekit.supervision.supervisor import Supervisor
from tunekit.system import gpus
from tunekit.system.clock import Deadline
from tunekit.system.files import remove_tree

_SECONDS_TO_ARRIVE = 900.0
_SECONDS_TO_HEAR_OF_SIGTERM = 3.0
_LARGEST_CODE_IN_A_CALL = 50_000  # Ray moves an argument of twice that size to its object store.


def packed(plan: Plan) -> list[Any]:
    """Return the plan as it is sent to actors.

    Large code goes through the object store, so that it reaches each actor only once. Other code does not:
    Ray fetches an object from any node that has a copy, and waits long for one that is frozen.
    In a list, a reference is not fetched before the call, when the supervisor could not show that it is alive.
    """
    is_large = isinstance(plan.code.pickled, bytes) and len(plan.code.pickled) > _LARGEST_CODE_IN_A_CALL
    return [ray.put(plan) if is_large else plan]


class SupervisorActor(tune.Trainable):
    """The driver calls `assign` when Tune starts a trial. The one `step` that follows runs it to its end."""

    def setup(self, config: dict[str, Any]) -> None:
        self._plan: Plan | ray.ObjectRef | None = None
        self._hosts: Hosts | None = None
        self._local_copy: Path | None = None
        self._work: tuple[Assignment, Ticket, Mapping[str, Any]] | None = None

    def assign(self, plan: list[Any], assignment: Assignment, ticket: Ticket, answers: Mapping[str, Any]) -> None:
        """Keep the trial that the next `step` is to supervise. The plan is kept from the first call.

        `plan` is what `packed` gives, and `answers` are the checks of a cluster's nodes.
        """
        self._plan = self._plan or plan[0]
        self._work = (assignment, ticket, answers)

    def step(self) -> dict[str, Any]:
        """Supervise the assigned trial to its end. Tune cannot hear from a hung trial, so it gets only this result.

        There is no work if the driver no longer wanted the trial by the time that Tune had placed it.
        """
        if self._work:
            (assignment, ticket, answers), self._work = self._work, None
            try:
                with closing(DriverUplink(ticket)) as uplink:
                    with worker.supervising() if (worker := WorkerFolder.of_this_node()) else nullcontext():
                        self._supervise(assignment, uplink, answers)
                    if uplink.has_given_back:
                        self._hold_the_reservation()
                    if uplink.is_preempted:  # A worker ends once all its trials have saved.
                        others = uplink.rules.watchdog.sigterm if worker and uplink.rules else 0
                        _await_the_end(uplink, others + _SECONDS_TO_HEAR_OF_SIGTERM)
            except Exception:
                self.cleanup()  # Tune discards this actor, but Ray's kill can miss a node that was frozen.
                raise
        return {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def cleanup(self) -> None:
        if self._hosts:
            self._hosts.close()

    def _hold_the_reservation(self) -> NoReturn:
        """Stay idle until the driver kills this actor, so that Ray places no trial on its hardware."""
        self.cleanup()
        while True:
            time.sleep(60)

    def _supervise(self, assignment: Assignment, uplink: DriverUplink, answers: Mapping[str, Any]) -> None:
        """Fit the search's plan to this node and its GPUs, and run the trial's supervisor.

        A node that cannot see the search folder works in a local one, and sends the trial's files to the driver.
        """
        setup = _await_setup(answers, uplink)
        if isinstance(self._plan, ray.ObjectRef) and _arrives(self._plan, "the training code", uplink):
            self._plan = ray.get(self._plan, timeout=30)
        if setup is None or not isinstance(self._plan, Plan):
            return
        # All of this actor's trials have one path, as under `import_once` their sandboxes must.
        local_copy = self._local_copy = self._local_copy or Path(
            tempfile.gettempdir(), f"tunekit-{secrets.token_hex(8)}"
        )
        plan = setup.adapt(self._plan, local_copy).with_placement(place=_this_node())
        plan = plan.with_its_gpus(*_surroundings()) if assignment.has_gpu else plan.on_a_node({}, has_gpu=False)
        uplink.rules = uplink.rules or plan.rules
        with ExitStack() as cleanup:
            if not setup.sees_folder:
                local_copy.mkdir(mode=0o700)
                cleanup.callback(remove_tree, local_copy)
                uplink.start_file_sender(plan.placement.folder, assignment.record.id)
            self._hosts = self._hosts or hosts_for(plan)
            Supervisor(plan, assignment, self._hosts, uplink).run()


def _this_node() -> Place:
    """Return the node that runs this actor. Outside Ray it has no id, and asking for one would start a Ray."""
    node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
    return Place(node, socket.gethostname())


@cache
def _surroundings() -> tuple[str, Mapping[str, float], tuple[str, ...]]:
    """Return this actor's node, that node's resources, and the GPUs that Ray has given the actor."""
    node = ray.get_runtime_context().get_node_id()
    return node, next(each["Resources"] for each in ray.nodes() if each["NodeID"] == node), tuple(gpus.visible() or ())


def _await_the_end(uplink: DriverUplink, seconds: float) -> None:
    """Wait after a preemption, since Tune would otherwise give this actor the next trial on a node that is leaving."""
    deadline = Deadline(seconds)
    while not (uplink.is_search_ending or deadline.passed):
        uplink.listen(0.5)


def _await_setup(answers: Mapping[str, Any], uplink: DriverUplink) -> NodeSetup | None:
    """Wait for the check of this node. Return `None` if the search is ended first, as it is for an unfit node."""
    if not answers:
        return NodeSetup()
    answer = answers[ray.get_runtime_context().get_node_id()]
    if _arrives(answer, "the check of its node", uplink, lambda: isinstance(read_answer(answer), NodeSetup)):
        return cast(NodeSetup, read_answer(answer))
    return None


def _arrives(reference: Any, what: str, uplink: DriverUplink, is_good: Callable[[], bool] = lambda: True) -> bool:
    """Wait for a Ray object that `is_good`, sending heartbeats meanwhile. Return false if the search is ended first.

    Without heartbeats, the driver would take this supervisor for frozen and kill it.
    """
    deadline = Deadline(_SECONDS_TO_ARRIVE)
    while not uplink.interrupt:
        if ray.wait([reference], timeout=0.5)[0]:
            if is_good():
                return True
            time.sleep(0.5)
        if deadline.passed:
            raise TunekitError(f"{what} did not arrive within {_SECONDS_TO_ARRIVE:.0f} s")
        uplink.heartbeat()
    return False
