"""The driver's view of a Ray with other nodes: which nodes there are, and whether each can run trials."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import cloudpickle
import ray
from ray.exceptions import NodeDiedError, RayError, TaskUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tunekit.basics.errors import InputError, Problem
from tunekit.driver.backend import Node
from tunekit.ray_backend import node_check, ray_start
from tunekit.ray_backend.node_check import NodeCheck, NodeSetup
from tunekit.system import machine
from tunekit.system.clock import Deadline
from tunekit.system.wire import listen_at

_SECONDS_FOR_ANSWERS = 120.0
_SECONDS_BETWEEN_CENSUSES = 2.0


class Cluster:
    def __init__(self, check: NodeCheck, own_bundle: Mapping[str, float]) -> None:
        """`own_bundle` is what a trial needs on the node of its supervisor."""
        self.answers: dict[str, Any] = {}
        """By node, a reference to its `NodeSetup` or to what is wrong with it."""
        # Each node connects to this socket once, to prove that its supervisors will be able to reach the driver.
        self._listener = listen_at(ray.util.get_node_ip_address())
        # This travels with each call, and not through Ray's object store. A new node would fetch a stored object from
        # any node that has a copy, and lose ten seconds or more whenever it picks one that has just died.
        self._check = cloudpickle.dumps(replace(check, driver=self._listener.getsockname()[:2]))
        self._own_bundle = own_bundle
        self._ask = ray.remote(num_cpus=0, max_retries=3)(_portable_question())
        self._awaited: dict[Any, str] = {}
        self.take_census()

    @property
    def nodes(self) -> list[Node]:
        """The nodes that are alive. The search's loop asks in every turn, so Ray is asked only every few seconds."""
        if self._next_census.passed:
            self.take_census()
        return self._nodes

    def take_census(self) -> None:
        self._nodes, self._next_census = ray_start.living_nodes(), Deadline(_SECONDS_BETWEEN_CENSUSES)

    def check_nodes(self, keep_waiting: Callable[[], bool]) -> None:
        """Wait for the nodes' checks, and refuse an unfit one. A node that is late runs nothing until it answers."""
        deadline = Deadline(_SECONDS_FOR_ANSWERS)
        while not (problem := self.problem()) and self._awaited and keep_waiting() and not deadline.passed:
            time.sleep(0.05)
        if problem:
            raise InputError(problem)

    def problem(self) -> Problem | None:
        """Return what is wrong with a node that has answered since the last call.

        This never waits, so that the search's loop can call it in each turn for nodes that join later.
        """
        self.ask_new_nodes()
        for reference in ray.wait(list(self._awaited), num_returns=len(self._awaited) or 1, timeout=0)[0]:
            name = self._awaited.pop(reference)
            if isinstance(found := read_answer(reference), Problem):
                return replace(found, message=f"on the node {name}, {found.message}")
        return None

    def ask_new_nodes(self) -> None:
        """Start the check of each node that could run a trial, and has not been checked.

        A node with a missing library or folder is then found before it costs a trial.
        """
        home = ray.get_runtime_context().get_node_id()
        for node in self.nodes:
            holds = machine.fits(self._own_bundle, node.resources)
            if holds and node.id not in self.answers:
                there = NodeAffinitySchedulingStrategy(node.id, soft=False)
                ask = self._ask.options(scheduling_strategy=there)
                answer = ask.remote(node_check.build(), self._check, node.id, node.id == home, holds)
                self.answers[node.id] = answer
                self._awaited[answer] = f"{node.name} ({node.address})"


def read_answer(reference: Any) -> NodeSetup | Problem | None:
    """Return the result of a node's check, or `None` if the node was lost meanwhile."""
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
    """Return the task that checks a node. As an inner function it is pickled by value, and runs without tunekit."""

    def ask(build: str, check: bytes, node: str, is_home: bool, holds: int) -> object:
        try:
            from tunekit.ray_backend import node_check
        except ImportError as error:
            return f"tunekit {build} cannot be imported: {error}"
        if node_check.build() != build:
            return f"tunekit is {node_check.build()}, but the driver's is {build}"
        return node_check.answer(check, node, is_home, holds)

    return ask
