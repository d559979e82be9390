"""What travels between a supervisor and the driver, besides journal events and file chunks."""

import socket
from dataclasses import dataclass

import psutil

from tunekit.model.events import Decision
from tunekit.model.place import Place
from tunekit.store.live import Vitals


@dataclass(frozen=True)
class Ticket:
    """This lets one supervisor write about one trial, until the driver revokes it."""

    address: tuple[str, int]
    key: bytes
    can_move: bool = False
    """Whether the driver places the trials. In a user's own Tuner it does not."""


@dataclass(frozen=True)
class Hello:
    """Which process the supervisor is. The start time tells it from one with the same pid in another container."""

    host: str
    pid: int
    started: float

    @classmethod
    def of(cls, process: psutil.Process) -> "Hello":
        return cls(socket.gethostname(), process.pid, process.create_time())


@dataclass(frozen=True)
class Heartbeat:
    """The driver answers it with what the other trials have taught the watchdog."""

    vitals: Vitals | None


@dataclass(frozen=True)
class Ask:
    """This asks what the trial does next. The `Answer` also confirms that the journal has every earlier event."""


@dataclass(frozen=True)
class Answer:
    decision: Decision


@dataclass(frozen=True)
class AskForRetries:
    """This asks how many more times the trial may be retried."""


@dataclass(frozen=True)
class RetriesAnswer:
    left: int


@dataclass(frozen=True)
class AskForPlaces:
    """This asks at which of these places the next attempt may run."""

    places: list[Place]


@dataclass(frozen=True)
class PlacesAnswer:
    places: list[Place]


@dataclass(frozen=True)
class AskAboutFault:
    """This asks whether the trial is restarted for free, as the place of its failed attempt may be at fault."""

    names_the_hardware: bool
    may_be_the_machines: bool = True
    signature: str = ""
    """That of the failure, unless it is too vague to tell one bug by."""


@dataclass(frozen=True)
class FaultAnswer:
    restarts: bool


@dataclass(frozen=True)
class GiveBack:
    """The supervisor is done with its trial, which is to run elsewhere. It keeps its reservation until it is killed."""


@dataclass(frozen=True)
class AskForGpu:
    """This asks for a share of a GPU. The attempt holds the `GpuAnswer`'s device until it ends."""

    node: str
    devices: tuple[str, ...]
    alone: bool


@dataclass(frozen=True)
class GpuAnswer:
    device: str | None
    """`None` means that the supervisor must ask again."""
