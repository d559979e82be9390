"""What the command and its driver process say to each other."""

from dataclasses import dataclass
from typing import Any

from tunekit.protocol.plan import Plan
from tunekit.scheduling.endings import Ending


@dataclass(frozen=True)
class StartSearch:
    pickled: bytes
    """The experiment and the user's Tune callbacks, which can be loaded once `sys.path` is set."""
    described: dict[str, Any]
    plan: Plan
    configs: bytes
    """A few from the space, with which a node tries the code."""
    bundles: list[dict[str, float]]
    retry_failed: bool
    warnings: list[str]
    """These go into the journal at the start. Most tell what was edited since the earlier trials ran."""
    only_confirms: Ending | None


@dataclass(frozen=True)
class Alive:
    """The search's loop is turning."""


@dataclass(frozen=True)
class Done:
    """The journal has the search's end, unless the disk took not even that."""


@dataclass(frozen=True)
class Failed:
    message: str
