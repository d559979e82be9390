"""The stages between an attempt's launch and its exit, and the ways in which it can end."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal

from tunekit.model.events import Phase, Position
from tunekit.watchdog.finding import Finding

Outcome = Literal["completed", "pruned", "interrupted"]


class Stage(IntEnum):
    """An attempt only moves down this list, and may skip stages."""

    TRAINING = auto()
    FINISHING = auto()
    """Its loop is over, and the code after the loop runs."""
    UNWINDING = auto()
    """It has raised or was told to abort, and its `finally` blocks run."""
    RETURNED = auto()
    """The training code is done, and the process is about to exit."""
    SIGNALLED = auto()
    """It was sent the stop signal, and has not yet shown that its interpreter can handle one."""
    STOPPING = auto()
    EXITED = auto()


@dataclass(frozen=True)
class Failure:
    """A finding, with how far the attempt had come when it was made."""

    finding: Finding
    epoch: int
    position: Position
    phase: Phase
    log_tail: str
