"""What an attempt and its supervisor say to each other.

They meet in a private folder, named by an environment variable, so the protocol is the same however the
process was started. The folder holds the job, a socket, the heartbeat counters and a pipe for output.
"""

import signal
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tunekit.experiment.trainable import Reference
from tunekit.model.axis import Axis
from tunekit.model.events import Cause, Draws, Position
from tunekit.standalone import heartbeats
from tunekit.store.remote import Place
from tunekit.watchdog.diagnoses import Diagnosis
from tunekit.workspace.project import Project

if TYPE_CHECKING:
    from tunekit.experiment.command import Command

ATTEMPT_VARIABLE = "TUNEKIT_ATTEMPT"
STOP_SIGNAL = signal.SIGUSR2
STACK_SIGNAL = signal.SIGURG  # Ignored by default, so it does no harm to a child that is not Python.

# The counters in shared memory after the heartbeats'. Through them a step costs no message.
TURNS = heartbeats.BACKGROUND_BEATS + 1
"""The steps that rank 0's loop has finished."""
CHECK_IN = TURNS + 1
"""The latest turn after which rank 0 checks in. The other ranks do so too."""
ATTENTION = CHECK_IN + 1
"""The supervisor sets this to make the loop check in after its current step."""
COUNTERS = ATTENTION + 1
NO_MORE_TURNS = 2**63

Verdict = Literal["go", "end", "abort", "wait", "save"]
Error = TypeVar("Error", bound=BaseException)


@dataclass
class AttemptFolder:
    path: Path

    def __post_init__(self) -> None:
        self.job = self.path / "job"
        self.socket = self.path / "socket"
        self.beats = self.path / heartbeats.BEATS
        self.output = self.path / "output"
        self.stacks = self.path / "stacks"
        self.preempted = self.path / "preempted"


@dataclass(frozen=True)
class Code:
    """The training code: by name, as a pickle, or as a program."""

    directory: Path
    """Where it starts, and where its relative paths do."""
    reference: str | None = None
    pickled: bytes | Path | None = None
    sys_path: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()
    """The arguments of the script or notebook that a pickled function is from."""
    command: "Command | None" = None
    project: Project | None = None
    """Without one, it runs in `directory` itself."""
    config_file: Path | None = None
    """A program's config file, with one trial's values."""
    env: dict[str, str] = field(default_factory=dict)
    """What its processes need to find their sandbox."""
    holder: int | None = None
    """The process whose mount namespace they join, if the sandbox has mounts."""
    seed: int = 0
    """The seed of its import. It is the same in all trials, so that a split of the data is too."""

    @property
    def search_path(self) -> list[str]:
        """Where its imports are found: as `python file.py` would, and then as the search's own process does."""
        reference = Reference.parse(self.reference or "")
        beside = [str((self.directory / reference.home).resolve().parent)] if reference.is_file else []
        return list(dict.fromkeys([*beside, str(self.directory), *self.sys_path]))

    def as_at_the_start(self, name: str) -> Path:
        return self.project.as_at_the_start(name) if self.project else self.directory / name

    def on_a_node(self, project: Project | None) -> "Code":
        """Return the code for another machine, which imports its libraries from its own Python.

        So the paths of this machine's packages and standard library are left out.
        """
        paths = (path for path in self.sys_path if not path.endswith("-packages") and not _is_pythons(Path(path)))
        return replace(self, project=project, sys_path=tuple(paths))


def _is_pythons(path: Path) -> bool:
    return any(part.startswith(f"python{sys.version_info.major}") for part in path.parts[-2:])


@dataclass(frozen=True)
class Job:
    code: Code
    config: bytes = b""
    """It is pickled, so that the supervisor never loads the user's classes."""
    trial: int = 0
    attempt: int = 1
    seed: int = 0
    metric: str | None = None
    axis: Axis = field(default_factory=lambda: Axis(1))
    repeat: int = 0
    is_in_a_population: bool = False
    files: Path = Path()
    resumes: bool = False
    """Whether a program can go on from files of its own."""
    checkpoints: Place | None = None
    resume_from: tuple[tuple[Position, Place], ...] = ()
    """Positions and their checkpoints, in order of preference."""
    staging: Path | None = None
    """The folder for checkpoints on their way to or from a URI."""
    spool: Path | None = None
    tracking: tuple[str, Path] | None = None
    """The search's MLflow store, and the file that names each trial's run there."""
    threads: int = 1
    gpu: bool = False
    is_gpu_optional: bool = False
    """Whether it has one only because the machine does."""
    supervisor: int = 0
    ranks: int = 1
    parameters: bytes | None = None
    """Pickled keywords from `tune.with_parameters`."""
    tune_trial: tuple[str, str] | None = None
    """The trial's id and name in a user's own Tuner."""
    suggestions: Draws = field(default_factory=dict)
    """For an Optuna objective: what it has been given before, and else what the sampler proposes."""
    fixed: tuple[str, ...] = ()
    """The suggestions that hold even outside the range that is asked for."""
    rule: str = "best"
    mode: str = "min"
    only_load: bool = False
    """Whether the code is only imported and asked what it needs. Then `config` is a list of configs."""
    may_leave_a_server: bool = False
    """Whether the attempt is to leave a copy of its process after the import, which forks later attempts."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Hello:
    rank: int
    pid: int


@dataclass(frozen=True)
class Loaded:
    """The training code was imported."""

    needs_ray: bool = False
    bundles: list[dict[str, float]] | None = None
    """The resources that the code itself asks for."""


@dataclass(frozen=True)
class Imported:
    """The attempt has imported the code. If it has left a server, it waits for an answer."""

    seconds: float
    server: int | None = None
    """The id of the process that it has left to fork later attempts."""
    obstacle: str = ""
    """Why a fork of this import could not work."""


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]
    position: Position | None = None
    """A loop of tunekit's or a framework gives it. Otherwise the supervisor counts."""
    others: dict[str, Any] = field(default_factory=dict)
    """The values that are not numbers."""
    done: bool = False
    """The code ends the trial with this report."""
    source: str = ""
    """Its line of code or of output. Inside a loop of tunekit's, only a report of the objective has that."""
    is_returned: bool = False
    origin: str = ""
    """Equal for reports from one place in a program, if their sources are not."""
    is_from_a_bar: bool = False
    """Whether it was read from a program's progress bar."""
    is_optunas: bool = False
    """Whether an Optuna objective made it. Only its returned value is the score, and the others serve pruning."""
    has_a_checkpoint: bool = False
    """Whether the code has written a checkpoint of its own, and gives it with this report."""
    repeats_the_restored_checkpoint: bool = False
    """Whether that is the first since a restore, and has the same bytes as the one that was restored."""


@dataclass(frozen=True)
class Summary(Report):
    """A report from after the loop."""


@dataclass(frozen=True)
class LateRow(Report):
    """Metrics that a program has logged after a score, and that belong to that score's position."""


@dataclass(frozen=True)
class Loading:
    """A checkpoint is being read."""


@dataclass(frozen=True)
class Resumed:
    """The code asked for its checkpoint, and got that of `position`, or at 0 none."""

    position: Position


@dataclass(frozen=True)
class AskToSave:
    offered: bool
    """The code has already written a checkpoint."""
    possible: bool
    alone: bool = False
    """Only rank 0 asks, about a draft."""
    position: Position | None = None
    """How far the loop has come."""
    only_for_the_score: bool = False
    """No restart could go on from it."""
    is_final: bool = False
    """It is the state behind a score from after the loop."""


@dataclass(frozen=True)
class Drafted:
    """The state that gave the score is written, and the epoch goes on."""


@dataclass(frozen=True)
class Meet:
    """A barrier for the ranks. The answer has rank 0's folder, or `None` if the attempt is ending."""

    folder: Path | None


@dataclass(frozen=True)
class SaveAnswer:
    position: Position | None
    """Save for this position, or not at all."""
    headroom: int | None = None
    """The bytes by which the attempt may grow, if it may save in the background."""
    may_replace: bool = False
    """Whether this state may take the place of one that still waits in memory to be written."""


@dataclass(frozen=True)
class Saved:
    folder: Place
    size: int
    score: float | None = None
    """The objective that this very state gave, if that is known."""
    draft_seconds: float = 0.0
    resumable: bool = True
    extendable: bool = False
    sealed_by: Literal["attempt", "supervisor", "background"] = "attempt"
    """Who makes it whole on the disk. The supervisor and the background do so while the training goes on."""
    has_a_copy: bool = False
    """Whether the attempt holds the state twice."""


@dataclass(frozen=True)
class Sealed:
    """The oldest save in the background has ended."""

    size: int
    error: Exception | None = None


@dataclass(frozen=True)
class Replaced:
    """The newest save in the background will never be written, as a newer state has taken its place in memory."""


@dataclass(frozen=True)
class AskToProceed:
    in_loop: bool
    can_save: bool = False
    """Whether it could still save its present state, if it were told to."""
    polls_interrupt_flag: bool = False
    can_be_pruned: bool = True


@dataclass(frozen=True)
class ProceedAnswer:
    verdict: Verdict
    """`end` leaves the loop normally; `abort` skips what comes after it too. `wait` is for a save in flight.

    `save` is for an interrupt that has come since it asked whether to save. After these two, it asks again.
    """
    next_stop: Position = 0
    """Where the loop must check in at the latest."""
    is_pruned: bool = False


@dataclass(frozen=True)
class LeftLoop:
    """The code has left its loop by `break` or `return`."""

    is_pruned: bool = False


@dataclass(frozen=True)
class Allow:
    seconds: float | None


@dataclass(frozen=True)
class Notice:
    kind: str
    message: str


@dataclass(frozen=True)
class Stopping:
    """The stop signal was handled, so the interpreter is alive."""


@dataclass(frozen=True)
class Returned:
    pass


@dataclass(frozen=True)
class Explanation:
    """What tunekit knows about an exception, beyond its text."""

    diagnosis: Diagnosis | None = None
    blamed: str = ""
    """A traceback, as text, that locates the fault better than the exception's own."""
    needs_ray: bool = False

    def on(self, error: Error) -> Error:
        vars(error)["tunekit_explanation"] = self
        return error


@dataclass(frozen=True)
class Raised:
    summary: str
    text: str
    """The whole traceback."""
    frames: list[Frame]
    """The frames of the traceback, innermost first."""
    exit_status: int | None = None
    """This is set if the code called `sys.exit`."""
    rank: int | None = None
    explanation: Explanation = Explanation()
    is_refusal: bool = False
    """It is a plain `TunekitError`, whose message is a problem and its fix."""


@dataclass(frozen=True)
class Misused:
    """The attempt cannot be run or read as it is set up, and no retry would help."""

    cause: Cause
    message: str
    fix: str
    stops_the_search: bool = False
    """Whether every trial's score would be wrong for the same reason."""


@dataclass(frozen=True)
class RankDied:
    rank: int
    code: int | None
