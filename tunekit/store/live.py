"""Keep what is true of a search right now in small files. They are hints for displays; the journal is the record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from tunekit.model.events import Phase, Position
from tunekit.system.files import replace_file

T = TypeVar("T")
LaunchState = Literal["waiting", "joined", "leaving", "not needed", "retrying", "given up"]


@dataclass
class Vitals:
    """A running attempt, as its supervisor last saw it."""

    phase: Phase
    epoch: int
    silent_for: float
    limit: float
    cpu: float
    memory: int
    host: str = ""
    scratch: str = ""
    pids: list[int] = field(default_factory=list)
    position: Position = 0
    steps: float = 0
    """The steps that this attempt has made, in the finest unit that it shows."""
    gpu_memory: int = 0
    gpu_size: int = 0
    gpu_free: int | None = None
    node: str = ""


@dataclass
class Machine:
    """A node of a cluster, or a worker."""

    name: str
    address: str
    cpus: float
    gpus: float
    trials: list[int]
    launch: str = ""
    """The name of the launch that has started it, if the search has."""


@dataclass
class Demand:
    """What the driver knows about the need for workers."""

    lacks_machines: bool = False
    """Whether another worker would get a trial."""
    is_starting_a_trial: bool = False
    """Whether a trial is on its way to a machine, which may therefore only seem idle."""
    has_a_fitting_machine: bool = False
    too_small: list[str] = field(default_factory=list)
    """The launches whose workers can hold no trial."""
    set_aside: list[str] = field(default_factory=list)
    """The launches whose workers have only hardware that is set aside."""


@dataclass
class LaunchStatus:
    """One of the workers that the search starts by itself."""

    worker: int
    command: str
    state: LaunchState
    since: float
    launches: int
    log: str


@dataclass
class Live:
    """The running attempts by trial, and the machines, at one time."""

    time: float = 0.0
    trials: dict[int, Vitals] = field(default_factory=dict)
    machines: list[Machine] = field(default_factory=list)
    demand: Demand = field(default_factory=Demand)


@dataclass
class Launches:
    workers: list[LaunchStatus] = field(default_factory=list)


@dataclass
class Tracking:
    """How far MLflow has been brought."""

    uri: str = ""
    experiment_id: str | None = None
    parent_run_id: str | None = None
    runs: dict[int, str] = field(default_factory=dict)
    """Each trial's run."""
    lines: int = 0
    """The journal's lines that MLflow has."""
    through: float = 0.0
    """The time of the last of them."""
    error: str | None = None


class HintFile(Generic[T]):
    """Reads and writes one kind of dataclass as a JSON file whose loss does no harm."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._adapter = TypeAdapter(kind)

    def read(self, path: Path) -> T:
        """Return the file's content, or the defaults if it is missing or was cut short by a power failure."""
        try:
            return self._adapter.validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return self._kind()

    def write(self, path: Path, content: T) -> None:
        replace_file(path, self.dump(content))

    def dump(self, content: T) -> bytes:
        return self._adapter.dump_json(content)


LIVE = HintFile(Live)
LAUNCHES = HintFile(Launches)
TRACKING = HintFile(Tracking)
