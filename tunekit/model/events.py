"""Everything that can happen in a search. Each event is one line of the journal (docs/search-folder.md)."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

Mode = Literal["min", "max"]
ScoreRule = Literal["best", "last", "mean", "recent"]
Unit = Literal["epoch", "step"]
Position = int | float
"""On the search's axis: a step, or an epoch, which may be fractional."""
State = Literal["running", "finished", "interrupted", "aborted"]
Status = Literal["pending", "running", "completed", "pruned", "paused", "interrupted", "failed"]
Cause = Literal[
    "hung",
    "stale",
    "timeout",
    "diverged",
    "oom",
    "crashed",
    "exception",
    "bad_report",
    "unschedulable",
    "node_lost",
]
Phase = Literal["startup", "first_epoch", "epoch", "checkpoint", "finishing", "shutdown"]
Action = Literal[
    "retry",  # a new attempt, which uses up one of the trial's retries
    "restart",  # a new attempt for free
    "fail",
    "keep",  # the epochs were all done, so the trial keeps its result
    "stop_search",  # not the trial's fault, and no other trial would fare better
]
SearchFault = Literal["disk_full", "storage_failed", "misread", "no_checkpoint"]
Need = Literal["gpu", "whole_gpu", "memory", "gpu_memory"]
"""What an attempt lacked through no fault of its config, and what the next one must be given."""
Draws = dict[str, int | float | str]
"""What the sampler drew for each hyperparameter; a choice is given by its label."""


class Decision(StrEnum):
    """What a trial does after its latest report. A scheduler makes only the first three, and those are journalled."""

    GO = "go"
    PRUNE = "stop"
    PAUSE = "pause"
    """It saves, gives up its slot, and goes on later."""
    COMPLETE = "complete"
    """It is out of patience, and ends as if it had reached its length."""
    INTERRUPT = "interrupt"
    """It has reached the target, which ends the search."""


@dataclass(slots=True, kw_only=True)
class _Event:
    time: float = 0.0
    """Unix time, set by the journal's writer so that only one machine's clock is ever used."""
    serial: int = field(default=0, compare=False, repr=False)
    """Counts the journal's lines from 1, so that a lost one shows. Also set by the writer."""


@dataclass(slots=True)
class SearchCreated(_Event):
    format: int
    uid: str
    event: Literal["search_created"] = "search_created"


@dataclass(slots=True)
class SearchStarted(_Event):
    """At the first start and at each resume."""

    experiment: dict[str, Any]
    versions: dict[str, str] = field(default_factory=dict)
    format: int = 0
    """Of the lines from here on. 0: as the search's creation says."""
    event: Literal["search_started"] = "search_started"


@dataclass(slots=True)
class SearchEnded(_Event):
    state: State
    reason: str
    message: str
    spent: float | None = None
    event: Literal["search_ended"] = "search_ended"


@dataclass(slots=True)
class Tick(_Event):
    """Written every few seconds, so that the time spent is known after a kill."""

    event: Literal["tick"] = "tick"


@dataclass(slots=True)
class TrialCreated(_Event):
    trial: int
    config: dict[str, Any]
    draws: Draws
    seed: int
    proposal: Draws = field(default_factory=dict)
    """For an Optuna objective: the draws that it gets if it asks for them."""
    confirms: int | None = None
    """The trial that this one runs again, on another seed."""
    is_added: bool = False
    """Whether it takes the first config that `Queued` has left."""
    length: int = 0
    """The epochs or steps that it is to train. 0: as many as the search has."""
    parent: int | None = None
    """The trial that it is forked from."""
    start: Position = 0
    """Where it goes on from its parent's checkpoint, with the parent's reports so far."""
    literal: str | None = ""
    """The config as a Python literal, if JSON loses one of its types. `None` if no literal can hold it."""
    fixed: list[str] = field(default_factory=list)
    """The names in `proposal` whose values the user gave."""
    repeat: int = 0
    """The number of its seed, under `repeats`."""
    is_raced: bool = False
    """Whether it is a repeat that counts towards its parent's score, rather than in a confirmation."""
    replaces: int | None = None
    """The member of a population whose place it takes."""
    event: Literal["trial_created"] = "trial_created"


@dataclass(slots=True)
class Suggested(_Event):
    """An Optuna objective has asked for a hyperparameter."""

    trial: int
    name: str
    form: dict[str, Any]
    """Its range, as a space would have it."""
    draw: int | float | str
    value: Any
    literal: str = ""
    """For a value that JSON changes."""
    event: Literal["suggestion"] = "suggestion"


@dataclass(slots=True)
class UserAttrSet(_Event):
    trial: int
    name: str
    value: Any
    event: Literal["user_attr"] = "user_attr"


@dataclass(slots=True)
class Queued(_Event):
    """A config that was added by hand."""

    draws: Draws
    is_withdrawn: bool = False
    """It leaves the queue without a trial."""
    event: Literal["config_queued"] = "config_queued"


@dataclass(slots=True)
class StopRequested(_Event):
    trial: int
    event: Literal["stop_requested"] = "stop_requested"


@dataclass(slots=True)
class SettingsChanged(_Event):
    values: dict[str, Any]
    """By dotted key."""
    event: Literal["settings_changed"] = "settings_changed"


@dataclass(slots=True)
class ConfirmationStarted(_Event):
    finalists: list[int]
    seeds: list[int]
    event: Literal["confirmation_started"] = "confirmation_started"


@dataclass(slots=True)
class TrialReopened(_Event):
    """It is retried after a failure, or begins again under edited code."""

    trial: int
    from_scratch: bool
    event: Literal["trial_reopened"] = "trial_reopened"


@dataclass(slots=True)
class Rewound(_Event):
    """A restart is another training than the recorded one beyond `position`, so what came later stops counting."""

    trial: int
    position: Position
    event: Literal["rewind"] = "rewind"


@dataclass(slots=True)
class TrialEnded(_Event):
    trial: int
    status: Status
    cause: Cause | None = None
    event: Literal["trial_ended"] = "trial_ended"


@dataclass(slots=True)
class AttemptStarted(_Event):
    trial: int
    attempt: int
    command: list[str] = field(default_factory=list)
    event: Literal["attempt_started"] = "attempt_started"


@dataclass(slots=True)
class AttemptEnded(_Event):
    trial: int
    attempt: int
    seconds: float
    phases: dict[Phase, float] = field(default_factory=dict)
    """How long start-up and the work after the last epoch took, if they came to a healthy end."""
    import_seconds: float = 0.0
    """How long its own import of the code took, if `import_once` could have spared that."""
    event: Literal["attempt_ended"] = "attempt_ended"


@dataclass(slots=True)
class Reported(_Event):
    """A second event for one position only adds metrics that the first lacked. Position 0 is a baseline."""

    trial: int
    attempt: int
    position: Position
    metrics: dict[str, float]
    seconds: float = 0.0
    """At a score or a whole epoch, the time since the one before, or since the attempt's launch."""
    epoch: int = field(default=0, kw_only=True, compare=False)
    """Set by the recorder, for other readers of the journal."""
    further: tuple[float, ...] = ()
    """More values of the objective at this position, as of episodes that end at one step."""
    event: Literal["report"] = "report"


@dataclass(slots=True)
class Decided(_Event):
    """The scheduler's verdict on a trial, at a position where it could have been pruned."""

    trial: int
    position: Position
    verdict: Decision
    event: Literal["decision"] = "decision"


@dataclass(slots=True)
class Summarized(_Event):
    trial: int
    metrics: dict[str, float]
    event: Literal["summary"] = "summary"


@dataclass(slots=True)
class Measured(_Event):
    """What a trial's whole process tree uses."""

    trial: int
    cpu: float
    memory: int
    gpu: float | None = None
    gpu_memory: int | None = None
    """The most that this attempt has held. 0 only once it has come to a score."""
    event: Literal["usage"] = "usage"


@dataclass(slots=True)
class SilenceEnded(_Event):
    """A long silence has come to a healthy end, so it is normal at these lines from now on."""

    trial: int
    locations: list[str]
    seconds: float
    is_active: bool
    """Whether it showed signs of life, such as output or traffic."""
    event: Literal["pause"] = "pause"


@dataclass(slots=True)
class CheckpointSaved(_Event):
    trial: int
    position: Position
    path: str
    size: int
    seconds: float
    scored: bool
    """Whether it holds the state that gave the score at its position."""
    resumable: bool = True
    """False if it only holds the state that gave a score."""
    extendable: bool = False
    """Whether its state is known to be that of any longer training at this position."""
    epoch: int = field(default=0, kw_only=True, compare=False)
    """Set by the recorder, for other readers of the journal."""
    event: Literal["checkpoint_saved"] = "checkpoint_saved"


@dataclass(slots=True)
class CheckpointRemoved(_Event):
    trial: int
    path: str
    event: Literal["checkpoint_removed"] = "checkpoint_removed"


@dataclass(slots=True)
class Incident(_Event):
    trial: int
    attempt: int
    cause: Cause
    epoch: int
    phase: Phase
    message: str
    action: Action = "fail"
    outcome: str = ""
    """The action in words."""
    location: str = ""
    """The user's own line."""
    fix: str = ""
    stack: str = ""
    log_tail: str = ""
    signature: str = ""
    """The same for trials that failed alike."""
    evidence: dict[str, float] = field(default_factory=dict)
    ends_search: SearchFault | None = None
    """Why, for the action `stop_search`."""
    position: Position = 0
    """How far the trial had come."""
    unit: Unit = "epoch"
    need: Need | None = None
    is_from_the_environment: bool = False
    """Whether the error is of a kind that a config rarely causes, such as a missing file."""
    event: Literal["incident"] = "incident"


@dataclass(slots=True)
class UnsavedStateFound(_Event):
    """The trial's loop carries something that its checkpoints lack. So a restart from scratch needs clean folders."""

    trial: int
    event: Literal["unsaved_state"] = "unsaved_state"


@dataclass(slots=True)
class Warned(_Event):
    trial: int | None
    kind: str
    message: str
    stack: str = ""
    event: Literal["warning"] = "warning"


Event = (
    SearchCreated
    | SearchStarted
    | SearchEnded
    | Tick
    | TrialCreated
    | Suggested
    | UserAttrSet
    | Queued
    | StopRequested
    | SettingsChanged
    | ConfirmationStarted
    | TrialReopened
    | Rewound
    | TrialEnded
    | AttemptStarted
    | AttemptEnded
    | Reported
    | Decided
    | Summarized
    | Measured
    | SilenceEnded
    | CheckpointSaved
    | CheckpointRemoved
    | Incident
    | UnsavedStateFound
    | Warned
)
