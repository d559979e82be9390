"""The interface between the search's loop and whatever gives trials their processes and machines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tunekit.basics.errors import Problem
from tunekit.driver.supervisors import Slot
from tunekit.protocol.driver import Ticket
from tunekit.protocol.plan import Assignment, Plan
from tunekit.store.recorder import Recorder

LAUNCH_MARK = "launch-"
"""The node of a worker that the search has launched has a resource whose name begins with this."""


class Node(NamedTuple):
    id: str
    name: str
    address: str
    resources: Mapping[str, float]

    @property
    def launch(self) -> str:
        """The name of the launch that has started this node, if any."""
        return next((name.removeprefix(LAUNCH_MARK) for name in self.resources if name.startswith(LAUNCH_MARK)), "")


@dataclass(frozen=True)
class Ended:
    """A slot's supervisor has returned, has failed, or is lost."""

    slot: Slot
    is_lost: bool = False
    error: str = ""
    """The supervisor's own error, if it raised one."""
    stack: str = ""


class Loop(Protocol):
    """What a backend may use of the loop that it runs."""

    plan: Plan
    recorder: Recorder

    @property
    def supervisors_to_keep(self) -> int:
        """How many supervisors should stay alive while no trial waits for them."""

    def turn(self) -> bool:
        """Do one round of the loop's work. Return false once there is no more."""

    def assign(self, slot: Slot) -> tuple[Assignment, Ticket] | None:
        """Return the work for the supervisor that a slot has just been given, or `None` if it is no longer wanted."""


class Backend(Protocol):
    host: str
    """The address at which supervisors can reach the driver."""
    has_other_nodes: bool
    """Whether trials may run on other machines, now or later."""

    def nodes(self) -> Sequence[Node]:
        """Return the machines that are alive."""

    def run(self, loop: Loop) -> None:
        """Call `loop.turn` several times a second, and soon after each change, until it returns false.

        The backend has this loop, and not its caller, since Ray Tune only runs inside a call of its own.
        """

    def start(self, slot: Slot) -> None:
        """Find the slot a supervisor with the resources that it asks for, and give that what `loop.assign` returns."""

    def has_a_supervisor(self, slot: Slot) -> bool: ...

    def poll(self) -> list[Ended | Problem]:
        """Return what has happened since the last call: slots that have ended, and what makes a node unfit."""

    def kill(self, slot: Slot) -> None:
        """Kill the slot's supervisor, if it has one. `poll` then reports it as lost."""

    def close(self) -> None:
        """Finish whatever still writes to the journal."""
