"""The Tune actor: a supervisor that is reused from trial to trial, and never imports the user's code."""

import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import ray
from ray import tune

from tunekit.control.channel import DriverUplink, Ticket
from tunekit.control.file_transfer import FileSender
from tunekit.ray_backend.cluster import read_answer
from tunekit.ray_backend.nested import hosts_for
from tunekit.ray_backend.node_check import NodeSetup
from tunekit.spec.errors import TunekitError
from tunekit.spec.events import Reported
from tunekit.supervision.plan import Assignment, Plan, Uplink
from tunekit.supervision.process.launcher import Hosts
from tunekit.supervision.supervisor import Supervisor
from tunekit.system.clock import Deadline

# Tune would act on these, or choke on them, if a user's metric had the name.
_RESERVED = ("done", "should_checkpoint", "timestamp", "time_this_iter_s", "config")
_SECONDS_TO_ARRIVE = 900.0
_LARGEST_CODE_IN_A_CALL = 50_000  # Ray moves an argument of twice that size to its object store.


def packed(plan: Plan) -> list[Any]:
    """Large code goes through the object store, so that it reaches each actor only once.

    Other code does not: Ray fetches an object from any node that has a copy, and waits long for one that is frozen.
    In a list, a reference is not fetched before the call, when the supervisor could not show that it is alive.
    """
    is_large = isinstance(plan.code.pickled, bytes) and len(plan.code.pickled) > _LARGEST_CODE_IN_A_CALL
    return [ray.put(plan) if is_large else plan]


def tune_result(report: Reported) -> dict[str, Any]:
    metrics = {name: value for name, value in report.metrics.items() if name not in _RESERVED}
    return {**metrics, "training_iteration": report.epoch}


class SupervisorActor(tune.Trainable):
    """Ray runs an actor's calls in order, so the driver's `assign` and `prune` come before the next `step`."""

    def setup(self, config: dict[str, Any]) -> None:
        self._plan: Plan | ray.ObjectRef | None = None
        self._launcher: Hosts | None = None
        self._work: tuple[Assignment, Ticket, Mapping[str, Any]] | None = None
        self._epochs: Generator[Reported, None, None] | None = None
        self._uplink = Uplink()

    def assign(self, plan: list[Any], assignment: Assignment, ticket: Ticket, answers: Mapping[str, Any]) -> None:
        """`plan` is what `packed` gives."""
        self._plan = self._plan or plan[0]
        self._work = (assignment, ticket, answers)

    def prune(self) -> None:
        self._supervisor.prune()

    def step(self) -> dict[str, Any]:
        if self._work:
            (assignment, ticket, answers), self._work = self._work, None
            self._uplink = uplink = DriverUplink(ticket)
            self._epochs = self._supervise(assignment, uplink, answers)
        try:
            with self._uplink.stepping():
                report = next(self._epochs, None) if self._epochs else None
        except Exception:
            self.cleanup()  # Tune discards this actor, but Ray's kill can miss a node that was frozen.
            raise
        return tune_result(report) if report else {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self._epochs:
            self._epochs.close()
        self._uplink.close()
        self._epochs = self._work = None
        return True

    def cleanup(self) -> None:
        self.reset_config({})
        if self._launcher:
            self._launcher.close()

    def _supervise(
        self, assignment: Assignment, uplink: DriverUplink, answers: Mapping[str, Any]
    ) -> Generator[Reported, None, None]:
        setup = _await_site(answers, uplink)
        if isinstance(self._plan, ray.ObjectRef) and _arrives(self._plan, "the training code", uplink):
            self._plan = ray.get(self._plan, timeout=30)
        if setup is None or not isinstance(self._plan, Plan):
            return
        stand_in = Path() if setup.sees_folder else Path(tempfile.mkdtemp(prefix="tunekit-"))
        plan = setup.adapt(self._plan, stand_in)
        with ExitStack() as cleanup:
            if not setup.sees_folder:
                cleanup.callback(
                    _clear, stand_in, uplink.start_file_sender(plan.placement.folder, assignment.record.id)
                )
            self._launcher = self._launcher or hosts_for(plan)
            self._supervisor = Supervisor(plan, assignment, self._launcher, uplink)
            yield from self._supervisor.run()


def _await_site(answers: Mapping[str, Any], uplink: DriverUplink) -> NodeSetup | None:
    """`None` if the search is ended first, as it is for an unfit node."""
    if not answers:
        return NodeSetup()
    answer = answers[ray.get_runtime_context().get_node_id()]
    if _arrives(answer, "the check of its node", uplink, lambda: isinstance(read_answer(answer), NodeSetup)):
        return cast(NodeSetup, read_answer(answer))
    return None


def _arrives(reference: Any, what: str, uplink: DriverUplink, is_good: Callable[[], bool] = lambda: True) -> bool:
    """Keeps up the pulse while it waits. False if the search is ended first."""
    deadline = Deadline(_SECONDS_TO_ARRIVE)
    while not uplink.interrupt:
        if ray.wait([reference], timeout=0.5)[0]:
            if is_good():
                return True
            time.sleep(0.5)
        if deadline.passed:
            raise TunekitError(f"{what} did not arrive within {_SECONDS_TO_ARRIVE:.0f} s")
        uplink.pulse(None)
        uplink.listen()
    return False


def _clear(stand_in: Path, sender: FileSender) -> None:
    if not any(path.exists() for path in sender.left_behind):
        shutil.rmtree(stand_in, ignore_errors=True)
