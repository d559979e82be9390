"""These events are everything that can happen in a search. Each is one line of the journal (docs/search-folder.md).

The names of the fields, and each class's `event`, are the journal's format. They never change, and a new field needs a
default, since older journals lack it.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

Mode = Literal["min", "max"]
ScoreRule = Literal["best", "last", "mean", "recent"]
Unit = Literal["epoch", "step"]
Position = int | float
"""A place on the search's axis: a step, or an epoch, which may be fractional."""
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
    "hardware",
]
Phase = Literal["startup", "first_epoch", "epoch", "checkpoint", "finishing", "shutdown"]
Action = Literal[
    "retry",  # A new attempt starts, and uses up one of the trial's retries.
    "restart",  # A new attempt starts, and uses up no retry.
    "fail",
    "keep",  # The epochs were all done, so the trial keeps its result.
    "stop_search",  # It is not the trial's fault, and no other trial would fare better.
]
SearchFault = Literal["disk_full", "storage_failed", "misread", "no_checkpoint"]
"""A fault that any other trial would have too, and that therefore ends the search."""
Need = Literal["gpu", "whole_gpu", "memory", "gpu_memory", "healthy_hardware", "unbroken_training"]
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
    """The Unix time. The journal's writer sets it, so that only one machine's clock is ever used."""
    serial: int = field(default=0, compare=False, repr=False)
    """The number of its line, from 1, by which a lost line shows. The journal's writer sets it."""


@dataclass(slots=True)
class SearchCreated(_Event):
    format: int
    uid: str
    event: Literal["search_created"] = "search_created"


@dataclass(slots=True)
class SearchStarted(_Event):
    """The search has started for the first time, or has been resumed."""

    experiment: dict[str, Any]
    versions: dict[str, str] = field(default_factory=dict)
    format: int = 0
    """The format of the lines from here on. With 0, it is that of `SearchCreated`."""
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
    """This is written every few seconds, so that the time spent is known after a kill."""

    event: Literal["tick"] = "tick"


@dataclass(slots=True)
class TrialCreated(_Event):
    trial: int
    config: dict[str, Any]
    draws: Draws
    seed: int
    proposal: Draws = field(default_factory=dict)
    """The draws that an Optuna objective gets if it asks for them."""
    confirms: int | None = None
    """The trial that this one runs again, on another seed."""
    is_added: bool = False
    """Whether its config was added by hand, and is now taken from the front of the queue."""
    length: int = 0
    """The epochs or steps that it is to train. With 0, it trains to the end of the search's axis."""
    parent: int | None = None
    """The trial that it is forked from."""
    start: Position = 0
    """The position at which it goes on from its parent's checkpoint. It inherits the parent's reports up to there."""
    literal: str | None = ""
    """The config as a Python literal, if JSON loses one of its types. It is `None` if no literal can hold it."""
    fixed: list[str] = field(default_factory=list)
    """The names in `proposal` whose values the user gave."""
    repeat: int = 0
    """The number of its seed, under `repeats`."""
    is_raced: bool = False
    """Whether it is a repeat that counts towards its parent's score, rather than in a confirmation."""
    replaces: int | None = None
    """The member of a population whose place it takes."""
    is_defaults: bool = False
    """Whether its config is the experiment's `defaults`."""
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
    """The value as a Python literal, if JSON loses its type."""
    event: Literal["suggestion"] = "suggestion"


@dataclass(slots=True)
class UserAttrSet(_Event):
    """An Optuna objective has called `trial.set_user_attr`."""

    trial: int
    name: str
    value: Any
    event: Literal["user_attr"] = "user_attr"


@dataclass(slots=True)
class Queued(_Event):
    """A config has been added by hand, and waits in a queue for its trial."""

    draws: Draws
    is_withdrawn: bool = False
    """Whether this event instead takes the config from the front of the queue, without a trial."""
    event: Literal["config_queued"] = "config_queued"


@dataclass(slots=True)
class StopRequested(_Event):
    """The user has asked with `tunekit stop` for a trial to end."""

    trial: int
    event: Literal["stop_requested"] = "stop_requested"


@dataclass(slots=True)
class SettingsChanged(_Event):
    """The user has changed settings of the running search with `tunekit set`."""

    values: dict[str, Any]
    """The new values, by their dotted keys."""
    event: Literal["settings_changed"] = "settings_changed"


@dataclass(slots=True)
class ConfirmationStarted(_Event):
    """Each of these finalists is to be trained again on each of these fresh seeds."""

    finalists: list[int]
    seeds: list[int]
    event: Literal["confirmation_started"] = "confirmation_started"


@dataclass(slots=True)
class TrialReopened(_Event):
    """A trial is retried after a failure, or begins again under edited code."""

    trial: int
    from_scratch: bool
    event: Literal["trial_reopened"] = "trial_reopened"


@dataclass(slots=True)
class Rewound(_Event):
    """A restart has gone another way than the recorded training, so the reports after `position` stop counting."""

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
    gpu_load: list[float] | None = None
    """The shares of its GPU's time and memory that it used while it trained, if those were measured."""
    event: Literal["attempt_ended"] = "attempt_ended"


@dataclass(slots=True)
class Reported(_Event):
    """A trial has given metrics at a position. At position 0 they are a baseline, from before any training.

    A second event for one position only adds the metrics that the first lacked.
    """

    trial: int
    attempt: int
    position: Position
    metrics: dict[str, float]
    seconds: float = 0.0
    """The time since the previous score or whole epoch, or since the launch. It is 0 for a report between those."""
    epoch: int = field(default=0, kw_only=True, compare=False)
    """The epoch that the position is in. The recorder sets it, for other readers of the journal."""
    further: tuple[float, ...] = ()
    """More values of the objective at this position, as when several episodes end at one step."""
    event: Literal["report"] = "report"


@dataclass(slots=True)
class Decided(_Event):
    """The scheduler has judged a trial, at a position where it could have been pruned."""

    trial: int
    position: Position
    verdict: Decision
    event: Literal["decision"] = "decision"


@dataclass(slots=True)
class Summarized(_Event):
    """A trial has given metrics after its loop, such as those of a test set."""

    trial: int
    metrics: dict[str, float]
    event: Literal["summary"] = "summary"


@dataclass(slots=True)
class Measured(_Event):
    """The supervisor has measured what a trial's whole process tree uses."""

    trial: int
    cpu: float
    memory: int
    gpu: float | None = None
    gpu_memory: int | None = None
    """The most GPU memory that this attempt has held. A 0 is only recorded once it has come to a score without any."""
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
    """Whether training can go on from it. Otherwise it only holds the state that gave a score."""
    extendable: bool = False
    """Whether its state is known to be that of any longer training at this position."""
    epoch: int = field(default=0, kw_only=True, compare=False)
    """The epoch that the position is in. The recorder sets it, for other readers of the journal."""
    event: Literal["checkpoint_saved"] = "checkpoint_saved"


@dataclass(slots=True)
class CheckpointRemoved(_Event):
    trial: int
    path: str
    event: Literal["checkpoint_removed"] = "checkpoint_removed"


@dataclass(slots=True)
class Incident(_Event):
    """An attempt has had a fault, and `action` says what follows from it."""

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
    """The line of the user's own code at which it happened."""
    fix: str = ""
    stack: str = ""
    log_tail: str = ""
    signature: str = ""
    """A text that is the same for trials that failed alike."""
    evidence: dict[str, float] = field(default_factory=dict)
    ends_search: SearchFault | None = None
    """Why the search ends, if the action is `stop_search`."""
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
    """The user is warned of something in a trial, or with `trial=None` in the search as a whole."""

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
