"""Where an attempt stands between its launch and its exit."""

import math
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal

from tunekit.spec.events import Phase, Position
from tunekit.supervision.findings import Finding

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
    finding: Finding
    epoch: int
    position: Position
    phase: Phase
    log_tail: str


@dataclass
class AttemptState:
    stage: Stage = Stage.TRAINING
    since: float = 0.0
    """When it entered that stage."""
    outcome: Outcome | None = None
    failure: Failure | None = None
    """The first one. With an outcome too, it came after the last epoch."""
    kill_at: float = math.inf

    def advance(self, stage: Stage, now: float) -> None:
        if stage > self.stage:
            self.stage, self.since = stage, now
