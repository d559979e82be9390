"""The driver's view of a Ray with other nodes: which nodes there are, and whether each can run trials."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cloudpickle
import ray
from ray.exceptions import NodeDiedError, RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tunekit.ray_backend import node_check
from tunekit.ray_backend.capacity import Capacity
from tunekit.ray_backend.node_check import NodeCheck, NodeSetup
from tunekit.spec.errors import InputError, Problem
from tunekit.system import machine
from tunekit.system.clock import Deadline
from tunekit.system.wire import listen_at

_SECONDS_FOR_ANSWERS = 120.0


class Cluster:
    def __init__(self, check: NodeCheck, capacity: Capacity) -> None:
        self.answers: dict[str, Any] = {}
        """By node, a reference to its `NodeSetup` or to what is wrong with it."""
        # Each node connects to this socket once, to prove that its supervisors will be able to reach the driver.
        self._listener = listen_at(ray.util.get_node_ip_address())
        self._check = ray.put(cloudpickle.dumps(replace(check, driver=self._listener.getsockname()[:2])))
        self._capacity = capacity
        self._ask = ray.remote(num_cpus=0, max_retries=3)(_portable_question())
        self._awaited: dict[Any, str] = {}

    def check_nodes(self, keep_waiting: Callable[[], bool]) -> None:
        """Raises `InputError` for an unfit node. A node that misses the deadline runs nothing until it answers."""
        deadline = Deadline(_SECONDS_FOR_ANSWERS)
        while not (problem := self.problem()) and self._awaited and keep_waiting() and not deadline.passed:
            time.sleep(0.05)
        if problem:
            raise InputError(problem)

    def problem(self) -> Problem | None:
        """What is wrong with a node that has answered since the last call."""
        self.ask_new_nodes()
        for reference in ray.wait(list(self._awaited), num_returns=len(self._awaited) or 1, timeout=0)[0]:
            name = self._awaited.pop(reference)
            if isinstance(found := read_answer(reference), Problem):
                return replace(found, message=f"on the node {name}, {found.message}")
        return None

    def ask_new_nodes(self) -> None:
        home = ray.get_runtime_context().get_node_id()
        for node in self._capacity.nodes:
            holds = machine.fits(self._capacity.request.bundles[0], node["Resources"])
            if holds and node["NodeID"] not in self.answers:
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                ask = self._ask.options(scheduling_strategy=there)
                answer = ask.remote(node_check.build(), self._check, node["NodeID"], node["NodeID"] == home, holds)
                self.answers[node["NodeID"]] = answer
                self._awaited[answer] = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def read_answer(reference: Any) -> NodeSetup | Problem | None:
    """`None` if the node was lost meanwhile."""
    try:
        answer = ray.get(reference, timeout=30)
    except (NodeDiedError, TaskUnschedulableError):
        return None
    except RayError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        return Problem((), f"Ray cannot start a worker for this search: {last_line}", "see Ray's logs there")
    if isinstance(answer, str):
        return Problem((), answer, "install the same tunekit, with its dependencies, on every node")
    assert isinstance(answer, NodeSetup | Problem)
    return answer


def _portable_question() -> Callable[[str, bytes, str, bool, int], object]:
    """An inner function is pickled by value, so it runs where tunekit is missing or different."""

    def ask(build: str, check: bytes, node: str, is_home: bool, holds: int) -> object:
        try:
            from tunekit.ray_backend import node_check
        except ImportError as error:
            return f"tunekit {build} cannot be imported: {error}"
        if node_check.build() != build:
            return f"tunekit is {node_check.build()}, but the driver's is {build}"
        return node_check.answer(check, node, is_home, holds)

    return ask
